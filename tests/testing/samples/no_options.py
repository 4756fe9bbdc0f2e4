"""test_plugin.py runs these tests without any option."""

import asyncio
import time
import unittest

import pytest

import reactorloop


def is_on_reactorloop():
    return isinstance(asyncio.get_running_loop(), reactorloop.Loop)


@pytest.mark.asyncio
async def test_asyncio():
    assert not is_on_reactorloop()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_anyio(anyio_backend):
    assert not is_on_reactorloop()


class UnittestCase(unittest.IsolatedAsyncioTestCase):
    async def test_unittest(self):
        assert not is_on_reactorloop()


@pytest.mark.asyncio
async def test_fails_to_get_a_clock(virtual_clock):
    pass


def test_fails_to_use_its_clock(virtual_clock):
    asyncio.run(asyncio.sleep(0))


@pytest.mark.reactorloop(workers=2, no_pending=True)
def test_fixtures(reactor_loop, virtual_clock, reactor_executor, reactor_trace):
    reactor_loop.run_until_complete(asyncio.sleep(60))
    assert virtual_clock.time() == 60
    reactor_loop.run_until_complete(reactor_loop.run_in_executor(reactor_executor, len, ""))
    assert reactor_executor._max_workers == 2
    assert [job.name for job in reactor_trace.jobs] == ["len"]


@pytest.mark.reactorloop(patch_time=False)
def test_patch_time_false_keeps_real_time(reactor_loop, virtual_clock):
    async def main():
        await asyncio.sleep(3600)
        return time.time()

    assert reactor_loop.run_until_complete(main()) <= time.time()


@pytest.mark.reactorloop(no_pending=True)
def test_fails_for_a_timer(reactor_loop):
    reactor_loop.call_later(60, print)


@pytest.mark.reactorloop(max_block=1)
def test_fails_with_no_loop_to_check():
    pass


@pytest.mark.reactorloop(max_blok=1)
def test_fails_for_a_misspelt_marker(reactor_loop):
    pass


@pytest.mark.reactorloop(explore="many")
def test_fails_for_a_bad_value(reactor_loop):
    pass
