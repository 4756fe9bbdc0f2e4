"""Makes the standard clock functions follow a virtual clock while its loop runs."""

import functools
import math
import sys
from datetime import UTC
from threading import TIMEOUT_MAX, RLock, get_ident, local
from typing import TYPE_CHECKING, Any

from ... import _core
from ..._cpython.loop import get_running_loop_or_none
from ..._cpython.system import register_at_fork

if TYPE_CHECKING:
    from .virtual_clock import VirtualClock

# These standard modules read the clock to compute the timeouts of real waits.
_REAL_TIME_MODULES = frozenset(
    "asyncio concurrent multiprocessing queue selectors socket subprocess threading".split()
)
# These functions in those modules call a user's function, as in to_thread(time.monotonic).
_TRAMPOLINE_FUNCTIONS = "run", "_run"
# Every multiple of this resolution is exact in a float, so an hour adds exactly 3600 seconds.
_RESOLUTION_SECONDS = 2.0**-20
# A thread that reads the clock this often or for this long in one iteration is busy-waiting.
_BUSY_WAIT_READ_COUNT, _BUSY_WAIT_SECONDS = 10_000, 1.0

_lock = RLock()
_active_patches: dict[int, PatchedTime] = {}  # keyed by the ID of the loop's thread


def round_up(seconds: float) -> float:
    return math.ceil(seconds / _RESOLUTION_SECONDS) * _RESOLUTION_SECONDS


def add_seconds(start_time: float, seconds: float) -> float:
    """Return `start_time` plus `seconds`, rounded so that the difference is at least `seconds`."""
    end_time = start_time + seconds
    return math.nextafter(end_time, math.inf) if end_time - start_time < seconds else end_time


class PatchedTime:
    """One clock's monotonic and wall time. Both start from the real time and never decrease."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock, self._thread_id = clock, 0
        self._times = clock._get_loop_time(), 0.0, 0.0  # the loop, monotonic and wall time
        self._reads = local()  # each thread's clock reads during one iteration of the loop

    def set_active(self, is_active: bool) -> None:
        """Install or remove the clock patch. Only the loop's thread may install it."""
        with _lock:
            if is_active:
                loop_time, monotonic, wall = self._update_times()
                monotonic = max(monotonic, round_up(_core.get_real_time()))
                wall = max(wall, round_up(_core.get_real_wall_time()))
                self._times, self._thread_id = (loop_time, monotonic, wall), get_ident()
                _active_patches[self._thread_id] = self
            elif _active_patches.get(self._thread_id) is self:
                del _active_patches[self._thread_id]
            _core.patch_clocks(_substitute_result if _active_patches else None)

    def _update_times(self) -> tuple[float, float, float]:
        (previous_time, monotonic, wall), now = self._times, self._clock._get_loop_time()
        if (seconds := now - previous_time) > 0:
            self._times = now, add_seconds(monotonic, seconds), add_seconds(wall, seconds)
        return self._times

    def _detect_busy_wait(self) -> None:
        """Advance the clock at real speed for a caller that busy-waits on it."""
        reads, now = self._reads, _core.get_real_time()
        iteration = getattr(self._clock._loop(), "_iteration_count", 0)
        if iteration != getattr(reads, "iteration", None):
            reads.iteration, reads.count, reads.first_time, reads.last_time = iteration, 0, now, now
        reads.count += 1
        duration_seconds = reads.last_time - reads.first_time
        if reads.count > _BUSY_WAIT_READ_COUNT or duration_seconds > _BUSY_WAIT_SECONDS:
            self._clock._catch_up(self._times[0] + (now - reads.last_time))
        reads.last_time = now

    def substitute_result(self, function_name: str, value: Any) -> object:
        if function_name == "sleep":
            if not isinstance(value, int | float) or not 0 < value < TIMEOUT_MAX:
                return None
            end_time = add_seconds(self._clock._get_loop_time(), value)
            return functools.partial(self._clock._catch_up, end_time)
        self._detect_busy_wait()
        _, monotonic, wall = self._update_times()
        seconds = monotonic if function_name.startswith("monotonic") else wall
        match function_name:
            case "monotonic_ns" | "time_ns":
                return int(seconds) * 10**9 + math.ceil(seconds % 1 * 1e9)
            case "now":
                return value.fromtimestamp(seconds, value.tzinfo)
            case "today":
                return value.fromtimestamp(seconds)
            case "utcnow":
                return value.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        return seconds


def _substitute_result(function_name: str, value: Any) -> object:
    """Return the virtual result of a clock function, given its real result as `value`.

    For sleep(), `value` is the argument, and the result is None or a callback for the sleep's end.
    """
    patched_time = _active_patches.get(get_ident())
    if patched_time is None and get_running_loop_or_none() is None:  # another loop keeps real time
        patched_time = next(reversed(_active_patches.copy().values()), None)
    if patched_time is None or (
        (caller := sys._getframe().f_back) is not None
        and str(caller.f_globals.get("__name__")).partition(".")[0] in _REAL_TIME_MODULES
        and caller.f_code.co_name not in _TRAMPOLINE_FUNCTIONS
    ):
        return None if function_name == "sleep" else value
    return patched_time.substitute_result(function_name, value)


def _reset_after_fork() -> None:
    global _lock, _active_patches
    _lock, _active_patches = RLock(), {}
    _core.patch_clocks(None)


_core.patch_clocks(None)  # records the original functions before another tool can replace them
register_at_fork(after_in_child=_reset_after_fork)
