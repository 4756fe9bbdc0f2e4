"""The binary layer: an `io` buffered object, with resumable calls and reads that can roll back.

A method that raises `WouldBlock` is called again with the same arguments. The `try_` methods return
no data instead, and the caller must then call the full method, or `rollback`.
"""

import collections
import errno
import io
import itertools
import os
from collections.abc import Buffer, Callable
from typing import Any

from ._raw import MAX_INLINE_BYTES, RawFile, WouldBlock
from ._system import system

BULK_READ_BYTES = 64 * 1024  # the chunk size of a read that continues to the end of the file


def view_bytes(data: Buffer) -> memoryview:
    view = memoryview(data)
    if not view.c_contiguous:
        raise BufferError("memoryview: underlying buffer is not C-contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class BinaryLayer:
    backlog = lines = None  # Only `TextLayer` fills these.

    def __init__(self, raw: RawFile, file: Any) -> None:
        self.raw = raw
        self.file = file  # a buffered object, or `raw` itself
        self.tell, self.truncate, self.close = file.tell, file.truncate, file.close
        self._chunks: list[Any] = []  # the current read's data; b"" is a stream's end of file
        self._byte_count = 0
        self._may_be_dirty = False  # whether the buffer may contain unwritten data

    def _check_can_flush(self) -> None:
        """Raise `WouldBlock` before a read or seek that could flush, which is not resumable."""
        if self._may_be_dirty and not self.raw.io_allowed:
            raise WouldBlock

    def _read_chunk(
        self, read_function: Callable[[int], Any], size: int, flushes: bool = True
    ) -> Any:
        """Call `read_function` once, and record its result for `rollback`."""
        self._check_can_flush()
        raw, initial_budget_bytes = self.raw, self.raw.budget_bytes
        raw.would_block = raw.at_eof = False
        chunk = read_function(size)
        if flushes and raw.budget_bytes != initial_budget_bytes:
            self._may_be_dirty = False
        if chunk:
            self._chunks.append(chunk)
            self._byte_count += len(chunk)
        if raw.at_eof:
            self._chunks.append(b"")
        if raw.would_block:
            raise WouldBlock
        return chunk

    def commit(self) -> None:
        """End the read in progress."""
        self._chunks.clear()
        self._byte_count = 0

    def rollback(self) -> None:
        """Undo the read in progress."""
        raw = self.raw
        if self._chunks and not raw.is_stream:
            self.file.seek(-self._byte_count, os.SEEK_CUR)
        elif self._chunks:
            later_chunks, raw.unread = raw.unread, collections.deque()
            if buffered := self.file.read():  # `io_allowed` is False, so this reads only memory.
                self._chunks.append(buffered)
            raw.unread.extend([*map(bytearray, self._chunks), *later_chunks])
        self.commit()

    def _resume_read(self, read_function: Callable[[int], bytes], size: int) -> bytes:
        self._read_chunk(read_function, size - self._byte_count if size > 0 else size)
        return b"".join(self._chunks)

    def try_read(self, size: int | None) -> bytes:
        """Read `size` bytes, a line if negative, or all bytes if None, unless that would block."""
        if self._may_be_dirty or self.raw.unread:
            return b""
        self.raw.would_block = False
        chunk: bytes = self.file.readline() if size and size < 0 else self.file.read(size or -1)
        if not (self.raw.would_block and chunk):
            return chunk
        self._chunks, self._byte_count = [chunk], len(chunk)
        return b""

    def read(self, size: int) -> bytes:
        return self._resume_read(self.file.read, size)

    def readline(self, size: int) -> bytes:
        return self._resume_read(self.file.readline, size)

    def readlines(self, hint: int) -> list[bytes]:
        def read_lines(size: int) -> bytes:
            return b"".join(self.file.readlines(size) if size > 0 else [self.file.readline()])

        if self.raw.is_stream:
            self._read_stream_lines(hint)
        elif hint > 0:
            self._read_chunk(read_lines, hint - self._byte_count)
        elif self.file is self.raw:
            self._read_chunk(self.raw.read, -1)
        else:  # `read(-1)` invalidates the buffer's cached offset, which later seeks rely on.
            while len(self._read_chunk(self.file.read, BULK_READ_BYTES)) == BULK_READ_BYTES:
                pass
        segments = (b"".join(chunks) for _, chunks in itertools.groupby(self._chunks, bool))
        return [line for segment in segments for line in io.BytesIO(segment).readlines()]

    def _read_stream_lines(self, hint: int) -> None:
        """Read line by line, because a terminal's end of file may end only the current line."""
        while True:
            at_line_start = not self._chunks or self._chunks[-1][-1:] in (b"", b"\n")
            if at_line_start and 0 < hint < self._byte_count:
                return
            if not self._read_chunk(self.file.readline, -1) and at_line_start:
                return

    def read1(self, size: int) -> bytes:
        if self.file is self.raw:
            return self._resume_read(self.raw.read, MAX_INLINE_BYTES if size < 0 else size)
        # Only some Python versions flush in `read1`.
        chunk: bytes = self._read_chunk(self.file.read1, size, flushes=False)
        return chunk

    def readinto(self, view: memoryview) -> int:
        def fill_view(start_index: int) -> bytes | range:
            """Read into `view` at `start_index`, and return the chunk to record for a rollback.

            The chunk is never a slice of `view`. Only a stream needs a copy of the bytes.
            """
            byte_count = self.file.readinto(view[start_index:])
            return (
                bytes(view[start_index : start_index + byte_count])
                if self.raw.is_stream
                else range(byte_count)
            )

        self._read_chunk(fill_view, self._byte_count)
        return self._byte_count

    def peek(self, size: int) -> bytes:
        if self.file is self.raw:
            raise io.UnsupportedOperation("peek() needs a buffered file; got buffering=0")
        self.raw.would_block = False
        data: bytes = self.file.peek(size)
        if self.raw.would_block:
            raise WouldBlock
        return data

    def write(self, data: Any) -> int:
        if self.file is not self.raw:
            self._may_be_dirty = self._may_be_dirty or self.raw.writable()
            written_bytes: int = self.file.write(data)
            return written_bytes
        view = view_bytes(data)
        if not self.raw.writable():
            raise io.UnsupportedOperation("File not open for writing")
        written_bytes = self.raw.write(view[:])
        while written_bytes < len(view):
            written_bytes += self.raw.write(view[written_bytes:])
        return len(view)

    def writelines(self, lines: list[Any]) -> None:
        """Write `lines`. This is not resumable, so it requires `raw.io_allowed`."""
        if self.file is self.raw or not self.raw.writable():
            for line in lines:
                self.write(line)
        else:
            self._may_be_dirty = True
            self.file.writelines(lines)

    def flush(self) -> None:
        self.file.flush()
        self._may_be_dirty = False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self.raw.seekable():
            self._check_can_flush()
        position: int = self.file.seek(offset, whence)
        return position

    def pread(self, size: int, offset: int) -> bytes:
        raw = self.raw
        if self._may_be_dirty:
            self.flush()
        if not raw.io_allowed:
            if min(size, offset) < 0 or not raw.seekable():
                error_code = errno.EINVAL if raw.seekable() else errno.ESPIPE
                raise OSError(error_code, os.strerror(error_code))
            if (data := raw.read_cached(size, offset)) is None:
                raise WouldBlock
            return data
        fd, chunks = raw.get_fd(), []
        # Limit each read, because it allocates the requested size.
        max_read_bytes = max(os.fstat(fd).st_size - offset, MAX_INLINE_BYTES)
        while size and not raw.stop.requested:
            if not (data := system.pread(fd, min(size, max_read_bytes), offset)):
                break
            chunks.append(data)
            size, offset = size - len(data), offset + len(data)
        return b"".join(chunks)

    def pwrite(self, data: Buffer, offset: int) -> int:
        """Write `data` at `offset`. This is not resumable, so it requires `raw.io_allowed`."""
        view, written_bytes = view_bytes(data), 0
        if not self.raw.writable():
            raise io.UnsupportedOperation("File not open for writing")
        self.flush()  # This also discards the read-ahead data.
        while written_bytes < len(view):
            written_bytes += system.pwrite(
                self.raw.get_fd(), view[written_bytes:], offset + written_bytes
            )
        return written_bytes
