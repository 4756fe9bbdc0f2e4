"""`_ready`, `_scheduled` and `_selector` expose the loop's state, and mutations take effect."""

import asyncio
import collections
import contextlib
import gc
import heapq
import selectors
import signal
import socket
import threading
import time
import weakref

import pytest
from loop_helpers import open_protocol_connection, run_iterations, wait_until

import reactorloop
from reactorloop import timers


def test_queues_contain_the_scheduled_handles(loop):
    handles = [loop.call_soon(int), loop.call_soon(int)]
    timer_handles = [loop.call_at(1e12 + offset * 7 % 20, int) for offset in range(20)]
    assert (type(loop._ready), type(loop._scheduled)) == (collections.deque, list)
    handles.append(loop.call_soon(int))
    timer_handles.append(loop.call_at(1e12 + 2.5, int))
    assert list(loop._ready)[-3:] == handles
    assert all(timer._scheduled for timer in timer_handles)
    popped = [heapq.heappop(loop._scheduled) for _ in timer_handles]
    assert (list(map(id, popped)), loop._scheduled) == (list(map(id, sorted(timer_handles))), [])


async def test_removed_handles_do_not_run(loop):
    calls = []
    loop._ready.remove(loop.call_soon(calls.append, "callback"))
    loop.call_later(0, calls.append, "timer")
    loop._scheduled.clear()
    await run_iterations()
    assert calls == []


async def test_inserted_handles_run_in_queue_order(loop):
    calls = []
    loop.call_soon(calls.append, 2)
    loop._ready.appendleft(asyncio.Handle(calls.append, (1,), loop))
    heapq.heappush(loop._scheduled, asyncio.TimerHandle(0, calls.append, (3,), loop))
    await run_iterations()
    assert calls == [1, 2, 3]


def test_containers_can_be_replaced(loop):
    calls = []
    loop.call_soon(calls.append, "dropped")
    loop._ready = ready = collections.deque()
    handle = loop.call_soon(calls.append, "kept")
    assert list(ready) == [handle]
    loop.run_until_complete(run_iterations())
    assert calls == ["kept"]


def test_first_access_inside_a_callback_keeps_the_iteration_boundary(loop):
    calls = []

    def inspect_queue():
        loop.call_soon(calls.append, "next iteration")
        calls.append([handle._args for handle in loop._ready if handle._callback == calls.append])

    loop.call_soon(loop.stop)
    loop.call_soon(inspect_queue)
    loop.call_soon(calls.append, "same iteration")
    loop.run_forever()
    assert calls == [[("same iteration",), ("next iteration",)], "same iteration"]


async def test_first_access_from_another_thread_loses_no_callback(loop):
    calls = []

    def submit_calls():
        for number in range(2000):
            loop.call_soon_threadsafe(calls.append, number)
            if number == 1000:
                len(loop._ready)

    await asyncio.gather(asyncio.sleep(0.02), asyncio.to_thread(submit_calls))
    assert calls == list(range(2000))


async def test_cancelled_timers_do_not_accumulate(loop):
    assert loop._scheduled == []
    pending = loop.call_later(50, int)
    for _ in range(1000):
        loop.call_later(100, int).cancel()
    await run_iterations()
    assert loop._scheduled == [pending]


@pytest.mark.readiness
def test_selector_map_lists_the_watched_descriptors(loop):
    with socket.socket() as sock:
        loop.add_reader(sock, int)
        loop.add_writer(sock, float)
        key = loop._selector.get_map()[sock.fileno()]
        assert key.events == selectors.EVENT_READ | selectors.EVENT_WRITE
        assert [handle._callback for handle in key.data] == [int, float]
        assert loop.remove_reader(sock) and loop.remove_writer(sock)
        assert sock.fileno() not in loop._selector.get_map()


async def test_loop_waits_through_a_replaced_select(loop):
    timeouts, select = [], loop._selector.select
    loop._selector.select = lambda timeout: timeouts.append(timeout) or select(timeout)
    await asyncio.to_thread(time.sleep, 0.05)
    del loop._selector.select
    assert None in timeouts


@pytest.mark.posix("signal handlers")
async def test_ordinary_work_keeps_the_native_iteration(reactor, monkeypatch):
    monkeypatch.setattr(reactor, "_run_standard_iteration", pytest.fail)
    received = asyncio.Event()
    reactor.add_signal_handler(signal.SIGUSR1, received.set)
    signal.raise_signal(signal.SIGUSR1)
    async with open_protocol_connection():
        await asyncio.gather(received.wait(), asyncio.sleep(0.001), asyncio.to_thread(int))
    assert reactor.remove_signal_handler(signal.SIGUSR1)


def test_run_until_idle_and_timers_work_after_an_export(reactor):
    calls = []

    async def schedule():
        timers.set_timeout(1000, calls.append, "unreferenced").unref()
        postponed = timers.set_timeout(0.001, calls.append, "refreshed")
        assert len(reactor._scheduled) == 2
        postponed.refresh()
        timers.set_interval(1000, calls.append, "unreferenced").unref().refresh()
        reactor.call_later(1000, int).cancel()

    reactor.create_task(schedule())
    reactor.run_until_idle()
    assert calls == ["refreshed"]


async def test_virtual_clock_jumps_after_an_export(virtual):
    start = virtual.time()
    assert virtual._scheduled == []
    await asyncio.sleep(3600)
    assert virtual.time() - start >= 3600


async def test_slow_callbacks_are_reported_after_an_export(reactor):
    reports = []
    reactor.add_slow_callback_hook(reports.append, 0.01)
    assert reactor._scheduled == []
    await run_iterations()
    reactor.call_soon(time.sleep, 0.02)
    await wait_until(lambda: any("sleep" in str(report) for report in reports))


def test_batched_writes_are_sent_after_an_export():
    async def main():
        async with open_protocol_connection() as (protocol, peer):
            assert asyncio.get_running_loop()._scheduled == []
            await run_iterations()
            protocol.transport.write(b"batched")
            peer.setblocking(True)
            return await asyncio.to_thread(peer.recv, 9)

    assert reactorloop.run(main(), batch_writes=True) == b"batched"


@pytest.mark.parametrize("name", ["_ready", "_scheduled"])
def test_invalid_container_raises_type_or_attribute_error(name):
    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        original = getattr(loop, name)
        setattr(loop, name, 42)
        for call in loop.run_forever, lambda: (loop.call_soon(int), loop.call_later(0, int)):
            with pytest.raises((TypeError, AttributeError)):
                call()
        with pytest.raises(AttributeError):
            delattr(loop, name)
        setattr(loop, name, original)


def test_closed_loop_with_exported_queues_is_collected():
    loop = reactorloop.new_event_loop()
    loop.call_later(1000, id, loop)
    loop._ready.append(asyncio.Handle(id, (loop,), loop))
    thread = threading.Thread(target=loop.run_until_complete, args=[run_iterations()])
    thread.start()
    thread.join()
    loop.close()
    reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert reference() is None
