"""Turning a function of `os`, `shutil` or `glob` into a coroutine function that uses a worker."""

from collections.abc import Callable
from os import PathLike
from typing import Any, Protocol, cast, overload

from .._pool.cancellation import await_job
from .._pool.defaults import get_pool
from .._pool.executor import Executor

type AnyPath = str | bytes | PathLike[str] | PathLike[bytes]


class PathFunction[**P, T](Protocol):
    @overload
    async def __call__(self, *args: P.args, **options: P.kwargs) -> T: ...
    @overload
    async def __call__(self, *args: Any, executor: Executor | None, **options: Any) -> T: ...


def offload_function[**P, T](
    name: str, get_function: Callable[[], Callable[P, T]], read_only: bool = False
) -> PathFunction[P, T]:
    """Wrap the function `name`. Each call uses `get_function`, so that a test's fake is found."""

    async def call_function(*args: Any, executor: Executor | None = None, **options: Any) -> T:
        job = get_pool(executor, "files").call(get_function(), args, options)
        return await (job if read_only else await_job(job))

    call_function.__name__ = call_function.__qualname__ = name.rpartition(".")[2]
    call_function.__doc__ = (
        f"Run `{name}` on a worker of `executor`, with the same arguments, result and errors.\n\n"
        f"Cancelling dequeues the job, or else {'abandons' if read_only else 'waits for'} it."
    )
    return cast(PathFunction[P, T], call_function)
