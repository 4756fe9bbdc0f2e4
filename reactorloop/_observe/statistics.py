"""The result of `loop.statistics()`: utilization and delay."""

import gc
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .. import _core

_TIME_FIELDS = "busy_time", "idle_time", "gil_time", "gc_time"


def enable_gc_timing() -> None:
    """Time collections from now on. This is off by default, since `gc.callbacks` is public."""
    if _core.record_collection not in gc.callbacks:
        gc.callbacks.append(_core.record_collection)


@dataclass(frozen=True, slots=True)
class Statistics:
    """The result of `Loop.statistics`, in seconds. `later - earlier` covers the time between them.

    The delay is how long an event that arrives at a random time waits for a poll: zero in an idle
    loop, and otherwise the rest of the iteration, which includes any initial wait for the GIL.

    Attributes:
        turns: The number of loop iterations.
        callbacks: The number of callbacks that have run.
        busy_time: The time in which the loop had work to do.
        idle_time: The time in which the loop waited for events.
        gil_time: The part of `busy_time` spent waiting for the GIL after a poll.
        gc_time: The part of `busy_time` spent in garbage collection, on any thread. Timing starts
            with the process's first `statistics()` call, slow-callback hook or metrics exporter.
        delay_max: The maximum delay, which is the length of the longest iteration.
    """

    turns: int
    callbacks: int
    busy_time: float
    idle_time: float
    gil_time: float
    gc_time: float
    delay_max: float
    _histogram: Any = field(repr=False)  # a Counter of the busy time, by iteration length

    def __sub__(self, earlier: Statistics) -> Statistics:
        if not isinstance(earlier, Statistics):
            return NotImplemented
        histogram = self._histogram - earlier._histogram
        changes = [getattr(self, name) - getattr(earlier, name) for name in _TIME_FIELDS]
        busy, idle, gil, gc_time = (max(0.0, seconds) for seconds in changes)
        delay_max = self.delay_max
        if delay_max <= earlier.delay_max:
            delay_max = min(delay_max, max(histogram, default=0.0))
        turns, callbacks = self.turns - earlier.turns, self.callbacks - earlier.callbacks
        return Statistics(turns, callbacks, busy, idle, gil, gc_time, delay_max, histogram)

    def __str__(self) -> str:
        return (
            f"{self.turns} iterations, {self.callbacks} callbacks, {self.utilization:.1%} busy "
            f"({self.callback_time:.3f} s in callbacks, {self.gil_time:.3f} s for the GIL, "
            f"{self.gc_time:.3f} s collecting); "
            f"delay p50 {self.delay_p50 * 1e3:.3f} ms, p99 {self.delay_p99 * 1e3:.3f} ms, "
            f"max {self.delay_max * 1e3:.3f} ms"
        )

    @property
    def callback_time(self) -> float:
        """The busy time less `gil_time` and `gc_time`."""
        return max(0.0, self.busy_time - self.gil_time - self.gc_time)

    @property
    def utilization(self) -> float:
        """The busy time as a fraction of the loop's running time, from 0 to 1."""
        total = self.busy_time + self.idle_time
        return self.busy_time / total if total else 0.0

    def delay_percentile(self, percent: float) -> float:
        """Return the delay in seconds at the percentile `percent`, accurate to 7%.

        Raises:
            ValueError: `percent` is not between 0 and 100.
        """
        if not 0 <= percent <= 100:
            raise ValueError(f"percent must be from 0 to 100, got {percent!r}")
        # In an iteration longer than d, the delay exceeds d for (length - d) seconds.
        tail_time = (1 - percent / 100) * (self.idle_time + sum(self._histogram.values()))
        lengths = sorted(self._histogram, reverse=True)
        time = count = 0.0
        for length, shorter in zip(lengths, [*lengths[1:], 0.0], strict=False):
            time += self._histogram[length]
            count += self._histogram[length] / length
            if (delay := (time - tail_time) / count) >= shorter:
                return min(delay, self.delay_max)
        return 0.0

    @property
    def delay_p50(self) -> float:
        """The median delay."""
        return self.delay_percentile(50)

    @property
    def delay_p90(self) -> float:
        """The 90th percentile of the delay."""
        return self.delay_percentile(90)

    @property
    def delay_p99(self) -> float:
        """The 99th percentile of the delay."""
        return self.delay_percentile(99)


def read_statistics(loop: _core.LoopCore) -> Statistics:
    enable_gc_timing()
    iterations, callbacks, *nanoseconds, histogram = loop._read_counters()
    idle, gil, gc_time, max_delay = (value / 1e9 for value in nanoseconds)
    by_length = Counter({length / 1e9: time / 1e9 for length, time in histogram.items()})
    busy = sum(by_length.values())
    return Statistics(iterations, callbacks, busy, idle, gil, gc_time, max_delay, by_length)
