"""Reads the load of each thread pool, including waiting callers. Any thread may read the load."""

import dataclasses
import sys
import threading
from collections.abc import Iterable
from typing import Any

from .executor import get_pool_statistics
from .pool import list_pools

_ANYIO_POOL_NAME = "AnyIO worker thread"


def _read_anyio_limiters(loops: Iterable[object]) -> list[Any]:
    """Return the statistics of each default limiter. anyio's accessor works only on the loop."""
    try:
        key = sys.modules["anyio._backends._asyncio"]._default_thread_limiter
        variables = sys.modules["anyio.lowlevel"]._run_vars
    except KeyError, AttributeError:  # anyio is not in use, or is an unknown release.
        return []
    limiters = (variables.get(loop, {}).get(key) for loop in loops)
    return [limiter.statistics() for limiter in limiters if limiter is not None]


def read_pool_loads(loops: Iterable[object]) -> list[dict[str, Any]]:
    """Return each pool's name and ExecutorStatistics fields.

    A closed pool's `max_workers` is 0. anyio's entry includes the default limiters of `loops`, and
    its totals are None when anyio uses its own threads.
    """
    loads = []
    for pool in list_pools():
        loads.append({"name": str(pool.name), **dataclasses.asdict(get_pool_statistics(pool))})
        if pool.is_closed():
            loads[-1]["max_workers"] = 0
    if not (limiters := _read_anyio_limiters(loops)):
        return loads
    load = next((entry for entry in loads if entry["name"] == _ANYIO_POOL_NAME), None)
    if load is None or not load["max_workers"]:  # anyio is using its own threads.
        thread_count = sum(thread.name == _ANYIO_POOL_NAME for thread in threading.enumerate())
        load = {"name": _ANYIO_POOL_NAME, "max_workers": sys.maxsize, "workers": thread_count}
        load |= dict.fromkeys(["busy", "queued", "waiting"], 0)
        load |= dict.fromkeys(["completed", "queued_time", "running_time"])
        loads.append(load)
    # Calls that pass their own limiter use workers, but not the default limiter's free tokens.
    busy_count = max(load["busy"], sum(limiter.borrowed_tokens for limiter in limiters))
    free_count = sum(max(0, limiter.total_tokens - limiter.borrowed_tokens) for limiter in limiters)
    load["max_workers"] = min(load["max_workers"], busy_count + free_count)
    load["busy"] = min(busy_count, load["max_workers"])
    load["waiting"] += sum(limiter.tasks_waiting for limiter in limiters)
    return loads
