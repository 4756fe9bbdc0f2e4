"""Batches of short digests, which share a worker's vector lanes."""

import asyncio
import hashlib
import math
import random

import pytest
from loop_helpers import wait_until
from pool_helpers import MAX_PBKDF2_ITERATIONS, cancel_and_wait, occupy_workers, start_task

import reactorloop
from reactorloop import Executor, _core, hashing
from reactorloop._pool import defaults

DATA = random.Random(1).randbytes(2 * _core.MAX_LANE_MESSAGE_BYTES)
MESSAGE = DATA[:4096]
DIGEST = hashlib.sha256(MESSAGE).digest()


@pytest.fixture
def default_executor(monkeypatch):
    """Replace the shared hashing pool with a single worker."""
    with Executor(1) as executor:
        monkeypatch.setitem(defaults._shared, "hashing", executor._pool)
        yield executor


@pytest.fixture(params=[None, "serial", *_core.get_kernel_widths()])
def method(request, monkeypatch, libcrypto):
    digest = _core.digest
    monkeypatch.setattr(_core, "digest", lambda *args: digest(*args, request.param))
    return request.param


@pytest.mark.parametrize("seed", range(3))
async def test_queued_messages_of_any_length_match_hashlib(loop, method, seed):
    generator = random.Random(seed)
    calls = []
    for _ in range(12):
        name = generator.choice(["sha256", "sha256", "sha512", "sha512", "sha224", "sha384"])
        max_size = generator.choice([130, 300, 5000, _core.MAX_LANE_MESSAGE_BYTES + 2000])
        for _ in range(generator.randrange(50)):
            offset = generator.randrange(64)
            calls.append((name, memoryview(DATA)[offset : offset + generator.randrange(max_size)]))
    with Executor(1) as executor:
        with occupy_workers(executor):
            digests = (hashing.digest(*call, executor=executor) for call in calls)
            batch = await start_task(asyncio.gather(*digests))
        assert await batch == [hashlib.new(*call).digest() for call in calls]
    assert executor.statistics().completed == len(calls) + 1


@pytest.mark.parametrize("name", ["sha256", "sha512"])
async def test_queued_digests_share_lanes_and_complete_in_order(reactor, method, name):
    with Executor(1) as executor, reactorloop.trace() as trace:
        order = []
        with occupy_workers(executor):
            digests = [hashing.digest(name, MESSAGE, executor=executor) for _ in range(64)]
            tasks = list(map(asyncio.create_task, digests))
            for task in tasks:
                task.add_done_callback(order.append)
            await wait_until(lambda: executor.statistics().queued == 64)
            await cancel_and_wait(tasks.pop(20))
        await asyncio.wait(tasks)
    start_times = [job.started for job in trace.jobs if job.name == "digest"]
    assert (order[1:], len(start_times)) == (tasks, 63)
    width = _core.get_kernel_widths().get(method)
    if width:
        group_count = math.ceil(63 / (width * (2 if name == "sha256" else 1)))
        assert (
            len(set(start_times)) <= 2 * group_count
        )  # A group's first job has an earlier start time.


@pytest.mark.usefixtures("libcrypto")
async def test_long_jobs_queued_after_short_digests_use_every_worker(reactor):
    with Executor(3) as executor:
        short_jobs = [hashing.digest("sha256", MESSAGE, executor=executor) for _ in range(100)]
        long_jobs = [
            hashing.pbkdf2_hmac("sha1", b"", b"", MAX_PBKDF2_ITERATIONS, executor=executor)
            for _ in range(3)
        ]
        tasks = list(map(asyncio.create_task, short_jobs + long_jobs))
        assert await asyncio.gather(*tasks[:100]) == [DIGEST] * 100
        await wait_until(
            lambda: executor.statistics().busy == 3 and not executor.statistics().queued
        )
        for task in tasks[100:]:
            await cancel_and_wait(task)


async def test_job_is_not_submitted_until_awaited(loop, default_executor):
    with occupy_workers(default_executor):
        call = hashing.digest("sha256", MESSAGE)
        assert default_executor.statistics().queued == 0
    assert await call == DIGEST


async def test_errors_are_raised_when_awaited(reactor):
    calls = [hashing.digest(name, MESSAGE) for name in ("unknown", "shake_128", ["md5"], "sha256")]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, results)) == [ValueError, TypeError, TypeError, bytes]
