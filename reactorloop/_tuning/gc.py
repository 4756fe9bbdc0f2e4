"""The `gc` option: pace the garbage collector by its measured cost and yield.

CPython starts a collection when allocations exceed deallocations by 2,000 objects. Requests in
flight cross that threshold constantly, although reference counting frees nearly all their objects.

A meter in `gc.callbacks` totals the time spent collecting. When the total reaches an alarm value,
the meter starts a monitor thread. If the cost is significant, that thread runs a *deferral*: it
raises the first threshold until collections become cheap or productive, and polls resident memory,
because an object count cannot see the size of the garbage. The deferral ends, the default threshold
returns and the thread exits when memory reaches its limit, allocation stops, or time runs out.
So the threshold is never high without a thread that watches memory, even if the loop is blocked.

The monitor thread avoids allocating containers, so that collections and their finalizers stay on
the program's threads.
"""

import _thread
import atexit
import enum
import functools
import gc
import signal
import sys
import threading
from collections.abc import Callable

from .. import _core
from .._cpython.system import WINDOWS, register_at_fork
from .memory_budget import MIB, MemoryBudget

DEFAULT_THRESHOLDS = (2000, 10, 10)
# The first threshold at each level of deferral. Odd values distinguish these thresholds from a
# program's own, also when the program saves the thresholds and restores them later.
DEFERRED_THRESHOLDS = tuple((8000 << level) + 1 for level in range(10))
FORCING_THRESHOLD = 1  # starts a collection at once, on a thread of the program

# The fraction of real time below which collecting is too cheap to defer.
MIN_COST_FRACTION = 0.01
# Yield is the objects freed per counted allocation. The threshold doubles below LOW_YIELD_FRACTION
# and halves above HIGH_YIELD_FRACTION.
LOW_YIELD_FRACTION = 0.5
HIGH_YIELD_FRACTION = 0.9

# The time spent collecting at the default threshold before a deferral is considered. It doubles
# after each deferral that fails.
MIN_ALARM_SECONDS = 0.01
MAX_ALARM_SECONDS = 1.0

# How often the monitor thread takes the GIL to check the program's settings and its activity.
CHECK_INTERVAL_SECONDS = 0.2
IDLE_CHECK_COUNT = 2
# A deferral lasts long enough to amortise the collections that preceded it, within these limits.
MIN_DEFERRAL_SECONDS = 2.0
MAX_DEFERRAL_SECONDS = 10.0

# After memory has ended a deferral, a collection is forced each time that memory grows by
# GROWTH_STEP_BYTES within GROWTH_TIMEOUT_SECONDS.
GROWTH_STEP_BYTES = 16 * MIB
GROWTH_TIMEOUT_SECONDS = 0.5
_NO_LIMIT_BYTES = 1 << 63

# 3.14.0 to 3.14.4 have an incremental collector, free-threaded builds already scale the threshold
# with the heap, and the thresholds may have other meanings after 3.15.
IS_SUPPORTED = (3, 14, 5) <= sys.version_info < (3, 16) and "free-threading" not in sys.version


class _Outcome(enum.Enum):
    EXPIRED = enum.auto()  # the deferral lasted until its time limit
    UNNEEDED = enum.auto()  # collecting is cheap, the process is idle, or the pacer is stopping
    FAILED = enum.auto()  # memory grew, collections are productive, or the program has settings


def _has_custom_thresholds() -> bool:
    """Return whether the thresholds are the program's: neither the default nor the pacer's."""
    young, middle, old = gc.get_threshold()
    is_known = young == DEFAULT_THRESHOLDS[0] or young in DEFERRED_THRESHOLDS
    return not is_known or middle != DEFAULT_THRESHOLDS[1] or old != DEFAULT_THRESHOLDS[2]


def _has_custom_settings() -> bool:
    return _has_custom_thresholds() or not gc.isenabled()


def _restore_threshold() -> None:
    if gc.get_threshold()[0] in DEFERRED_THRESHOLDS:
        gc.set_threshold(DEFAULT_THRESHOLDS[0])


class _Pacer:
    def __init__(self) -> None:
        self._meter = _core.GcMeter()
        self._budget = MemoryBudget()
        self._lock = threading.RLock()  # serialises enable, disable and fork
        self._is_enabled = False
        self._is_stopping = False  # requests that the monitor thread exit
        # threading.Thread.start would wait, inside a collection, for the new thread.
        self._start_monitor = functools.partial(_thread.start_joinable_thread, self._run_monitor)
        self._signals = () if WINDOWS else tuple(signal.valid_signals())

        # Only the monitor thread uses the next three attributes.
        self._level = 0  # an index into DEFERRED_THRESHOLDS
        self._last_outcome = _Outcome.UNNEEDED
        self._is_overridden = False  # the program set the default thresholds during a deferral
        self._meter.alarm_seconds = MIN_ALARM_SECONDS

        atexit.register(self.disable)
        register_at_fork(
            before=self._suspend_for_fork,
            after_in_parent=self._resume_after_fork,
            after_in_child=self._resume_after_fork,
        )

    def enable(self) -> None:
        with self._lock:
            self._is_enabled = True
            self._start_metering()

    def disable(self) -> None:
        with self._lock:
            self._is_enabled = False
            self._stop_metering()

    def _suspend_for_fork(self) -> None:
        """End any deferral: a child has no monitor thread, and os.fork warns about threads."""
        self._lock.acquire()
        self._stop_metering()

    def _resume_after_fork(self) -> None:
        if self._is_enabled:
            self._start_metering()
        self._lock.release()

    def _start_metering(self) -> None:
        if self._meter not in gc.callbacks:
            self._is_stopping = False
            self._arm_meter()
            gc.callbacks.append(self._meter)

    def _stop_metering(self) -> None:
        if self._meter in gc.callbacks:
            gc.callbacks.remove(self._meter)
        self._is_stopping = True
        monitor = self._meter.alarm_result
        if monitor is not None and not monitor.is_done():
            self._meter.wake()
            if monitor.ident == threading.get_ident():
                return  # a finalizer closed a loop on the monitor thread, which stops next
            monitor.join()
        self._meter.alarm_result = None
        _restore_threshold()

    def _arm_meter(self) -> None:
        self._meter.reset()
        self._meter.alarm = None if self._is_overridden else self._start_monitor

    # The methods below run on the monitor thread.

    def _run_monitor(self) -> None:
        try:
            self._last_outcome = self._try_deferral()
            while self._last_outcome is _Outcome.EXPIRED and self._run_default_interval():
                self._last_outcome = self._try_deferral()
            if self._last_outcome is not _Outcome.EXPIRED:
                self._level = 0
            if self._last_outcome is _Outcome.FAILED:
                self._meter.alarm_seconds = min(2 * self._meter.alarm_seconds, MAX_ALARM_SECONDS)
            else:
                self._meter.alarm_seconds = MIN_ALARM_SECONDS
        finally:
            _restore_threshold()
            self._arm_meter()  # This call is last, because it lets the next monitor thread start.

    def _run_default_interval(self) -> bool:
        """Let the collector run at its default threshold between two deferrals, and watch memory.

        Return True if collections have taken long enough to consider the next deferral.
        """
        self._meter.reset()
        _restore_threshold()
        while not self._is_stopping and self._meter.elapsed_seconds < CHECK_INTERVAL_SECONDS:
            self._meter.wait(2 * MIN_ALARM_SECONDS, self._budget.limit_bytes, False)
            if not self._budget.record_usage(_core.get_resident_bytes()):
                self._last_outcome = _Outcome.FAILED
                self._collect_while_memory_grows()
                return False
            if self._meter.collection_seconds >= MIN_ALARM_SECONDS:
                return True
        return False

    def _try_deferral(self) -> _Outcome:
        if self._meter.full_collection_count and self._last_outcome is _Outcome.EXPIRED:
            self._budget.refill()
        if _has_custom_settings():
            return _Outcome.FAILED
        if not self._is_collection_costly():
            return _Outcome.UNNEEDED
        if not self._budget.begin_deferral(_core.get_resident_bytes()):
            return _Outcome.FAILED
        deferral_seconds = 2 * self._meter.collection_seconds / MIN_COST_FRACTION
        self._meter.reset()
        gc.set_threshold(DEFERRED_THRESHOLDS[self._level])
        if not WINDOWS:
            signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        return self._monitor_deferral(
            min(max(deferral_seconds, MIN_DEFERRAL_SECONDS), MAX_DEFERRAL_SECONDS)
        )

    def _monitor_deferral(self, remaining_seconds: float) -> _Outcome:
        """Return when the deferral must end. `remaining_seconds` counts from the meter's reset."""
        previous_allocation_count = idle_check_count = 0
        while not self._is_stopping and idle_check_count < IDLE_CHECK_COUNT:
            self._meter.wait(CHECK_INTERVAL_SECONDS, self._budget.limit_bytes, True)
            is_within_limit = self._budget.record_usage(_core.get_resident_bytes())
            if gc.get_threshold() == DEFAULT_THRESHOLDS:
                self._is_overridden = True
            if self._is_overridden or _has_custom_settings():
                return _Outcome.FAILED
            if not is_within_limit:
                self._collect_while_memory_grows()
                return _Outcome.FAILED
            if self._meter.elapsed_seconds >= remaining_seconds:
                return _Outcome.EXPIRED
            allocation_count = gc.get_count()[0]
            if self._meter.collection_count:
                remaining_seconds -= self._meter.elapsed_seconds
                if not self._adjust_threshold():
                    return _Outcome.FAILED
                idle_check_count = 0
            elif allocation_count == previous_allocation_count:
                idle_check_count += 1
            else:
                idle_check_count = 0
            previous_allocation_count = allocation_count
        return _Outcome.UNNEEDED

    def _collect_while_memory_grows(self) -> None:
        """Force collections for as long as they free objects and memory continues to grow.

        The default threshold is not enough here. While a batch of requests finishes, deallocations
        keep the count at zero, so no collection starts, whatever garbage those requests leave.
        """
        while not self._is_stopping and not _has_custom_settings():
            self._meter.reset()
            gc.set_threshold(FORCING_THRESHOLD)
            self._meter.wait(CHECK_INTERVAL_SECONDS, _NO_LIMIT_BYTES, True)
            if gc.get_threshold()[0] == FORCING_THRESHOLD:
                gc.set_threshold(DEFAULT_THRESHOLDS[0])
            if self._is_stopping or not self._meter.collected_object_count:
                return
            limit_bytes = (_core.get_resident_bytes() or 0) + GROWTH_STEP_BYTES
            self._meter.wait(GROWTH_TIMEOUT_SECONDS, limit_bytes, False)
            if (_core.get_resident_bytes() or 0) <= limit_bytes:
                return

    def _adjust_threshold(self) -> bool:
        """Set the threshold from the latest collections. Return False if deferring is useless."""
        allocation_count = self._meter.collection_count * DEFERRED_THRESHOLDS[self._level]
        yield_fraction = self._meter.collected_object_count / allocation_count
        if yield_fraction > HIGH_YIELD_FRACTION:
            if self._level == 0:
                return False
            self._level -= 1
        elif yield_fraction < LOW_YIELD_FRACTION and self._is_collection_costly():
            self._level = min(self._level + 1, len(DEFERRED_THRESHOLDS) - 1)
        self._meter.reset()
        gc.set_threshold(DEFERRED_THRESHOLDS[self._level])
        return True

    def _is_collection_costly(self) -> bool:
        return self._meter.collection_seconds >= MIN_COST_FRACTION * self._meter.elapsed_seconds


_pacer = _Pacer()


def enable() -> Callable[[], None] | None:
    """Start pacing the collector, and return the function that stops it.

    Returns None if this Python's collector is not supported, resident memory cannot be read, or
    the program has set its own thresholds.
    """
    if not IS_SUPPORTED or _has_custom_thresholds() or not _can_read_memory():
        return None
    _pacer.enable()
    return _pacer.disable


@functools.cache
def _can_read_memory() -> bool:
    return _core.get_resident_bytes() is not None
