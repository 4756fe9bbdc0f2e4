"""Attributes each stall, from the watchdog's samples, to a callback or to the GIL's holder."""

import asyncio
import collections
import contextvars
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _core
from .._cpython import background, handles, unwinder
from .._cpython.threads import has_green_threads
from .._loop import pending
from .._loop.loop import BaseLoop
from . import describe
from .describe import Frame, Stack, call_or_default, escape_text, find_user_frame, format_stack
from .statistics import enable_gc_timing, read_statistics

_MAX_SAMPLES_PER_STALL = 100
_MIN_GIL_HOLDER_FRACTION = 1 / 3  # of a callback's duration, to attribute it to another thread


@dataclass(frozen=True, slots=True)
class SlowCallback:
    """A report of a callback, a step of a task, or another thread that stalled the loop.

    `name`, `filename` and `line` describe the innermost frame of application code or, failing that,
    of an installed package. If `thread` is set, that frame is from `thread_stack`.

    Attributes:
        name: The function's name.
        duration: The length of the stall, in seconds.
        task: The task whose step was running, or None.
        filename: The source file, or None if it is unknown.
        line: The line number, or None if it is unknown.
        stack: The loop thread's `Frame` objects, innermost first. It can be empty.
        context: A copy of the callback's context as it was during the stall, or None.
        thread: The name of another thread that held the GIL, or None.
        thread_stack: The `Frame` objects of `thread`, innermost first.
        gc_time: The seconds of `duration` that were spent in garbage collection.
    """

    name: str
    duration: float
    task: asyncio.Task[Any] | None
    filename: str | None
    line: int | None
    stack: Stack = ()
    context: contextvars.Context | None = field(default=None, repr=False)
    thread: str | None = None
    thread_stack: Stack = ()
    gc_time: float = 0.0
    _contention_note: str = field(default="", repr=False)
    _started_ns: int = field(default=0, repr=False)  # identifies the stall
    _is_startup_import: bool = field(default=False, repr=False)  # before the loop's first wait

    def __str__(self) -> str:
        return self._format_summary("blocked")

    def _format_summary(self, verb: str) -> str:
        text = self.name
        if self.thread is not None:
            text += f" (thread {self.thread}, holding the GIL)"
        elif self.task is not None:
            text += f" (task {describe.get_task_name(self.task)})"
        text += f" {verb} the loop for {self.duration:.3f} s"
        text += "" if self.filename is None else f" at {self.filename}:{self.line}"
        if self.gc_time > self.duration / 10:
            text += f"; {self.gc_time:.3f} s of it was garbage collection"
        return escape_text(text + self._contention_note)

    def _format_stacks(self) -> list[str]:
        lines = []
        if self.thread_stack:
            lines += [escape_text(f"Thread {self.thread}:"), *format_stack(self.thread_stack)]
        if self.stack:
            task = "" if self.task is None else f", in task {describe.get_task_name(self.task)}"
            lines += [escape_text(f"The loop{task}:"), *format_stack(self.stack)]
        return lines


Hook = Callable[[SlowCallback], object]
Times = tuple[int, float, float]  # the start in ns, then the duration and GC time in seconds


class _Listener(NamedTuple):
    key: object
    threshold: float
    on_finished: Hook
    on_ongoing: Hook | None  # called on the watchdog's thread, for each sample of a stall


class _Sample(NamedTuple):
    stack: Stack
    gil_holder: tuple[str, Stack] | None  # the name and stack of another thread
    gil_wait_seconds: float


def _find_gil_holder(samples: list[_Sample], min_seconds: float) -> tuple[str | None, Stack]:
    """Return the main GIL holder's name and stack, if other threads held it for `min_seconds`."""
    seconds_by_holder: dict[tuple[str, Stack], float] = collections.defaultdict(float)
    for sample in samples:
        if sample.gil_holder is not None:
            seconds_by_holder[sample.gil_holder] += sample.gil_wait_seconds
    if seconds_by_holder and sum(seconds_by_holder.values()) >= min_seconds:
        return max(seconds_by_holder, key=seconds_by_holder.__getitem__)
    return None, ()


def _describe_contention(samples: list[_Sample]) -> str:
    """Return a note that names the thread that held the GIL in most samples, or "".

    A busy thread delays a callback by 5 ms each time that the callback releases the GIL. Samples
    cannot distinguish that from a callback that sleeps beside such a thread, so both are named.
    """
    holders = collections.Counter(sample.gil_holder for sample in samples if sample.gil_holder)
    if holders.total() <= len(samples) / 2:
        return ""
    name, stack = max(holders, key=holders.__getitem__)
    return describe.append_location(f"; thread {name} was using the GIL", find_user_frame(stack))


def _is_import(stack: Stack) -> bool:
    return any(name == "<module>" or "<frozen importlib" in filename for filename, _, name in stack)


class StallMonitor:
    """A loop's stall listeners, and the watchdog thread that runs while there are any."""

    def __init__(self, loop: BaseLoop) -> None:
        self._loop, self._watchdog = weakref.ref(loop), loop._watchdog
        self._lock, self._threshold = threading.RLock(), 0.0
        self._thread: threading.Thread | None = None
        # These two are read without the lock, so they are replaced and never mutated.
        self._listeners: list[_Listener] = []
        self._samples: dict[tuple[int, int], _Sample] = {}  # by stall start and sample time

    def add_listener(self, key: object, threshold: float, hook: Hook, ongoing: Any = None) -> None:
        """Add a listener, replacing any that has the same `key`."""
        if not callable(hook):
            raise TypeError(f"hook must be callable, got {hook!r}")
        if not 0 < threshold < math.inf:
            raise ValueError(f"threshold must be a positive number of seconds, got {threshold!r}")
        enable_gc_timing()
        with self._lock:
            others = [listener for listener in self._listeners if listener.key != key]
            self._set_listeners([*others, _Listener(key, threshold, hook, ongoing)])

    def remove_listener(self, key: object) -> None:
        with self._lock:
            self._set_listeners([listener for listener in self._listeners if listener.key != key])

    def close(self) -> None:
        with self._lock:
            self._set_listeners([])

    def restart_after_fork(self) -> None:
        self._lock, self._threshold = threading.RLock(), 0.0
        self._set_listeners(self._listeners)

    def _set_listeners(self, listeners: list[_Listener]) -> None:
        self._listeners = listeners
        threshold = min((listener.threshold for listener in listeners), default=0.0)
        if threshold == self._threshold:
            return
        self._threshold = threshold
        generation = self._watchdog.set_threshold(threshold)
        thread, self._thread = self._thread, None
        # A loop's finalizer can get here on any thread, holding any lock, so the join is bounded.
        if thread and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(timeout=1)
        if threshold and not has_green_threads():  # A green thread's wait would block the loop.
            # The thread's reference is weak, so that an unreachable loop can be collected.
            run = functools.partial(_run_watchdog, self._watchdog, generation, weakref.ref(self))
            stop = functools.partial(self._watchdog.set_threshold, 0)
            self._thread = background.start_background_thread("reactorloop-stalls", run, stop)

    def _store_sample(self, loop: BaseLoop) -> None:
        """Store the latest sample. The loop's thread and the watchdog's may both do so."""
        if (fields := self._watchdog.read_sample()) is None:
            return
        started_ns, sampled_ns, holder_id, gil_wait_seconds, stacks, is_ongoing = fields
        thread_id, gil_holder = loop._thread_id or 0, None
        stack: Stack = ()
        if is_ongoing and (stacks or thread_id != threading.get_ident()):
            frames = (stacks or unwinder.read_own_stacks()).get(thread_id, ())
            stack = describe.strip_loop_frames(describe.create_stack(frames))
        if holder_id is not None and holder_id != thread_id:
            holder_stack = describe.create_stack(stacks.get(holder_id, ()))
            gil_holder = describe.get_thread_name(holder_id), holder_stack
        earlier = [item for item in self._samples.items() if item[0][0] == started_ns]
        latest = {(started_ns, sampled_ns): _Sample(stack, gil_holder, gil_wait_seconds)}
        self._samples = dict(earlier[-_MAX_SAMPLES_PER_STALL:]) | latest

    def _create_report(self, loop: Any, handle: Any, callback: Any, times: Times) -> SlowCallback:
        """Describe a stall. `handle` is None if the loop waited for the GIL after a poll."""
        started_ns, duration_seconds, gc_seconds = times
        samples = [sample for (time, _), sample in self._samples.items() if time == started_ns]
        stacks = collections.Counter(sample.stack for sample in samples if sample.stack and handle)
        stack = max(stacks, key=stacks.__getitem__, default=())
        min_seconds = duration_seconds * _MIN_GIL_HOLDER_FRACTION if handle else 0
        thread, thread_stack = _find_gil_holder(samples, min_seconds)
        frame: Frame | None = find_user_frame(stack if thread is None else thread_stack)
        if frame is not None:
            name = frame.function
        elif handle is None or thread is not None:
            name = "another thread" if thread is None else "code outside Python"
        else:
            name = _core.get_callable_name(callback)
            frame = call_or_default(None, describe.locate_callback, callback)
        is_import = 2 * sum(_is_import(sample.stack) for sample in samples) >= len(samples) > 0
        context = self._watchdog.get_context()
        context = handle and (handle.get_context() if context is None else context)
        return SlowCallback(
            name=name,
            duration=duration_seconds,
            task=call_or_default(None, handles.get_step_task, callback),
            filename=frame.filename if frame else None,
            line=frame.line if frame else None,
            stack=stack,
            context=None if context is None else context.copy(),
            thread=thread,
            thread_stack=thread_stack,
            gc_time=gc_seconds,
            _contention_note="" if thread is not None else _describe_contention(samples),
            _started_ns=started_ns,
            _is_startup_import=is_import and read_statistics(loop).idle_time == 0,
        )

    def report_ongoing(self) -> None:
        """Notify the listeners of a stall in progress, on the watchdog's thread."""
        if (loop := self._loop()) is None:
            return
        self._store_sample(loop)
        running = pending.get_running_callback(loop)
        if running and any(start == running.started_ns for start, _ in self._samples):
            seconds = _core.get_real_time() - running.started_ns / 1e9
            times = running.started_ns, seconds, 0.0
            for listener in self._listeners:
                if listener.on_ongoing and seconds >= listener.threshold:
                    listener.on_ongoing(self._create_report(loop, *running[:2], times))

    def report_finished(self, loop: BaseLoop, handle: Any, callback: object, times: Times) -> None:
        """Notify the listeners on the loop's thread, which may get the GIL before the watchdog."""
        self._store_sample(loop)
        report = self._create_report(loop, handle, callback, times)
        for listener in self._listeners:
            try:
                if report.duration >= listener.threshold:
                    listener.on_finished(report)
            except SystemExit, KeyboardInterrupt:
                raise
            except BaseException as error:
                message = "Exception in the slow-callback hook"
                loop.call_exception_handler({"message": message, "exception": error})


def _run_watchdog(watchdog: _core.Watchdog, generation: int, get_monitor: Any) -> None:
    while watchdog.wait(generation) and (monitor := get_monitor()) is not None:
        call_or_default(None, monitor.report_ongoing)  # report_finished() reports a failing hook.
        del monitor
