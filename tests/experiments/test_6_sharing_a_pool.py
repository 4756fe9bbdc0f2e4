"""Python functions and file calls queue behind hashing only if they share its executor."""

import asyncio
import time

import pytest

import reactorloop
from reactorloop import fs, hashing


def sleep_briefly():
    time.sleep(0.02)


async def trace_mixed_jobs(path, is_pool_shared):
    loop = asyncio.get_running_loop()
    with reactorloop.Executor(1) as executor, reactorloop.trace() as trace:
        other_executor = executor if is_pool_shared else None  # None selects the default pools
        key_task = loop.create_task(
            hashing.pbkdf2_hmac("sha512", b"a", b"b", 400_000, 512, executor=executor)
        )
        await asyncio.sleep(0)  # lets key_task submit its job
        await loop.run_in_executor(other_executor, sleep_briefly)
        await fs.write_bytes(path, bytes(1 << 20), executor=other_executor)
        await key_task
    return trace


@pytest.mark.parametrize("shared", [False, True])
def test_sharing_a_pool(show_result, tmp_path, shared):
    trace = reactorloop.run(trace_mixed_jobs(tmp_path / "file", shared))
    title = "one executor for all" if shared else "an executor for each kind"
    show_result(f"6. Three kinds of work, {title}", trace, "shared" if shared else "separate")
    key_job, function_job, write_job = trace.jobs
    assert [job.name for job in trace.jobs] == ["pbkdf2_hmac", "sleep_briefly", "write_bytes"]
    assert [job.started >= key_job.finished for job in (function_job, write_job)] == [
        shared,
        shared,
    ]
    assert len({job.worker for job in trace.jobs}) == (1 if shared else 3)
