"""Scheduling, cancelling and running callbacks, from the loop's thread and from other threads."""

import asyncio
import contextvars
import gc
import threading
import time
import weakref

import pytest
from loop_helpers import run_iterations, wait_until

VARIABLE = contextvars.ContextVar("VARIABLE", default="unset")


class Referent:
    pass


async def test_handles_are_of_the_standard_classes(loop):
    handle_types = asyncio.Handle, getattr(asyncio.events, "_ThreadSafeHandle", asyncio.Handle)
    for schedule, handle_type in zip(
        [loop.call_soon, loop.call_soon_threadsafe], handle_types, strict=True
    ):
        handle = schedule(int)
        assert isinstance(handle, handle_type) and repr(handle) == f"<{handle_type.__name__} int()>"


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 9])
async def test_arguments_reach_the_callback(loop, count):
    calls, args = [], tuple(range(count))
    for schedule in loop.call_soon, loop.call_soon_threadsafe:
        handle = schedule(lambda *received: calls.append(received), *args)
        assert handle._args == args
    loop.call_later(0, lambda *received: calls.append(received), *args)
    await run_iterations()
    assert calls == [args] * 3


async def test_leading_arguments_may_be_keywords(loop):
    calls = []
    loop.call_soon(callback=lambda: calls.append("soon"))
    loop.call_at(when=0, callback=lambda: calls.append("at"), context=None)
    loop.call_later(0, callback=lambda: calls.append("later"))
    await run_iterations()
    assert calls == ["soon", "at", "later"]


@pytest.mark.parametrize(
    "call",
    [
        lambda loop: loop.call_soon(),
        lambda loop: loop.call_soon(print, colour=1),
        lambda loop: loop.call_soon(print, callback=print),
        lambda loop: loop.call_later(1),
        lambda loop: loop.call_later(None, print),
        lambda loop: loop.call_later("1", print),
        lambda loop: loop.call_at(None, print),
        lambda loop: loop.create_task(42),
        lambda loop: loop.create_task(),
        lambda loop: loop.remove_reader(1, 2),
        lambda loop: loop.set_task_factory(42),
        lambda loop: loop.set_exception_handler(42),
    ],
)
def test_invalid_arguments_raise_type_error(loop, call):
    with pytest.raises(TypeError):
        call(loop)


async def test_callbacks_keep_their_order_as_the_queue_grows(loop):
    calls = []
    for number in range(40_000):
        loop.call_soon(calls.append, number)
    await asyncio.sleep(0.01)
    assert calls == list(range(40_000))


async def test_cancel_releases_the_arguments_immediately(loop):
    token = Referent()
    reference = weakref.ref(token)
    handles = [loop.call_soon(pytest.fail, token), loop.call_later(9, pytest.fail, 1, 2, 3, token)]
    del token
    for handle in handles * 2:
        handle.cancel()
    assert reference() is None
    assert [(handle.cancelled(), handle._callback, handle._args) for handle in handles] == [
        (True, None, None)
    ] * 2
    await run_iterations()


async def test_callback_may_cancel_its_own_handle(loop):
    calls = []

    def cancel_own_handle(token):
        handle.cancel()
        calls.append(type(token))

    handle = loop.call_soon(cancel_own_handle, Referent())
    await run_iterations()
    assert calls == [Referent]


def test_handles_match_the_standard_interface(loop):
    handle, timer = loop.call_soon(len, "a"), loop.call_at(5.5, len, "a")
    assert isinstance(handle, asyncio.Handle)
    assert not isinstance(handle, asyncio.TimerHandle)
    assert weakref.ref(timer)() is timer
    assert repr(handle).startswith("<Handle len(")
    assert repr(timer).startswith("<TimerHandle when=5.5 len(")
    assert timer < loop.call_at(6, len, "a")
    assert timer == loop.call_at(5.5, len, "a")
    assert hash(timer) == hash(5.5)
    assert timer._scheduled
    timer.cancel()
    assert repr(timer) == "<TimerHandle cancelled when=5.5>"


def test_long_chain_of_handles_is_freed_without_recursion(loop):
    handle = None
    for _ in range(100_000):
        handle = loop.call_soon(id, handle)
    reference = weakref.ref(handle)
    del handle
    loop.run_until_complete(asyncio.sleep(0))
    assert reference() is None


async def test_cycle_through_a_finished_handle_is_collected(loop):
    token = Referent()
    token.handles = [loop.call_soon(id, token), loop.call_later(0, id, token)]
    reference = weakref.ref(token)
    del token
    await run_iterations()
    gc.collect()
    assert reference() is None


async def test_failing_callback_is_reported_and_later_callbacks_run(loop, reports):
    calls = []
    handle = loop.call_soon(divmod, 1, 0)
    loop.call_soon(42)
    loop.call_soon(calls.append, "next")
    await run_iterations()
    assert calls == ["next"]
    assert [type(report["exception"]) for report in reports] == [ZeroDivisionError, TypeError]
    assert reports[0]["handle"] is handle
    assert reports[0]["message"].startswith("Exception in callback divmod(")


async def test_default_handler_logs(loop, caplog):
    loop.set_exception_handler(None)
    loop.call_soon(divmod, 1, 0)
    await run_iterations()
    (record,) = caplog.records
    assert (record.name, record.exc_info[0]) == ("asyncio", ZeroDivisionError)


def test_each_callback_gets_its_own_copy_of_an_empty_context(loop):
    calls = []

    def record_and_set(value):
        calls.append(VARIABLE.get())
        VARIABLE.set(value)

    def set_and_reset():
        token = VARIABLE.set("briefly")
        VARIABLE.reset(token)
        calls.append(token.old_value is token.MISSING)

    def schedule_callbacks():
        return [
            loop.call_soon(record_and_set, 1),
            loop.call_soon(set_and_reset),
            loop.call_soon(record_and_set, 2),
        ]

    handles = contextvars.Context().run(schedule_callbacks)
    loop.run_until_complete(run_iterations())
    assert calls == ["unset", True, "unset"]
    assert [handle._context.get(VARIABLE) for handle in handles] == [1, None, 2]


async def test_callback_runs_in_the_scheduling_context_or_the_explicit_context(loop):
    calls, explicit_context = [], contextvars.Context()
    VARIABLE.set("before")
    loop.call_soon(lambda: calls.append(VARIABLE.get()))
    loop.call_soon(VARIABLE.set, "given", context=explicit_context)
    VARIABLE.set("after")
    await run_iterations()
    assert (calls, explicit_context[VARIABLE], VARIABLE.get()) == (["before"], "given", "after")


async def test_context_of_the_wrong_type_is_reported(loop, reports):
    loop.call_soon(print, context=42)
    await run_iterations()
    assert len(reports) == 1


async def test_calls_from_threads_arrive_in_each_threads_order(loop):
    results_by_thread = [[] for _ in range(3)]

    def submit_calls(results):
        for number in range(5000):
            loop.call_soon_threadsafe(results.append, number)

    await asyncio.gather(
        *(asyncio.to_thread(submit_calls, results) for results in results_by_thread)
    )
    assert results_by_thread == [list(range(5000))] * 3


async def test_no_wake_up_from_a_thread_is_lost(loop):
    def run_round_trips():
        for _ in range(2000):
            callback_ran = threading.Event()
            loop.call_soon_threadsafe(callback_ran.set)
            assert callback_ran.wait(10)

    await asyncio.to_thread(run_round_trips)


async def test_cancel_from_another_thread_waits_for_a_running_callback(loop):
    order, started = [], threading.Event()

    def run_slow_callback():
        started.set()
        threading.Event().wait(0.05)
        order.append("callback ended")

    def schedule_and_cancel():
        handle = loop.call_soon_threadsafe(run_slow_callback)
        started.wait()
        handle.cancel()
        order.append("cancel returned")

    await asyncio.to_thread(schedule_and_cancel)
    assert order == ["callback ended", "cancel returned"]


async def test_busy_loop_lets_a_thread_finish(loop):
    done = []
    thread = threading.Thread(target=lambda: [threading.Event().wait(0.001), done.append(True)])
    thread.start()
    for _ in range(1_000_000):
        if done:
            break
        await asyncio.sleep(0)
    assert done == [True]
    await wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("runner", ["thread", "job"])
async def test_busy_loop_does_not_starve_other_threads_of_the_gil(reactor, runner):
    """Without a GIL handoff, the thread would run only once in about 300,000 iterations."""

    def sleep_repeatedly():
        for _ in range(200):
            time.sleep(1e-6)
        done.set()

    done = threading.Event()
    if runner == "thread":
        threading.Thread(target=sleep_repeatedly).start()
    else:
        reactor.run_in_executor(None, sleep_repeatedly)
    for _ in range(5_000_000):
        await asyncio.sleep(0)
        if done.is_set():
            break
    assert done.is_set()
