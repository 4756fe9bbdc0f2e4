"""The private parts of `threading` and `concurrent.futures`."""

# mypy: disable-error-code="attr-defined, override"

import asyncio
import concurrent.futures
import contextlib
import threading
import types
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, thread
from typing import Any

from .. import _core
from .patches import STANDARD_LOOP, pair_names

# A tool may have replaced `ThreadPoolExecutor` with a subclass.
_STANDARD_EXECUTOR = next(
    cls for cls in ThreadPoolExecutor.__mro__ if cls.__module__ == thread.__name__
)
_SUBMIT_NAMES = (_STANDARD_EXECUTOR, "submit"), (concurrent.futures._base, "Future")
_WRAP_FUTURE_NAMES = (STANDARD_LOOP, "run_in_executor"), (asyncio.futures, "wrap_future")

copy_future_state: Callable[[Future[Any], asyncio.Future[Any]], None] = (
    asyncio.futures._copy_future_state
)

submit_guard = _core.Guard(*_SUBMIT_NAMES)
wrap_future_guard = _core.Guard(*_WRAP_FUTURE_NAMES)
run_in_executor_guard = _core.Guard(*_SUBMIT_NAMES, *_WRAP_FUTURE_NAMES)
thread_pool_guard = _core.Guard(
    (concurrent.futures, "ThreadPoolExecutor"),
    (_STANDARD_EXECUTOR, "__init__"),
    *pair_names(thread, "_worker _WorkItem"),
    (thread._WorkItem, "run"),
)


class _WorkQueue:
    """The part of `ThreadPoolExecutor._work_queue` that `submit` and health checks use."""

    def __init__(self, pool: _core.Pool, reject_if_full: bool) -> None:
        self._pool = pool
        self._reject_if_full = reject_if_full

    def put(self, work_item: Any) -> None:
        function, args, kwargs = work_item.task
        self._pool.call_for_future(work_item.future, function, args, kwargs, self._reject_if_full)

    def qsize(self) -> int:
        return self._pool.get_counts().queued

    def empty(self) -> bool:
        return self.qsize() == 0


class SubmitAdapter(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` whose queue and workers are those of a native pool.

    The standard class's private attributes are computed from the pool, so the standard `submit`
    works on this class, and so does a health check that reads them.
    """

    _shutdown_lock: Any = contextlib.nullcontext()  # The pool has its own mutex.

    def __init__(self, pool: Any, reject_if_full: bool) -> None:
        self._pool = pool
        self._reject_if_full = reject_if_full

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue `fn(*args, **kwargs)` and return its future.

        Cancelling the future removes a call that has not started from the queue.

        Raises:
            ExecutorFull: Every worker is busy and `max_queued` jobs are queued.
            BrokenThreadPool: The initializer has failed.
            RuntimeError: The executor or the interpreter has been shut down.
        """
        if submit_guard.is_unpatched():
            future: Future[T] = Future()
            self._pool.call_for_future(future, fn, args, kwargs, self._reject_if_full)
            return future
        return super().submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Reject new jobs. The workers exit when the queue is empty.

        Args:
            wait: Whether to block until the workers have exited.
            cancel_futures: Whether to cancel the jobs that have not started.
        """
        self._pool.close()
        if cancel_futures:
            self._pool.cancel_queued()
        if wait:
            self._pool.join()

    def __del__(self) -> None:
        # A rejecting adapter owns a non-rejecting adapter, which a `map` iterator may still use.
        if not getattr(self, "_reject_if_full", True):
            self._pool.close()

    @property
    def _max_workers(self) -> int:
        return int(self._pool.get_counts().max_workers)

    @_max_workers.setter
    def _max_workers(self, max_workers: int) -> None:
        self._pool.resize(max_workers)

    @property
    def _work_queue(self) -> _WorkQueue:
        return _WorkQueue(self._pool, self._reject_if_full)

    @property
    def _threads(self) -> set[threading.Thread]:
        threads = self._pool.worker_threads.copy().values()
        return {thread for thread in threads if thread.is_alive() or self._shutdown}

    @property
    def _idle_semaphore(self) -> threading.Semaphore:
        counts = self._pool.get_counts()
        return threading.Semaphore(counts.workers - counts.busy)

    @property
    def _thread_name_prefix(self) -> str:
        return str(self._pool.name)

    @property
    def _broken(self) -> Any:
        return self._pool.broken

    @property
    def _shutdown(self) -> bool:
        return self._pool.is_closed() and not self._broken

    def _resolve_work_item_task(self, *call_arguments: Any) -> Any:
        return call_arguments

    def _adjust_thread_count(self) -> None:
        """Do nothing: the pool starts its workers on demand."""


def call_before_threads_are_joined(function: Callable[[], None]) -> None:
    """Register `function` to run at exit, earlier than `atexit`. Raise RuntimeError if exiting."""
    threading._register_atexit(function)


def has_green_threads() -> bool:
    """Return whether a tool such as gevent runs every `Thread` as a coroutine on one OS thread."""
    return not isinstance(threading.get_ident, types.BuiltinFunctionType)
