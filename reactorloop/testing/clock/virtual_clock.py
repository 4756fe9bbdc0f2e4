"""The virtual clock.

The loop calls `_jump_or_wait` whenever it has nothing to run. If the scanner finds no wake source,
the clock jumps to the next deadline. Otherwise it runs at real speed, but never past that deadline,
so a timer always observes its exact time. Computation takes no virtual time until it exceeds a
budget, which keeps ordinary tests deterministic and still lets a busy loop reach its timers.
"""

import collections
import math
import weakref
from collections.abc import Callable
from threading import Event, Lock, RLock

from ... import _core
from ..._core import get_real_time
from ..._cpython.loop import get_running_loop_or_none
from ..._cpython.names import logger
from ..._loop import pending
from ..._loop.loop import BaseLoop
from ..._observe.describe import escape_text
from .deadlock import DeadlockDetector
from .harness import AlarmInterceptor
from .patched_time import PatchedTime, add_seconds, round_up
from .wake_sources import RUNNING_THREAD, WakeSourceScanner

DEFAULT_IDLE_TIMEOUT_SECONDS = 5.0
_ITERATIONS_PER_REPORT = 100  # src/loop/virtual.c has the same constant
# The budgets for computation between one jump and the next.
_MAX_FREE_ITERATIONS, _MAX_FREE_CPU_SECONDS, _MAX_FREE_ZERO_DELAY_TIMERS = 10_000, 0.05, 100
_ZERO_DELAY_STEP_SECONDS = 1e-5  # the time that each further zero-delay timer takes
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.0001, 0.02
_SLOW_REPORT_SECONDS = _DETACH_TIMEOUT_SECONDS = 1.0


def _check_seconds(name: str, seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, 0 or more; got {seconds!r}")
    return float(seconds)


def _add_rounding_error(now: float) -> float:
    """Return the latest deadline that differs from `now` only by a rounding error."""
    return now + 1e-9 + now * 1e-15


class VirtualClock:
    """A clock for `new_event_loop(clock=...)` that jumps to the next timer when the loop is idle.

    While something other than a timer can wake the loop, the clock runs at real speed instead. A
    clock belongs to one open loop at a time.

    Args:
        start: The initial value of `time()`.
        autojump: If false, only `advance()` moves the clock. The attribute can be set at any time.
        idle_timeout: In real seconds. An external connection is idle once it has been silent for
            this long after a reply, and a thread is idle if its wait has a longer timeout.
        patch_time: Whether `time.monotonic()`, `time.time()` and `datetime.now()` follow the clock
            while its loop runs.

    Raises:
        ValueError: `start` or `idle_timeout` is negative or not finite.
    """

    def __init__(
        self,
        start: float = 0.0,
        *,
        autojump: bool = True,
        idle_timeout: float = DEFAULT_IDLE_TIMEOUT_SECONDS,
        patch_time: bool = True,
    ) -> None:
        self.autojump = autojump
        self._idle_timeout = _check_seconds("idle_timeout", idle_timeout)
        self._lock = RLock()  # guards the next three lines' attributes
        self._now = _check_seconds("start", start)  # the loop's time, as of `_real_start`
        self._source: str | None = None  # why the clock runs at real speed, or None if it stands
        self._real_start = self._real_speed_limit = 0.0
        self._real_seconds: dict[str, float] = collections.defaultdict(float)  # by source
        self._logs_slow_runs = True
        self._origin = 0.0  # loop.time() minus time()
        self._loop: Callable[[], BaseLoop | None] = lambda: None  # a weak reference
        self._patched_time = PatchedTime(self) if patch_time else None
        self._alarm = AlarmInterceptor()
        self._iteration_count = self._zero_delay_count = 0  # since the last jump
        self._initial_cpu_seconds: float | None = None
        self._idle_state: tuple[int, float] | None = None  # the callback count and the deadline
        self._idle_start, self._may_jump = 0.0, False

    def __repr__(self) -> str:
        return f"<VirtualClock at {self.time()}>"

    def time(self) -> float:
        """Return the virtual time, in seconds."""
        return self._get_loop_time() - self._origin

    def advance(self, seconds: float) -> None:
        """Move the clock forward by `seconds`. Any thread may call this method.

        Timers that become due run in the loop's next iteration.

        Raises:
            ValueError: `seconds` is negative or not finite.
        """
        with self._lock:
            self._set_source(None)
            self._now += _check_seconds("seconds", seconds)
        if (loop := self._loop()) is not None and loop.is_running():
            loop._post_callback(int)

    def _is_attached(self) -> bool:
        return (loop := self._loop()) is not None and not loop.is_closed()

    def _attach_loop(self, loop: BaseLoop) -> None:
        """Put `loop` on this clock. If it is running, call this on its thread."""
        if loop.is_running():  # Its time must not decrease.
            self._detach_loop()
            elapsed_seconds = self.time()
            self._origin = round_up(loop.time() - elapsed_seconds)
            self._now = self._origin + elapsed_seconds
            self._patched_time = self._patched_time and PatchedTime(self)
        self._loop, self._idle_state = weakref.ref(loop), None
        self._scanner = WakeSourceScanner(self._idle_timeout)
        self._deadlock_detector = DeadlockDetector()
        vars(loop)["time"] = self._get_loop_time
        loop._set_clock(self)
        if loop.is_running():
            for watch in pending.list_watches(loop):  # a fixture's connections have had replies
                self._scanner.record_read(loop, watch.fd)
            self._set_running(True)

    def _detach_loop(self) -> None:
        """Put the loop on real time, where each timer keeps its remaining delay. Any thread."""
        loop, detached, once = self._loop(), Event(), Lock()

        def detach_once() -> None:
            if loop is not None and self._is_attached() and once.acquire(blocking=False):
                self._set_running(False)
                loop._set_clock(None)
                del loop.time
                offset = get_real_time() - self._now
                for timer in sorted(pending.list_timers(loop), key=lambda timer: timer.when()):
                    timer._move(timer.when() + offset)
                detached.set()

        if loop is not None and loop.is_running() and get_running_loop_or_none() is not loop:
            loop._post_callback(detach_once)
            detached.wait(_DETACH_TIMEOUT_SECONDS)
        detach_once()
        self._loop = lambda: None

    def _get_loop_time(self) -> float:
        if self._source is None:
            return self._now
        with self._lock:
            real_speed_time = self._now + (get_real_time() - self._real_start)
            return max(self._now, min(real_speed_time, self._real_speed_limit))

    def _set_source(self, source: str | None, limit: float = 0.0) -> None:
        """Run at real speed up to `limit` because of `source`, or stand still if it is None."""
        with self._lock:
            real_time = get_real_time()
            if self._source is not None:
                self._real_seconds[self._source] += (seconds := real_time - self._real_start)
                self._now = max(self._now, min(self._now + seconds, self._real_speed_limit))
            self._real_start, self._real_speed_limit, self._source = real_time, limit, source
        if source and self._logs_slow_runs and (report := self._describe_slow_run()):
            self._logs_slow_runs = False
            logger.warning("%s", report)

    def _catch_up(self, loop_time: float) -> None:
        """Advance to at least `loop_time`, unless the test controls the clock. Any thread."""
        with self._lock:
            if self.autojump and loop_time > self._get_loop_time():
                if self._source is not None:
                    self._set_source(None)
                self._now = max(self._now, loop_time)

    def _describe_slow_run(self) -> str | None:
        """Return a message that names the main wake source, or None if little real time passed."""
        real_seconds = self._real_seconds.copy()
        if (total := sum(real_seconds.values())) < _SLOW_REPORT_SECONDS:
            return None
        cause = max(real_seconds, key=real_seconds.__getitem__)
        return escape_text(f"virtual time ran at real speed for {total:.1f} s, because {cause}")

    # The loop calls the methods below.

    def _set_running(self, is_running: bool) -> None:
        if self._patched_time is not None:
            self._patched_time.set_active(is_running)
        self._alarm.set_active(is_running)
        self._set_source(None)
        self._idle_state = None
        if is_running:
            self._scanner.record_children()

    def _count_iterations(self, loop: BaseLoop) -> None:
        if self._alarm.exception is not None:
            raise self._alarm.exception
        self._iteration_count += _ITERATIONS_PER_REPORT
        now = self._get_loop_time()
        # At a deadline the clock pauses until the next call, so that the timer's task can read it.
        if not self.autojump or (self._source and now >= self._real_speed_limit):
            self._set_source(None)
        elif self._iteration_count > _MAX_FREE_ITERATIONS:
            limit = _core.find_deadline_after(loop, _add_rounding_error(now))
            self._set_source("the loop was never idle", limit)

    def _jump_or_wait(self, loop: BaseLoop, deadline: float, callback_count: int) -> float:
        """Return how long a loop with nothing to run must wait, in real seconds."""
        __tracebackhide__ = True
        if self._alarm.exception is not None:
            raise self._alarm.exception
        now, state, timeout = self._get_loop_time(), (callback_count, deadline), math.inf
        if deadline == math.inf:
            timeout = self._deadlock_detector.check(loop, callback_count)
        if not self.autojump:
            self._set_source(None)
            return 0 if deadline <= now else min(timeout, _MAX_POLL_SECONDS)  # it may be set again
        if deadline < _add_rounding_error(now):
            self._zero_delay_count += 1
            if self._zero_delay_count > _MAX_FREE_ZERO_DELAY_TIMERS:
                later_deadline = _core.find_deadline_after(loop, max(now, deadline))
                deadline = min(add_seconds(now, _ZERO_DELAY_STEP_SECONDS), later_deadline)
        elif deadline < math.inf and (
            (self._may_jump and self._idle_state == state) or self._scanner.has_only_timers(loop)
        ):
            self._iteration_count = self._zero_delay_count = 0
            self._initial_cpu_seconds, self._may_jump = None, False
        else:
            if self._idle_state != state:
                self._idle_state, self._idle_start = state, get_real_time()
            return min(timeout, self._scan_sources(loop, deadline))
        self._catch_up(deadline)
        return 0

    def _scan_sources(self, loop: BaseLoop, deadline: float) -> float:
        """Set the clock's speed, and return the timeout of the next poll."""
        source = self._scanner.find_source(loop)
        self._may_jump = source is None
        if source is None:
            self._set_source(None)
            return math.inf if deadline == math.inf else 0
        poll_interval = (get_real_time() - self._idle_start) / 4
        timeout = min(max(poll_interval, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        if source == RUNNING_THREAD and self._source is None:
            cpu_seconds = _core.get_other_threads_cpu_time()
            if self._initial_cpu_seconds is None:
                self._initial_cpu_seconds = cpu_seconds
            if cpu_seconds - self._initial_cpu_seconds < _MAX_FREE_CPU_SECONDS:
                return timeout
        self._set_source(source, deadline)
        return min(timeout, deadline - self._get_loop_time())
