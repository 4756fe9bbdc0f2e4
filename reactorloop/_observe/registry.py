"""The open loops of this process. Any thread may call these functions."""

import weakref
from collections.abc import Callable

from .._cpython.system import register_at_fork
from .._loop.loop import BaseLoop

# A loop's finalizer closes the loop, which removes its entry.
_loops: dict[int, weakref.ref[BaseLoop]] = {}  # The key is id(loop).
register_at_fork(after_in_child=_loops.clear)  # Running an inherited loop registers it again.

# These listeners are called on the thread that opens or closes the loop.
on_open: list[Callable[[BaseLoop], None]] = []  # also when a forked child runs an inherited loop
before_close: list[Callable[[BaseLoop], None]] = []
on_close: list[Callable[[BaseLoop], None]] = []


def add_loop(loop: BaseLoop) -> None:
    _loops[id(loop)] = weakref.ref(loop)
    for listener in on_open:
        listener(loop)


def remove_loop(loop: BaseLoop) -> None:
    if _loops.pop(id(loop), None) is not None:
        for listener in on_close:
            listener(loop)


def get_open_loops() -> list[BaseLoop]:
    """Return the open loops, oldest first."""
    return [loop for reference in _loops.copy().values() if (loop := reference()) is not None]
