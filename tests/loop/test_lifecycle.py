"""Running, stopping and closing a loop; task creation; debug mode."""

import asyncio
import contextlib
import gc
import inspect
import logging
import socket
import sys
import threading
import time
import weakref

import pytest
from loop_helpers import count_open_descriptors, run_iterations

import reactorloop

PUBLIC_METHODS = [name for name in vars(asyncio.AbstractEventLoop) if not name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC_METHODS)
def test_method_is_implemented_with_the_standard_parameters(name):
    actual, expected = getattr(reactorloop.Loop, name), getattr(asyncio.SelectorEventLoop, name)
    abstract = getattr(asyncio.AbstractEventLoop, name)
    assert (actual is abstract) == (expected is abstract)
    assert inspect.iscoroutinefunction(actual) == inspect.iscoroutinefunction(expected)
    if name != "create_task":  # create_task's keywords differ between Python versions

        def get_parameters(method):
            parameters = inspect.signature(method).parameters.values()
            return [(parameter.name, parameter.default) for parameter in parameters]

        assert get_parameters(actual) == get_parameters(expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda loop: loop.run_forever(),
        lambda loop: loop.call_soon(print),
        lambda loop: loop.call_soon_threadsafe(print),
        lambda loop: loop.call_later(1, print),
        lambda loop: loop.create_task(None),
        lambda loop: loop.add_reader(0, print),
        lambda loop: loop.run_in_executor(None, print),
        pytest.param(
            lambda loop: loop.add_signal_handler(10, print),
            marks=pytest.mark.posix("signal handlers in a loop"),
        ),
    ],
)
@pytest.mark.readiness
def test_closed_loop_rejects_new_work(new_loop, call):
    loop = new_loop()
    loop.close()
    loop.close()
    with pytest.raises(RuntimeError, match="Event loop is closed"):
        call(loop)
    assert loop.remove_reader(0) is False
    assert loop.create_future().get_loop() is loop


async def test_running_loop_cannot_be_run_again_or_closed(loop, new_loop):
    with pytest.raises(RuntimeError, match="already running"):
        loop.run_forever()
    with pytest.raises(RuntimeError, match="already running"):
        await asyncio.to_thread(loop.run_forever)
    with pytest.raises(RuntimeError, match="Cannot close a running"):
        loop.close()
    with (
        contextlib.closing(new_loop()) as other_loop,
        pytest.raises(RuntimeError, match="another loop"),
    ):
        other_loop.run_forever()


def test_stop_before_run_forever_runs_one_iteration(loop):
    calls = []
    loop.call_soon(lambda: (calls.append(1), loop.call_soon(calls.append, 2)))
    loop.stop()
    loop.run_forever()
    assert calls == [1]


@pytest.mark.parametrize("exit_type", [KeyboardInterrupt, SystemExit])
def test_exit_exception_defers_remaining_callbacks_to_the_next_run(loop, exit_type):
    def raise_exit():
        raise exit_type

    calls = []
    loop.call_soon(raise_exit)
    loop.call_soon(calls.append, "rest")
    with pytest.raises(exit_type):
        loop.run_forever()
    assert (calls, loop.is_running()) == ([], False)
    loop.run_until_complete(run_iterations())
    assert calls == ["rest"]


def test_unclosed_loop_warns_and_frees_its_resources_when_collected(new_loop):
    class Owner:
        def schedule_callbacks(self):
            self.timer = loop.call_later(60, self.schedule_callbacks)
            self.handle = loop.call_soon(self.schedule_callbacks)
            loop.stop()

    gc.collect()
    before = count_open_descriptors()
    loop, owner = new_loop(), Owner()
    loop.call_soon(owner.schedule_callbacks)
    loop.run_forever()
    references = [weakref.ref(loop), weakref.ref(owner)]
    with pytest.warns(ResourceWarning, match="unclosed event loop"):
        loop = owner = None
        gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert count_open_descriptors() == before


def test_loop_whose_init_never_ran_is_closed():
    loop = reactorloop.Loop.__new__(reactorloop.Loop)
    assert loop.is_closed()
    with pytest.raises(RuntimeError, match="closed"):
        loop.call_soon(print)
    loop.close()


def test_init_runs_only_once():
    loop = reactorloop.Loop()
    for _ in ("open", "closed"):
        with pytest.raises(RuntimeError, match="already been initialized"):
            loop.__init__()
        loop.close()


async def test_tasks_and_futures_have_the_standard_types(loop):
    task = loop.create_task(asyncio.sleep(0, "result"), name="named", context=None)
    assert (type(task), task.get_name(), await task) == (asyncio.Task, "named", "result")
    assert type(loop.create_future()) is asyncio.Future


async def test_task_factory_creates_the_tasks(loop):
    created_tasks = []

    def create_recorded_task(loop, coroutine, **options):
        created_tasks.append(asyncio.Task(coroutine, loop=loop, **options))
        return created_tasks[-1]

    loop.set_task_factory(create_recorded_task)
    task = loop.create_task(asyncio.sleep(0), name="named")
    assert (loop.get_task_factory(), created_tasks, task.get_name()) == (
        create_recorded_task,
        [task],
        "named",
    )
    loop.set_task_factory(None)
    await loop.create_task(asyncio.sleep(0))
    assert (loop.get_task_factory(), len(created_tasks)) == (None, 1)


async def test_eager_task_starts_immediately(loop):
    async def return_immediately():
        return "done"

    loop.set_task_factory(asyncio.eager_task_factory)
    assert loop.create_task(return_immediately()).result() == "done"
    loop.set_task_factory(None)
    assert loop.create_task(return_immediately(), eager_start=True).result() == "done"


def test_async_generators_are_closed(loop):
    closed, hooks = [], sys.get_asyncgen_hooks()

    async def generate_numbers(name):
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            closed.append(name)

    async def main():
        await anext(retained_generator)
        await anext(generate_numbers("dropped"))
        await run_iterations()

    retained_generator = generate_numbers("kept")
    loop.run_until_complete(main())
    loop.run_until_complete(loop.shutdown_asyncgens())
    assert (closed, sys.get_asyncgen_hooks()) == (["dropped", "kept"], hooks)


def test_loops_run_concurrently_on_separate_threads(new_loop):
    async def exchange_messages():
        loop = asyncio.get_running_loop()
        local, peer = socket.socketpair()
        with local, peer:
            peer.setblocking(False)
            for number in range(200):
                loop.call_soon(local.send, b"%d" % number)
                assert await loop.sock_recv(peer, 9) == b"%d" % number
        results.append(True)

    def run_loop():
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(exchange_messages())

    results, threads = [], [threading.Thread(target=run_loop) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 4


async def test_debug_mode_checks_threads_and_callbacks(loop):
    loop.set_debug(True)
    for call in (loop.call_soon, print), (loop.call_later, 1, print):
        with pytest.raises(RuntimeError, match="Non-thread-safe"):
            await asyncio.to_thread(*call)
    with pytest.raises(TypeError, match=r"coroutines cannot be used with call_soon\(\)"):
        loop.call_soon(run_iterations)
    with pytest.raises(TypeError, match=r"expected by call_at\(\)"):
        loop.call_later(1, 42)


async def test_debug_mode_records_source_tracebacks(loop, reports):
    loop.set_debug(True)
    handle = loop.call_soon(divmod, 1, 0)
    timer = loop.call_later(9, id, 1)
    task = loop.create_task(run_iterations())
    assert [item._source_traceback[-1].filename for item in (handle, timer, task)] == [__file__] * 3
    timer.cancel()
    assert " id(1) created at " in repr(timer)
    await task
    assert reports[0]["source_traceback"][-1].filename == __file__


async def test_debug_mode_logs_slow_callbacks(loop, caplog):
    loop.set_debug(True)
    loop.slow_callback_duration = 0.05
    loop.call_soon(time.sleep, 0.06)
    await run_iterations()
    messages = [
        record.getMessage() for record in caplog.records if record.levelno == logging.WARNING
    ]
    assert any(message.startswith("Executing <Handle sleep(0.06)") for message in messages)
