"""`tempfile`'s files and directories, as asynchronous context managers."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, Protocol, overload

from .._cpython.fakes import get_replaced_open
from .._pool.cancellation import await_job, run_uninterrupted
from .._pool.defaults import get_pool
from .._pool.executor import Executor
from ._delegate import Delegate
from ._driver import Layers
from ._file import File
from ._open import adopt_file
from ._text import TextOptions

if TYPE_CHECKING:
    from _typeshed import OpenBinaryMode, OpenTextMode


@contextlib.asynccontextmanager
async def _enter_on_worker(
    executor: Executor | None, create: Callable[..., Any], /, *args: Any, **options: Any
) -> AsyncIterator[Any]:
    """Create, enter and exit a synchronous context manager on workers."""
    pool, stack = get_pool(executor, "files"), contextlib.ExitStack()

    def enter_context() -> Any:
        return stack.enter_context(create(*args, **options))

    async def exit_context() -> None:
        with stack:  # in case the executor has been shut down
            await pool.call(stack.close, (), {})

    enter_context.__qualname__ = create.__name__  # the job's name in traces
    job = pool.call(enter_context, (), {})
    value = await await_job(job, undo=lambda _: run_uninterrupted(exit_context()))
    try:
        yield value
    finally:
        await run_uninterrupted(exit_context())


def TemporaryDirectory(
    *args: Any, executor: Executor | None = None, **options: Any
) -> contextlib.AbstractAsyncContextManager[str]:
    """Return an asynchronous context manager that creates a directory and gives its path.

    The directory is removed on exit, even if the task is cancelled.

    Args:
        args: The positional arguments of `tempfile.TemporaryDirectory`.
        executor: The pool to use. None selects the shared file pool.
        options: The keyword arguments of `tempfile.TemporaryDirectory`.

    Raises:
        OSError: The directory cannot be created or removed.
    """
    return _enter_on_worker(executor, tempfile.TemporaryDirectory, *args, **options)


class _FileFactory(Protocol):
    @overload
    def __call__(
        self, mode: OpenBinaryMode = "w+b", *args: Any, **options: Any
    ) -> contextlib.AbstractAsyncContextManager[File[bytes]]: ...
    @overload
    def __call__(
        self, mode: OpenTextMode, *args: Any, **options: Any
    ) -> contextlib.AbstractAsyncContextManager[File[str]]: ...


def _make_file_factory(name: str) -> _FileFactory:
    @contextlib.asynccontextmanager
    async def create_file(
        mode: str = "w+b",
        buffering: int = -1,
        encoding: str | None = None,
        newline: str | None = None,
        *args: Any,
        errors: str | None = None,
        executor: Executor | None = None,
        **options: Any,
    ) -> AsyncIterator[File[Any]]:
        text = TextOptions(encoding, errors, newline)
        create, args = getattr(tempfile, name), (mode, buffering, encoding, newline, *args)
        async with _enter_on_worker(executor, create, *args, errors=errors, **options) as owner:
            if get_replaced_open() is None:
                layers = adopt_file(owner, mode, buffering, text)
            else:
                delegate = Delegate(owner, owner.name, mode)
                layers = Layers(delegate, delegate, None, owner.close)
            async with File(layers, mode, executor) as file:
                yield file

    create_file.__name__ = create_file.__qualname__ = name
    create_file.__doc__ = (
        f"Return an asynchronous context manager that gives a `tempfile.{name}` as a `File`.\n\n"
        "The arguments and errors are the standard function's, and `executor` is the pool to use. "
        "The file is closed on exit, even if the task is cancelled."
    )
    return create_file


TemporaryFile = _make_file_factory("TemporaryFile")
NamedTemporaryFile = _make_file_factory("NamedTemporaryFile")
