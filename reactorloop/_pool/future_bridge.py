"""Copies the result of another executor's job to a future of a reactorloop loop."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

from .. import _core
from .._cpython.handles import get_done_callbacks
from .._cpython.loop import get_running_loop_or_none
from .._cpython.threads import copy_future_state, wrap_future_guard
from .pool import get_job_name


class _FutureBridge:
    """An equivalent of `asyncio.wrap_future` that takes half the time."""

    __slots__ = ("_loop", "_source", "future", "queued_at")

    def __init__(self, loop: _core.LoopCore, source: concurrent.futures.Future[Any]) -> None:
        self._loop = loop
        self._source = source
        self.queued_at = _core.get_real_time()
        self.future: asyncio.Future[Any] = loop.create_future()
        self.future.add_done_callback(self._on_future_done)
        source.add_done_callback(self._on_source_done)

    def get_state(self) -> str:
        source = getattr(self, "_source", None)
        if source is None:
            return "finished"
        return "running" if source.running() else "queued"

    def _on_source_done(self, source: concurrent.futures.Future[Any]) -> None:
        """Copy the result of `source`. This runs on the thread that completed `source`."""
        loop, future = self._loop, self.future
        del self._source  # `source` keeps its callbacks, so this attribute is part of a cycle.
        if get_running_loop_or_none() is loop:
            copy_future_state(source, future)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(copy_future_state, source, future)

    def _on_future_done(self, future: asyncio.Future[Any]) -> None:
        self._loop._external_work.pop(future, None)
        source = getattr(self, "_source", None)
        if source is not None and future.cancelled():
            source.cancel()


def get_bridged_job_progress(future: asyncio.Future[Any]) -> tuple[str, float] | None:
    """Return the state and queueing time of the job behind `future`, or None if not bridged."""
    for callback in get_done_callbacks(future):
        owner = getattr(callback, "__self__", None)
        if type(owner) is _FutureBridge:
            return owner.get_state(), owner.queued_at
    return None


def submit_to_other_executor(
    loop: _core.LoopCore,
    executor_argument: concurrent.futures.Executor | None,
    executor: concurrent.futures.Executor,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    """Submit `function(*args)` to `executor`, and return a future of `loop`.

    If a tool has patched `run_in_executor`, its method receives `executor_argument` instead.
    """
    if not wrap_future_guard.is_unpatched():
        future = loop._get_standard_method("run_in_executor")(executor_argument, function, *args)
    else:
        source = executor.submit(function, *args)
        if type(source) is concurrent.futures.Future:
            future = _FutureBridge(loop, source).future
            loop._external_work[future] = "job", get_job_name(function)
            return future
        future = asyncio.wrap_future(source, loop=loop)
    if asyncio.isfuture(future):
        loop._external_work[future] = "job", get_job_name(function)
        future.add_done_callback(lambda done_future: loop._external_work.pop(done_future, None))
    return future
