"""Timer order, cancellation and precision, and timers under a patched clock."""

import asyncio
import contextlib
import math
import random
import time
from unittest import mock

import pytest
from loop_helpers import run_iterations

import reactorloop


async def test_timers_run_in_deadline_order_after_random_cancellations(loop):
    rng, calls, now = random.Random(1), [], loop.time()
    deadlines = [now - rng.random() for _ in range(20_000)]
    handles = {when: loop.call_at(when, calls.append, when) for when in deadlines}
    for when in rng.sample(list(handles), 15_000):
        handles.pop(when).cancel()
    await run_iterations()
    assert calls == sorted(handles)


async def test_equal_deadlines_run_in_the_order_scheduled(reactor):
    calls = []
    for number in range(100):
        reactor.call_at(1, calls.append, number)
    await run_iterations()
    assert calls == list(range(100))


async def test_due_timer_can_still_be_cancelled(loop):
    calls = []
    loop.call_at(1, lambda: second_timer.cancel())
    second_timer = loop.call_at(2, calls.append, "cancelled")
    loop.call_at(3, calls.append, "kept")
    await run_iterations()
    assert calls == ["kept"]


async def test_timers_never_fire_early(reactor):
    for step in range(60):
        fired_at = reactor.create_future()
        handle = reactor.call_later(
            step * 3.7e-5, lambda fired_at=fired_at: fired_at.set_result(time.monotonic())
        )
        assert await fired_at >= handle.when()


async def test_earlier_timer_shortens_the_wait_timeout(loop):
    distant_timer = loop.call_later(3600, pytest.fail, "the 3600 s timer fired")
    await asyncio.to_thread(time.sleep, 0.01)
    assert await asyncio.sleep(0.001, "woken") == "woken"
    distant_timer.cancel()


@pytest.mark.parametrize("delay", [math.inf, 1e300, 10**30])
async def test_distant_timer_never_fires(loop, delay):
    handle = loop.call_later(delay, pytest.fail, f"the timer with {delay=} fired")
    await asyncio.to_thread(time.sleep, 0.005)
    assert handle.when() >= 1e30


async def test_nan_deadline_is_due_immediately(reactor):
    calls = []
    reactor.call_later(0.002, calls.append, "ordinary")
    reactor.call_later(math.nan, calls.append, "nan")
    await asyncio.sleep(0.005)
    assert calls == ["nan", "ordinary"]


def test_time_is_the_monotonic_clock(loop):
    assert time.monotonic() <= loop.time() <= time.monotonic()


async def test_time_patched_on_the_instance_drives_the_timers(loop):
    calls, start = [], loop.time()
    loop.call_later(100, calls.append, "fired")
    with mock.patch.object(loop, "time", return_value=start + 200):
        assert loop.call_later(1000, print).when() == start + 200 + 1000
        await run_iterations()
    assert calls == ["fired"]
    assert loop.call_later(1000, print).when() < start + 1100


def test_methods_patched_on_a_class_are_used():
    class Subclass(reactorloop.Loop):
        pass

    with contextlib.closing(Subclass()) as loop:
        loop.call_later(1, print)
        Subclass.time = lambda self: 7
        Subclass.call_at = call_at = mock.MagicMock()
        assert loop.call_later(1, print, "a", "b") is call_at.return_value
        call_at.assert_called_once_with(8, print, "a", "b", context=None)


def test_failing_clock_ends_the_run_with_its_error(loop):
    loop.call_later(0.001, int)
    with mock.patch.object(loop, "time", side_effect=OSError), pytest.raises(OSError):
        loop.run_forever()
