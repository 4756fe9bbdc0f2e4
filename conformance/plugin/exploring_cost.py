"""A pytest plugin that times explored runs beside plain runs of the same tests.

Each test's first two perturbed runs are followed by a plain run. The totals go to the JSON file
that CONFORMANCE_COST_PATH names.
"""

import collections
import json
import os
from pathlib import Path
from time import perf_counter

from reactorloop.testing.plugin import protocol

_total_seconds: dict[str, float] = collections.defaultdict(float)
_run_schedule = protocol._run_schedule


def _run_and_compare(hooks, item, schedule):
    start_time = perf_counter()
    result = _run_schedule(hooks, item, schedule)
    end_time, first_seed = perf_counter(), item.config.option.reactorloop_seed
    if schedule.seed in (first_seed, first_seed + 1) and not (result.error or result.is_final):
        _run_schedule(hooks, item, None)
        _total_seconds["plain"] += perf_counter() - end_time
        _total_seconds["explored"] += end_time - start_time
        _total_seconds["delays"] += sum(p.amount for p in schedule.applied if p.point.is_delay)
    return result


def pytest_configure() -> None:
    protocol._run_schedule = _run_and_compare


def pytest_unconfigure() -> None:
    Path(os.environ["CONFORMANCE_COST_PATH"]).write_text(json.dumps(_total_seconds))
