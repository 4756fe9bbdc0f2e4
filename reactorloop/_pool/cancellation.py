"""Awaits jobs with side effects, so that no effect occurs after a cancelled call has returned."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any


class _Waiter(asyncio.Future[None]):
    """Completes when `future` does. Cancelling succeeds earlier only if `try_cancel` returns True.

    When a future refuses cancellation, its task gets the `CancelledError` on waking, unless
    `Task.uncancel` has been called by then.
    """

    __slots__ = ("_try_cancel",)

    def __init__(self, future: asyncio.Future[Any], try_cancel: Callable[[], bool]) -> None:
        super().__init__(loop=future.get_loop())
        self._try_cancel = try_cancel
        future.add_done_callback(self._wake_task)

    def _wake_task(self, _: object) -> None:
        if not self.done():
            self.set_result(None)

    def cancel(self, msg: Any = None) -> bool:
        if self.done() or not self._try_cancel():
            return False
        return super().cancel(msg)


class StopToken:
    """A cancellation token that a task shares with the worker that runs its job."""

    requested = False
    committed = False  # set by the worker once the job's effect is irreversible

    def __init__(self, on_request: Callable[[], object] | None = None) -> None:
        self._on_request = on_request

    def request_stop(self) -> None:
        self.requested = True
        if self._on_request is not None:
            self._on_request()


async def await_job[T](
    future: asyncio.Future[T],
    stop: StopToken | None = None,
    undo: Callable[[T], Awaitable[object]] | None = None,
) -> T:
    """Return the result of a pool job's `future`.

    Cancelling dequeues a job that has not started. Otherwise it sets `stop` and waits for the job.
    The job's exception, if any, replaces the `CancelledError`, and its result is passed to `undo`.
    """

    def try_cancel() -> bool:
        if stop is not None:
            stop.request_stop()
        if not future.job.cancel():  # type: ignore[attr-defined]
            return False
        return future.cancel()

    try:
        await _Waiter(future, try_cancel)
        if stop is not None and stop.requested:
            raise asyncio.CancelledError  # The task was uncancelled, but the result may be partial.
    except asyncio.CancelledError:
        if future.done() and not future.cancelled():
            result = future.result()
            if undo is not None:
                await undo(result)
        raise
    return future.result()


def _defer_cancellation(
    task: asyncio.Task[Any], cancellation: asyncio.CancelledError, initial_cancel_count: int
) -> None:
    """Deliver `cancellation` at the next suspension point, unless `task` is uncancelled first.

    Calling `cancel` directly would mark a task that returns without suspending as cancelled.
    """
    initial_cancel_count = min(initial_cancel_count, task.cancelling() - 1)

    def cancel_task() -> None:
        if task.cancelling() > initial_cancel_count and task.cancel(*cancellation.args[:1]):
            task.uncancel()  # The original request is already counted.

    task.get_loop().call_soon(cancel_task)


async def run_uninterrupted(
    coroutine: Coroutine[Any, Any, object], stop: StopToken | None = None
) -> None:
    """Run `coroutine` to completion, and then raise any cancellation that arrived meanwhile.

    If `stop.committed` is set by then, return normally and defer the cancellation. The coroutine
    runs in the caller's task, because `asyncio.run` would cancel a separate task too.
    """
    stop, task = stop or StopToken(), asyncio.current_task()
    initial_cancel_count = task.cancelling() if task else 0

    def refuse_cancellation() -> bool:
        stop.request_stop()
        return False

    cancellation = None
    try:
        for future in coroutine.__await__():
            try:
                await (asyncio.sleep(0) if future is None else _Waiter(future, refuse_cancellation))
            except asyncio.CancelledError as error:
                stop.request_stop()
                cancellation = error
    finally:
        coroutine.close()
    if stop.requested and not stop.committed:
        raise cancellation or asyncio.CancelledError
    if task is not None and cancellation is not None:
        _defer_cancellation(task, cancellation, initial_cancel_count)
