"""The Python part of a pool: starting its threads, interpreter exit and fork.

The queue and the workers' main loop are in C, and `src/pool/pool.h` describes them. The C code
calls the private methods of `Pool` to start a thread, create a future or raise an error.
"""

import asyncio
import concurrent.futures.thread
import contextvars
import functools
import itertools
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from .. import _core
from .._cpython.system import register_at_fork
from .._cpython.threads import call_before_threads_are_joined, has_green_threads

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
# Guards `_pools` and every `worker_threads`. It is reentrant because a finalizer may submit a job.
_lock = threading.RLock()
_exiting = False

# Each of these is called, on any thread, with each pool that is garbage collected.
finalizer_callbacks: list[Callable[[Pool], None]] = []


class ExecutorFull(RuntimeError, queue.Full):
    """Raised by `Executor.submit` when every worker is busy and `max_queued` jobs are queued."""

    __module__ = "reactorloop"


class JobFuture[T](asyncio.Future[T]):
    """Cancels its job immediately. A done callback would run an iteration later, maybe too late."""

    __slots__ = ("job",)
    job: _core.Job

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.job.cancel()
        return super().cancel(msg)


def get_job_name(function: object) -> str:
    """Return the name under which dumps and traces show a job that calls `function`."""
    if isinstance(function, functools.partial) and function.args:  # noqa: SIM102
        # asyncio.to_thread() submits partial(context.run, function).
        if isinstance(getattr(function.func, "__self__", None), contextvars.Context):
            function = function.args[0]
    return _core.get_callable_name(function)


class Pool(_core.Pool):
    """Workers refer to the pool and not to its `Executor`, whose finalizer closes the pool."""

    _create_job_future = JobFuture
    _get_job_name = staticmethod(get_job_name)
    daemon = False  # If true, the interpreter exits without waiting for this pool's jobs.
    # Whether a worker inherits its daemon flag and context from the thread that starts it, as a
    # standard worker does. If not, the worker gets `daemon` and an empty context.
    inherits_thread_options = False
    may_spin = True  # Whether an idle worker may spin before it sleeps.
    initializer: Callable[[], object] | None = None
    broken: str | Literal[False] = False  # The error message, once `initializer` has failed.
    name: str
    max_queued: int | None
    worker_threads: dict[str, threading.Thread]

    def __new__(
        cls,
        name: str,
        max_workers: int,
        max_queued: int | None = None,
        idle_timeout_seconds: int = -1,
    ) -> Pool:
        limit = -1 if max_queued is None else max_queued
        cores = _core.usable_cores() if cls.may_spin else 1
        pool = super().__new__(cls, max_workers, limit, cores, idle_timeout_seconds)
        pool.name = name
        pool.max_queued = max_queued
        pool.worker_threads = {}
        with _lock:
            _pools.add(pool)
            if _exiting and not pool.daemon:
                pool.abandon()
        return pool

    def __del__(self, listeners: list[Callable[[Pool], None]] = finalizer_callbacks) -> None:
        if hasattr(self, "name"):  # The attribute is missing if __new__ failed.
            for listener in listeners:
                listener(self)

    def join(self) -> None:
        """Wait for the workers of a closed pool, and therefore for every job that it accepted."""
        while True:
            with _lock:
                # Read this first: a starting worker may be running by the next line.
                is_starting = self.has_starting_worker()
                threads = [thread for thread in self.worker_threads.values() if thread.is_alive()]
            if not threads and not is_starting:
                return
            if not threads:
                # The reserved worker may be this thread's to start, so waiting could deadlock. If
                # two threads are started for one reservation, the second exits immediately.
                self._start_worker()
            for thread in threads:
                thread.join()

    def _start_worker(self) -> None:
        with _lock:
            for index in itertools.count():
                name = f"{self.name}_{index}"
                if name not in self.worker_threads or not self.worker_threads[name].is_alive():
                    break
            # A green thread that waited in C would block every other green thread.
            may_wait = not has_green_threads()
            args = (name, may_wait, None if self.initializer is None else self._run_initializer)
            options: dict[str, Any] = {}
            if not self.inherits_thread_options:
                options = {"daemon": self.daemon, "context": contextvars.Context()}
            thread = threading.Thread(target=self.run_worker, args=args, name=name, **options)
            # Store the thread first: it may run even if start() is interrupted.
            self.worker_threads[name] = thread
            thread.start()

    def _run_initializer(self) -> None:
        assert self.initializer is not None
        try:
            self.initializer()
        except BaseException:
            logger = logging.getLogger("concurrent.futures")
            logger.critical("Exception in initializer:", exc_info=True)
            self.broken = "A thread initializer failed, the thread pool is not usable anymore"
            self.close()
            self.reject_queued()

    def _free_deferred_objects(self) -> None:
        """Do nothing. On free-threaded builds, running any Python code frees a worker's garbage."""

    def _raise_rejection(self, closed: bool) -> NoReturn:
        if self.broken:
            raise concurrent.futures.thread.BrokenThreadPool(self.broken)
        if not closed:
            raise ExecutorFull(f"the executor's queue is full (max_queued={self.max_queued})")
        reason = "interpreter shutdown" if _exiting else "shutdown"
        raise RuntimeError(f"cannot schedule new futures after {reason}")

    @staticmethod
    def _fail_future(future: asyncio.Future[Any], error: BaseException) -> None:
        """Set `error` on `future`, converted as `asyncio.wrap_future` would convert it."""
        if type(error) is concurrent.futures.CancelledError:
            error = asyncio.CancelledError(*error.args).with_traceback(error.__traceback__)
        elif type(error) is concurrent.futures.InvalidStateError:
            error = asyncio.InvalidStateError(*error.args).with_traceback(error.__traceback__)
        future.set_exception(error)


def list_pools() -> list[Pool]:
    """Return every pool that has not been garbage collected, closed pools included."""
    with _lock:
        return list(_pools)


def _stop_pools_at_exit() -> None:
    global _exiting
    with _lock:
        _exiting = True
        pools = [pool for pool in _pools if not pool.daemon]
    for pool in pools:
        pool.abandon()
    for pool in pools:
        pool.join()


def _reset_pools_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for pool in _pools:
        pool.reset_after_fork()
        pool.worker_threads.clear()


register_at_fork(after_in_child=_reset_pools_after_fork)
try:
    call_before_threads_are_joined(_stop_pools_at_exit)
except RuntimeError:  # This module was first imported during interpreter shutdown.
    _exiting = True
