"""Exports the metrics of every loop and pool through `prometheus_client`."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._cpython import background
from .._cpython.system import register_at_fork
from .._observe import registry as loop_registry
from .._observe.metrics import DELAY_BUCKETS_SECONDS, METRICS, get_process_metrics
from .._observe.stall_log import logger

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

__all__ = ["install"]

# A histogram counts observations, but the delay is known for every instant.
_OBSERVATIONS_PER_SECOND = 1000
_PUBLISH_INTERVAL_SECONDS = 1
_FILE_ID_PREFIX = "reactorloop-"


class _Collector:
    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for metric in METRICS:
            family_class: Any = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = family_class(
                f"reactorloop_{metric.owner}_{metric.name}",
                metric.description,
                labels=[metric.owner, "state"] if metric.states else [metric.owner],
                unit="seconds" if metric.unit == "s" else "",
            )
            for labels, value in get_process_metrics().read_series(metric):
                family.add_metric(list(labels.values()), value)
            yield family
        yield self._collect_delay()

    def _collect_delay(self) -> Metric:
        from prometheus_client.core import HistogramMetricFamily
        from prometheus_client.utils import floatToGoString

        family = HistogramMetricFamily(
            "reactorloop_loop_delay",
            "Time that an event would wait for a poll, observed once per millisecond",
            labels=["loop"],
            unit="seconds",
        )
        format_bound: Any = floatToGoString
        for label, totals in sorted(get_process_metrics().read_counters("loop").items()):
            buckets = [
                (format_bound(bound), round(totals["delay", bound] * _OBSERVATIONS_PER_SECOND))
                for bound in DELAY_BUCKETS_SECONDS
            ]
            family.add_metric([label], buckets, totals["delay"] * _OBSERVATIONS_PER_SECOND)
        return family


_collector = _Collector()


class _Publisher:
    """Copies this process's metrics to the files that MultiProcessCollector merges.

    The files are separate from the program's own, so that a fork never inherits the program's
    lock held, and so that removing an exited worker's gauges affects only these metrics.
    """

    def __init__(self, directory: str) -> None:
        from prometheus_client import values

        create_value_class: Any = values.MultiProcessValue
        file_id = f"{_FILE_ID_PREFIX}{os.getpid()}"
        if interpreter_id := background.get_interpreter_id():
            file_id += f"-{interpreter_id}"
        self._directory = directory
        self._value_class = create_value_class(lambda: file_id)
        self._values: dict[object, Any] = {}  # by sample name and label values
        self._gauge_keys: set[object] = set()
        self._published_totals: dict[object, float] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        background.start_background_thread("reactorloop-metrics", self._run, self._stopped.set)
        background.call_at_exit(self._publish_at_exit)

    def _run(self) -> None:
        has_failed = False
        while not self._stopped.is_set():
            try:
                self._publish_metrics()
                self._remove_stale_gauges()
            except Exception:
                if not has_failed:
                    logger.exception("Cannot write metrics to %r", self._directory)
                has_failed = True
            self._stopped.wait(_PUBLISH_INTERVAL_SECONDS)

    def _publish_at_exit(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):  # The program may have removed the directory.
            self._publish_metrics()

    def _publish_metrics(self) -> None:
        with self._lock:
            stale_gauge_keys, self._gauge_keys = self._gauge_keys, set()
            for family in _collector.collect():
                lower_bucket_total = 0.0
                for name, labels, value, *_ in family.samples:
                    if "le" in labels:  # The files store buckets that are not cumulative.
                        value, lower_bucket_total = value - lower_bucket_total, value
                    elif name.endswith("_count"):  # The merge computes this from the buckets.
                        lower_bucket_total = 0.0
                        continue
                    self._write_sample(family, name, labels, value)
            for key in stale_gauge_keys - self._gauge_keys:
                self._values[key].set(0)

    def _write_sample(self, family: Metric, name: str, labels: Any, value: float) -> None:
        key = name, *labels.values()
        if key not in self._values:
            identity = family.type, family.name, name, tuple(labels), tuple(labels.values())
            self._values[key] = self._value_class(*identity, family.documentation, "livesum")
        if family.type == "gauge":
            self._values[key].set(value)
            self._gauge_keys.add(key)
        elif (increase := value - self._published_totals.get(key, 0)) > 0:
            # Increment, since the file may hold the total of an earlier process with this PID.
            self._values[key].inc(increase)
            self._published_totals[key] = value

    def _remove_stale_gauges(self) -> None:
        """Remove the gauges of exited workers, as mark_process_dead() does. Counters remain."""
        prefix = f"gauge_livesum_{_FILE_ID_PREFIX}"
        for name in glob.glob(f"{prefix}[0-9]*.db", root_dir=self._directory):
            pid = int(name.removeprefix(prefix).removesuffix(".db").partition("-")[0])
            if background.has_process_exited(pid):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._directory, name))


@functools.cache
def _enable_publishing(directory: str) -> None:
    """Start a publisher in each process that has a loop, and so not in a pre-fork master."""
    started: dict[str, object] = {}

    def start_publisher(_loop: object = None) -> None:
        token = object()
        if started.setdefault("token", token) is token:  # Only the first thread gets its own token.
            try:
                _Publisher(directory)
            except RuntimeError as error:
                logger.warning("Cannot start the thread that publishes metrics: %s", error)

    register_at_fork(after_in_child=started.clear)
    loop_registry.on_open.append(start_publisher)
    if loop_registry.get_open_loops():
        start_publisher()


def install(registry: CollectorRegistry | None = None) -> None:
    """Export the metrics of every loop and pool. Calling this again has no effect.

    If PROMETHEUS_MULTIPROC_DIR is set, each process that has a loop writes its metrics there once
    per second, and a `MultiProcessCollector` exports their sums.

    Args:
        registry: The registry to add the metrics to. None selects the default registry. It is
            ignored in multiprocess mode, where its own collector would export them a second time.

    Raises:
        ImportError: `prometheus_client` is not installed.
    """
    from prometheus_client import REGISTRY

    get_process_metrics()
    if directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        _enable_publishing(directory)
        return
    registry = REGISTRY if registry is None else registry
    with contextlib.suppress(KeyError):
        registry.unregister(_collector)
    registry.register(_collector)
