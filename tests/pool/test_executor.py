"""`Executor` as a `concurrent.futures.Executor`, with the standard one as the oracle."""

import concurrent.futures
import gc
import queue
import threading
import weakref

import pytest
from pool_helpers import occupy_workers, wait_until

import reactorloop
from reactorloop import Executor, _core
from reactorloop._pool.pool import Pool

both_executors = pytest.mark.parametrize(
    "executor_class", [concurrent.futures.ThreadPoolExecutor, Executor], ids=["stdlib", "reactor"]
)


class WeakReferenceable:
    pass


@both_executors
def test_results_errors_and_keywords(executor_class):
    with executor_class(2) as executor:
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(executor.map(pow, [2, 3], [5, 2], timeout=20)) == [32, 9]
        assert type(executor.submit(int, "x").exception()) is ValueError
        assert type(executor.submit(next, iter([])).exception()) is StopIteration
        assert type(executor.submit(None).exception()) is TypeError
    with pytest.raises(RuntimeError, match=r"^cannot schedule new futures after shutdown$"):
        executor.submit(int)


@both_executors
def test_futures_work_with_wait_and_as_completed(executor_class):
    with executor_class(1) as executor:
        with occupy_workers(executor):
            futures = [executor.submit(int, n) for n in range(5)]
            assert futures[2].cancel()
        assert concurrent.futures.wait(futures, timeout=20).done == set(futures)
        finished = concurrent.futures.as_completed(futures)
        assert sorted(f.result() for f in finished if not f.cancelled()) == [0, 1, 3, 4]


@both_executors
def test_shutdown_runs_or_cancels_queued_jobs(executor_class):
    for cancel_futures in False, True:
        calls, executor = [], executor_class(1)
        with occupy_workers(executor):
            futures = [executor.submit(calls.append, n) for n in range(3)]
            executor.shutdown(wait=False, cancel_futures=cancel_futures)
        executor.shutdown()
        assert calls == ([] if cancel_futures else [0, 1, 2])
        assert [future.cancelled() for future in futures] == [cancel_futures] * 3


@both_executors
def test_a_running_job_cannot_be_cancelled(executor_class):
    release_event = threading.Event()
    with executor_class(1) as executor:
        future = executor.submit(release_event.wait)
        wait_until(future.running)
        assert not future.cancel()
        release_event.set()
        assert future.result() is True


@both_executors
def test_every_worker_is_used_and_is_an_ordinary_thread(executor_class):
    barrier = threading.Barrier(5, timeout=20)

    def wait_for_all_workers():
        barrier.wait()
        return threading.current_thread()

    with executor_class(5, thread_name_prefix="worker") as executor:
        for _ in range(20):  # After the first round, the workers are sleeping or spinning.
            threads = {
                f.result() for f in [executor.submit(wait_for_all_workers) for _ in range(5)]
            }
            assert sorted(thread.name for thread in threads) == [f"worker_{n}" for n in range(5)]
        assert threads <= set(threading.enumerate())
    assert not any(thread.is_alive() for thread in threads)


@both_executors
def test_a_done_callback_may_wait_for_another_job(executor_class):
    results = queue.Queue()
    with executor_class(2) as executor:
        release_event = threading.Event()
        first = executor.submit(release_event.wait)
        first.add_done_callback(lambda _: results.put(executor.submit(int, 7).result(20)))
        release_event.set()
        assert results.get(timeout=20) == 7


@both_executors
def test_a_finished_job_releases_its_function_and_arguments(executor_class):
    with executor_class(1) as executor:
        argument, function = WeakReferenceable(), lambda _: None
        references = weakref.ref(argument), weakref.ref(function)
        future = executor.submit(function, argument)
        del argument, function
        future.result()
        wait_until(lambda: not any(reference() for reference in references))


@both_executors
def test_workers_exit_when_the_executor_is_garbage_collected(executor_class):
    executor = executor_class(1)
    thread = executor.submit(threading.current_thread).result()
    del executor
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_many_threads_submit_and_cancel_concurrently():
    calls, uncancelled = [], []

    def submit_and_cancel_jobs(base):
        for number in range(base, base + 500):
            future = executor.submit(calls.append, number)
            if number % 3 or not future.cancel():
                uncancelled.append(number)

    with Executor(3) as executor:
        threads = [
            threading.Thread(target=submit_and_cancel_jobs, args=(n * 500,)) for n in range(4)
        ]
        for thread in threads:
            thread.start()
        for size in [1, 4, 2, 3] * 5:
            executor.resize(size)
        for thread in threads:
            thread.join()
    assert sorted(calls) == sorted(uncancelled)
    assert executor.statistics().completed == len(uncancelled)


def test_resize_while_jobs_run():
    release_event = threading.Event()
    with Executor(1) as executor:
        futures = [executor.submit(release_event.wait, 20) for _ in range(4)]
        executor.resize(3)
        wait_until(lambda: executor.statistics().busy == 3)
        assert executor.statistics().queued == 1
        executor.resize(1)
        release_event.set()
        assert all(future.result() for future in futures)
        wait_until(lambda: executor.statistics().workers == 1)
        assert executor._max_workers == executor.statistics().max_workers == 1


def test_statistics_count_jobs_and_their_time():
    with Executor(1) as executor:
        assert executor.statistics() == reactorloop.ExecutorStatistics(1, 0, 0, 0, 0, 0, 0, 0)
        with occupy_workers(executor):
            last = [executor.submit(int) for _ in range(3)][-1]
            during = executor.statistics()
        last.result()
        after = executor.statistics()
    assert (during.workers, during.busy, during.queued, during.completed) == (1, 1, 3, 0)
    assert (after.busy, after.queued, after.completed) == (0, 0, 4)
    assert after.queued_time > during.queued_time
    assert after.running_time > 0


@pytest.mark.parametrize("max_queued", [0, 2])
def test_submit_rejects_jobs_beyond_max_queued_and_map_queues_them(max_queued):
    with Executor(1, max_queued=max_queued) as executor:
        with occupy_workers(executor):
            queued = [executor.submit(int) for _ in range(max_queued)]
            with pytest.raises(reactorloop.ExecutorFull, match=f"max_queued={max_queued}"):
                executor.submit(int)
            if queued:
                queued[0].cancel()
                executor.submit(int)
        assert list(executor.map(abs, range(-9, 0))) == list(range(9, 0, -1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": 1025}, ValueError),
        ({"max_workers": 1.5}, TypeError),
        ({"max_queued": -1}, ValueError),
        ({"max_queued": 10**30}, ValueError),
        ({"max_queued": "1"}, TypeError),
    ],
)
def test_invalid_sizes_are_rejected(options, error):
    with pytest.raises(error):
        Executor(**options)
    if "max_workers" in options:
        with pytest.raises(error):
            Executor(1).resize(**options)


def test_a_thread_that_cannot_start_is_an_error_and_the_job_never_runs(monkeypatch):
    def fail_thread_start(thread):
        raise RuntimeError("can't start new thread")

    calls = []
    with Executor(1) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", fail_thread_start)
            with pytest.raises(RuntimeError, match="can't start"):
                executor.submit(calls.append, 1)
        executor.submit(calls.append, 2).result(20)
    assert calls == [2]


def test_queued_jobs_are_cancelled_if_the_only_worker_fails_to_start(monkeypatch):
    def fail_thread_start(thread):
        other_futures.append(executor.submit(int))
        raise RuntimeError("can't start new thread")

    other_futures, executor = [], Executor(1)
    monkeypatch.setattr(threading.Thread, "start", fail_thread_start)
    with pytest.raises(RuntimeError, match="can't start"):
        executor.submit(int)
    assert other_futures[0].cancelled()


def test_an_interrupted_thread_start_leaves_the_pool_working(monkeypatch):
    real_start = threading.Thread.start

    def start_thread_and_interrupt(thread):
        real_start(thread)
        raise KeyboardInterrupt

    with Executor(1) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_thread_and_interrupt)
            with pytest.raises(KeyboardInterrupt):
                executor.submit(int)
        assert executor.submit(int, 3).result(20) == 3
    assert executor.statistics().workers == 0


def test_invalid_use_of_the_native_types_raises():
    with pytest.raises(AttributeError):
        Executor.__new__(Executor).submit(int)
    with pytest.raises(TypeError):
        _core.Job()
    with pytest.raises(ValueError, match="worker"):
        _core.Pool(0, 0, 1, 0)
    pool = _core.Pool(1, -1, 1, 0)
    assert pool.run_worker("unreserved", True, None) is None
    for method in pool.call, pool.call_for_loop, pool.call_for_future:
        with pytest.raises(TypeError, match="arguments"):
            method()
    with pytest.raises(TypeError, match="tuple"):
        pool.call(int, [], {})
    with pytest.raises(AttributeError):
        pool.call_for_future(concurrent.futures.Future(), int, (), {}, True)
    with pytest.raises(TypeError, match="pool"):
        _core.write_file(None, "name", b"")


async def test_native_functions_reject_invalid_arguments(reactor, tmp_path):
    pool, md5 = Pool("test", 1), _core.fetch_algorithm("md5")
    functions = "digest hmac_digest file_digest pbkdf2_hmac read_cached stat_cached probe_mount"
    for name in [*functions.split(), "read_file", "write_file", "Pool"]:
        with pytest.raises(TypeError):
            getattr(_core, name)()
    for function, *args in [
        (_core.fetch_algorithm, None),
        (_core.digest, pool, None, b"", None, 0),
        (_core.digest, pool, md5, b"", None, None),
        (_core.digest, pool, _core.fetch_algorithm("shake128"), b"", -1, 0),
        (_core.open_cached, None),
        (_core.read_cached, 0, 0, b"fixed"),
        (_core.is_local, -1),
        (pool.call_for_loop, reactor, int, None),
        (pool.call_for_future, None, int, None, {}, True),
        (pool.resize, 0),
        (pool.run_worker, [], True, None),
    ]:
        with pytest.raises((TypeError, ValueError, BufferError)):
            function(*args)
    pool.close()
    pool.join()
