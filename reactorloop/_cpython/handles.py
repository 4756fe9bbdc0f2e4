"""The private attributes of asyncio's handles, tasks and futures that reports need."""

# mypy: disable-error-code="attr-defined"

__lazy_modules__ = ["typing"]

import asyncio
import contextlib
import functools
from asyncio import Future, Handle, Task, base_events, format_helpers
from collections.abc import Callable, Iterator
from typing import Any

format_handle: Callable[[Handle], str] = base_events._format_handle


def create_callback_error_context(
    handle: Handle, error: BaseException, debug: bool
) -> dict[str, Any]:
    """Return the exception handler's context for a callback that raised `error`."""
    callback_source = format_helpers._format_callback_source(
        handle._callback, handle._args, debug=debug
    )
    context = {
        "message": f"Exception in callback {callback_source}",
        "exception": error,
        "handle": handle,
    }
    if handle._source_traceback:
        context["source_traceback"] = handle._source_traceback
    return context


def unpack_handle(handle: Handle) -> tuple[Any, tuple[Any, ...]]:
    """Return the callback and the arguments of `handle`."""
    return handle._callback, tuple(handle._args or ())


def get_awaited_future(task: Task[Any]) -> Future[Any] | None:
    """Return the future that `task` is suspended on, or None if it is ready or running."""
    future: Future[Any] | None = getattr(task, "_fut_waiter", None)
    return future


def get_done_callbacks(future: Future[Any]) -> list[Any]:
    """Return the done callbacks of `future`."""
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _get_captured_values(callback: Any) -> Iterator[object]:
    """Yield the partial arguments, default values and closure variables of `callback`."""
    if isinstance(callback, functools.partial):
        yield from (*callback.args, *callback.keywords.values())
    yield from getattr(callback, "__defaults__", None) or ()
    for cell in getattr(callback, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def find_awaiting_task(future: Future[Any], depth: int = 3) -> Task[Any] | None:
    """Return the task that awaits `future`, through at most `depth` wrappers such as gather()."""
    callbacks = get_done_callbacks(future)
    if task := next(filter(None, map(get_step_task, callbacks)), None):
        return task
    if depth == 0:
        return None
    values = (value for callback in callbacks for value in _get_captured_values(callback))
    wrappers = (value for value in values if isinstance(value, Future) and value is not future)
    return next(
        filter(None, (find_awaiting_task(wrapper, depth - 1) for wrapper in wrappers)), None
    )


def get_step_task(callback: object) -> Task[Any] | None:
    """Return the task of which `callback` is a step, or None."""
    owner = getattr(callback, "__self__", None)
    return owner if isinstance(owner, Task) else None


def find_timer_task(callback: object, args: tuple[Any, ...]) -> Task[Any] | None:
    """Return the task whose sleep or timeout the timer callback `callback` ends, or None."""
    owner = getattr(callback, "__self__", None)
    if isinstance(owner, asyncio.Timeout):
        task: Task[Any] | None = owner._task
        return task
    if not args or not isinstance(args[0], Future):
        return None
    return find_awaiting_task(args[0])
