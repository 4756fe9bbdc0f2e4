"""The `anyio` option: run `anyio.to_thread.run_sync` on a native pool.

The patch replaces one method of anyio's asyncio back end. The capacity limiter and cancel scopes
are still anyio's. Each call saves three loop iterations, two futures and up to two cancel scopes.
"""

import asyncio
import functools
import importlib.metadata
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._cpython.system import register_at_fork
from .._pool.pool import JobFuture, Pool, get_job_name
from .._pool.sizes import MAX_WORKERS
from .method_patch import MethodPatch

SUPPORTED_RELEASE = "4.17"
_IDLE_TIMEOUT_SECONDS = 10

# A job returns (value, exception), because the pool would translate some raised exceptions.
type _Outcome = tuple[Any, BaseException | None]


class _UninterruptibleFuture(JobFuture[_Outcome]):
    """A task that is cancelled while it awaits this future gets `CancelledError` after the job."""

    __slots__ = ()

    def cancel(self, msg: Any = None) -> bool:
        cancelled_by_pool = self.job.get_status().future is None
        return cancelled_by_pool and super().cancel(msg)


class _AnyioPool(Pool):
    daemon = True  # anyio's own workers are daemon threads.
    _create_job_future = _UninterruptibleFuture  # type: ignore[assignment]

    @staticmethod
    def _get_job_name(call: Any) -> str:
        function = call and call.args[0]
        name = get_job_name(function)
        if name == "_run_sync_endpoint":  # FastAPI passes each endpoint to this wrapper.
            return get_job_name(getattr(function, "keywords", {}).get("function", function))
        return name


def _create_run_sync(backend: Any) -> Any:
    """Return the replacement for `AsyncIOBackend.run_sync_in_worker_thread`."""
    from anyio import WouldBlock
    from anyio.lowlevel import EventLoopToken

    # The pool is never closed, since calls may be in flight when the patch is undone.
    pool = _AnyioPool("AnyIO worker thread", MAX_WORKERS, None, _IDLE_TIMEOUT_SECONDS)
    thread_locals: threading.local = backend.threadlocals
    original_run_sync = backend.AsyncIOBackend.run_sync_in_worker_thread
    default_thread_pool = backend._threadpool

    def update_default_thread_pool() -> None:
        nonlocal default_thread_pool
        default_thread_pool = backend._threadpool

    register_at_fork(after_in_child=update_default_thread_pool)  # This runs after anyio's handler.

    def call_on_worker(
        func: Callable[..., Any], args: tuple[Any, ...], loop: object, scope: object
    ) -> _Outcome:
        backend.set_current_async_library(None)
        thread_locals.current_token = EventLoopToken(backend.AsyncIOBackend, loop)
        thread_locals.current_cancel_scope = scope
        try:
            return func(*args), None
        except BaseException as error:
            return None, error
        finally:
            del thread_locals.current_token, thread_locals.current_cancel_scope

    def submit_call(func: Callable[..., Any], args: tuple[Any, ...], scope: object) -> Any:
        call = functools.partial(call_on_worker, func)
        return pool.call(call, (args, asyncio.get_running_loop(), scope), {})

    async def run_sync_in_worker_thread(
        cls: Any,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        abandon_on_cancel: bool = False,
        limiter: Any = None,
    ) -> Any:
        if backend._threadpool is not default_thread_pool:  # The program has supplied a pool.
            return await original_run_sync(func, args, abandon_on_cancel, limiter)
        await asyncio.sleep(0)
        task_state = backend._task_states.get(asyncio.current_task())
        scope = task_state and task_state.cancel_scope
        if scope is not None:
            await cls.checkpoint_if_cancelled()
        limiter = limiter or cls.current_default_thread_limiter()
        borrower = object()
        try:
            limiter.acquire_on_behalf_of_nowait(borrower)
            must_wait = False
        except WouldBlock:
            must_wait = True  # Waiting in this block would chain a cancellation to WouldBlock.
        if must_wait:
            await limiter.acquire_on_behalf_of(borrower)
        future = None
        try:
            if abandon_on_cancel:
                with backend.CancelScope() as scope:
                    future = submit_call(func, args, scope)
                    await asyncio.wait([future])
            elif scope is None:  # anyio cannot cancel this task, so it needs no shield.
                future = submit_call(func, args, None)
                await future
            else:
                with backend.CancelScope(shield=True):
                    future = submit_call(func, args, scope)
                    await future
        finally:
            if future is None or future.done():
                limiter.release_on_behalf_of(borrower)
            else:  # An abandoned call keeps its token until it returns.
                future.add_done_callback(functools.partial(_release_token, limiter, borrower))
        result, error = future.result()
        if error is None:
            return result
        try:
            if isinstance(error, StopIteration):
                raise RuntimeError("coroutine raised StopIteration") from error
            raise error
        finally:
            del error, future  # The traceback refers to this frame, which would be a cycle.

    return classmethod(run_sync_in_worker_thread)


def _release_token(limiter: Any, borrower: object, _future: object) -> None:
    limiter.release_on_behalf_of(borrower)


def get_installed_version() -> str:
    """Return anyio's version, or "unknown" if its package metadata is missing."""
    try:
        return importlib.metadata.version("anyio")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


@functools.cache
def _create_patch(backend: ModuleType) -> MethodPatch | None:
    if not get_installed_version().startswith(f"{SUPPORTED_RELEASE}."):
        return None
    methods = {(backend.AsyncIOBackend, "run_sync_in_worker_thread"): _create_run_sync(backend)}
    return MethodPatch(backend, methods)


def patch(module: ModuleType) -> Callable[[], None] | None:
    """Patch `module`, which is `anyio._backends._asyncio`, and return the undo function.

    Return None and change nothing if the release of anyio is not supported.
    """
    method_patch = _create_patch(module)
    return None if method_patch is None else method_patch.apply()
