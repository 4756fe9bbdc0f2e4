"""A subclass of asyncio's transport for a child process."""

# mypy: disable-error-code="attr-defined,name-defined,misc"

__lazy_modules__ = ["typing"]

import asyncio
from collections.abc import Callable
from typing import Any

from . import system

_STANDARD_CLASS_NAME = (
    "_WindowsSubprocessTransport" if system.WINDOWS else "_UnixSubprocessTransport"
)


class SubprocessTransport(getattr(system.events, _STANDARD_CLASS_NAME)):
    """The standard transport, with the same class name and with cleanup for a cancelled start."""

    _connect_task: asyncio.Task[None] | None = None

    def _start(self, args: object, **options: Any) -> None:
        if system.WINDOWS:  # the standard method adds a wait that the loop cannot track
            self._proc = asyncio.windows_utils.Popen(args, **options)
        else:
            super()._start(args, **options)

    async def _connect_pipes(self, waiter: object) -> None:
        self._connect_task = asyncio.current_task()
        try:
            await super()._connect_pipes(waiter)
        finally:
            self._connect_task = None

    def wait_on_handle(self, on_exit: Callable[[int], None]) -> None:
        """Call `on_exit` with the return code when the process exits. Windows only."""
        exit_future = self._loop._proactor.wait_for_handle(int(self._proc._handle))
        exit_future.add_done_callback(lambda _: on_exit(self._proc.poll()))

    async def wait_for_pipes(self) -> bool:
        """Return whether all pipes were connected. Their task may be cancelled before it starts."""
        if self._connect_task is not None:
            await asyncio.wait([self._connect_task])
        return self._pending_calls is None

    def close_pipes(self) -> None:
        """Close the connected pipes, after a start that failed to connect all of them."""
        for protocol in self._pipes.values():
            if protocol is not None:
                protocol.pipe.close()


SubprocessTransport.__name__ = SubprocessTransport.__qualname__ = _STANDARD_CLASS_NAME
