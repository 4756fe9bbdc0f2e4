"""Deadlock is raised only when nothing can wake the loop."""

import _thread
import asyncio
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from clock_helpers import needs_thread_states, run_virtual
from loop_helpers import HOST, check_python_output

from reactorloop.testing import Deadlock

SLEEP_SOURCE = "import time; time.sleep(0.1)"


@needs_thread_states
def test_report_shows_the_stack_and_the_awaited_object_of_each_task():
    async def acquire_both_locks(first_lock, second_lock):
        async with first_lock:
            await asyncio.sleep(1)
            async with second_lock:
                pass

    async def main(_):
        left, right = asyncio.Lock(), asyncio.Lock()
        one = asyncio.create_task(acquire_both_locks(left, right), name="one\x1b")
        two = asyncio.create_task(acquire_both_locks(right, left), name="two")
        await one
        await two

    with pytest.raises(Deadlock) as caught:
        run_virtual(main)
    report, line = str(caught.value), acquire_both_locks.__code__.co_firstlineno + 3
    assert report.startswith("3 tasks wait, and nothing ")
    assert "waits for task one\\x1b\n" in report
    assert report.count(f"{__file__}:{line} waits for Lock.acquire\n") == 2
    assert report.count(f'  File "{__file__}", line {line}, in ') == 2


async def sleep_forever():
    await asyncio.sleep(math.inf)


async def wait_forever_with_idle_worker():
    await asyncio.to_thread(int)
    await asyncio.Event().wait()


async def wait_for_blocked_thread():
    items = queue.Queue()
    try:
        await asyncio.to_thread(items.get)
    finally:
        items.put(None)


@needs_thread_states
@pytest.mark.parametrize(
    "wait", [sleep_forever, wait_forever_with_idle_worker, wait_for_blocked_thread]
)
def test_deadlock_is_detected(wait):
    with pytest.raises(Deadlock, match=wait.__name__):
        run_virtual(lambda _: wait())


@needs_thread_states
def test_reading_from_both_ends_of_a_connection_is_a_deadlock():
    """This needs a new process: a child of an earlier test might have inherited the sockets."""
    source = """
        import asyncio, reactorloop
        from loop_helpers import create_tcp_pair
        loop = reactorloop.new_event_loop(clock=reactorloop.testing.VirtualClock())
        tasks = [loop.create_task(loop.sock_recv(sock, 1)) for sock in create_tcp_pair()]
        try:
            loop.run_forever()
        except reactorloop.testing.Deadlock as deadlock:
            print(str(deadlock).splitlines()[0])
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
    """
    assert check_python_output(source) == "2 tasks wait, and nothing can wake one\n"


async def wait_for_timer_thread():
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    threading.Timer(0.1, loop.call_soon_threadsafe, [event.set]).start()
    await event.wait()


async def wait_for_thread_unknown_to_threading():
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    _thread.start_new_thread(lambda: (time.sleep(0.1), loop.call_soon_threadsafe(event.set)), ())
    await event.wait()


async def wait_for_polling_job():
    await asyncio.to_thread(lambda: [time.sleep(0.01) for _ in range(10)])


async def wait_for_child():
    await (await asyncio.create_subprocess_exec(sys.executable, "-Sc", SLEEP_SOURCE)).wait()


@pytest.mark.parametrize(
    "wait",
    [
        wait_for_timer_thread,
        pytest.param(wait_for_thread_unknown_to_threading, marks=needs_thread_states),
        wait_for_polling_job,
        wait_for_child,
    ],
)
def test_thread_or_child_that_will_wake_the_loop_is_no_deadlock(wait):
    assert run_virtual(lambda _: wait(), idle_timeout=0.001).value is None


def start_delayed_process(source):
    """Start a process that runs `source` 0.1 s after its standard input is closed."""
    command = [sys.executable, "-Sc", f"import sys; sys.stdin.read(); {SLEEP_SOURCE}; {source}"]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def test_listening_socket_is_no_deadlock():
    async def main(_):
        client.stdin.close()
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        connection.close()

    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        source = f"import socket; socket.create_connection({listener.getsockname()})"
        with start_delayed_process(source) as client:
            assert run_virtual(main).value is None


@pytest.mark.posix("SIGUSR1")
@pytest.mark.parametrize("api", ["loop", "signal"])
def test_signal_handler_is_no_deadlock(api):
    async def main(_):
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        if api == "loop":
            loop.add_signal_handler(signal.SIGUSR1, event.set)
        else:
            signal.signal(signal.SIGUSR1, lambda *_: loop.call_soon_threadsafe(event.set))
        sender.stdin.close()
        return await event.wait()

    source = f"import os; os.kill({os.getpid()}, {signal.SIGUSR1})"
    try:
        with start_delayed_process(source) as sender:
            assert run_virtual(main).value is True
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.mark.posix("fork")
def test_socket_that_a_child_has_inherited_is_no_deadlock():
    source = """
        import os, socket, time, reactorloop
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client = socket.create_connection(listener.getsockname())
            server, _ = listener.accept()
        if not os.fork():
            time.sleep(0.3)
            server.send(b"reply")
            os._exit(0)
        client.setblocking(False)
        loop = reactorloop.new_event_loop(clock=reactorloop.testing.VirtualClock())
        print(loop.run_until_complete(loop.sock_recv(client, 9)))
        loop.close()
    """
    assert check_python_output(source) == "b'reply'\n"
