"""The lowest layer of an open file: a `FileIO` that never blocks the loop's thread.

Only the kernel stores the offset. This layer makes the same reads, writes and seeks as the
built-in's raw file, in the same order, and decides only which thread makes them.
"""

import collections
import io
import os
import stat
from typing import Any

from .. import _core
from .._pool.cancellation import StopToken
from ._drain import start_draining
from ._system import WINDOWS, system

MAX_INLINE_BYTES = 256 * 1024  # The loop's thread yields after reading this many bytes.
_MAX_COPY_BYTES = 2 * 1024 * 1024  # the inline limit of a binary read to the end (a single copy)
_MIN_READ_COST_BYTES = 1024  # Each system call costs at least this much of the budget.


class WouldBlock(Exception):
    """The call needs a worker, or a stream is not ready. Repeating the call resumes it."""


class RawFile(io.FileIO):
    """A read that would block sets `would_block` and returns no data. A write raises `WouldBlock`.

    The buffered classes lose no data in either case. They pass views of their own memory, which
    the methods release so that a traceback cannot keep a view alive.
    """

    # Instance dictionary lookups are slow in a subclass of `FileIO`.
    __slots__ = ("at_eof", "budget_bytes", "io_allowed", "is_local", "is_stream", "would_block")

    # The layers above never block, so they must look like in-memory files to BlockBuster.
    fileno, isatty = io.IOBase.fileno, io.IOBase.isatty
    get_fd, is_terminal = io.FileIO.fileno, io.FileIO.isatty
    stop = StopToken()  # The driver replaces this token for each call.

    def __init__(self, file: Any, mode: str, closefd: bool, opener: Any, local: bool) -> None:
        self.unsent = system.WriteQueue()  # accepted chunks that a stream had no capacity for
        super().__init__(file, mode.replace("t", ""), closefd, opener)
        self.is_local = local  # a regular file that the loop's thread may read from the page cache
        file_type = stat.S_IFREG if local else stat.S_IFMT(os.fstat(self.get_fd()).st_mode)
        self.is_stream = not (
            local or (file_type in (stat.S_IFREG, stat.S_IFBLK) and self.seekable())
        )
        # Devices other than terminals may ignore O_NONBLOCK, so their calls need a worker.
        is_device = file_type == stat.S_IFCHR and not self.is_terminal()
        self.is_nonblocking = self.is_stream and not (WINDOWS or is_device)
        self.io_allowed = self.would_block = self.at_eof = False
        self.budget_bytes = MAX_INLINE_BYTES
        self._max_readall_bytes = _MAX_COPY_BYTES if "b" in mode else MAX_INLINE_BYTES
        # The chunks that a cancelled read took from a stream. An empty chunk is an end of file.
        self.unread: collections.deque[bytearray] = collections.deque()

    def read_cached(self, size: int, offset: int = -1) -> bytes | None:
        if not self.is_local or size > self.budget_bytes:
            return None
        return _core.read_cached_bytes(self.get_fd(), offset, size)

    def _read_stream(self, size: int) -> bytes | None:
        fd, data = self.get_fd(), None
        if not size:
            return b""
        if self.unread:
            data = bytes(self.unread[0][:size])
            del self.unread[0][:size]
            if not self.unread[0]:
                self.unread.popleft()
        # The budget bounds an endless stream. A FIFO with no writer yet reads as ended, so poll.
        elif self.io_allowed and self.budget_bytes > 0 and system.is_readable(fd):
            data = system.read_nowait(fd, size)
        self.at_eof = data == b""
        return data

    def readinto(self, view: Any) -> int:
        with view:
            byte_count = None
            if self.is_stream:
                if (data := self._read_stream(len(view))) is not None:
                    byte_count = len(data)
                    view[:byte_count] = data
            elif self.io_allowed and not self.stop.requested:
                byte_count = super().readinto(view)
            elif self.is_local and len(view) <= self.budget_bytes:
                byte_count = _core.read_cached(self.get_fd(), -1, view)
        self.would_block = byte_count is None
        self.budget_bytes -= max(byte_count or 0, _MIN_READ_COST_BYTES)
        return byte_count or 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return self.readall()
        if self.is_stream:
            return self._record_read(self._read_stream(size))
        if self.io_allowed and not self.stop.requested:
            return self._record_read(super().read(size))
        return self._record_read(self.read_cached(size))

    def readall(self) -> bytes:
        if self.is_stream:
            return b"".join(iter(lambda: self.read(MAX_INLINE_BYTES), b""))
        if self.io_allowed and not self.stop.requested:
            return self._record_read(super().readall())
        data = (
            _core.read_cached_to_end(self.get_fd(), self._max_readall_bytes)
            if self.is_local
            else None
        )
        return self._record_read(data)

    def _record_read(self, data: bytes | None) -> bytes:
        self.would_block = data is None
        self.budget_bytes -= max(len(data or b""), _MIN_READ_COST_BYTES)
        return data or b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        # SEEK_END may query a server, and SEEK_HOLE or SEEK_DATA may read the disk.
        max_whence = os.SEEK_END if self.is_local else os.SEEK_CUR
        if whence > max_whence and not (self.io_allowed or self.is_stream):
            raise WouldBlock
        position = super().seek(offset, whence)
        self.unread.clear()
        return position

    def write(self, view: Any) -> int:
        with view:
            if not self.io_allowed:
                raise WouldBlock
            if not self.is_stream:
                return super().write(view)
            # Queue a copy of `view`: without the GIL, threads cannot share slices of a view.
            self.unsent.append(bytearray(view))
            self.unsent.send(self.get_fd())
            return len(view)

    def close(self) -> None:
        try:
            if self.unsent:
                unsent, self.unsent = self.unsent, system.WriteQueue()
                start_draining(unsent, self.get_fd(), self.name)
        finally:
            super().close()
