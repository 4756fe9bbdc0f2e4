"""An open file, with the built-in's methods as coroutines."""

# The mode decides whether `_top_layer` is binary or text, which no annotation can relate to AnyStr.
# mypy: disable-error-code="no-any-return"

import contextlib
import io
import operator
import os
from collections.abc import Buffer, Iterable
from typing import Any, NoReturn, Self, overload

from .._cpython.loop import get_running_loop_or_none
from .._pool.executor import Executor
from .._pool.serial import LoopConflictError
from ._binary import view_bytes
from ._driver import Driver, Layers
from ._raw import WouldBlock
from ._system import system


def _normalize_size(size: int | None) -> int:
    return -1 if size is None else operator.index(size)


def _get_writable_view(buffer: Buffer) -> memoryview:
    if memoryview(buffer).readonly:
        raise TypeError(
            f"readinto() argument must be read-write bytes-like object, not {type(buffer).__name__}"
        )
    return view_bytes(buffer)


class File[AnyStr: (bytes, str)]:
    """The result of `fs.open`. It supports `async with`, and `async for` over its lines.

    Methods have the arguments, results and errors of the built-in file's: `OSError` if the I/O
    fails, `ValueError` if the file is closed, and `io.UnsupportedOperation` if the mode does not
    allow the call. Sizes are characters in text mode, and bytes in binary mode.

    Concurrent calls run one at a time, in the order in which they start. A call raises
    `RuntimeError` while a call from another event loop is unfinished.

    A cancelled read consumes nothing. A cancelled write is accepted whole or not at all.

    Attributes:
        name: The path or descriptor that was opened.
        mode: The mode, as the built-in file reports it.
    """

    __module__ = "reactorloop.fs"

    def __init__(self, layers: Layers, mode: str, executor: Executor | None) -> None:
        self._raw = layers.raw
        self._top_layer = layers.top
        self._lines = self._top_layer.lines
        self._driver = Driver(layers, executor)
        self._lock = self._driver.lock
        self.name: Any = self._raw.name
        self.mode = self._raw.mode if "b" in mode else mode

    def __repr__(self) -> str:
        return f"<reactorloop.fs.File name={self.name!r} mode={self.mode!r}>"

    def __getstate__(self) -> NoReturn:
        raise TypeError("cannot pickle 'File' instances")

    def _get_binary_method(self, name: str) -> Any:
        if "b" not in self.mode:
            raise io.UnsupportedOperation(f"{name}() needs a binary file; got mode={self.mode!r}")
        return getattr(self._top_layer, "read" if name == "readall" else name)

    @property
    def closed(self) -> bool:
        """Whether the file is closed."""
        return self._raw.closed

    @property
    def encoding(self) -> str:
        """The name of the codec. Text mode only."""
        return self._top_layer.encoding

    @property
    def errors(self) -> str | None:
        """The name of the codec's error handler. Text mode only."""
        return self._top_layer.errors

    @property
    def newlines(self) -> str | tuple[str, ...] | None:
        """The line endings that have been read so far, or None. Text mode only."""
        return self._top_layer.newlines

    @property
    def line_buffering(self) -> bool:
        """Whether a write that contains a newline flushes the file."""
        return getattr(self._top_layer, "line_buffering", False)

    def fileno(self) -> int:
        """Return the file's descriptor."""
        return self._raw.get_fd()

    def isatty(self) -> bool:
        """Return whether the file is a terminal."""
        return self._raw.is_terminal()

    def readable(self) -> bool:
        """Return whether the file is open for reading."""
        return self._raw.readable()

    def writable(self) -> bool:
        """Return whether the file is open for writing."""
        return self._raw.writable()

    def seekable(self) -> bool:
        """Return whether the file supports `seek`, `tell` and `truncate`."""
        return self._raw.seekable()

    def _try_read(self, size: int | None, iterating: bool = False) -> AnyStr | None:
        """Read `size` items, a line if negative, or all items if None, if that needs no `await`."""
        lock = self._lock
        with lock.mutex:
            if lock.fast_calls_left:
                lock.fast_calls_left -= 1
                if data := self._top_layer.try_read(size):
                    if iterating:  # Count in advance the lines that `__anext__` will pop.
                        lock.fast_calls_left = max(lock.fast_calls_left - len(self._lines or ()), 0)
                    return data
                lock.suspend_fast_call()
        return None

    async def read(self, size: int | None = -1) -> AnyStr:
        """Return the next `size` bytes or characters, or fewer at end of file. -1 reads all.

        An unbuffered file returns the data of one system call, which may be less than `size`.
        """
        size = _normalize_size(size)
        data = self._try_read(max(size, 0) or None) if size > 0 or size == -1 else None
        return data or await self._driver.run_read(self._top_layer.read, size)

    async def readline(self, size: int | None = -1) -> AnyStr:
        """Return the next line, which is empty at end of file. `size` limits its length."""
        size = _normalize_size(size)
        line = self._try_read(size) if size < 0 else None
        return line or await self._driver.run_read(self._top_layer.readline, size)

    async def readlines(self, hint: int | None = -1) -> list[AnyStr]:
        """Return the remaining lines. A positive `hint` stops after about that total size."""
        return await self._driver.run_read(self._top_layer.readlines, _normalize_size(hint))

    def __aiter__(self) -> Self:
        self.readable()  # raises if the file is closed
        return self

    async def __anext__(self) -> AnyStr:
        # Taking the mutex here would double the time per line.
        if self._lines is not None and self._lock.fast_calls_left:
            try:
                return self._lines.popleft()
            except IndexError:  # No split lines are left.
                pass
        line = self._try_read(-1, iterating=True)
        if line := line or await self._driver.run_read(self._top_layer.readline, -1):
            return line
        raise StopAsyncIteration

    async def readall(self: File[bytes]) -> bytes:
        """Return all the remaining bytes. Binary mode only."""
        return await self._driver.run_read(self._get_binary_method("readall"), -1)

    async def read1(self: File[bytes], size: int = -1) -> bytes:
        """Return up to `size` buffered bytes, or else those of one read. Binary mode only."""
        return await self._driver.run_read(self._get_binary_method("read1"), _normalize_size(size))

    async def peek(self: File[bytes], size: int = 0) -> bytes:
        """Return upcoming bytes without consuming them. Buffered binary mode only.

        The result may be shorter or longer than `size`.
        """
        return await self._driver.run_read(self._get_binary_method("peek"), size)

    async def readinto(self: File[bytes], buffer: Buffer) -> int:
        """Fill the writable `buffer`, and return the number of bytes read. Binary mode only."""
        return await self._driver.run_read(
            self._get_binary_method("readinto"), _get_writable_view(buffer)
        )

    async def readinto1(self: File[bytes], buffer: Buffer) -> int:
        """Read into `buffer` as `read1` reads, and return the byte count. Binary mode only."""
        view = _get_writable_view(buffer)
        data = await self.read1(len(view))
        view[: len(data)] = data
        return len(data)

    async def pread(self: File[bytes], size: int, offset: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at end of file. Binary mode only.

        The position does not change.
        """
        size, offset = operator.index(size), operator.index(offset)
        return await self._driver.run_read(self._get_binary_method("pread"), size, offset)

    @overload
    async def write(self: File[str], data: str) -> int: ...
    @overload
    async def write(self: File[bytes], data: Buffer) -> int: ...
    async def write(self, data: Any) -> int:
        """Write all of `data`, even on an unbuffered file, and return its size.

        A failure to write buffered data is raised by this call or a later call, such as `close`.
        """
        lock, count = self._lock, None
        with lock.mutex:
            if lock.fast_calls_left:
                lock.fast_calls_left -= 1
                try:
                    count = self._top_layer.write(data)
                except WouldBlock:
                    pass
                except BaseException as error:
                    self._driver.record_failure(error)
                    raise
        if count is None:
            return await self._driver.run_change(self._top_layer.write, data)
        if self._top_layer.backlog:
            with contextlib.suppress(LoopConflictError):  # The other loop's call sends the data.
                await self._driver.run_change(self._top_layer.backlog.run_pending)
        return count

    @overload
    async def writelines(self: File[str], lines: Iterable[str]) -> None: ...
    @overload
    async def writelines(self: File[bytes], lines: Iterable[Buffer]) -> None: ...
    async def writelines(self, lines: Iterable[Any]) -> None:
        """Write each item of `lines`. Cancelling may leave the later items unwritten."""
        await self._driver.write_lines(lines)

    async def pwrite(self: File[bytes], data: Buffer, offset: int) -> int:
        """Write all of `data` at `offset`, and return its size. Binary mode only.

        The position does not change.
        """
        pwrite = self._get_binary_method("pwrite")
        return await self._driver.run_change(pwrite, data, offset, resumable=False)

    async def truncate(self, size: int | None = None) -> int:
        """Resize the file to `size` bytes, or to the position if None. Return the new size."""
        return await self._driver.run_change(self._top_layer.truncate, size, resumable=False)

    async def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to `offset` and return the new position.

        `whence` is `os.SEEK_SET`, `os.SEEK_CUR` or `os.SEEK_END`.
        """
        return await self._driver.run_change(self._top_layer.seek, offset, whence)

    async def tell(self) -> int:
        """Return the position. Unlike the built-in's, this works during iteration."""
        return await self._driver.run_change(self._top_layer.tell)

    async def flush(self) -> None:
        """Write the buffered data to the kernel."""
        await self._driver.run_change(self._top_layer.flush)

    async def fsync(self) -> None:
        """Flush, and wait until the file is on its storage device."""

        def fsync() -> None:
            self._top_layer.flush()
            system.sync_file(self._raw.get_fd())

        await self._driver.run_change(fsync, resumable=False)

    async def close(self) -> None:
        """Flush and close the file, even if cancelled. A second call does nothing.

        An atomic file either replaces its target, or raises and leaves the target unchanged.
        """
        await self._driver.close(clean=True)

    async def __aenter__(self) -> Self:
        self.readable()  # raises if the file is closed
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is GeneratorExit and get_running_loop_or_none() is None:
            return  # A destroyed coroutine cannot await, so the finalizer closes the file.
        await self._driver.close(clean=error_type is None)
