"""Exports the metrics of every loop and pool through OpenTelemetry."""

from __future__ import annotations

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .. import _core
from .._cpython.system import register_at_fork
from .._observe.metrics import METRICS, Metric, get_process_metrics
from .._observe.statistics import Statistics, read_statistics

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider, Observation

__all__ = ["install"]

# OpenTelemetry's naming conventions use singular nouns, with the suffixes .count and .limit.
_INSTRUMENT_NAMES = {
    "tasks": "task.count",
    "timers": "timer.count",
    "watches": "watch.count",
    "jobs": "job.count",
    "workers": "worker.count",
    "capacity": "worker.limit",
    "backlog": "job.queued",
    "completed_jobs": "job.completed",
    "job_time": "job.time",
}
_MAX_BASELINES_PER_WINDOW = 100


def _create_attributes(labels: dict[str, str]) -> dict[str, str]:
    owner, label = next(iter(labels.items()))
    attributes = {f"reactorloop.{owner}.{'id' if owner == 'loop' else 'name'}": label}
    if "state" in labels:
        attributes[f"reactorloop.{owner}.state"] = labels["state"]
    return attributes


def _observe_metric(metric: Metric, _options: object) -> Iterator[Observation]:
    from opentelemetry.metrics import Observation

    for labels, value in get_process_metrics().read_series(metric):
        yield Observation(value, _create_attributes(labels))


class _Baseline(NamedTuple):
    time: float
    statistics: Statistics


class _DelayWindow:
    """The delay over a sliding window, as gauges, since OpenTelemetry has no observable histogram.

    A callback cannot tell which reader is collecting. With a window that began at the previous
    collection, only the first reader to collect after a stall would see it.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._baselines: weakref.WeakKeyDictionary[_core.LoopCore, collections.deque[_Baseline]] = (
            weakref.WeakKeyDictionary()
        )
        self._create_lock()
        register_at_fork(after_in_child=self._create_lock)

    def _create_lock(self) -> None:
        self._lock = threading.Lock()

    def _read_window(self, loop: _core.LoopCore) -> Statistics:
        """Return the statistics since the newest baseline that is older than the window."""
        with self._lock:
            now, totals = _core.get_real_time(), read_statistics(loop)
            baselines = self._baselines.setdefault(loop, collections.deque())
            if (
                not baselines
                or now - baselines[-1].time > self._seconds / _MAX_BASELINES_PER_WINDOW
            ):
                baselines.append(_Baseline(now, totals))
            while len(baselines) > 1 and now - baselines[1].time >= self._seconds:
                baselines.popleft()
            oldest = baselines[0]
        return totals - oldest.statistics if now - oldest.time >= self._seconds else totals

    def observe_delay(self, attribute: str, _options: object) -> Iterator[Observation]:
        from opentelemetry.metrics import Observation

        for label, loop in get_process_metrics().get_loops().items():
            delay = getattr(self._read_window(loop), attribute)
            yield Observation(delay, _create_attributes({"loop": label}))


def install(meter_provider: MeterProvider | None = None, *, delay_window: float = 75.0) -> None:
    """Export the metrics of every loop and pool.

    Args:
        meter_provider: The provider to add the metrics to. None selects the global provider, which
            may be set later.
        delay_window: The minimum number of seconds that the delay gauges cover. Every reader whose
            interval is shorter sees every stall. The default suits the SDK's interval of 60 s.

    Raises:
        ImportError: `opentelemetry-api` is not installed.
        ValueError: `delay_window` is not positive and finite.
    """
    from opentelemetry.metrics import get_meter

    if not 0 < delay_window < math.inf:
        raise ValueError(f"delay_window must be a positive number of seconds, got {delay_window!r}")
    get_process_metrics()
    meter = get_meter("reactorloop", meter_provider=meter_provider)
    for metric in METRICS:
        create_instrument: Callable[..., object] = meter.create_observable_up_down_counter
        if metric.is_counter:
            create_instrument = meter.create_observable_counter
        name = f"reactorloop.{metric.owner}.{_INSTRUMENT_NAMES.get(metric.name, metric.name)}"
        unit = "s" if metric.unit == "s" else f"{{{metric.unit}}}"
        callback = functools.partial(_observe_metric, metric)
        create_instrument(name, [callback], unit, metric.description)
    window = _DelayWindow(delay_window)
    for name in "p50", "p90", "p99", "max":
        callback = functools.partial(window.observe_delay, f"delay_{name}")
        description = f"Time that an event would wait for a poll: {name}"
        meter.create_observable_gauge(
            f"reactorloop.loop.delay.{name}", [callback], "s", description
        )
