"""The object behind `loop._selector`."""

__lazy_modules__ = ["typing"]

import selectors
from typing import Any

from .. import _core


class ReactorSelector:
    """Gives asyncio's iteration, and tools that replace it, access to the loop's reactor."""

    def __init__(self, loop: _core.LoopCore) -> None:
        self._loop = loop

    def select(self, timeout: float | None = None) -> list[Any]:
        """Poll, and append the ready handles to `loop._ready`. No event is left to return."""
        self._loop._select(timeout)
        return []

    def get_map(self) -> dict[int, selectors.SelectorKey]:
        """Return a snapshot of the watched descriptors. Each key's data is (reader, writer)."""
        keys: dict[int, selectors.SelectorKey] = {}
        for fd, event, handle in self._loop._list_watches():
            key = keys.get(fd, selectors.SelectorKey(fd, fd, 0, (None, None)))
            reader, writer = key.data
            if event == "read":
                keys[fd] = key._replace(
                    events=key.events | selectors.EVENT_READ, data=(handle, writer)
                )
            else:
                keys[fd] = key._replace(
                    events=key.events | selectors.EVENT_WRITE, data=(reader, handle)
                )
        return keys

    def close(self) -> None:
        """Do nothing: closing the loop closes the reactor."""
