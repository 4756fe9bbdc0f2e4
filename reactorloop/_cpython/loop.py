"""The base of the loop: asyncio's selector loop, with the C core ahead of it in the MRO."""

# mypy: disable-error-code="attr-defined,misc"

__lazy_modules__ = ["typing"]

import asyncio
import collections
import concurrent.futures
import socket
from collections.abc import Callable
from typing import Any

from .. import _core
from .patches import GUARDED_METHODS, STANDARD_LOOP
from .selector import ReactorSelector

Waiter = asyncio.Future[None] | None
ProtocolFactory = Callable[[], asyncio.BaseProtocol]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import BaseEventLoop as _SelectorEventLoop
else:
    _SelectorEventLoop = STANDARD_LOOP

# These overrides call the standard method themselves, so they need no guard.
_EXTENDED_METHODS = {"close", "run_in_executor", "shutdown_default_executor"}


class StandardLoop(_core.LoopCore, _SelectorEventLoop):
    """The base class of the loop's mixins.

    Each method that neither a mixin nor the C core overrides is inherited. So the arguments, errors
    and log messages of connection set-up are those of the running Python release.
    """

    # typeshed does not declare these private attributes of asyncio's loop.
    _check_callback: Callable[[object, str], None]
    _check_closed: Callable[[], None]
    _check_default_executor: Callable[[], None]
    _check_thread: Callable[[], None]
    _debug: bool
    _default_executor: concurrent.futures.Executor | None
    _ensure_resolved: Callable[..., Any]
    _executor_shutdown_called: bool
    _getaddrinfo_debug: Callable[..., Any]
    _internal_fds: int
    _read_from_self: Callable[[], None]
    _ready: collections.deque[asyncio.Handle]
    _run_forever_cleanup: Callable[[], None]
    _run_forever_setup: Callable[[], None]
    _signal_handlers: dict[int, asyncio.Handle]
    _thread_id: int | None

    def __init__(self, backend: str, batch_writes: bool) -> None:
        self._open_reactor(backend, batch_writes)
        _SelectorEventLoop.__init__(self, ReactorSelector(self))  # type: ignore[call-arg]

    def run_forever(self) -> None:
        """Run until stop() is called."""
        self._run_forever_setup()
        try:
            self._run_until_stopped()
        finally:
            self._run_forever_cleanup()

    @property
    def _selector(self) -> Any:
        self._export_queues()  # the caller may replace select(), which only asyncio's code calls
        return self._current_selector

    @_selector.setter
    def _selector(self, selector: Any) -> None:
        if hasattr(self, "_current_selector"):
            self._export_queues()
        self._current_selector = selector

    def _export_queues(self) -> None:
        """Switch to asyncio's queues and iteration, which reading `_ready` does (exported.h)."""
        _ = self._ready

    def _make_self_pipe(self) -> None:
        """Count the reactor's wake-up descriptor, which replaces the self-pipe."""
        self._internal_fds += 1

    def _close_self_pipe(self) -> None:
        self._internal_fds -= 1

    def _add_callback(self, handle: asyncio.Handle) -> None:
        """Queue one of asyncio's own handles, such as a signal handler's, without an export."""
        _core.LoopCore.call_soon_threadsafe(self, _run_unless_cancelled, handle)

    # The C core calls these hooks.

    def _get_standard_method(self, name: str) -> Any:
        return getattr(super(_core.LoopCore, self), name)

    def _run_standard_iteration(self) -> None:
        self._get_standard_method("_run_once")()

    def _run_exported_handles(self, handle_count: int) -> None:
        for _ in range(handle_count):
            if self._ready:  # a nested run may have drained the queue
                _run_unless_cancelled(self._ready.popleft())

    def _check_call(self, callback: object, method_name: str, allows_any_thread: bool) -> None:
        if not allows_any_thread:
            self._check_thread()
        self._check_callback(callback, method_name)

    def _check_socket(self, sock: socket.socket) -> None:
        asyncio.base_events._check_ssl_socket(sock)
        if self._debug and sock.gettimeout() != 0:
            raise ValueError("the socket must be non-blocking")

    def _accept_pipes(self) -> None:
        """Do nothing: only Windows serves named pipes."""


def _run_unless_cancelled(handle: asyncio.Handle) -> None:
    if not handle._cancelled:
        handle._run()


def guard_overrides[C: type](loop_class: C) -> C:
    """Make each override of a standard method defer to a tool that replaces that method."""
    for name in dir(STANDARD_LOOP):
        if (name.startswith("_") and name != "_run_once") or name in _EXTENDED_METHODS:
            continue
        owner = next(base for base in loop_class.__mro__ if name in vars(base))
        if owner not in STANDARD_LOOP.__mro__:
            guard = _core.Guard((STANDARD_LOOP, name), *GUARDED_METHODS.get(name, ()))
            setattr(loop_class, name, _core.GuardedMethod(guard, vars(owner)[name]))
    return loop_class


def get_running_loop_or_none() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()
