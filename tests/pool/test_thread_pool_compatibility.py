"""Initializers, worker attributes and private attributes, with the standard class as the oracle."""

import asyncio
import contextvars
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.thread import BrokenThreadPool

import pytest
from loop_helpers import check_python_output
from pool_helpers import occupy_workers, wait_until

from reactorloop import Executor, hashing


def create_bounded_executor(*args, **options):
    return Executor(*args, max_queued=100, **options)


@pytest.fixture(params=[ThreadPoolExecutor, Executor, create_bounded_executor])
def create_executor(request):
    return request.param


def test_the_initializer_runs_once_on_each_worker_before_its_first_job(create_executor):
    local, initialized, barrier = threading.local(), [], threading.Barrier(3, timeout=20)

    def initialize_worker(value):
        local.value = value
        initialized.append(threading.current_thread().name)

    def read_value(_):
        barrier.wait()
        return local.value

    with create_executor(3, "worker", initialize_worker, ("set",)) as executor:
        assert list(executor.map(read_value, range(9))) == ["set"] * 9
    assert sorted(initialized) == ["worker_0", "worker_1", "worker_2"]
    with pytest.raises(TypeError, match="initializer must be a callable"):
        create_executor(initializer=1)


def test_an_idle_worker_runs_jobs_while_another_is_in_its_initializer(create_executor):
    release_initializer = threading.Event()

    def block_second_worker():
        if threading.current_thread().name == "worker_1":
            release_initializer.wait(40)

    with create_executor(2, "worker", block_second_worker) as executor:
        with occupy_workers(executor):
            first = executor.submit(int, 1)
        results = [first.result(20)] + [executor.submit(int, n).result(20) for n in range(2, 200)]
        release_initializer.set()
    assert results == list(range(1, 200))


def create_failing_initializer():
    """Return an event, and an initializer that raises once the event is set."""
    fail_event = threading.Event()

    def initialize_worker():
        fail_event.wait(20)
        raise KeyError("initializer")

    return fail_event, initialize_worker


async def test_a_failed_initializer_breaks_queued_and_later_jobs(loop, create_executor, caplog):
    fail_event, initialize_worker = create_failing_initializer()
    with create_executor(1, initializer=initialize_worker) as executor:
        submitted, awaited = executor.submit(int), loop.run_in_executor(executor, int)
        fail_event.set()
        assert type(submitted.exception(20)) is BrokenThreadPool
        with pytest.raises(BrokenThreadPool, match="A thread initializer failed"):
            await awaited
        with pytest.raises(BrokenThreadPool, match="A thread initializer failed"):
            executor.submit(int)
        assert executor._broken
        assert not executor._shutdown
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("concurrent.futures", "CRITICAL")
    assert record.exc_info[0] is KeyError


async def test_a_failed_initializer_breaks_native_jobs(loop):
    fail_event, initialize_worker = create_failing_initializer()
    with Executor(1, initializer=initialize_worker) as executor:
        task = loop.create_task(hashing.pbkdf2_hmac("sha256", b"", b"", 1000, executor=executor))
        while not executor.statistics().queued:
            await asyncio.sleep(0)
        fail_event.set()
        with pytest.raises(BrokenThreadPool):
            await task


def test_private_attributes_report_the_current_state(create_executor):
    with create_executor(2, thread_name_prefix="worker") as executor:
        assert (executor._threads, executor._work_queue.empty()) == (set(), True)
        with occupy_workers(executor, workers=2):
            futures = [executor.submit(int) for _ in range(3)]
            assert executor._work_queue.qsize() == 3
            assert {thread.name for thread in executor._threads} == {"worker_0", "worker_1"}
            assert executor._idle_semaphore._value == 0
        wait_until(lambda: all(future.done() for future in futures))
        wait_until(lambda: executor._idle_semaphore._value == 2)
        assert (executor._thread_name_prefix, executor._max_workers) == ("worker", 2)
        assert (executor._shutdown, executor._broken) == (False, False)
    assert (executor._shutdown, len(executor._threads)) == (True, 2)


def test_assigning_max_workers_raises_the_limit(create_executor):
    with create_executor(1) as executor, occupy_workers(executor):
        executor._max_workers = 2
        assert ThreadPoolExecutor.submit(executor, int, "7").result(20) == 7


@pytest.mark.parametrize(("read_count", "expected"), [(0, [0, 1]), (1, [0, 1, 2, 3, 4, 5])])
def test_map_with_buffersize_after_the_executor_is_deleted(create_executor, read_count, expected):
    executor = create_executor(1)
    iterator = executor.map(abs, range(6), buffersize=2)
    results = [next(iterator) for _ in range(read_count)]
    del executor
    assert results + list(iterator) == expected


@pytest.mark.parametrize("daemon", [False, True])
def test_a_worker_inherits_the_daemon_flag(create_executor, daemon):
    futures = []
    with create_executor(1) as executor:
        thread = threading.Thread(
            target=lambda: futures.append(executor.submit(threading.current_thread)), daemon=daemon
        )
        thread.start()
        thread.join()
    assert futures[0].result().daemon is daemon


@pytest.mark.posix("signal masks")
def test_a_worker_inherits_the_signal_mask(create_executor):
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        with create_executor(1) as executor:
            worker_mask = executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    assert worker_mask == previous_mask | {signal.SIGUSR1}


def test_a_worker_gets_the_context_of_a_new_thread(create_executor):
    variable, values = contextvars.ContextVar("variable", default="unset"), []
    variable.set("submitter")
    thread = threading.Thread(target=lambda: values.append(variable.get()))
    thread.start()
    thread.join()
    with create_executor(1) as executor:
        assert [executor.submit(variable.get).result()] == values


def test_a_shared_worker_does_not_retain_the_context_of_its_first_caller():
    source = """
        import contextvars, gc, weakref, reactorloop
        from reactorloop._pool.pool import Pool
        variable, pool = contextvars.ContextVar("variable"), Pool("shared", 1)
        async def main():
            variable.set(request := set())
            await pool.call(int, (), {})
            return weakref.ref(request)
        reference = reactorloop.run(main())
        gc.collect()
        print(reference(), pool.get_counts().workers)
    """
    assert check_python_output(source, "-Xthread_inherit_context=1").split() == ["None", "1"]
