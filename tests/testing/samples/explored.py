"""test_plugin.py runs these tests with --reactorloop-explore=12."""

import asyncio
import collections
import unittest

import pytest
import pytest_asyncio
from starlette.applications import Starlette
from starlette.testclient import TestClient

calls = collections.Counter()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


async def assert_timer_order():
    order, loop = [], asyncio.get_running_loop()
    for number in range(2):
        loop.call_later(0.001, order.append, number)
    await asyncio.sleep(0.002)
    assert order == [0, 1]


@pytest.mark.asyncio
async def test_fails_on_asyncio():
    await assert_timer_order()


@pytest.mark.anyio
async def test_fails_on_anyio():
    await assert_timer_order()


class UnittestCase(unittest.IsolatedAsyncioTestCase):
    async def test_fails_on_unittest(self):
        await assert_timer_order()

    async def test_has_a_new_instance(self):
        assert not hasattr(self, "used")
        self.used = True


def test_fails_in_asyncio_run():
    asyncio.run(assert_timer_order())


@pytest.mark.asyncio(loop_scope="module")
async def test_fails_on_a_shared_loop():
    await assert_timer_order()


@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["it's $odd"])
async def test_fails_with_an_odd_name(name):
    await assert_timer_order()


@pytest.mark.asyncio
async def test_fails_for_a_lost_error():
    table, loop = {}, asyncio.get_running_loop()
    loop.call_later(0.001, table.update, {"key": 1})
    loop.call_later(0.001, table.pop, "key")
    await asyncio.sleep(0.002)


@pytest.fixture(scope="class")
def class_fixture():
    calls.clear()
    yield
    assert calls.pop("function_fixture") == calls.pop("test") == calls.pop("expected")


@pytest_asyncio.fixture
async def function_fixture(class_fixture):
    calls["function_fixture"] += 1
    return []


class TestEveryRun:
    @pytest.mark.asyncio
    async def test_has_new_fixtures_and_keeps_wider_scopes(
        self, function_fixture, tmp_path, caplog
    ):
        assert (function_fixture, list(tmp_path.iterdir()), vars(self)) == ([], [], {})
        function_fixture.append(1)
        (tmp_path / "file").touch()
        self.used = True
        calls["test"] += 1
        calls["expected"] = 12


class TestMarker:
    @pytest.mark.asyncio
    @pytest.mark.reactorloop(explore=3)
    async def test_sets_the_runs(self, function_fixture):
        calls["test"] += 1
        calls["expected"] = 3


@pytest.mark.asyncio
@pytest.mark.reactorloop(explore=0)
async def test_opts_out():
    assert asyncio.get_running_loop()._perturber is None


@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_shared_loop():
    await asyncio.to_thread(int)
    assert asyncio.get_running_loop()._clock is None


@pytest.mark.asyncio
async def test_with_the_clock(virtual_clock):
    await asyncio.sleep(3600)
    assert 3600 <= virtual_clock.time() < 3601


def test_with_no_loop_runs_once():
    calls["sync"] += 1
    assert calls["sync"] == 1


@pytest.mark.asyncio
async def test_fails_after_a_skipped_subtest(subtests):
    with subtests.test("optional"):
        pytest.skip("not applicable")
    await assert_timer_order()


@pytest.mark.asyncio
async def test_fails_in_a_subtest(subtests):
    with subtests.test("race"):
        await assert_timer_order()


@pytest.fixture
def client():
    with TestClient(Starlette()) as client:
        yield client


def test_fails_in_the_loop_of_a_test_client(client):
    client.portal.call(assert_timer_order)


@pytest.mark.skip
async def test_is_skipped():
    pass
