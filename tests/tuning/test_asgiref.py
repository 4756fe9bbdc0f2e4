"""The `asgiref` option, with unpatched asgiref as the oracle."""

import asyncio
import concurrent.futures
import contextvars
import ctypes
import functools
import gc
import inspect
import sys
import threading
import weakref

import asgiref
import pytest
from asgiref import sync
from asgiref.local import Local
from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync, sync_to_async
from loop_helpers import check_python_output

from reactorloop._tuning.asgiref import patch
from reactorloop._tuning.method_patch import MethodPatch

variable = contextvars.ContextVar("variable", default="unset")
get_thread = sync_to_async(threading.current_thread)


@pytest.fixture(params=[False, True], ids=["unpatched", "patched"])
def is_patched(request):
    undo = patch(sync) if request.param else lambda: None
    yield request.param
    undo()


def is_pool_worker(thread):
    return thread.name.startswith("asgiref-")


async def run_request(function, *args):
    async with ThreadSensitiveContext():
        return await sync_to_async(function)(*args)


async def test_each_request_has_one_thread_that_exits_after_it(loop, is_patched):
    barrier = asyncio.Barrier(5)

    async def collect_threads():
        async with ThreadSensitiveContext():
            threads = {await get_thread()}
            await barrier.wait()
            return threads | set(await asyncio.gather(get_thread(), get_thread()))

    results = await asyncio.gather(*[collect_threads() for _ in range(5)])
    threads = set().union(*results)
    assert [len(result) for result in results] == [1] * 5
    assert [is_pool_worker(thread) for thread in threads] == [is_patched] * 5
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


async def test_a_request_has_no_thread_local_data_of_an_earlier_one(loop, is_patched):
    namespaces = threading.local(), Local(), Local(thread_critical=True)

    def read_and_set_value():
        targets = *namespaces, threading.current_thread()
        values = [getattr(target, "value", None) for target in targets]
        for target in targets:
            target.value = "earlier"
        return values

    for _ in range(5):
        assert await loop.create_task(run_request(read_and_set_value)) == [None] * 4


async def test_a_request_has_no_native_thread_local_data_of_an_earlier_one(loop, is_patched):
    api = ctypes.PyDLL("", handle=ctypes.pythonapi._handle)
    api.PyThread_tss_alloc.restype = api.PyThread_tss_get.restype = ctypes.c_void_p
    key = ctypes.c_void_p(api.PyThread_tss_alloc())
    assert api.PyThread_tss_create(key) == 0

    def read_and_set_value():
        value = api.PyThread_tss_get(key)
        api.PyThread_tss_set(key, ctypes.c_void_p(1))
        return value, api.PyThread_tss_get(key)

    assert [await run_request(read_and_set_value) for _ in range(5)] == [(None, 1)] * 5
    api.PyThread_tss_free(key)


async def test_a_cancelled_request_waits_for_its_call_and_delays_no_other(loop, is_patched):
    started, release_event, calls = asyncio.Event(), threading.Event(), []

    def block_worker():
        variable.set("worker")
        loop.call_soon_threadsafe(started.set)
        release_event.wait(20)
        calls.append("blocking")

    async def run_cancelled_request():
        async with ThreadSensitiveContext():
            try:
                await sync_to_async(block_worker)()
            finally:
                calls.append(variable.get())

    task = loop.create_task(run_cancelled_request())
    await started.wait()
    task.cancel()
    while not calls:
        await asyncio.sleep(0)
    await run_request(calls.append, "other request")
    assert not task.done()
    release_event.set()
    await asyncio.wait([task])
    assert (task.cancelled(), calls) == (True, ["unset", "other request", "blocking"])


@pytest.mark.parametrize("suppress", [False, True])
async def test_cancellation_reaches_a_nested_task_that_may_suppress_it(
    loop, is_patched, suppress, reports
):
    started = asyncio.Event()

    async def wait_for_cancellation():
        started.set()
        try:
            await asyncio.sleep(20)
        except asyncio.CancelledError:
            if not suppress:
                raise
        return "suppressed"

    def call_nested():
        try:
            return async_to_sync(wait_for_cancellation)()
        finally:
            # asgiref discards the result of a call that finishes before it resumes.
            async_to_sync(asyncio.sleep)(0)

    task = loop.create_task(run_request(call_nested))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() is not suppress
    assert task.cancelled() or task.result() == "suppressed"
    # On Python 3.14, the `shield` in asgiref's own code reports the nested task's cancellation.
    assert all(not is_patched and "shielded future" in report["message"] for report in reports)


async def test_context_task_and_handled_exception_reach_the_call(loop, is_patched):
    local = Local()

    def read_and_set_value(*, self_argument):
        values = variable.get(), local.value, sync.get_current_task(), sys.exception()
        variable.set(self_argument)
        local.value = self_argument
        return values

    variable.set("caller")
    local.value = "caller"
    async with ThreadSensitiveContext():
        try:
            raise KeyError
        except KeyError as error:
            expected = "caller", "caller", asyncio.current_task(), error
            assert await sync_to_async(read_and_set_value)(self_argument="worker") == expected
    assert (variable.get(), local.value) == ("worker", "worker")


async def test_nested_calls_run_on_the_thread_of_the_request(loop, is_patched):
    async def get_callback_thread():
        return await get_thread()

    async with ThreadSensitiveContext():
        thread = await get_thread()
        assert await sync_to_async(lambda: async_to_sync(get_callback_thread)())() is thread
        assert await get_thread() is thread
        insensitive = sync_to_async(threading.current_thread, thread_sensitive=False)
        assert await insensitive() is not thread


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (KeyError, KeyError),
        (StopIteration, RuntimeError),
        (concurrent.futures.CancelledError, asyncio.CancelledError),
    ],
)
async def test_errors_propagate_with_context_changes(loop, is_patched, raised, expected):
    def set_variable_and_raise():
        variable.set("worker")
        raise raised

    with pytest.raises(expected):
        await run_request(set_variable_and_raise)
    assert variable.get() == "worker"


async def test_a_failed_call_does_not_put_its_task_in_a_reference_cycle(loop, is_patched):
    gc.disable()
    try:
        task = loop.create_task(run_request(int, "invalid"))
        await asyncio.wait([task])
        assert type(task.exception()) is ValueError
        reference = weakref.ref(task)
        del task
        await asyncio.sleep(0)
        assert reference() is None
    finally:
        gc.enable()


async def test_a_wrapped_submit_receives_every_call(loop, is_patched, monkeypatch):
    submit, executors = concurrent.futures.ThreadPoolExecutor.submit, []

    def record_submit(self, *args):
        executors.append(self)
        return submit(self, *args)

    async with ThreadSensitiveContext():
        thread = await get_thread()
        monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", record_submit)
        assert await get_thread() is thread
        assert len(executors) == 1


class Service:
    def handle(self):
        """The docstring."""

    @functools.wraps(handle)
    def decorated(self):
        pass


@pytest.mark.parametrize("function", [Service.handle, Service().handle, Service().decorated, int])
def test_a_wrapper_has_the_same_attributes(function):
    expected = vars(sync_to_async(function))
    undo = patch(sync)
    try:
        assert vars(sync_to_async(function)) == expected
        assert inspect.iscoroutinefunction(sync_to_async(function).__call__)
    finally:
        undo()


def test_a_coroutine_function_is_rejected(is_patched):
    for function in run_request, inspect.markcoroutinefunction(lambda: None):
        with pytest.raises(TypeError, match="can only be applied to sync functions"):
            sync_to_async(function)


async def test_a_request_keeps_its_thread_when_the_patch_is_applied_or_undone(loop):
    methods = dict(vars(SyncToAsync)), dict(vars(ThreadSensitiveContext))
    for _ in range(2):
        async with ThreadSensitiveContext():
            thread = await get_thread()
            undo = patch(sync)
            assert await get_thread() is thread
        async with ThreadSensitiveContext():
            thread = await get_thread()
            undo()
            assert await get_thread() is thread
        assert is_pool_worker(thread)
        assert (vars(SyncToAsync), vars(ThreadSensitiveContext)) == methods


def test_an_unsupported_release_is_not_patched(monkeypatch):
    methods = dict(vars(SyncToAsync))
    monkeypatch.setattr(asgiref, "__version__", "3.15.0")
    assert patch(sync) is None
    assert vars(SyncToAsync) == methods


def test_a_method_that_a_tool_has_wrapped_is_not_replaced(monkeypatch):
    wrapper = functools.wraps(SyncToAsync.__call__)(lambda self: None)
    monkeypatch.setattr(SyncToAsync, "__call__", wrapper)
    assert MethodPatch(sync, {(SyncToAsync, "__call__"): None}).apply() is None
    assert SyncToAsync.__call__ is wrapper


@pytest.mark.posix("fork")
def test_requests_work_in_a_forked_child():
    source = """
        import os, threading, reactorloop
        from asgiref import sync
        from reactorloop._tuning.asgiref import patch
        async def main():
            async with sync.ThreadSensitiveContext():
                print((await sync.sync_to_async(threading.current_thread)()).name, flush=True)
        patch(sync)
        reactorloop.run(main())
        if os.fork() == 0:
            reactorloop.run(main())
        else:
            assert os.wait()[1] == 0
    """
    names = check_python_output(source, "-Wignore::DeprecationWarning").split()
    assert names == ["asgiref-0_0", "asgiref-1_0"]
