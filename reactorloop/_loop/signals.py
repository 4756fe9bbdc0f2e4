"""The socket pair through which signals reach the standard loop's handlers.

The pair is created by the first add_signal_handler(), so only a loop with handlers owns Python's
wake-up descriptor. Any other signal ends the loop's wait by interrupting the system call.
"""

import contextlib
import os
import signal
import socket

from .._cpython.loop import StandardLoop


class SignalMethods(StandardLoop):
    _ssock: socket.socket | None = None
    _signal_writer: socket.socket | None = None
    _signal_owner_pid = 0

    @property
    def _csock(self) -> socket.socket | None:
        """The write end, which add_signal_handler() reads before it installs each handler."""
        if self._signal_owner_pid == os.getpid():
            self._read_signals()  # an earlier signal must not reach the new handler
        elif not self.is_closed():
            self._open_signal_sockets()
        return self._signal_writer

    def _open_signal_sockets(self) -> socket.socket:
        """Replace any pair inherited from the parent process, and return the write end."""
        reader, writer = socket.socketpair()
        try:
            reader.setblocking(False)
            writer.setblocking(False)
            self._add_background_reader(reader.fileno(), self._read_signals)
        except BaseException:
            reader.close()
            writer.close()
            raise
        self._close_signal_sockets()
        self._ssock, self._signal_writer = reader, writer
        self._signal_owner_pid = os.getpid()
        return writer

    def _close_signal_sockets(self) -> None:
        if self._ssock is not None and self._signal_writer is not None:
            self.remove_reader(self._ssock.fileno())
            self._ssock.close()
            self._signal_writer.close()
        self._ssock = self._signal_writer = None
        self._signal_owner_pid = 0

    def _read_signals(self) -> None:
        # A forked child must not consume its parent's signals.
        if self._signal_owner_pid == os.getpid():
            self._read_from_self()

    def _after_fork(self) -> None:
        if self._ssock is not None and self._signal_owner_pid != os.getpid():
            writer = self._open_signal_sockets()
            if self._signal_handlers:
                with contextlib.suppress(ValueError):  # this is not the main thread
                    signal.set_wakeup_fd(writer.fileno())

    def _close_self_pipe(self) -> None:
        self._close_signal_sockets()
        super()._close_self_pipe()
