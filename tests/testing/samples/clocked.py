"""test_plugin.py runs these tests with --reactorloop. Their order matters."""

import asyncio
import sys
import time
import unittest
import warnings

import anyio.from_thread
import pytest
import pytest_asyncio
import trio

import reactorloop


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


async def sleep_an_hour(clock):
    start_time, clock_start_time = time.monotonic(), clock.time()
    await asyncio.sleep(3600)
    assert clock.time() - clock_start_time == pytest.approx(time.monotonic() - start_time, abs=30)
    assert 3600 <= time.monotonic() - start_time < 3630


async def assert_real_time():
    loop, start_time = reactorloop.get_running_loop(), time.perf_counter()
    await asyncio.sleep(0.01)
    assert time.perf_counter() - start_time > 0.009
    assert time.monotonic() <= loop.time() <= time.monotonic()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def session_fixture():
    await assert_real_time()
    return asyncio.get_running_loop()


@pytest_asyncio.fixture
async def function_fixture():
    await asyncio.sleep(100)
    yield
    await asyncio.sleep(100)


@pytest.fixture
def portal():
    with anyio.from_thread.start_blocking_portal() as portal:
        yield portal


@pytest.mark.asyncio
async def test_first_user_of_a_session_fixture(
    session_fixture, portal, function_fixture, virtual_clock
):
    assert virtual_clock.time() == asyncio.get_running_loop().time() == 100
    await sleep_an_hour(virtual_clock)
    portal.call(assert_real_time)


@pytest.mark.asyncio(loop_scope="session")
class TestSharedLoop:
    async def test_before(self, session_fixture):
        await assert_real_time()
        type(self).timer = session_fixture.call_later(5000, int)

    async def test_virtual(self, session_fixture, virtual_clock):
        await sleep_an_hour(virtual_clock)
        assert virtual_clock.time() == 3600

    async def test_after(self, session_fixture):
        await assert_real_time()
        assert 1300 < self.timer.when() - session_fixture.time() < 1400
        self.timer.cancel()


@pytest.fixture(scope="class")
async def class_fixture_anyio():
    await assert_real_time()
    yield
    await assert_real_time()


@pytest.mark.anyio
class TestSharedLoopAnyio:
    async def test_virtual(self, virtual_clock, class_fixture_anyio):
        await sleep_an_hour(virtual_clock)

    async def test_fails_by_deadlock(self, virtual_clock, class_fixture_anyio):
        await asyncio.Event().wait()

    async def test_after(self, class_fixture_anyio):
        await assert_real_time()


@pytest.fixture
async def function_fixture_anyio():
    await asyncio.sleep(100)
    yield


@pytest.mark.anyio
async def test_fixture_anyio(function_fixture_anyio, virtual_clock):
    assert virtual_clock.time() == 100


@pytest.mark.asyncio
async def test_virtual_asyncio(virtual_clock):
    await sleep_an_hour(virtual_clock)


@pytest.mark.anyio
async def test_virtual_anyio(virtual_clock):
    await sleep_an_hour(virtual_clock)


@pytest.mark.asyncio
async def test_real_asyncio():
    await assert_real_time()


@pytest.mark.anyio
async def test_real_anyio():
    await assert_real_time()


@pytest.mark.asyncio
async def test_fails_by_deadlock_asyncio(virtual_clock):
    await asyncio.Event().wait()


@pytest.mark.anyio
async def test_fails_by_deadlock_anyio(virtual_clock):
    await asyncio.Event().wait()


@pytest.mark.usefixtures("virtual_clock")
class UnittestCase(unittest.IsolatedAsyncioTestCase):
    async def test_unittest(self):
        await asyncio.sleep(3600)
        assert asyncio.get_running_loop().time() == 3600


def test_sync(virtual_clock):
    for _ in range(2):
        asyncio.run(sleep_an_hour(virtual_clock))


def test_fails_by_deadlock_on_another_thread(virtual_clock):
    with anyio.from_thread.start_blocking_portal() as portal:
        portal.call(asyncio.Event().wait)


def test_sync_with_a_fixtures_loop(portal, virtual_clock):
    portal.call(sleep_an_hour, virtual_clock)


def test_sync_beside_a_fixtures_loop(portal, virtual_clock):
    asyncio.run(sleep_an_hour(virtual_clock))
    portal.call(assert_real_time)


open_loops = []


def test_leaves_its_loop_open(virtual_clock):
    open_loops.append(asyncio.new_event_loop())
    open_loops[0].run_until_complete(sleep_an_hour(virtual_clock))


def test_uses_that_loop():
    open_loops[0].run_until_complete(assert_real_time())
    open_loops[0].close()


async def run_forever():
    async def run_worker():
        while True:
            sum(range(100_000))
            await asyncio.sleep(1)

    workers = [asyncio.create_task(run_worker()) for _ in range(9)]
    await asyncio.wait(workers)


if sys.platform != "win32":  # on Windows a timeout ends the process

    @pytest.mark.asyncio
    @pytest.mark.timeout(0.1, func_only=True)
    async def test_fails_by_timeout(virtual_clock):
        await run_forever()

    @pytest.mark.anyio
    @pytest.mark.timeout(0.1, func_only=True)
    async def test_fails_by_timeout_beside_a_fixture(virtual_clock, function_fixture_anyio):
        await run_forever()


def test_changes_global_settings():
    with warnings.catch_warnings(action="ignore"):
        asyncio.set_event_loop_policy(None)
    asyncio.new_event_loop = asyncio.events.new_event_loop = asyncio.SelectorEventLoop


@pytest.mark.asyncio
async def test_still_runs_on_reactorloop_asyncio():
    await assert_real_time()


@pytest.mark.anyio
async def test_still_runs_on_reactorloop_anyio():
    await assert_real_time()


def test_sets_another_loop():
    open_loops.append(asyncio.SelectorEventLoop())
    asyncio.set_event_loop(open_loops[-1])


def test_does_not_get_that_loop():
    open_loops[-1].close()
    with pytest.raises(RuntimeError, match="no current event loop"):
        asyncio.get_event_loop()


@pytest.mark.anyio
@pytest.mark.parametrize(
    "anyio_backend", [("asyncio", {"loop_factory": asyncio.SelectorEventLoop})], ids=["own"]
)
async def test_own_loop(anyio_backend):
    assert not isinstance(asyncio.get_running_loop(), reactorloop.Loop)


@pytest.mark.asyncio
async def test_slow_thread(virtual_clock):
    await asyncio.to_thread(time.sleep, 1.2)


@pytest.mark.trio
async def test_trio():
    await trio.sleep(0)


@pytest.mark.asyncio
async def test_fake_filesystem(virtual_clock, fs):
    await asyncio.to_thread(int)
    await sleep_an_hour(virtual_clock)
