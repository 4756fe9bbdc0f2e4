"""Two key derivations run in parallel while the loop continues to run timers."""

import asyncio
import threading

import pytest

import reactorloop
from reactorloop import hashing, timers


def record_heartbeat():
    """Do nothing: the trace records the call."""


async def derive_keys(job_count):
    executor, barrier = reactorloop.Executor(4), threading.Barrier(4)
    await asyncio.gather(*(executor.run(barrier.wait) for _ in range(4)))  # starts all workers
    with executor, reactorloop.trace() as trace:
        interval_timer = timers.set_interval(0.002, record_heartbeat)
        jobs = [
            hashing.pbkdf2_hmac("sha512", b"a", b"b", 100_000, 512, executor=executor)
            for _ in range(job_count)
        ]
        await asyncio.gather(*jobs)
        interval_timer.cancel()
    return trace


@pytest.mark.parametrize("job_count", [1, 2])
def test_jobs_overlap(show_result, job_count):
    trace = reactorloop.run(derive_keys(job_count))
    show_result(f"4. Key derivations in parallel: {job_count}", trace, f"jobs-{job_count}")
    last_start_time = max(job.started for job in trace.jobs)
    first_finish_time = min(job.finished for job in trace.jobs)
    assert len({job.worker for job in trace.jobs}) == job_count
    assert any(last_start_time < timer.started < first_finish_time for timer in trace.timers)
