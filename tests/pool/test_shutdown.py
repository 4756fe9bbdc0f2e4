"""Interpreter exit, fork, closed and unreferenced loops, pool sizes, and freeing memory."""

import asyncio
import gc
import hashlib
import os
import threading
import tracemalloc
import weakref

import pytest
from pool_helpers import MAX_PBKDF2_ITERATIONS, occupy_workers, run_program, start_task, wait_until

import reactorloop
from reactorloop import Executor, fs, hashing
from reactorloop._pool import defaults
from reactorloop._pool.pool import Pool

JOBS_IN_FLIGHT = r"""
    import asyncio, os, signal, sys, threading, time, warnings
    import reactorloop
    from reactorloop import fs, hashing

    warnings.simplefilter("ignore", ResourceWarning)
    os.chdir(sys.argv[1])
    if sys.platform == "win32":
        import _winapi
        infinite_file, unwritten, unread = [rf"\\.\pipe\{os.getpid()}-{n}" for n in range(3)]
        for name in infinite_file, unwritten, unread:
            _winapi.CreateNamedPipe(name, 3, 0, 1, 9, 9, 0, 0)
    else:
        infinite_file, unwritten, unread = "/dev/zero", "unwritten", "unread"
        os.mkfifo(unwritten)
        os.mkfifo(unread)
    executor = reactorloop.Executor(6)
    tasks = []

    def sleep_and_print():
        time.sleep(0.05)
        print("finished")

    async def start_jobs():
        tasks.extend(map(asyncio.create_task, [
            hashing.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, executor=executor),
            hashing.file_digest(infinite_file, "md5", executor=executor),
            fs.read_bytes(unwritten, executor=executor),
            fs.write_bytes(unread, b"x", executor=executor),
            executor.run(sleep_and_print),
            fs.write_bytes("file", bytes(20_000_000), executor=executor),
        ]))
        while not os.path.exists("file") or executor.statistics().queued:
            await asyncio.sleep(0)

    async def start_and_call(stop):
        await start_jobs()
        stop()
        await asyncio.sleep(30)

    loop = {"stdlib": asyncio, "reactor": reactorloop}[sys.argv[2]].new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    runner = asyncio.Runner(loop_factory=lambda: loop)
"""
SHUTDOWN_SCRIPTS = {
    "return": "with runner: runner.run(start_jobs())",
    "close": "loop.run_until_complete(start_jobs()); loop.close()",
    "dropped": "loop.run_until_complete(start_jobs()); del loop, runner, tasks[:]",
    "exit": "loop.create_task(start_and_call(sys.exit)).add_done_callback(id); loop.run_forever()",
    "interrupt": """
    try:
        with runner: runner.run(start_and_call(lambda: signal.raise_signal(signal.SIGINT)))
    except KeyboardInterrupt:
        pass""".lstrip(),
}


@pytest.mark.parametrize("loop", ["stdlib", "reactor"])
@pytest.mark.parametrize("shutdown", SHUTDOWN_SCRIPTS)
def test_shutdown_with_jobs_in_flight_finishes_the_write(shutdown, loop, tmp_path):
    if (shutdown, loop) == ("dropped", "stdlib"):
        pytest.skip("the standard loop fails in __del__ if its socket was finalized first")
    assert (
        run_program(f"{JOBS_IN_FLIGHT}    {SHUTDOWN_SCRIPTS[shutdown]}", tmp_path, loop)
        == "finished"
    )
    assert (tmp_path / "file").stat().st_size == 20_000_000


def test_exit_runs_queued_calls_and_rejects_later_ones():
    source = """
        import atexit, time, reactorloop
        executor = reactorloop.Executor(1)
        executor.submit(time.sleep, 0.05)
        executor.submit(print, "queued")

        @atexit.register
        def submit_at_exit():
            for pool in executor, reactorloop.Executor(1):
                try:
                    pool.submit(int)
                except RuntimeError as error:
                    print(error)
    """
    error_message = "cannot schedule new futures after interpreter shutdown"
    assert run_program(source).splitlines() == ["queued", error_message, error_message]


@pytest.mark.posix("fork")
def test_a_forked_child_has_working_pools_and_none_of_the_parents_jobs():
    source = """
        import os, sys, threading, warnings, reactorloop
        from reactorloop import fs, hashing
        warnings.simplefilter("ignore", DeprecationWarning)

        async def main():
            assert await fs.listdir("/")
            return (await hashing.pbkdf2_hmac("sha256", b"a", b"b", 10)).hex()

        reactorloop.run(main())
        executor, release_event = reactorloop.Executor(1), threading.Event()
        executor.submit(release_event.wait)
        queued = executor.submit(print, "the parent's", flush=True)
        if os.fork() == 0:
            queued.cancel()
            executor.submit(print, reactorloop.run(main()), flush=True).result()
            sys.exit()
        assert os.wait()[1] == 0
        release_event.set()
    """
    key = hashlib.pbkdf2_hmac("sha256", b"a", b"b", 10).hex()
    assert run_program(source).splitlines() == [key, "the parent's"]


@pytest.mark.posix("fork")
def test_a_job_may_fork():
    source = """
        import multiprocessing, warnings, reactorloop
        warnings.simplefilter("ignore", DeprecationWarning)

        def run_in_child():
            print(executor.submit(int, 5).result())

        def fork_and_join():
            process = multiprocessing.get_context("fork").Process(target=run_in_child)
            process.start()
            process.join()
            return process.exitcode

        with reactorloop.Executor(1) as executor:
            print(executor.submit(fork_and_join).result())
    """
    assert run_program(source).split() == ["5", "0"]


def test_closing_the_loop_stops_its_native_jobs_and_frees_it():
    loop = reactorloop.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    with Executor(1) as executor:
        for _ in range(2):
            call = hashing.pbkdf2_hmac("sha256", b"", b"", MAX_PBKDF2_ITERATIONS, executor=executor)
            loop.run_until_complete(start_task(call))
        loop.close()
    reference = weakref.ref(loop)
    del loop, call
    gc.collect()
    assert reference() is None


def test_an_unreferenced_loop_is_freed_after_its_running_job_finishes():
    loop, release_event = reactorloop.new_event_loop(), threading.Event()
    reference = weakref.ref(loop)
    with Executor(1) as executor:
        loop.run_in_executor(executor, release_event.wait)
        del loop
        gc.collect()
        assert reference() is not None
        release_event.set()
    with pytest.warns(ResourceWarning, match="unclosed event loop"):
        gc.collect()
    assert reference() is None


async def test_cancelled_jobs_are_freed_while_the_workers_are_blocked(reactor):
    loop = asyncio.get_running_loop()
    with Executor(1) as executor, occupy_workers(executor):
        tracemalloc.start()
        try:
            futures = [loop.run_in_executor(executor, int) for _ in range(20_000)]
            allocated_before = tracemalloc.get_traced_memory()[0]
            while futures:
                futures.pop().cancel()
            await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)
            allocated_after = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert allocated_after < allocated_before / 5


async def test_idle_workers_time_out_and_restart_on_demand(reactor):
    pool = Pool("test", 2, None, idle_timeout_seconds=0)
    for _ in range(3):
        thread = await pool.call(threading.current_thread, (), {})
        wait_until(lambda thread=thread: not thread.is_alive())
        assert thread.name == "test_0"


def test_uv_threadpool_size_sets_the_shared_pools():
    source = """
        from reactorloop._pool import defaults
        pools = map(defaults.get_shared_pool, ("hashing", "files"))
        print(*(pool.get_counts().max_workers for pool in pools))
    """
    assert run_program(source, UV_THREADPOOL_SIZE="3") == "3 3"


@pytest.mark.parametrize("value", ["0", "1025", "-1", "four", "2.5", "1_0", "9" * 30])
async def test_a_malformed_uv_threadpool_size_raises_an_error_that_names_it(
    reactor, value, monkeypatch
):
    monkeypatch.setenv("UV_THREADPOOL_SIZE", value)
    monkeypatch.setattr(defaults, "_shared", {})
    for call in (
        lambda: fs.exists(os.curdir),
        lambda: hashing.digest("md5", b""),
        lambda: asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80),
    ):
        with pytest.raises(ValueError, match=r"UV_THREADPOOL_SIZE .* from 1 to 1024"):
            await call()


async def test_results_allocated_on_a_worker_are_freed_without_garbage_collection(
    reactor, tmp_path
):
    size = 2_000_000
    (tmp_path / "file").write_bytes(bytes(size))
    gc.disable()
    tracemalloc.start()
    try:
        with Executor(1) as executor:
            for _ in range(30):
                assert len(await fs.read_bytes(tmp_path / "file", executor=executor)) == size
                assert len(await executor.run(bytearray, size)) == size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < 15 * size


def test_shutdown_waits_for_a_job_whose_worker_another_thread_has_yet_to_start(monkeypatch):
    start_worker, reached, resume = Pool._start_worker, threading.Event(), threading.Event()

    def start_worker_after_delay(pool):
        if threading.current_thread() is submitter:
            reached.set()
            resume.wait(20)
        start_worker(pool)

    monkeypatch.setattr(Pool, "_start_worker", start_worker_after_delay)
    with Executor(1) as executor:
        submitter = threading.Thread(target=executor.submit, args=[int])
        submitter.start()
        assert reached.wait(20)
        future = executor.submit(int, "7")
    done = future.done()
    resume.set()
    submitter.join()
    assert (done, future.result(), executor.statistics().completed) == (True, 7, 2)
