"""The standard clock functions under a virtual loop."""

import asyncio
import concurrent.futures
import ctypes
import datetime
import os
import queue
import signal
import threading
import time
from datetime import datetime as imported_datetime
from time import monotonic as imported_monotonic
from time import perf_counter
from unittest import mock

import freezegun
import pytest
from clock_helpers import run_virtual
from loop_helpers import check_python_output

import reactorloop
from reactorloop.testing import VirtualClock, explore

DAY_SECONDS = 86_400


class DatetimeSubclass(datetime.datetime):
    pass


CLOCKS = {
    "monotonic": lambda: time.monotonic(),
    "imported monotonic": imported_monotonic,
    "monotonic_ns": lambda: time.monotonic_ns() / 1e9,
    "time": time.time,
    "time_ns": lambda: time.time_ns() / 1e9,
    "now": lambda: imported_datetime.now().timestamp(),
    "now in a zone": lambda: datetime.datetime.now(tz=datetime.UTC).timestamp(),
    "today": lambda: datetime.datetime.today().timestamp(),
    "utcnow": lambda: datetime.datetime.utcnow().replace(tzinfo=datetime.UTC).timestamp(),
}


@pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")
@pytest.mark.parametrize("name", CLOCKS)
def test_function_starts_from_real_time_follows_the_loop_and_is_restored(name):
    read_clock = CLOCKS[name]

    async def main(_):
        start_time = read_clock()
        await asyncio.sleep(DAY_SECONDS)
        return start_time, read_clock(), await asyncio.to_thread(read_clock)

    real_start_time = read_clock()
    (start_time, end_time, thread_time), _ = run_virtual(main)
    assert (
        real_start_time
        <= start_time + 1e-6
        <= read_clock() + 1e-5
        < real_start_time + DAY_SECONDS / 2
    )
    assert [end_time - start_time, thread_time - start_time] == pytest.approx(
        [DAY_SECONDS, DAY_SECONDS], abs=2e-6, rel=0
    )


async def test_an_hour_is_exact_and_types_and_errors_are_unchanged(virtual):
    start_time, wall, date = time.monotonic(), time.time(), datetime.date.today()
    for _ in range(60):
        await asyncio.sleep(60)
    assert (time.monotonic() - start_time, time.time() - wall) == (3600, 3600)
    await asyncio.sleep(10 * DAY_SECONDS)
    assert (datetime.date.today() - date).days in (10, 11)
    assert (type(DatetimeSubclass.now()), type(datetime.date.today())) == (
        DatetimeSubclass,
        datetime.date,
    )
    with pytest.raises(TypeError, match="tzinfo"):
        datetime.datetime.now("UTC")
    for seconds, error in (-1, ValueError), ("1", TypeError), (float("nan"), ValueError):
        with pytest.raises(error):
            time.sleep(seconds)
    assert virtual.time() == 3600 + 10 * DAY_SECONDS


def test_patch_time_false_keeps_real_time():
    async def main(_):
        start_time = time.monotonic()
        await asyncio.sleep(DAY_SECONDS)
        return time.monotonic() - start_time < DAY_SECONDS / 2

    assert run_virtual(main, patch_time=False) == (True, DAY_SECONDS)


def test_time_does_not_decrease_between_runs_of_one_loop(virtual):
    async def measure_sleep():
        start_time = time.monotonic()
        await asyncio.sleep(DAY_SECONDS)
        return start_time, time.monotonic()

    first, second = (
        virtual.run_until_complete(measure_sleep()),
        virtual.run_until_complete(measure_sleep()),
    )
    assert first[1] == second[0] > time.monotonic() + DAY_SECONDS / 2


def wait_on_queue():
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=0.02)


def wait_on_condition():
    with (condition := threading.Condition()):
        condition.wait_for(lambda: False, 0.02)


def poll_until_a_deadline():
    deadline = time.monotonic() + 0.02
    while time.monotonic() < deadline:
        time.sleep(0.005)


def spin_until_a_deadline():
    deadline = time.time() + 0.02
    while time.time() < deadline:
        pass


WAITS = [
    wait_on_queue,
    wait_on_condition,
    lambda: concurrent.futures.wait([concurrent.futures.Future()], 0.02),
    lambda: threading.Semaphore(0).acquire(timeout=0.02),
    poll_until_a_deadline,
    spin_until_a_deadline,
]


@pytest.mark.parametrize("wait", WAITS)
async def test_wait_in_a_thread_is_real_and_ends(virtual, wait):
    start_time = perf_counter()
    await asyncio.wait_for(asyncio.to_thread(wait), 30)
    assert perf_counter() - start_time > 0.015


@pytest.mark.parametrize("run_loop", [asyncio.run, reactorloop.run])
async def test_real_loop_on_another_thread_keeps_real_time(virtual, run_loop):
    async def read_times():
        await asyncio.sleep(0.01)
        return time.monotonic(), asyncio.get_running_loop().time()

    await asyncio.sleep(DAY_SECONDS)
    times = await asyncio.to_thread(lambda: run_loop(read_times()))
    assert max(times) < time.monotonic() - DAY_SECONDS / 2


async def test_freezegun_takes_precedence(virtual):
    with freezegun.freeze_time("2001-02-03"):
        await asyncio.sleep(DAY_SECONDS)
        assert datetime.date.today().isoformat() == "2001-02-03"
    assert virtual.time() == DAY_SECONDS


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_forked_child_is_on_real_time():
    source = """
        import asyncio, os, time, reactorloop
        async def main():
            await asyncio.sleep(1e6)
            if not os.fork():
                print(time.time() - start_time < 1e5, flush=True)
                os._exit(0)
            os.wait()
            print(time.time() - start_time < 1e5)
        start_time = time.time()
        loop = reactorloop.new_event_loop(clock=reactorloop.testing.VirtualClock())
        loop.run_until_complete(main())
        loop.close()
    """
    assert check_python_output(source).split() == ["True", "False"]


@pytest.mark.parametrize("wait", [poll_until_a_deadline, spin_until_a_deadline])
async def test_deadline_of_a_thread_passes_while_a_callback_joins_it(virtual, wait):
    thread = threading.Thread(target=wait)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.posix("kill() in the C library")
def test_time_is_restored_when_ctrl_c_arrives_as_the_run_ends():
    loop = reactorloop.new_event_loop(clock=VirtualClock())
    loop.call_later(DAY_SECONDS, loop.stop)
    # A C function leaves the signal pending until the next Python code, which ends the run.
    loop.call_later(DAY_SECONDS, ctypes.CDLL(None).kill, os.getpid(), int(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        loop.run_forever()
    loop.close()
    assert time.time() - time.clock_gettime(time.CLOCK_REALTIME) < DAY_SECONDS / 2


@pytest.mark.parametrize("virtual_time", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "time.sleep",
        "time.time",
        "time.perf_counter",
        "os.listdir",
        "os.open",
        "asyncio.current_task",
    ],
)
def test_clock_and_exploration_call_no_mocked_function(name, virtual_time):
    async def main():
        await asyncio.to_thread(int)
        with mock.patch(name) as mocked:
            await asyncio.to_thread(int)
            await asyncio.sleep(0.001)
        assert mocked.call_args_list == []

    explore(main, runs=6, seed=0, max_delay=0.005, virtual_time=virtual_time)
