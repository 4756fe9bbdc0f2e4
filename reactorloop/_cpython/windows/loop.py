"""The features of the Proactor loop that a readiness-based loop lacks: pipes and Ctrl-C."""

# mypy: disable-error-code="attr-defined,misc"

import contextlib
import functools
import os
import signal
import socket
from asyncio import ProactorEventLoop, SendfileNotAvailableError
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..loop import StandardLoop
from .completions import Proactor, WakeupSocketPair


def _add_overlapped_fallback(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the sock_* coroutine `method` to use overlapped I/O when its socket is blocking.

    The Proactor loop accepts blocking sockets, and Windows has no per-call non-blocking flag.
    """
    overlapped_method = getattr(ProactorEventLoop, method.__name__)

    @functools.wraps(method)
    async def dispatch_call(
        self: StandardLoop, sock: socket.socket, *args: Any, **options: Any
    ) -> Any:
        if sock.gettimeout() == 0:
            return await method(self, sock, *args, **options)
        self._check_socket(sock)
        return await overlapped_method(self, sock, *args, **options)

    return dispatch_call


def add_blocking_socket_support(methods: type) -> None:
    """Make each sock_* coroutine of the class `methods` accept blocking sockets."""
    for name, method in vars(methods).copy().items():
        if name.startswith("sock_"):
            setattr(methods, name, _add_overlapped_fallback(method))


def _check_has_descriptor(file: IO[bytes]) -> None:
    try:
        os.fstat(file.fileno())
    except AttributeError, OSError:
        raise SendfileNotAvailableError("not a regular file") from None


class SystemMethods(StandardLoop):
    _signal_wakeup: WakeupSocketPair | None = None
    _previous_wakeup_fd = -1

    create_pipe_connection = ProactorEventLoop.create_pipe_connection
    start_serving_pipe = ProactorEventLoop.start_serving_pipe
    _make_duplex_pipe_transport = ProactorEventLoop._make_duplex_pipe_transport
    _make_read_pipe_transport = ProactorEventLoop._make_read_pipe_transport
    _make_write_pipe_transport = ProactorEventLoop._make_write_pipe_transport

    # sendfile(fallback=False) works on the Proactor loop, so these methods must not reject it.

    def _sendfile_native(
        self, transport: Any, file: IO[bytes], offset: int, count: int | None
    ) -> Any:
        _check_has_descriptor(file)
        return self._sendfile_fallback(transport, file, offset, count)

    def _sock_sendfile_native(
        self, sock: socket.socket, file: IO[bytes], *offset_and_count: Any
    ) -> Any:
        _check_has_descriptor(file)
        return self._sock_sendfile_fallback(sock, file, *offset_and_count)

    @functools.cached_property
    def _proactor(self) -> Proactor:
        self._check_closed()
        return Proactor(self)

    def _accept_pipes(self) -> None:
        self._proactor.finish_accepts()

    def _get_standard_method(self, name: str) -> Any:
        """Follow a patch of `ProactorEventLoop.time` too, although it is not a base class."""
        patch = vars(ProactorEventLoop).get("time") if name == "time" else None
        return super()._get_standard_method(name) if patch is None else patch.__get__(self)

    def _run_until_stopped(self) -> None:
        with self._install_signal_wakeup():
            super()._run_until_stopped()

    def _after_fork(self) -> None:
        """Do nothing: Windows has no fork."""

    @contextlib.contextmanager
    def _install_signal_wakeup(self) -> Iterator[None]:
        """Install the loop's socket with `signal.set_wakeup_fd` while the loop runs.

        On Windows, a signal does not interrupt a wait.
        """
        try:
            self._previous_wakeup_fd = previous_fd = signal.set_wakeup_fd(-1)
        except ValueError:  # only the main thread receives signals
            previous_fd = None
        if previous_fd is None:
            yield
            return
        wakeup_fd = -1
        try:
            wakeup_fd = self._open_signal_wakeup().writer.fileno()
            signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
            yield
        finally:
            current_fd = signal.set_wakeup_fd(-1)  # the program may have replaced `wakeup_fd`
            with contextlib.suppress(OSError, ValueError):  # the descriptor has been closed
                signal.set_wakeup_fd(previous_fd if current_fd in (wakeup_fd, -1) else current_fd)
            self._forward_signals()

    def _open_signal_wakeup(self) -> WakeupSocketPair:
        if self._signal_wakeup is None:
            with contextlib.ExitStack() as cleanup:
                wakeup = cleanup.enter_context(contextlib.closing(WakeupSocketPair()))
                self._add_background_reader(wakeup.reader.fileno(), self._forward_signals)
                cleanup.pop_all()
            self._signal_wakeup = wakeup
        return self._signal_wakeup

    def _forward_signals(self) -> None:
        """Forward the received signal numbers to the previous wake-up descriptor."""
        signal_numbers = self._signal_wakeup.drain() if self._signal_wakeup is not None else b""
        if signal_numbers and self._previous_wakeup_fd >= 0:
            with contextlib.suppress(OSError):
                _write_to_wakeup_fd(self._previous_wakeup_fd, signal_numbers)

    def _close_self_pipe(self) -> None:
        """Close the proactor early in close(), while cancellations can still schedule callbacks."""
        if "_proactor" in vars(self):
            self._proactor.close()
        wakeup, self._signal_wakeup = self._signal_wakeup, None
        if wakeup is not None:
            self.remove_reader(wakeup.reader.fileno())
            wakeup.close()
        super()._close_self_pipe()


def _write_to_wakeup_fd(socket_or_descriptor: int, data: bytes) -> None:
    try:
        sock = socket.socket(fileno=socket_or_descriptor)
    except OSError:
        os.write(socket_or_descriptor, data)
        return
    try:
        sock.send(data)
    finally:
        sock.detach()
