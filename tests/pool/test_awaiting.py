"""Awaiting the pool's jobs: `run`, `run_in_executor`, `to_thread` and DNS lookups."""

import asyncio
import concurrent.futures
import contextvars
import gc
import os
import socket
import sys
import threading
import time
import weakref

import pytest
from loop_helpers import wait_until
from pool_helpers import MAX_PBKDF2_ITERATIONS, cancel_and_wait, occupy_workers, start_task

import reactorloop
from reactorloop import Executor, fs, hashing

variable = contextvars.ContextVar("variable", default="unset")


def raise_error(error):
    raise error


async def test_the_default_executor_behaves_as_the_standard_one(loop):
    variable.set("caller's")
    assert (await asyncio.to_thread(threading.current_thread)).name == "asyncio_0"
    assert await asyncio.to_thread(variable.get) == "caller's"
    future = loop.run_in_executor(None, pow, 2, 3)
    assert type(future) is asyncio.Future
    assert await future == 8
    with pytest.raises(TypeError, match="ThreadPoolExecutor"):
        loop.set_default_executor(concurrent.futures.Executor())
    await loop.shutdown_default_executor()
    with pytest.raises(RuntimeError, match="Executor shutdown has been called"):
        loop.run_in_executor(None, int)
    with pytest.raises(RuntimeError, match="Executor shutdown has been called"):
        await loop.getaddrinfo("127.0.0.1", 80)


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (KeyError, KeyError),
        (TimeoutError, TimeoutError),
        (SystemExit, SystemExit),
        (concurrent.futures.CancelledError, asyncio.CancelledError),
        (concurrent.futures.InvalidStateError, asyncio.InvalidStateError),
    ],
)
async def test_errors_are_converted_as_on_the_standard_loop(loop, raised, expected):
    with pytest.raises(expected, match="message"):
        await asyncio.to_thread(raise_error, raised("message"))


async def test_stop_iteration_becomes_a_runtime_error(reactor):
    with pytest.raises(RuntimeError) as caught:
        await asyncio.to_thread(next, iter([]))
    assert type(caught.value.__cause__) is StopIteration


async def test_debug_mode_rejects_a_coroutine_function(loop):
    loop.set_debug(True)
    with pytest.raises(TypeError, match="coroutines cannot be used with run_in_executor"):
        loop.run_in_executor(None, asyncio.sleep)


@pytest.mark.parametrize("executor_class", [concurrent.futures.ThreadPoolExecutor, Executor])
async def test_either_executor_can_be_the_default(loop, executor_class):
    asyncio.get_running_loop().set_default_executor(executor_class(1, thread_name_prefix="custom"))
    assert (await asyncio.to_thread(threading.current_thread)).name == "custom_0"


async def test_an_overridden_submit_receives_every_call(loop):
    class CountingExecutor(Executor):
        calls = 0

        def submit(self, fn, /, *args, **kwargs):
            self.calls += 1
            return super().submit(fn, *args, **kwargs)

    with CountingExecutor(1) as executor:
        assert await asyncio.get_running_loop().run_in_executor(executor, int, 4) == 4
    assert executor.calls == 1


async def test_run_uses_a_copy_of_the_context(loop):
    variable.set("caller's")
    with Executor(1) as executor:
        assert await executor.run(variable.get) == "caller's"
        await executor.run(variable.set, "worker's")
        async with asyncio.TaskGroup() as group:
            task = group.create_task(executor.run(int, "11", base=2))
    assert (variable.get(), task.result()) == ("caller's", 3)


async def test_a_cancelled_job_never_runs_even_if_a_worker_is_free_before_the_next_iteration(
    loop, tmp_path
):
    calls = []
    with Executor(1) as executor, occupy_workers(executor) as release_event:
        tasks = [
            await start_task(executor.run(calls.append, 1)),
            await start_task(fs.write_bytes(tmp_path / "file", b"", executor=executor)),
        ]
        for task in tasks:
            task.cancel()
        release_event.set()
        executor.submit(int).result()  # This blocks the loop, so no callback has run.
        await asyncio.wait(tasks)
    assert (calls, list(tmp_path.iterdir())) == ([], [])


async def test_cancelling_a_run_in_executor_future_dequeues_its_job(reactor):
    loop, calls = asyncio.get_running_loop(), []
    with Executor(1) as executor, occupy_workers(executor) as release_event:
        loop.run_in_executor(executor, calls.append, 1).cancel()
        await asyncio.sleep(0)
        assert executor.statistics().queued == len(loop._list_jobs()) == 0
        loop.run_in_executor(executor, calls.append, 2).cancel()
        release_event.set()
        executor.submit(int).result()
        await wait_until(lambda: not loop._list_jobs())
    assert calls == []


async def test_a_cancelled_running_job_finishes_and_releases_its_arguments(loop):
    class WeakReferenceable:
        pass

    release_event, token = threading.Event(), WeakReferenceable()
    reference = weakref.ref(token)
    with Executor(1) as executor:
        task = await start_task(executor.run(lambda _: release_event.wait(20), token))
        await wait_until(lambda: executor.statistics().busy)
        await cancel_and_wait(task)
        del token, task
        assert reference() is not None
        release_event.set()
        await wait_until(lambda: gc.collect() is None or reference() is None)


async def test_awaited_calls_beyond_max_queued_run_in_order(loop):
    calls = []
    with Executor(1, max_queued=2) as executor:
        with occupy_workers(executor):
            tasks = [await start_task(executor.run(calls.append, n)) for n in range(6)]
            statistics = executor.statistics()
            await cancel_and_wait(tasks.pop(4))
        await asyncio.gather(*tasks)
    assert (statistics.queued, statistics.waiting) == (2, 4)
    assert calls == [0, 1, 2, 3, 5]


async def test_shutdown_cancels_awaited_jobs(loop):
    with Executor(1) as executor, occupy_workers(executor):
        waiting = [await start_task(executor.run(int)), loop.run_in_executor(executor, int)]
        executor.shutdown(wait=False, cancel_futures=True)
        await asyncio.wait(waiting)
        assert all(future.cancelled() for future in waiting)
        with pytest.raises(RuntimeError, match="after shutdown"):
            await executor.run(int)


def test_several_loops_share_one_executor():
    async def main(base):
        return await asyncio.gather(*[executor.run(abs, -n) for n in range(base, base + 300)])

    runs = [reactorloop.run, asyncio.run, reactorloop.run]
    with Executor(2) as executor, concurrent.futures.ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(run, main(n * 300)) for n, run in enumerate(runs)]
        assert [n for future in futures for n in future.result()] == list(range(900))


@pytest.mark.posix("FIFOs")
async def test_no_kind_of_work_starves_another(reactor, tmp_path):
    loop, release_event = asyncio.get_running_loop(), threading.Event()
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    backlogs = {
        "hashing": lambda: hashing.pbkdf2_hmac("sha1", b"", b"", MAX_PBKDF2_ITERATIONS),
        "files": lambda: fs.read_bytes(fifo),
        "threads": lambda: asyncio.to_thread(release_event.wait),
    }
    short_jobs = {
        "hashing": lambda: hashing.pbkdf2_hmac("sha1", b"", b"", 1),
        "files": lambda: fs.listdir(tmp_path),
        "threads": lambda: asyncio.to_thread(threading.get_ident),
        "addresses": lambda: loop.getaddrinfo("127.0.0.1", 80),
        "names": lambda: loop.getnameinfo(("127.0.0.1", 80), socket.NI_NUMERICHOST),
    }
    for backlog_name, start_blocking_job in backlogs.items():
        backlog = await start_task(
            asyncio.gather(*[start_blocking_job() for _ in range(os.cpu_count() + 40)])
        )
        for name, start_short_job in short_jobs.items():
            assert name == backlog_name or await start_short_job()
        await cancel_and_wait(backlog)
    release_event.set()


def test_no_worker_outlives_its_loop():
    async def main():
        await asyncio.to_thread(int)
        await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)

    before = set(threading.enumerate())
    reactorloop.run(main())
    assert set(threading.enumerate()) <= before


async def test_jobs_are_listed_and_traced_by_name(reactor):
    loop = asyncio.get_running_loop()
    executor = Executor(1, thread_name_prefix="single")
    loop.set_default_executor(executor)
    with reactorloop.trace() as trace:
        with occupy_workers(executor):
            key = hashing.pbkdf2_hmac("sha256", b"secret", b"", 1, executor=executor)
            jobs = await start_task(asyncio.gather(key, asyncio.to_thread(len, "secret")))
            listed = loop._list_jobs()
            assert list(map(repr, listed)) == ["<Job pbkdf2_hmac>", "<Job len>"]
            listed[0]()  # Delivering an unfinished job does nothing.
        await jobs
    traced = [job for job in trace.jobs if job.worker == "single_0"]
    assert [job.name for job in traced][-2:] == ["pbkdf2_hmac", "len"]
    assert all(job.queued <= job.started <= job.finished for job in traced)


async def test_native_jobs_run_while_another_thread_holds_the_gil(reactor, tmp_path):
    path, interval = tmp_path / "file", sys.getswitchinterval()
    executor = Executor(1)
    await executor.run(int)
    sys.setswitchinterval(1000)
    try:
        calls = [
            fs.write_bytes(path, b"data", executor=executor),
            fs.read_bytes(path, executor=executor),
            hashing.file_digest(path, "md5", executor=executor),
            hashing.digest("md5", b"data", executor=executor),
            hashing.pbkdf2_hmac("sha512", b"a", b"b", 1000, executor=executor),
        ]
        futures = [call.send(None) for call in calls]
        deadline = time.monotonic() + 20
        while executor.statistics().completed < 1 + len(calls):
            assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)
    await asyncio.wait(futures)
    assert futures[2].result() == futures[3].result()
    executor.shutdown()
