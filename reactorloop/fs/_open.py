"""Opening a file as the built-in `open` would."""

import asyncio
import contextlib
import io
import operator
import os
import stat
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, NoReturn, overload

from .. import _core
from .._cpython.fakes import get_replaced_open, is_replaced
from .._pool.cancellation import await_job
from .._pool.defaults import get_pool
from .._pool.executor import Executor
from .._pool.fairness import should_yield
from ._atomic import Replacement
from ._binary import BinaryLayer
from ._delegate import Delegate
from ._driver import Driver, Layers
from ._file import File
from ._offload import AnyPath
from ._raw import RawFile, WouldBlock
from ._system import WINDOWS
from ._text import TextLayer, TextOptions

if TYPE_CHECKING:
    from _typeshed import OpenBinaryMode, OpenTextMode

_RETRY_SECONDS = 0.005


class Opening[AnyStr: (bytes, str)](Coroutine[Any, Any, File[AnyStr]]):
    """The result of `fs.open`: a coroutine that is also an asynchronous context manager."""

    __slots__ = ("_coroutine", "_file")

    def __init__(self, coroutine: Coroutine[Any, Any, File[AnyStr]]) -> None:
        self._coroutine: Coroutine[Any, Any, File[AnyStr]] = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, File[AnyStr]]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> File[AnyStr]:
        self._file: File[AnyStr] = await self._coroutine
        return self._file

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self._file.__aexit__(error_type)


class _ArgumentsChecked(Exception):
    """Aborts the built-in `open` after its argument checks, and carries the file name."""


def _abort_open(name: Any, flags: int) -> NoReturn:
    raise _ArgumentsChecked(name)


def _get_buffered_class(mode: str) -> Any:
    if "+" in mode:
        return io.BufferedRandom
    return io.BufferedReader if "r" in mode else io.BufferedWriter


def _check_arguments(file: Any, mode: str, buffering: int, text: TextOptions, closefd: bool) -> Any:
    """Raise the built-in's error for any bad argument, and return the file name."""
    is_descriptor = hasattr(type(file), "__index__")
    if mode in ("r", "rb") and buffering == -1 and closefd is True and text == (None, None, None):
        return file if is_descriptor else os.fspath(file)
    try:
        path, closefd = ("", True) if is_descriptor else (file, closefd)
        io.open(path, mode, buffering, *text, closefd, _abort_open)  # noqa: SIM115, UP020
    except _ArgumentsChecked as checked:
        (name,) = checked.args
    if "b" not in mode:
        if buffering == 0:
            raise ValueError("can't have unbuffered text I/O")
        # The built-in rejects a bad encoding or newline only after truncating the file.
        if "r" not in mode:
            io.TextIOWrapper(_get_buffered_class(mode)(io.BytesIO(), 1), *text)
    return file if is_descriptor else name


def _open_cached(name: Any, flags: int) -> int:
    if (fd := _core.open_cached(name)) is None:
        raise WouldBlock
    return fd


def _open_nonblocking(name: Any, flags: int) -> int:
    """Open `name` without waiting for a FIFO's reader or a lease, which could not be cancelled."""
    if (fd := _core.open_nonblocking(name, flags)) is None:
        raise WouldBlock
    return fd


def _build_top_layer(
    raw: RawFile, mode: str, buffering: int, text: TextOptions
) -> BinaryLayer | TextLayer:
    if buffering == 0:
        return BinaryLayer(raw, raw)
    size = max(min(getattr(raw, "_blksize", 0), 8 * 1024 * 1024), io.DEFAULT_BUFFER_SIZE)
    size = buffering if buffering > 1 else size
    binary = BinaryLayer(raw, _get_buffered_class(mode)(raw, size))
    if "b" in mode:
        return binary
    line_buffering = buffering == 1 or (buffering < 0 and raw.is_stream and raw.is_terminal())
    return TextLayer(binary, text, line_buffering, size)


def adopt_file(file: Any, mode: str, buffering: int, text: TextOptions) -> Layers:
    """Return layers over the descriptor of `file`, a standard file object that they will close."""
    raw = RawFile(file.fileno(), mode, False, None, local=False)
    raw.name = file.name
    return Layers(raw, _build_top_layer(raw, mode, buffering, text), None, file.close)


def _open_with_fake(
    fake_open: Callable[..., Any], name: Any, mode: str, text: TextOptions, **options: Any
) -> Layers:
    """Call a replaced `open` with the arguments that are not defaults."""
    buffering, defaults = options["buffering"], {"buffering": -1, "closefd": True}
    options = {k: v for k, v in (options | text._asdict()).items() if v != defaults.get(k)}
    with contextlib.suppress(OSError):  # The built-in would wait for a FIFO's peer.
        if not (WINDOWS or is_replaced(os.stat)) and stat.S_ISFIFO(os.stat(name).st_mode):
            options.setdefault("opener", _open_nonblocking)
    with contextlib.ExitStack() as stack:
        # `enter_context` passes an extra argument to `mock_open`'s `__exit__` before Python 3.14.7.
        file = (manager := fake_open(name, mode, **options)).__enter__()
        stack.callback(manager.__exit__, None, None, None)
        binary = getattr(file, "buffer", file)
        # A wrapper of `open` can return a real stream, whose calls must remain cancellable.
        if type(getattr(binary, "raw", binary)) is io.FileIO and not file.seekable():
            layers = adopt_file(file, mode, buffering, text)
        else:
            layers = Layers(delegate := Delegate(file, name, mode), delegate)
        return layers._replace(close_owner=stack.pop_all().close)


async def _open_file(arguments: tuple[Any, ...], atomic: bool, executor: Executor | None) -> Any:
    file, mode, buffering, text, closefd, opener = arguments
    pool, fake_open = get_pool(executor, "files"), get_replaced_open()
    name = file if fake_open else _check_arguments(file, mode, buffering, text, closefd)
    buffering = operator.index(buffering)
    by_path = opener is None and isinstance(name, str | bytes | os.PathLike)
    if atomic and not (by_path and "w" in mode):
        message = "atomic=True needs a path, a mode with 'w', and no opener"
        raise ValueError(f"{message}; got {file=}, {mode=}, {opener=}")
    native = by_path and not (WINDOWS or fake_open)
    # The caller's descriptor may have O_DIRECT, with which even RWF_NOWAIT waits for the disk.
    inline = native and executor is None
    replacement = Replacement() if atomic else None

    def build_layers(opener: Callable[[Any, int], int] | None) -> Layers | None:
        raw = None
        try:
            if fake_open:
                options = {"buffering": buffering, "closefd": closefd, "opener": opener}
                layers = _open_with_fake(fake_open, name, mode, text, **options)
                return layers._replace(replacement=replacement)
            raw = RawFile(name, mode, closefd, opener, local=opener is _open_cached)
            if inline and not (raw.is_local or raw.is_stream):
                raw.is_local = _core.is_local(raw.get_fd())
            return Layers(raw, _build_top_layer(raw, mode, buffering, text), replacement)
        except WouldBlock:
            return None
        except BaseException:
            if replacement is not None:
                replacement.discard()
            if raw is not None:
                raw.close()
            raise

    async def close_layers(layers: Layers | None) -> None:
        if layers is not None:
            await Driver(layers, executor).close(clean=False)

    build_layers.__qualname__ = "open"  # the job's name in traces
    if inline and "r" in mode and "+" not in mode:
        if should_yield():
            await asyncio.sleep(0)
        if layers := build_layers(_open_cached):
            return File(layers, mode, executor)
    if replacement is not None:
        opener = replacement.open
    elif native:
        opener = _open_nonblocking
    while not (
        layers := await await_job(pool.call(build_layers, (opener,), {}), undo=close_layers)
    ):
        await asyncio.sleep(_RETRY_SECONDS)
    return File(layers, mode, executor)


@overload
def open(
    file: AnyPath | int,
    mode: OpenTextMode = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
    *,
    atomic: bool = False,
    executor: Executor | None = None,
) -> Opening[str]: ...
@overload
def open(
    file: AnyPath | int,
    mode: OpenBinaryMode,
    buffering: int = -1,
    encoding: None = None,
    errors: None = None,
    newline: None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
    *,
    atomic: bool = False,
    executor: Executor | None = None,
) -> Opening[bytes]: ...
@overload
def open(file: AnyPath | int, mode: str, *args: Any, **options: Any) -> Opening[Any]: ...
def open(
    file: AnyPath | int,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
    *,
    atomic: bool = False,
    executor: Executor | None = None,
) -> Opening[Any]:
    """Open a file as the built-in does. `await` or `async with` on the result gives a `File`.

    Cancelling leaves no descriptor open.

    Args:
        file: A path or a descriptor.
        mode: The built-in's mode string. It selects a `File[str]` or, with "b", a `File[bytes]`.
        buffering: The buffer size in bytes. 0 is unbuffered, 1 is line buffered, and -1 selects
            the default.
        encoding: A codec name. None selects the default of `open`.
        errors: The codec's error handler. None selects "strict".
        newline: The translation of line endings, as for `open`.
        closefd: Whether closing the file also closes a descriptor that was passed as `file`.
        opener: Called on a worker with the path and flags, to return a descriptor.
        atomic: Whether to write to a temporary file. It replaces `file` on `close()`, or when
            `async with` ends without an exception, if no write has failed or been cancelled.
        executor: The pool to use. None selects the shared file pool.

    Raises:
        LookupError: `encoding` is unknown.
        OSError: The file cannot be opened.
        ValueError: The built-in rejects the arguments, or `atomic` is used with a descriptor, an
            `opener`, or a mode without "w".
    """
    text = TextOptions(encoding, errors, newline)
    return Opening(_open_file((file, mode, buffering, text, closefd, opener), atomic, executor))
