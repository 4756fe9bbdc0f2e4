"""The metrics of every loop and pool, as labelled series. Any thread may read them.

A loop's label is the lowest number that no other open loop has, and a pool's label is its name
without a serial number. A closed loop or pool stays in its label's counters. So the series count
is bounded and counters never decrease, however many loops and pools are created.
"""

import asyncio
import collections
import copy
import functools
import itertools
import re
import threading
from collections.abc import Iterator, Mapping
from math import inf
from typing import Any, NamedTuple

from .._cpython.system import register_at_fork
from .._loop.loop import BaseLoop
from .._loop.pending import count_pending
from .._pool import pool as pools
from .._pool.executor import get_pool_statistics
from .._pool.load import read_pool_loads
from . import registry
from .statistics import enable_gc_timing, read_statistics

DELAY_BUCKETS_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, inf

Values = Mapping[object, float]  # by metric name, or by (metric name, state)
Table = collections.defaultdict[str, collections.Counter[Any]]  # Values by label
_create_table = functools.partial(Table, collections.Counter)


class Metric(NamedTuple):
    owner: str  # "loop" or "pool", which is also the name of the first label
    name: str
    unit: str  # "s", or the singular of what is counted
    is_counter: bool
    description: str
    states: tuple[str, ...] = ()  # the values of a second label, "state"


_LOOP_STATES = "callback", "gil", "gc", "idle"
_JOB_STATES = "queued", "running"
METRICS = (
    Metric("loop", "turns", "turn", True, "Loop iterations"),
    Metric("loop", "callbacks", "callback", True, "Callbacks and task steps that have run"),
    Metric("loop", "time", "s", True, "Loop time by state", _LOOP_STATES),
    Metric("loop", "tasks", "task", False, "Unfinished tasks"),
    Metric("loop", "timers", "timer", False, "Scheduled timers"),
    Metric("loop", "watches", "watch", False, "Pending reads, writes and accepts"),
    Metric("loop", "jobs", "job", False, "Pending jobs and child processes"),
    Metric("pool", "workers", "thread", False, "Worker threads", ("busy", "idle")),
    Metric("pool", "capacity", "thread", False, "Maximum number of concurrent jobs"),
    Metric("pool", "backlog", "job", False, "Jobs that are waiting to start"),
    Metric("pool", "completed_jobs", "job", True, "Completed jobs"),
    Metric("pool", "job_time", "s", True, "Job time by state", _JOB_STATES),
)


def _read_counters(source: BaseLoop | pools.Pool) -> Values:
    if isinstance(source, pools.Pool):
        jobs = get_pool_statistics(source)
        values: Any = {("job_time", state): getattr(jobs, f"{state}_time") for state in _JOB_STATES}
        return {"completed_jobs": jobs.completed, **values}
    totals = read_statistics(source)
    values = {("time", state): getattr(totals, f"{state}_time") for state in _LOOP_STATES}
    buckets = totals._histogram.items()
    for bound in DELAY_BUCKETS_SECONDS:  # the time in which the delay was at most `bound`
        busy_time = sum(time * min(1.0, bound / length) for length, time in buckets)
        values["delay", bound] = totals.idle_time + busy_time
    values["delay"] = sum(time * length / 2 for length, time in buckets)
    return {"turns": totals.turns, "callbacks": totals.callbacks, **values}


def _get_pool_label(name: object) -> str:
    return re.sub(r"-\d+\Z", "", str(name)).encode(errors="backslashreplace").decode()


class Metrics:
    def __init__(self) -> None:
        self._reset_state()
        registry.on_close.append(self._retire_source)
        pools.finalizer_callbacks.append(self._retire_source)
        register_at_fork(after_in_child=self._reset_state)
        enable_gc_timing()

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._retiring_queue: collections.deque[tuple[int | str, Values]] = collections.deque()
        self._loop_labels: dict[int, str] = {}  # by id(loop)
        self._retired = {"loop": _create_table(), "pool": _create_table()}
        self._maximums = {"loop": _create_table(), "pool": _create_table()}

    def _retire_source(self, source: BaseLoop | pools.Pool) -> None:
        key = _get_pool_label(source.name) if isinstance(source, pools.Pool) else id(source)
        self._retiring_queue.append((key, _read_counters(source)))
        if self._lock.acquire(blocking=False):  # A finalizer may run while the lock is held.
            try:
                self._drain_retiring_queue()
            finally:
                self._lock.release()

    def _drain_retiring_queue(self) -> None:
        while self._retiring_queue:
            key, counters = self._retiring_queue.popleft()
            if isinstance(key, str):
                self._retired["pool"][key].update(counters)
            else:
                label = self._loop_labels.pop(key, self._find_unused_label())
                self._retired["loop"][label].update(counters)

    def _find_unused_label(self) -> str:
        used_labels = set(self._loop_labels.values())
        return next(label for label in map(str, itertools.count()) if label not in used_labels)

    def _label_loops(self) -> dict[str, BaseLoop]:
        # Drain the queue first, so that no loop counts as both open and retired.
        self._drain_retiring_queue()
        loops = registry.get_open_loops()
        for loop in loops:
            self._loop_labels.setdefault(id(loop), self._find_unused_label())
        return {self._loop_labels[id(loop)]: loop for loop in loops}

    def get_loops(self) -> dict[str, BaseLoop]:
        """Return the open loops by label."""
        with self._lock:
            return self._label_loops()

    def read_counters(self, owner: str) -> Mapping[str, Values]:
        with self._lock:
            sources: Any = self._label_loops().items()
            if owner == "pool":
                sources = [(_get_pool_label(pool.name), pool) for pool in pools.list_pools()]
            table = copy.deepcopy(self._retired[owner])
            for label, source in sources:
                table[label].update(_read_counters(source))
            # A closing loop or pool is briefly in neither table, and a decrease means a restart.
            for label, counters in table.items():
                self._maximums[owner][label] |= counters
            return copy.deepcopy(self._maximums[owner])

    def _read_gauges(self, metric: Metric) -> Mapping[str, Values]:
        loops = self.get_loops().items()
        if metric.name == "tasks":  # This gauge is read alone, because it visits every task.
            return {label: {"tasks": len(asyncio.all_tasks(loop))} for label, loop in loops}
        if metric.owner == "loop":
            index = ("timers", "watches", "jobs").index(metric.name)
            return {label: {metric.name: count_pending(loop)[index]} for label, loop in loops}
        table = _create_table()
        for load in read_pool_loads(registry.get_open_loops()):
            gauges = table[_get_pool_label(load["name"])]
            gauges.update(capacity=load["max_workers"], backlog=load["queued"] + load["waiting"])
            gauges["workers", "busy"] += load["busy"]
            gauges["workers", "idle"] += max(0, load["workers"] - load["busy"])
        return table

    def read_series(self, metric: Metric) -> Iterator[tuple[dict[str, str], float]]:
        """Yield the labels and the value of each series of `metric`."""
        table = self.read_counters(metric.owner) if metric.is_counter else self._read_gauges(metric)
        for label, values in sorted(table.items()):
            if not metric.states:
                yield {metric.owner: label}, values[metric.name]
            for state in metric.states:
                yield {metric.owner: label, "state": state}, values[metric.name, state]


get_process_metrics = functools.cache(Metrics)
