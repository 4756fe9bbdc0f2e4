"""The Proactor loop's overlapped I/O, for pipes, child processes and blocking sockets.

These objects cannot be polled for readiness. The proactor has its own completion port, and the loop
cannot wait on both that port and libuv's. A thread therefore dequeues the completion packets in
order, and wakes the loop through a socket pair.
"""

# mypy: disable-error-code="attr-defined,import-not-found,name-defined,misc"

import _overlapped
import collections
import contextlib
import socket
import sys
import threading
from asyncio import Future, windows_events
from collections.abc import Callable
from typing import Any

from ... import _core

_STOP_ADDRESS = 1  # a sentinel that is never the address of an OVERLAPPED structure

Packet = tuple[int, int, int, int]  # error, bytes transferred, key, address


class WakeupSocketPair:
    """A pair of sockets, through which another thread or a signal wakes the loop."""

    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.reader.setblocking(False)
        self.writer.setblocking(False)

    def send_wakeup(self) -> None:
        with contextlib.suppress(OSError):  # a full buffer means that a wake-up is pending
            self.writer.send(b"\0")

    def drain(self) -> bytes:
        try:
            return self.reader.recv(65536)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


def _forward_packets(
    port: int, packets: collections.deque[Packet], wakeup: WakeupSocketPair
) -> None:
    """Move completion packets from `port` to `packets`, and wake the loop for each packet.

    The thread has no reference to the loop, so an unclosed loop can still be garbage collected.
    """
    while True:
        packet = _overlapped.GetQueuedCompletionStatus(port, _overlapped.INFINITE)
        _error, _transferred, _key, address = packet
        if address == _STOP_ADDRESS:
            return
        packets.append(packet)
        wakeup.send_wakeup()


class Proactor(windows_events.IocpProactor):
    _thread: threading.Thread | None = None

    def __init__(self, loop: _core.LoopCore) -> None:
        super().__init__()
        self.set_loop(loop)
        self._packets: collections.deque[Packet] = collections.deque()
        # This set has the addresses of pending I/O, excluding process waits.
        self._transfer_addresses: set[int] = set()
        self._accept_futures: list[Future[Any]] = []
        self._wakeup = WakeupSocketPair()
        try:
            self._watch_wakeup_socket(has_pending_io=False)
            arguments = self._iocp, self._packets, self._wakeup
            thread = threading.Thread(
                None, _forward_packets, "reactorloop-pipes", arguments, daemon=True
            )
            thread.start()
        except BaseException:
            loop.remove_reader(self._wakeup.reader)
            self._wakeup.close()
            raise
        self._thread = thread

    def _watch_wakeup_socket(self, has_pending_io: bool) -> None:
        """Watch the wake-up socket, which counts as pending I/O only if `has_pending_io` is true.

        A pipe operation thus keeps the loop from being idle, as on other platforms.
        """
        self._has_pending_io = has_pending_io
        add_reader = self._loop.add_reader if has_pending_io else self._loop._add_background_reader
        add_reader(self._wakeup.reader.fileno(), self._drain_completions)

    def _register(self, ov: Any, obj: object, callback: Callable[..., object]) -> Future[Any]:
        future: Future[Any] = super()._register(ov, obj, callback)
        self._transfer_addresses.add(ov.address)
        if not self._has_pending_io:
            self._watch_wakeup_socket(has_pending_io=True)
        return future

    def accept_pipe(self, pipe: Any) -> Future[Any]:
        future: Future[Any] = super().accept_pipe(pipe)
        self._accept_futures.append(future)
        self._loop._serves_pipes = True
        return future

    def finish_accepts(self) -> None:
        """Complete the finished accepts without waiting for their completion packets.

        The loop calls this method in each iteration, because a named pipe rejects new clients
        until the previous client has been accepted.
        """
        for future in self._accept_futures:
            if not future.done() and not future._ov.pending:
                self._finish_operation(self._cache[future._ov.address], None, None)
        self._accept_futures = [future for future in self._accept_futures if not future.done()]
        self._loop._serves_pipes = bool(self._accept_futures)

    def _drain_completions(self) -> None:
        self._wakeup.drain()
        self._finish_operations()
        if self._has_pending_io and not self._transfer_addresses:
            # Check after the done callbacks, which may start the next operation.
            self._loop.call_soon(self._clear_pending_io_if_idle)

    def _clear_pending_io_if_idle(self) -> None:
        if self._has_pending_io and not self._transfer_addresses:
            self._watch_wakeup_socket(has_pending_io=False)

    def _finish_operations(self) -> None:
        for _ in range(len(self._packets)):
            _, transferred_bytes, completion_key, address = self._packets.popleft()
            self._transfer_addresses.discard(address)
            if operation := self._cache.pop(address, None):
                self._finish_operation(operation, transferred_bytes, completion_key)
        while self._unregistered:
            self._cache.pop(self._unregistered.pop().address, None)

    def _finish_operation(
        self, operation: tuple[Any, ...], transferred_bytes: int | None, completion_key: int | None
    ) -> None:
        future, overlapped, _, get_result = operation
        if not future.done():
            try:
                result = get_result(transferred_bytes, completion_key, overlapped)
            except OSError as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def close(self) -> None:
        """Stop the thread. `IocpProactor.close` then dequeues the remaining packets."""
        if self._thread is not None:
            if sys.is_finalizing() or self._thread is threading.current_thread():
                return  # the thread could not deliver a packet that it has dequeued
            _overlapped.PostQueuedCompletionStatus(self._iocp, 0, 0, _STOP_ADDRESS)
            self._thread.join()
            self._thread = None
            self._finish_operations()
            self._wakeup.close()
        super().close()
