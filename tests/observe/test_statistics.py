import asyncio
import math
import threading
import time

import pytest

from reactorloop import Statistics


def test_iterations_and_callbacks_are_counted(reactor):
    before = reactor.statistics()
    assert (before.turns, before.utilization, before.delay_p99) == (0, 0, 0)
    for _ in range(3):
        reactor.call_soon(int)
    reactor.call_soon(int).cancel()
    reactor.call_soon(reactor.call_soon, reactor.stop)
    reactor.run_forever()
    after = reactor.statistics() - before
    assert (after.turns, after.callbacks, after.idle_time, after.utilization) == (2, 5, 0, 1)
    assert str(after).startswith("2 iterations, 5 callbacks, 100.0% busy")
    assert reactor.statistics() == reactor.statistics()


async def test_blocking_is_busy_and_waiting_is_idle(reactor):
    start, before = time.monotonic(), reactor.statistics()
    time.sleep(0.03)
    await asyncio.sleep(0.03)
    window, elapsed = reactor.statistics() - before, time.monotonic() - start
    assert min(window.busy_time, window.delay_max) >= 0.03
    assert 0 < window.idle_time <= elapsed - window.busy_time
    assert window.delay_p50 <= window.delay_p90 <= window.delay_p99 <= window.delay_max


async def test_reading_statistics_does_not_wake_an_idle_loop(reactor):
    def measure_idle_window():
        first = reactor.statistics()
        while (reactor.statistics() - first).idle_time < 0.02:  # Wait for the loop to block.
            time.sleep(0.005)
        first = reactor.statistics()
        time.sleep(0.05)
        return reactor.statistics() - first

    window = await asyncio.to_thread(measure_idle_window)
    assert (window.turns, window.busy_time) == (0, 0)
    assert window.idle_time >= 0.05


async def test_statistics_include_the_iteration_in_progress(reactor):
    snapshots = []
    thread = threading.Timer(0.05, lambda: snapshots.append(reactor.statistics()))
    thread.start()
    thread.join()
    assert snapshots[0].delay_max >= 0.05


def test_percentiles_weight_iterations_by_duration():
    one_stall = Statistics(1, 1, 1, 9, 0, 0, 1, {1: 1})
    percents = [0, 90, 95, 99, 100]
    assert list(map(one_stall.delay_percentile, percents)) == pytest.approx([0, 0, 0.5, 0.9, 1])
    mixed = Statistics(3, 3, 4, 0, 0, 0, 2, {1: 2, 2: 2})
    assert list(map(mixed.delay_percentile, [37.5, 75, 87.5])) == pytest.approx([0.5, 1, 1.5])
    for percent in -1, 101, math.nan:
        with pytest.raises(ValueError, match="percent"):
            mixed.delay_percentile(percent)
