"""Repeating a scenario leaks no objects, memory blocks, references or descriptors."""

import array
import asyncio
import gc
import sys
import sysconfig

import pytest
from loop_helpers import count_open_descriptors, run_iterations
from scenarios import MESSAGE, SCENARIOS

import reactorloop

RUNS_PER_WINDOW = 40
WARM_UP_WINDOWS = 2
MEASURED_WINDOWS = 4


def count_resources(loop):
    """Return the counts of objects, memory blocks, descriptors and selected references."""
    loop.run_until_complete(run_iterations(20))
    gc.collect()
    # The type attribute cache fills slowly, and each new entry releases a reference to None.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()  # a free-threaded build frees the cached objects only in this collection
    tracked_objects = [loop, MESSAGE, asyncio.Future]
    tracked_objects += [
        value for value in vars(reactorloop._core).values() if isinstance(value, type)
    ]
    reference_counts = [sys.getrefcount(tracked) for tracked in tracked_objects]
    counts = [len(gc.get_objects()), sys.getallocatedblocks(), count_open_descriptors()]
    # A list would retain a memory block for each large count, which the next call would count.
    return array.array("q", counts + reference_counts)


@pytest.mark.parametrize("name", SCENARIOS)
def test_repeated_scenario_leaks_nothing(reactor, name, tmp_path, tls):
    def measure_growth():
        before = count_resources(reactor)
        for _ in range(RUNS_PER_WINDOW):
            reactor.run_until_complete(SCENARIOS[name](reactor, tmp_path, tls))
        return [
            after - earlier for after, earlier in zip(count_resources(reactor), before, strict=True)
        ]

    for _ in range(WARM_UP_WINDOWS):  # caches and free lists grow in the first windows
        measure_growth()
    windows = [measure_growth() for _ in range(MEASURED_WINDOWS)]
    # The sum also catches a leak that comes in bursts, or on only every second repetition.
    totals = [sum(changes) for changes in zip(*windows, strict=True)]
    limit = MEASURED_WINDOWS * RUNS_PER_WINDOW * 0.4
    leaks = {index: total for index, total in enumerate(totals) if abs(total) > limit}
    if name == "subprocess" and sysconfig.get_config_var("Py_GIL_DISABLED"):
        leaks.pop(1, None)  # subprocess's ExitStack retains memory blocks on any loop
    assert leaks == {}, windows
