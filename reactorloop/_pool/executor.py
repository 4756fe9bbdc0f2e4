"""`Executor`: the native pool as a `concurrent.futures.ThreadPoolExecutor`."""

import concurrent.futures
import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._cpython.threads import SubmitAdapter, run_in_executor_guard
from .pool import Pool
from .sizes import get_default_worker_count, validate_max_workers

_executor_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, slots=True)
class ExecutorStatistics:
    """The result of `Executor.statistics`: an executor's state at one instant.

    Attributes:
        max_workers: The limit on `workers`.
        workers: The number of worker threads that exist.
        busy: The number of workers that are running a job.
        queued: The number of jobs that have not started, within `max_queued`.
        waiting: The number of jobs that have not started, beyond `max_queued`.
        completed: The number of jobs that have finished with a result or an exception.
        queued_time: The seconds that jobs waited before starting, summed over jobs.
        running_time: The seconds that jobs ran, summed over jobs.
    """

    max_workers: int
    workers: int
    busy: int
    queued: int
    waiting: int
    completed: int
    queued_time: float
    running_time: float


def get_pool_statistics(pool: Pool) -> ExecutorStatistics:
    """Return the counts of `pool`, with the jobs beyond `max_queued` reported as `waiting`."""
    counts = pool.get_counts()
    queued = counts.queued
    if pool.max_queued is not None:
        available_workers = max(counts.max_workers - counts.busy, 0)
        queued = min(queued, pool.max_queued + available_workers)
    return ExecutorStatistics(
        max_workers=counts.max_workers,
        workers=counts.workers,
        busy=counts.busy,
        queued=queued,
        waiting=counts.queued - queued,
        completed=counts.completed,
        queued_time=counts.queued_time,
        running_time=counts.running_time,
    )


class Executor(SubmitAdapter):
    """A `ThreadPoolExecutor` that also runs native hashing and file jobs.

    Workers start on demand. Leaving a `with` block calls `shutdown()`.

    Args:
        max_workers: From 1 to 1024. None selects the standard library's default.
        thread_name_prefix: The prefix of the worker threads' names.
        initializer: Called on each worker before its first job. If it raises, queued and
            later jobs fail with `BrokenThreadPool`.
        initargs: The arguments of `initializer`.
        max_queued: The queue length at which `submit` raises `ExecutorFull`. None is no limit.

    Raises:
        ValueError: `max_workers` or `max_queued` is out of range.
        TypeError: `initializer` is not callable.
    """

    __module__ = "reactorloop"
    _pool: Pool

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_queued: int | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = get_default_worker_count()
        max_workers = validate_max_workers(max_workers)
        if max_queued is not None and not 0 <= operator.index(max_queued) <= sys.maxsize:
            raise ValueError(
                f"max_queued must be None or between 0 and {sys.maxsize}, got {max_queued!r}"
            )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        name = thread_name_prefix or f"Executor-{next(_executor_numbers)}"
        pool = Pool(name, max_workers, max_queued)
        pool.inherits_thread_options = True
        if initializer is not None:
            pool.initializer = lambda: initializer(*initargs)
        super().__init__(pool, reject_if_full=max_queued is not None)
        # `map` and `run_in_executor` queue their calls beyond `max_queued` through this adapter.
        self._unbounded = None if max_queued is None else SubmitAdapter(pool, reject_if_full=False)

    def _get_submit_target(self) -> Pool | concurrent.futures.Executor:
        """Return what `run_in_executor` submits to: the pool, unless `submit` is patched."""
        if getattr(self.submit, "__func__", None) is not _unpatched_submit:
            return self
        if run_in_executor_guard.is_unpatched():
            return self._pool
        return self._unbounded or self

    def map[T](
        self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[T]:
        """Call `fn` on the items of `iterables`, and return an iterator over the results in order.

        This behaves as `concurrent.futures.Executor.map` does, with the same errors. Calls beyond
        `max_queued` are queued, and do not raise `ExecutorFull`.

        Args:
            fn: The function, which takes one argument from each iterable.
            iterables: The sources of the arguments.
            options: The standard method's `timeout`, `chunksize` and `buffersize`.
        """
        if self._unbounded is None:
            return super().map(fn, *iterables, **options)
        return self._unbounded.map(fn, *iterables, **options)

    async def run[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `fn(*args, **kwargs)`, called on a worker in a copy of the caller's context.

        Cancelling removes a queued call. A running call continues, and its result is discarded.
        Calls beyond `max_queued` are queued, and do not raise `ExecutorFull`.

        Raises:
            BrokenThreadPool: The initializer has failed.
            RuntimeError: The executor or the interpreter has been shut down.
        """
        return await self._pool.call(fn, args, kwargs)

    def resize(self, max_workers: int) -> None:
        """Set `max_workers`. Workers above the new limit exit after their current job.

        Raises:
            ValueError: `max_workers` is not between 1 and 1024.
        """
        self._pool.resize(validate_max_workers(max_workers))

    def statistics(self) -> ExecutorStatistics:
        """Return the current worker and job counts. This method is thread-safe."""
        return get_pool_statistics(self._pool)


_unpatched_submit = Executor.submit
