"""The virtual clock on a loop without other threads."""

import asyncio
import math
import signal
import threading
import time

import pytest
from clock_helpers import run_virtual
from loop_helpers import EchoProtocol, run_iterations, run_protocol_server

import reactorloop
from reactorloop.testing import VirtualClock


async def test_a_day_passes_with_a_server_listening(virtual):
    async with run_protocol_server(EchoProtocol):
        for _ in range(1440):
            await asyncio.sleep(60)
    assert virtual.time() == 86_400
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 3600)
    assert virtual.time() == 90_000


def test_advance_moves_the_clock_when_autojump_is_off():
    async def main(clock):
        loop, fired = asyncio.get_running_loop(), []
        for delay in 5, 10, 20:
            loop.call_later(delay, fired.append, delay)
        await asyncio.to_thread(time.sleep, 0.01)
        assert fired == []
        clock.advance(10)
        await run_iterations(2)
        assert fired == [5, 10]
        threading.Timer(0.01, clock.advance, [15]).start()
        await asyncio.sleep(11)
        return fired

    assert run_virtual(main, start=100, autojump=False) == ([5, 10, 20], 125)


async def test_rounding_never_shortens_a_sleep(virtual):
    for tenths in range(1, 300):
        start_times = virtual.time(), time.monotonic(), time.time()
        await asyncio.sleep(tenths / 10)
        end_times = virtual.time(), time.monotonic(), time.time()
        assert all(
            0 <= b - a - tenths / 10 < 1e-6 for a, b in zip(start_times, end_times, strict=True)
        )


# A busy loop cannot freeze the clock.


@pytest.mark.parametrize("start", [0, 1e9])
@pytest.mark.parametrize("delay", [0, -1, 1e-17, 1e-12])
def test_time_passes_for_a_timer_that_is_rearmed_with_no_delay(start, delay):
    async def main(clock):
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def rearm_timer():
            done.set() if clock.time() > start + 0.01 else loop.call_later(delay, rearm_timer)

        rearm_timer()
        await done.wait()

    assert start + 0.01 < run_virtual(main, start=start).end_time < start + 30


def test_sleep_is_exact_beside_a_task_that_never_waits():
    async def main(clock):
        async def sleep_on_timer():
            await asyncio.sleep(0.0625)
            return clock.time()

        sleeping = asyncio.ensure_future(sleep_on_timer())
        while not sleeping.done():
            await asyncio.sleep(0)
        return sleeping.result()

    assert run_virtual(main).value == 0.0625


async def test_zero_delay_timers_and_task_steps_take_no_time(virtual):
    for _ in range(60):
        for _ in range(20):
            virtual.call_later(0, int)
            await run_iterations(20)
        await asyncio.sleep(60)
    assert virtual.time() == 3600


@pytest.mark.parametrize("pause", [lambda: None, lambda: time.sleep(0.005)], ids=["spin", "sleep"])
async def test_clock_advances_for_a_callback_that_busy_waits(virtual, pause):
    deadline = time.monotonic() + 0.02
    while time.monotonic() < deadline:
        pause()
    assert virtual.time() >= 0.0199


class Abort(BaseException):
    """Not an Exception, like the error that pytest-timeout raises."""


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="there are no alarms")
@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("location", ["task", "callback"])
def test_alarm_stops_the_loop_from_a_task_or_a_callback(location):
    def raise_abort(*_):
        raise Abort

    async def raise_alarm():
        signal.raise_signal(signal.SIGALRM)

    async def main(_):
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda *_: None)
        if location == "task":
            loop.create_task(raise_alarm())  # noqa: RUF006
        else:
            loop.call_soon(signal.raise_signal, signal.SIGALRM)
        await asyncio.sleep(60)

    previous_handler = signal.signal(signal.SIGALRM, raise_abort)
    try:
        with pytest.raises(Abort):
            run_virtual(main)
        assert signal.getsignal(signal.SIGALRM) is raise_abort
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


def test_ctrl_c_stops_a_loop_that_jumps_forever():
    async def main(_):
        asyncio.get_running_loop().call_later(100, signal.raise_signal, signal.SIGINT)
        while True:
            await asyncio.sleep(1)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_virtual(main)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_invalid_arguments_are_rejected(virtual):
    for seconds in -1, math.nan, math.inf:
        with pytest.raises(ValueError, match="seconds"):
            VirtualClock().advance(seconds)
        with pytest.raises(ValueError, match="idle_timeout"):
            VirtualClock(idle_timeout=seconds)
    with pytest.raises(TypeError, match="VirtualClock"):
        reactorloop.new_event_loop(clock=time.monotonic)
    with pytest.raises(ValueError, match="already belongs"):
        reactorloop.new_event_loop(clock=virtual._clock)


async def test_clock_does_not_jump_while_a_worker_posts_its_result(virtual):
    for _ in range(500):
        await asyncio.wait_for(asyncio.to_thread(sum, range(20_000)), 3600)
    assert virtual.time() < 3600


async def test_busy_loop_never_shifts_the_time_at_which_a_sleep_ends(virtual):
    async def keep_busy():
        while True:
            await asyncio.sleep(0)

    busy_task, delay_seconds, errors = asyncio.create_task(keep_busy()), 2**-10, set()
    for _ in range(500):
        deadline = virtual.time() + delay_seconds
        virtual.call_at(deadline, (future := virtual.create_future()).set_result, None)
        await future
        errors.add(virtual.time() - deadline)
    busy_task.cancel()
    assert errors == {0}
