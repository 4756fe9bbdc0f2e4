"""Node.js-style timeouts and intervals on the running loop. Times are in seconds."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, Self, get_args

from . import _core
from ._cpython.names import set_result_unless_cancelled

__all__ = ["Timer", "every", "set_immediate", "set_interval", "set_timeout"]

Missed = Literal["skip", "burst", "delay"]

_MIN_PERIOD_SECONDS = 1e-9


class _TickSchedule:
    """Computes each deadline from a fixed start time, so that delays do not accumulate."""

    __slots__ = ("count", "missed", "period", "start")

    def __init__(self, period: float, missed: Missed) -> None:
        if not period >= _MIN_PERIOD_SECONDS:
            raise ValueError(f"period must be positive, and at least 1e-09; got {period!r}")
        if missed not in get_args(Missed):
            raise ValueError(f"missed must be 'skip', 'burst' or 'delay', not {missed!r}")
        self.period = period
        self.missed = missed
        self.count = 0
        self.start = 0.0

    @property
    def deadline(self) -> float:
        return self.start + self.count * self.period

    def restart_at(self, now: float) -> float:
        self.start, self.count = now, 1
        return self.deadline

    def advance_deadline(self, now: float) -> float:
        self.count += 1
        if self.deadline < now and self.missed == "delay":
            self.restart_at(now)
        elif self.deadline < now and self.missed == "skip":
            self.count = max(self.count, math.ceil((now - self.start) / self.period))
        return self.deadline


class _Callback:
    """Wraps a user's function, and keeps that function's name for traces and error reports."""

    __slots__ = ("__qualname__", "__wrapped__", "on_finished", "running")

    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function):
            raise TypeError(f"fn must be callable, got {function!r}")
        self.__qualname__ = _core.get_callable_name(function)
        self.__wrapped__ = function
        self.running = False
        self.on_finished: Callable[[], None] | None = None

    def __call__(self, *args: object) -> None:
        self.running, task = True, None
        try:
            result = self.__wrapped__(*args)
            if result is not None and inspect.isawaitable(result):
                task = asyncio.ensure_future(result)
                task.add_done_callback(self._handle_task_done)
                # A loop references its tasks weakly, so `task` needs a strong reference.
                vars(task.get_loop()).setdefault("_timer_tasks", set()).add(task)
        finally:
            if task is None:
                self._mark_finished()

    def _mark_finished(self) -> None:
        self.running = False
        if self.on_finished is not None:
            self.on_finished()

    def _handle_task_done(self, task: asyncio.Future[Any]) -> None:
        loop = task.get_loop()
        vars(loop)["_timer_tasks"].discard(task)
        self._mark_finished()
        if not task.cancelled() and (error := task.exception()) is not None:
            message = f"Exception in timer callback {self.__qualname__}"
            loop.call_exception_handler({"message": message, "exception": error, "future": task})


class Timer:
    """The result of `set_timeout`, `set_interval` or `set_immediate`. It is not thread-safe."""

    __slots__ = ("__weakref__", "_args", "_callback", "_delay", "_handle", "_loop", "_referenced")

    def __init__(
        self, delay: float, function: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._delay = delay
        self._callback = _Callback(function)
        self._args = args
        self._referenced = True
        self._handle = self._loop.call_at(self._compute_first_deadline(), self._callback, *args)

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else f"when={self.when()}"
        return f"<Timer {self._callback.__qualname__} {state}>"

    def _compute_first_deadline(self) -> float:
        return self._loop.time() + self._delay

    def _reschedule(self, when: float) -> None:
        if isinstance(self._handle, _core.TimerHandle) and self._handle._move(when):
            return
        if not self._handle.cancelled():  # A timer in asyncio's own heap cannot be moved.
            self._handle.cancel()
            self._handle = self._loop.call_at(when, self._callback, *self._args)
            self._set_referenced(self._referenced)

    def _set_referenced(self, referenced: bool) -> Self:
        self._referenced = referenced
        if isinstance(self._handle, _core.TimerHandle):
            self._handle._set_background(not referenced)
        return self

    def when(self) -> float:
        """Return the next deadline on the loop's clock, or the last deadline if none is pending."""
        return self._handle.when()

    def cancel(self) -> None:
        """Cancel the timer permanently. A task that the timer has already started keeps running."""
        self._handle.cancel()
        self._callback.on_finished = None
        self._args = ()

    def cancelled(self) -> bool:
        """Return whether `cancel()` has been called."""
        return self._handle.cancelled()

    def refresh(self) -> Self:
        """Restart the delay from now, even after firing, unless cancelled. Return the timer."""
        self._reschedule(self._compute_first_deadline())
        return self

    def ref(self) -> Self:
        """Undo `unref()`, and return the timer."""
        return self._set_referenced(True)

    def unref(self) -> Self:
        """Let `run_until_idle()` return while this timer is pending, and return the timer."""
        return self._set_referenced(False)

    def has_ref(self) -> bool:
        """Return whether this timer keeps `run_until_idle()` from returning."""
        return self._referenced


class _Interval(Timer):
    __slots__ = ("_ticks",)

    def __init__(
        self, ticks: _TickSchedule, function: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        self._ticks = ticks
        super().__init__(ticks.period, function, args)
        self._callback.on_finished = self._schedule_next_tick

    def _compute_first_deadline(self) -> float:
        return self._ticks.restart_at(self._loop.time())

    def _schedule_next_tick(self) -> None:
        self._reschedule(self._ticks.advance_deadline(self._loop.time()))

    def refresh(self) -> Self:
        deadline = self._compute_first_deadline()
        if self._callback.running:  # The first tick is scheduled when the callback finishes.
            self._ticks.count = 0
        else:
            self._reschedule(deadline)
        return self


class _TickIterator:
    def __init__(self, ticks: _TickSchedule) -> None:
        self._ticks = ticks
        self._delivered = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> float:
        loop, ticks = asyncio.get_running_loop(), self._ticks
        if ticks.count == 0:
            ticks.restart_at(loop.time())
        elif self._delivered:  # After a cancelled wait, the same tick is awaited again.
            ticks.advance_deadline(loop.time())
        self._delivered = False
        tick_future = loop.create_future()
        handle = loop.call_at(ticks.deadline, set_result_unless_cancelled, tick_future, None)
        try:
            await tick_future
        finally:
            handle.cancel()
        self._delivered = True
        return ticks.deadline


def set_timeout(delay: float, fn: Callable[..., object], /, *args: object) -> Timer:
    """Call `fn(*args)` once, after at least `delay` seconds, and return the timer.

    If `fn` returns an awaitable, that runs as a task. Errors go to the loop's exception handler.

    Raises:
        RuntimeError: No event loop is running.
        TypeError: `fn` is not callable.
        ValueError: `delay` is NaN.
    """
    if math.isnan(delay):
        raise ValueError(f"delay must not be NaN, got {delay!r}")
    return Timer(delay, fn, args)


def set_immediate(fn: Callable[..., object], /, *args: object) -> Timer:
    """Call `fn(*args)` in the next loop iteration, and return the timer.

    The call follows that iteration's I/O handlers and precedes its other timers. `fn` is treated
    as in `set_timeout`.

    Raises:
        RuntimeError: No event loop is running.
        TypeError: `fn` is not callable.
    """
    return Timer(-math.inf, fn, args)


def set_interval(
    period: float, fn: Callable[..., object], /, *args: object, missed: Missed = "skip"
) -> Timer:
    """Call `fn(*args)` every `period` seconds, without drift, and return the timer.

    Calls never overlap: if `fn` returns an awaitable, the next tick waits until that finishes.

    Args:
        period: The interval in seconds, at least 1e-09.
        fn: The callback. Its errors go to the loop's exception handler.
        args: The arguments of `fn`.
        missed: The policy for ticks that are overdue when a call ends. "skip" drops them, "burst"
            runs them immediately, and "delay" restarts the schedule from the current time.

    Raises:
        RuntimeError: No event loop is running.
        TypeError: `fn` is not callable.
        ValueError: `period` or `missed` is invalid.
    """
    return _Interval(_TickSchedule(period, missed), fn, args)


def every(period: float, *, missed: Missed = "skip") -> AsyncIterator[float]:
    """Return an asynchronous iterator that yields each tick's deadline, on the loop's clock.

    The schedule starts at the first wait. Cancelling a wait does not consume its tick.

    Args:
        period: The interval in seconds, at least 1e-09.
        missed: The policy for overdue ticks, as in `set_interval`.

    Raises:
        ValueError: `period` or `missed` is invalid.
    """
    return _TickIterator(_TickSchedule(period, missed))
