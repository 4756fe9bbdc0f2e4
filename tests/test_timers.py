import asyncio
import gc
import math
import socket
import tracemalloc

import pytest
from loop_helpers import run_iterations, wait_until

from reactorloop import timers


async def test_timeout_fires_once_with_its_arguments(virtual):
    calls = []
    timer = timers.set_timeout(5, lambda *args: calls.append((virtual.time(), args)), 1, 2)
    timers.set_timeout(1, pytest.fail, "a cancelled timer fired").cancel()
    await asyncio.sleep(60)
    assert (calls, timer.when(), timer.cancelled()) == ([(5, (1, 2))], 5, False)
    assert repr(timer).endswith("<lambda> when=5.0>")


async def test_refresh_postpones_and_rearms_but_does_not_undo_cancel(virtual):
    calls = []
    timer = timers.set_timeout(5, lambda: calls.append(virtual.time()))
    for delay in 3, 3, 10:
        await asyncio.sleep(delay)
        assert timer.refresh() is timer
    await asyncio.sleep(10)
    timer.cancel()
    timer.refresh()
    await asyncio.sleep(10)
    assert calls == [11, 21]


async def test_refreshing_a_timer_that_is_already_due_postpones_it(virtual):
    calls = []
    timers.set_timeout(5, lambda: second.refresh())
    second = timers.set_timeout(5, lambda: calls.append(virtual.time()))
    await asyncio.sleep(60)
    assert calls == [10]


async def test_refresh_allocates_nothing(reactor):
    timer = timers.set_timeout(60, print)
    handle = timer.refresh()._handle

    def measure_peak_bytes():
        tracemalloc.start()
        try:
            for _ in range(10_000):
                timer.refresh()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # tracemalloc also counts other threads' allocations, such as pytest-xdist's messages.
    assert min(measure_peak_bytes() for _ in range(5)) < 500
    assert (timer._handle, len(reactor.pending().timers)) == (handle, 1)


async def test_immediate_runs_after_io_and_before_other_timers(reactor):
    calls = []
    client, server = socket.socketpair()
    with client, server:
        timers.set_timeout(0, calls.append, "timeout")
        timers.set_immediate(calls.append, "first immediate")
        timers.set_immediate(calls.append, "second immediate")
        reactor.add_writer(client, lambda: (calls.append("I/O"), reactor.remove_writer(client)))
        await run_iterations()
    assert calls == ["I/O", "first immediate", "second immediate", "timeout"]


async def test_interval_does_not_drift(virtual):
    calls = []
    timer = timers.set_interval(
        0.1, lambda: (calls.append(virtual.time()), virtual._clock.advance(0.03))
    )
    await asyncio.sleep(1000.05)
    timer.cancel()
    assert calls == [count * 0.1 for count in range(1, 10_001)]


EXPECTED_CALL_TIMES = {
    "skip": [10, 40, 50, 60],
    "burst": [10, 35, 35, 40],
    "delay": [10, 45, 55, 65],
}


@pytest.mark.parametrize("missed", EXPECTED_CALL_TIMES)
@pytest.mark.parametrize("style", ["function", "coroutine", "every"])
async def test_missed_ticks_follow_the_policy(virtual, missed, style):
    calls = []

    def record_tick():
        calls.append(virtual.time())
        if len(calls) == 4 and style != "every":
            timer.cancel()
        return 25 if len(calls) == 1 else 0

    async def run_async_tick():
        await asyncio.sleep(record_tick())

    def run_blocking_tick():
        virtual._clock.advance(record_tick())

    if style == "every":
        async for _ in timers.every(10, missed=missed):
            await run_async_tick()
            if len(calls) == 4:
                break
    else:
        fn = run_async_tick if style == "coroutine" else run_blocking_tick
        timer = timers.set_interval(10, fn, missed=missed)
        await asyncio.sleep(500)
    assert calls == EXPECTED_CALL_TIMES[missed]


@pytest.mark.parametrize("callback_seconds", [0, 4])
async def test_refreshing_an_interval_restarts_its_schedule(virtual, callback_seconds):
    async def record_tick():
        calls.append(virtual.time())
        await asyncio.sleep(callback_seconds)

    calls, timer = [], timers.set_interval(10, record_tick)
    await asyncio.sleep(13)
    timer.refresh()
    await asyncio.sleep(26)
    timer.cancel()
    assert calls == [10, 23, 33]


async def test_cancelled_wait_keeps_its_tick(virtual):
    ticks = timers.every(10)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(ticks), 3)
    assert [await anext(ticks), await anext(ticks)] == [10, 20]


async def test_errors_reach_the_exception_handler_and_the_interval_continues(virtual, reports):
    def raise_key_error():
        raise KeyError

    async def raise_index_error():
        await asyncio.sleep(0.1)
        raise IndexError

    intervals = [timers.set_interval(1, raise_key_error), timers.set_interval(1, raise_index_error)]
    await asyncio.sleep(2.5)
    for timer in intervals:
        timer.cancel()
    assert [type(report["exception"]) for report in reports] == [KeyError, IndexError] * 2
    assert "raise_key_error()" in reports[0]["message"]
    assert reports[1]["message"].endswith("raise_index_error")


async def test_coroutine_is_kept_alive_while_it_runs(virtual):
    async def wait_forever():
        await virtual.create_future()

    timers.set_immediate(wait_forever)
    await run_iterations()
    gc.collect()
    assert len(asyncio.all_tasks()) == 2


@pytest.mark.parametrize("period", [0, -1, math.nan, 1e-300])
async def test_invalid_period_raises_value_error(reactor, period):
    with pytest.raises(ValueError, match="period"):
        timers.set_interval(period, print)
    with pytest.raises(ValueError, match="period"):
        timers.every(period)


async def test_invalid_arguments_raise_and_schedule_nothing(reactor):
    with pytest.raises(ValueError, match="NaN"):
        timers.set_timeout(math.nan, print)
    with pytest.raises(ValueError, match="missed"):
        timers.every(1, missed="ignore")
    with pytest.raises(TypeError, match="callable"):
        timers.set_timeout(1, None)
    with pytest.raises(RuntimeError, match="no running event loop"):
        await asyncio.to_thread(timers.set_timeout, 1, print)
    assert not reactor.pending()


async def test_timers_work_on_any_loop(loop):
    calls = []
    timer = timers.set_interval(0.001, calls.append, "tick").unref().refresh()
    await wait_until(lambda: len(calls) >= 3)
    timer.cancel()
    assert (timer.has_ref(), timer.ref().has_ref(), timer.cancelled()) == (False, True, True)
