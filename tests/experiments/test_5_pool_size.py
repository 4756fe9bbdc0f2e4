"""Five jobs finish in batches of 4 and 1 on four workers, and of 2, 2 and 1 on two workers."""

import asyncio
import collections
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import reactorloop
from reactorloop import hashing


async def derive_five_keys():
    await asyncio.gather(
        *(hashing.pbkdf2_hmac("sha512", b"a", b"b", 100_000, 512) for _ in range(5))
    )


def trace_derivations():
    with reactorloop.trace() as trace:
        reactorloop.run(derive_five_keys())
    return trace


@pytest.mark.parametrize(("worker_count", "expected"), [(4, [4, 1]), (2, [2, 2, 1])])
def test_pool_size(show_result, monkeypatch, worker_count, expected):
    # UV_THREADPOOL_SIZE is read once, so each pool size needs a new process.
    monkeypatch.setenv("UV_THREADPOOL_SIZE", str(worker_count))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        trace = process.submit(trace_derivations).result()

    show_result(
        f"5. Five jobs with UV_THREADPOOL_SIZE={worker_count}", trace, f"pool-of-{worker_count}"
    )
    job_counts = collections.Counter(job.worker for job in trace.jobs).values()
    batch_sizes = [
        sum(job_count > batch_index for job_count in job_counts)
        for batch_index in range(max(job_counts))
    ]
    assert batch_sizes == expected
    assert trace.jobs[-1].started >= min(job.finished for job in trace.jobs)
