"""The `asgiref` option: run a request's `sync_to_async` calls on a native pool.

Django enters a `ThreadSensitiveContext` for each request, and asgiref gives that context a
`ThreadPoolExecutor` with one thread. Here the context gets a pool with one worker instead, and the
calling task awaits the pool's future directly, with no `concurrent.futures.Future` or `shield`.

Each request still gets a new thread. A reused thread would be faster, but nothing can reset the
thread-local storage of C libraries, so one request's state would reach the next.

Each replacement method handles the common case, and calls asgiref's own method for any other.
"""

import asyncio
import contextvars
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .._cpython.threads import SubmitAdapter, run_in_executor_guard, thread_pool_guard
from .._pool.pool import JobFuture, Pool
from .method_patch import MethodPatch

SUPPORTED_RELEASE = "3.14"

_request_numbers = itertools.count()


class _CallFuture(JobFuture[Any]):
    """The future of one `sync_to_async` call."""

    __slots__ = ("nested_tasks",)
    nested_tasks: list[asyncio.Task[Any]]  # The tasks that the call awaits with `async_to_sync`.

    def cancel(self, msg: Any = None) -> bool:
        """Cancel the first nested task instead, if any, since it may suppress the cancellation."""
        if self.nested_tasks and not self.done():
            return self.nested_tasks[0].cancel()
        return super().cancel(msg)


class _RequestPool(Pool):
    _create_job_future = _CallFuture
    inherits_thread_options = True
    may_spin = False  # Each request has a pool, so spinning workers would outnumber the cores.


class _RequestExecutor(SubmitAdapter):
    """One request's executor. asgiref's own methods use it too, after the patch is undone."""

    def __init__(self) -> None:
        self.pool = _RequestPool(f"asgiref-{next(_request_numbers)}", 1)
        super().__init__(self.pool, reject_if_full=False)


def _create_init(sync_module: Any) -> Callable[..., None]:
    """Return the replacement for `SyncToAsync.__init__`, which Django calls before each call."""
    original_init = sync_module.SyncToAsync.__init__

    @functools.wraps(original_init)
    def initialize_wrapper(
        self: Any,
        func: Any,
        thread_sensitive: bool = True,
        executor: object = None,
        context: object = None,
    ) -> None:
        function = func.__func__ if type(func) is MethodType else func
        if (
            type(function) is not FunctionType
            or function.__code__.co_flags & inspect.CO_COROUTINE
            or function.__dict__  # An attribute may mark `function` as a coroutine function.
            or executor is not None
        ):
            original_init(self, func, thread_sensitive, executor, context)
            return
        functools.update_wrapper(self, function, updated=())
        inspect.markcoroutinefunction(self)
        self.func = self.__wrapped__ = func
        self.context = context
        self._thread_sensitive = thread_sensitive
        self._executor = None
        if function is not func:
            self.__self__ = func.__self__

    return initialize_wrapper


def _create_call(sync_module: Any) -> Callable[..., Any]:
    """Return the replacement for `SyncToAsync.__call__`."""
    sync_to_async = sync_module.SyncToAsync
    original_call = sync_to_async.__call__
    # The context variable behind a `Local`, which raises an exception for each unset attribute.
    parent_executor_storage = vars(sync_module.AsyncToSync.executors._storage)["_data"]

    def get_request_pool(wrapper: Any) -> Pool | None:
        """Return the pool for a call of `wrapper`, or None if asgiref must choose the thread."""
        request = sync_to_async.thread_sensitive_context.get(None)
        parent = parent_executor_storage.get(None)
        if (
            request is None
            or request._executor is not None
            or (parent is not None and parent.data.get("current") is not None)
            or type(wrapper) is not sync_to_async
            or not wrapper._thread_sensitive
            or wrapper.context is not None
            or not run_in_executor_guard.is_unpatched()
        ):
            return None
        executor = sync_to_async.context_to_thread_executor.get(request)
        if executor is None and thread_pool_guard.is_unpatched():
            executor = sync_to_async.context_to_thread_executor[request] = _RequestExecutor()
        return executor.pool if type(executor) is _RequestExecutor else None

    def call_on_worker(
        context: contextvars.Context,
        get_task: Callable[[], object] | None,
        function: Callable[[], Any],
    ) -> Any:
        sync_to_async.threadlocal.current_task = get_task and get_task()
        try:
            sync_module._restore_context(context)  # This makes `Local` data visible on this thread.
            return function()
        finally:
            sync_to_async.threadlocal.current_task = None

    @functools.wraps(original_call)
    async def call_wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        __traceback_hide__ = True  # Django's debug page omits this frame.
        pool = get_request_pool(self)
        if pool is None:
            return await original_call(self, *args, **kwargs)
        context = contextvars.copy_context()
        nested_tasks: list[asyncio.Task[Any]] = []
        handler_args = (
            asyncio.get_running_loop(),
            sys.exc_info(),
            nested_tasks,
            context.run,
            call_on_worker,
            context,
            _get_task_reference(),
            functools.partial(self.func, *args, **kwargs),
        )
        future: Any = pool.call(self.thread_handler, handler_args, {})
        future.nested_tasks = nested_tasks
        try:
            return await future
        finally:
            # After a cancellation the worker may still be using `context`.
            if future.done() and not future.cancelled():
                sync_module._restore_context(context)
            sync_to_async.deadlock_context.set(False)

    return call_wrapper


def _get_task_reference() -> Callable[[], object] | None:
    """Return a weak reference to the current task, so that a traceback creates no cycle."""
    task = asyncio.current_task()
    return None if task is None else weakref.ref(task)


def _create_exit(sync_module: Any) -> Callable[..., Any]:
    """Return the replacement for `ThreadSensitiveContext.__aexit__`."""
    original_exit = sync_module.ThreadSensitiveContext.__aexit__

    @functools.wraps(original_exit)
    async def exit_context(self: Any, *exc_info: object) -> None:
        executors = sync_module.SyncToAsync.context_to_thread_executor
        executor = executors.get(self)
        if self.token and type(executor) is _RequestExecutor:
            counts = executor.pool.get_counts()
            # asgiref waits for unfinished calls with a round trip, which an idle thread can skip.
            if counts.busy == 0 and counts.queued == 0:
                executors.pop(self).shutdown(wait=False)
        await original_exit(self, *exc_info)

    return exit_context


@functools.cache
def _create_patch(sync_module: ModuleType) -> MethodPatch:
    methods = {
        (sync_module.SyncToAsync, "__init__"): _create_init(sync_module),
        (sync_module.SyncToAsync, "__call__"): _create_call(sync_module),
        (sync_module.ThreadSensitiveContext, "__aexit__"): _create_exit(sync_module),
    }
    return MethodPatch(sync_module, methods)


def patch(module: ModuleType) -> Callable[[], None] | None:
    """Patch `module`, which is `asgiref.sync`, and return the undo function.

    Return None and change nothing if the release of asgiref is not supported, or if a tool has
    replaced one of the patched methods.
    """
    version = getattr(sys.modules.get("asgiref"), "__version__", "")
    if not version.startswith(f"{SUPPORTED_RELEASE}."):
        return None
    return _create_patch(module).apply()
