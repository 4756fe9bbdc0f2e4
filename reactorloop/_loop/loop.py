"""The loop: the C core, combined with the methods that run once per loop, server or child."""

from __future__ import annotations

import asyncio
import functools
import os
import selectors
import threading

from .. import _core
from .._cpython.handles import create_callback_error_context, format_handle
from .._cpython.loop import get_running_loop_or_none, guard_overrides
from .._cpython.names import logger
from .._cpython.system import register_at_fork
from .._net.children import SubprocessMethods
from .._net.resolver import ResolverMethods
from .._net.servers import ServerMethods
from .._net.sockets import SocketMethods
from .._net.transports import TransportMethods
from .system import SystemMethods
from .testing_hooks import TestingHookMethods

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .testing_hooks import Clock as Clock


def _read_backend_setting() -> str:
    name = os.environ.get("REACTORLOOP_BACKEND") or _core.BACKENDS[0]
    if name not in _core.BACKENDS:
        raise ValueError(f"REACTORLOOP_BACKEND must be {' or '.join(_core.BACKENDS)}, not {name!r}")
    return name


def _read_batching_setting() -> bool:
    text = os.environ.get("REACTORLOOP_BATCH_WRITES", "")
    if text not in ("", "0", "1"):
        raise ValueError(f"REACTORLOOP_BATCH_WRITES must be 0 or 1, not {text!r}")
    return text == "1"


@functools.cache
def _register_flush_before_fork() -> None:
    """Register a hook that flushes batched writes, which parent and child would both send."""

    def flush_writes() -> None:
        if isinstance(loop := get_running_loop_or_none(), BaseLoop):
            loop._flush_batched_writes()

    register_at_fork(before=flush_writes)


@guard_overrides
class BaseLoop(
    TestingHookMethods,
    ResolverMethods,
    ServerMethods,
    SocketMethods,
    SubprocessMethods,
    SystemMethods,
    TransportMethods,
):
    """`Loop` without its observation methods."""

    def __init__(self, *, clock: Clock | None = None, batch_writes: bool | None = None) -> None:
        if clock is not None and not hasattr(clock, "_attach_loop"):
            raise TypeError(f"clock must be a reactorloop.testing.VirtualClock, not {clock!r}")
        if self.backend is not None:
            raise RuntimeError("the loop has already been initialized")
        backend = _read_backend_setting()
        batching = _read_batching_setting() if batch_writes is None else bool(batch_writes)
        if batching:
            _register_flush_before_fork()
        if clock is not None and clock._is_attached():
            raise ValueError(f"clock={clock!r} already belongs to a loop that is still open")
        super().__init__(backend, batching)
        if clock is not None:
            clock._attach_loop(self)

    def run_until_idle(self) -> None:
        """Run until no callback is ready and no timer, I/O or job is pending, or until `stop()`.

        Raises:
            RuntimeError: The loop is closed, or a loop is already running.
        """
        if self.is_running():
            raise RuntimeError("This event loop is already running")
        self._until_idle = True
        try:
            self.run_forever()
        finally:
            self._until_idle = False

    def close(self) -> None:
        """Close the loop as asyncio does, and stop tracking its children and jobs."""
        if self.is_closed():
            return
        try:
            super().close()
        finally:
            if self.is_closed():
                self._close_children()
                self._external_work.clear()

    # The C core calls these hooks.

    def _get_thread_name(self) -> str:
        return threading.current_thread().name

    def _wait_in_selector(self, fd: int, timeout: float | None) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(fd, selectors.EVENT_READ)
            selector.select(timeout)

    def _report_callback_error(self, handle: asyncio.Handle, error: BaseException) -> None:
        self.call_exception_handler(create_callback_error_context(handle, error, self.get_debug()))

    def _report_slow_callback(self, handle: asyncio.Handle, seconds: float) -> None:
        logger.warning("Executing %s took %.3f seconds", format_handle(handle), seconds)
