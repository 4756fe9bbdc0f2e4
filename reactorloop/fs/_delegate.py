"""A proxy for the file object of a patched `open`. The proxy replaces all of a file's layers."""

from collections.abc import Callable
from typing import Any

from ._raw import MAX_INLINE_BYTES, WouldBlock

_READ_METHODS = {"read", "read1", "readinto", "readline", "readlines"}
_IO_METHODS = _READ_METHODS | {"flush", "peek", "seek", "tell", "truncate", "write", "writelines"}


class Delegate:
    """Forwards each I/O method to `file` on a worker, because any of them may block."""

    backlog = lines = unsent = None
    closed = io_allowed = is_local = is_nonblocking = is_stream = False
    budget_bytes = MAX_INLINE_BYTES
    _read_start_position: Any = None

    def __init__(self, file: Any, name: Any, mode: str) -> None:
        self._file, self.name, self.mode = file, name, mode
        self.get_fd, self.is_terminal = lambda: file.fileno(), lambda: file.isatty()

    def __getattr__(self, name: str) -> Any:
        def call_method(*args: object) -> Any:
            if not self.io_allowed:
                raise WouldBlock
            if name in _READ_METHODS and hasattr(self._file, "seekable") and self.seekable():
                self._read_start_position = self._file.tell()
            return getattr(self._file, name)(*args)

        call_method.__name__ = name
        return call_method if name in _IO_METHODS else getattr(self._file, name)

    def try_read(self, size: int | None) -> None:
        return None

    def commit(self) -> None:
        self._read_start_position = None

    def rollback(self) -> None:
        if self._read_start_position is not None:
            self.seek(self._read_start_position)
        self.commit()

    def _call_at_offset(self, method: Callable[[Any], Any], argument: Any, offset: int) -> Any:
        position = self.tell()
        self.seek(offset)
        try:
            return method(argument)
        finally:
            self.seek(position)

    def pread(self, size: int, offset: int) -> Any:
        return self._call_at_offset(self._file.read, size, offset)

    def pwrite(self, data: Any, offset: int) -> Any:
        return self._call_at_offset(self._file.write, data, offset)

    def close(self) -> None:
        self.closed = True  # `Layers.close_owner` closes the file.
