"""The clock runs at real speed while a thread, a child or a connection can wake the loop."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import http.server
import queue
import signal
import socket
import subprocess
import sys
import threading
import time

import anyio
import pytest
from asgiref.sync import sync_to_async
from clock_helpers import assert_clock_jumps, needs_thread_states, run_thread, run_virtual
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    CollectingProtocol,
    EchoProtocol,
    build_sleep_command,
    create_tcp_pair,
    run_protocol_server,
)

import reactorloop
from reactorloop import _core, hashing
from reactorloop.testing.clock import wake_sources

# Threads.


def run_computation():
    end_time = time.perf_counter() + 0.01
    while time.perf_counter() < end_time:
        pass


def sleep_briefly():
    time.sleep(0.01)


def wait_with_timeout():
    threading.Event().wait(0.01)


async def call_on_new_thread(function):
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    threading.Thread(target=lambda: (function(), loop.call_soon_threadsafe(done.set))).start()
    await done.wait()


async def call_on_executor(executor_class, function):
    with executor_class(1) as executor:
        for _ in range(2):  # the second call wakes an idle worker
            await asyncio.wrap_future(executor.submit(function))


THREAD_APIS = {
    "thread": call_on_new_thread,
    "to_thread": asyncio.to_thread,
    "anyio": anyio.to_thread.run_sync,
    "asgiref": lambda function: sync_to_async(function, thread_sensitive=False)(),
    "stdlib": lambda function: call_on_executor(concurrent.futures.ThreadPoolExecutor, function),
    "reactorloop": lambda function: call_on_executor(reactorloop.Executor, function),
}


@needs_thread_states
@pytest.mark.parametrize("function", [run_computation, sleep_briefly, wait_with_timeout])
@pytest.mark.parametrize("api", THREAD_APIS)
async def test_active_thread_prevents_a_jump_until_it_is_idle(virtual, api, function):
    await asyncio.wait_for(THREAD_APIS[api](function), 30)
    await assert_clock_jumps()


async def test_without_thread_states_any_other_thread_prevents_a_jump(virtual, monkeypatch):
    def raise_unsupported():
        raise NotImplementedError

    monkeypatch.setattr(_core, "list_thread_waits", raise_unsupported)
    monkeypatch.setattr(wake_sources, "list_threads", lambda: [timer] if timer.is_alive() else [])
    done = asyncio.Event()
    timer = threading.Timer(0.05, virtual.call_soon_threadsafe, [done.set])
    timer.start()
    await asyncio.wait_for(done.wait(), 30)
    await assert_clock_jumps()


@needs_thread_states
async def test_short_computation_on_a_thread_takes_no_virtual_time(virtual):
    requests = queue.SimpleQueue()

    def serve_requests():
        while future := requests.get():
            virtual.call_soon_threadsafe(future.set_result, None)

    with run_thread(serve_requests, lambda: requests.put(None)):
        await asyncio.sleep(1)
        for _ in range(50):
            requests.put(future := virtual.create_future())
            await asyncio.wait_for(future, 0.001)
    assert virtual.time() == 1


async def test_sleep_on_a_thread_takes_as_long_on_the_clock(virtual):
    await asyncio.to_thread(time.sleep, 0.02)
    assert virtual.time() >= 0.02
    release = threading.Event()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(release.wait, 30), 0.01)
    release.set()


def test_sleep_longer_than_the_idle_timeout_still_prevents_a_jump():
    async def main(_):
        await asyncio.wait_for(call_on_new_thread(lambda: time.sleep(0.1)), 30)

    assert 0.1 <= run_virtual(main, idle_timeout=0.01).end_time < 30


def test_timeout_of_a_job_prevents_a_jump_however_long_it_is():
    async def main(_):
        return await asyncio.wait_for(asyncio.to_thread(threading.Event().wait, 0.1), 30)

    assert run_virtual(main, idle_timeout=0.01).value is False


def create_blocking_call(primitive):
    """Return a function that blocks without a timeout, and a function that releases it."""
    if primitive is threading.Lock:
        lock = threading.Lock()
        lock.acquire()
        return lock.acquire, lock.release
    instance = primitive()
    if primitive is threading.Event:
        return instance.wait, instance.set
    return instance.get, lambda: instance.put(None)


@needs_thread_states
@pytest.mark.parametrize(
    "primitive", [queue.Queue, queue.SimpleQueue, threading.Event, threading.Lock]
)
@pytest.mark.parametrize("api", ["thread", "to_thread"])
async def test_thread_that_is_blocked_on_a_lock_is_idle(virtual, api, primitive):
    block, release = create_blocking_call(primitive)
    call = asyncio.ensure_future(THREAD_APIS[api](block))
    await assert_clock_jumps()
    release()
    await asyncio.wait_for(call, 30)


@needs_thread_states
async def test_thread_with_a_distant_timeout_is_idle(virtual):
    stop = threading.Event()
    with run_thread(lambda: stop.wait(1000), stop.set):
        await assert_clock_jumps()


@needs_thread_states
async def test_native_thread_prevents_a_jump_while_it_sleeps(virtual):
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    start_time = time.perf_counter()
    libc.pthread_create(ctypes.byref(thread), None, libc.usleep, ctypes.c_void_p(100_000))
    await assert_clock_jumps()
    assert time.perf_counter() - start_time >= 0.1
    libc.pthread_join(thread, None)


@needs_thread_states
async def test_server_thread_that_awaits_a_connection_is_idle(virtual):
    server = http.server.HTTPServer((HOST, 0), http.server.BaseHTTPRequestHandler)
    with server, run_thread(lambda: server.serve_forever(0.02), server.shutdown):
        await assert_clock_jumps()


@needs_thread_states
async def test_idle_pools_and_the_slow_callback_monitor_do_not_prevent_a_jump(virtual):
    virtual.add_slow_callback_hook(lambda _: None, 0.01)
    await hashing.pbkdf2_hmac("sha256", b"password", b"salt", 1000)
    await assert_clock_jumps()


@pytest.mark.parametrize("wakes_loop", [False, True])
@pytest.mark.parametrize("step", [run_computation, sleep_briefly])
async def test_timers_are_exact_beside_a_thread_that_never_stops(virtual, step, wakes_loop):
    stop, future = threading.Event(), virtual.create_future()

    def repeat_step():
        while not stop.is_set():
            step()
            if wakes_loop:
                virtual.call_soon_threadsafe(int)

    with run_thread(repeat_step, stop.set):
        virtual.call_at(0.0625, lambda: future.set_result(virtual.time()))
        # A completed time.sleep() may move the clock past a deadline.
        assert await future == 0.0625 or (step is sleep_briefly and future.result() > 0.0625)


async def test_slow_run_is_logged_with_its_cause(virtual, caplog, monkeypatch):
    monkeypatch.setattr("reactorloop.testing.clock.virtual_clock._SLOW_REPORT_SECONDS", 0.05)
    stop = threading.Event()
    with run_thread(lambda: stop.wait(4), stop.set, name="poller"):
        await asyncio.sleep(0.3)
    [message] = [message for message in caplog.messages if "real speed" in message]
    assert "because thread poller was" in message


# Children and signals.


async def test_jobs_and_children_prevent_a_jump(virtual):
    async with asyncio.timeout(30):
        await hashing.pbkdf2_hmac("sha256", b"password", b"salt", 100_000)
        await (await asyncio.create_subprocess_exec(*build_sleep_command(0.05))).wait()
    assert virtual.time() > 0


@needs_thread_states
async def test_child_that_the_loop_did_not_start_prevents_a_jump(virtual):
    with subprocess.Popen(build_sleep_command(0.1)) as child:
        async with asyncio.timeout(30):
            while child.poll() is None:
                await asyncio.sleep(0.1)


@pytest.mark.posix("alarm signal")
@pytest.mark.timeout(method="thread")
async def test_pending_alarm_prevents_a_jump(virtual):
    event = asyncio.Event()
    virtual.add_signal_handler(signal.SIGALRM, event.set)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    await asyncio.wait_for(event.wait(), 30)


# Connections.


async def test_data_between_two_sockets_of_the_loop_prevents_a_jump(virtual):
    async with run_protocol_server(EchoProtocol) as (address, _), asyncio.timeout(30):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(LARGE_PAYLOAD * 4)
        assert await reader.readexactly(len(LARGE_PAYLOAD) * 4) == LARGE_PAYLOAD * 4
        for _ in range(3):  # Nagle's algorithm delays the second byte
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
            writer.write(b"a")
            writer.write(b"b")
            assert await reader.readexactly(2) == b"ab"
        writer.close()


@needs_thread_states
async def test_peer_in_this_process_that_never_reads_does_not_prevent_a_jump(virtual):
    client, server = create_tcp_pair()
    with client, server, pytest.raises(TimeoutError):
        await asyncio.wait_for(virtual.sock_sendall(client, LARGE_PAYLOAD), 3600)
    assert virtual.time() == 3600


SLOW_SERVER = """
import socket, time
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    with listener.accept()[0] as connection:
        time.sleep(0.1)
        connection.sendall(b"greeting")
        while request := connection.recv(99):
            time.sleep(0.1)
            connection.sendall(request)
"""


@pytest.fixture
def server_address():
    """The address of a server in another process that takes 0.1 s for each message."""
    with subprocess.Popen([sys.executable, "-Sc", SLOW_SERVER], stdout=subprocess.PIPE) as server:
        yield HOST, int(server.stdout.readline())
        server.kill()


@needs_thread_states
async def test_external_stream_prevents_a_jump_only_while_a_task_reads(virtual, server_address):
    reader, writer = await asyncio.open_connection(*server_address)
    with contextlib.closing(writer):
        assert await asyncio.wait_for(reader.read(99), 30) == b"greeting"
        await assert_clock_jumps()


@needs_thread_states
def test_external_protocol_prevents_a_jump_until_it_has_its_reply(server_address):
    class Client(CollectingProtocol):
        def data_received(self, data):
            messages.put_nowait(data)

    async def main(_):
        transport, _ = await asyncio.get_running_loop().create_connection(Client, *server_address)
        with contextlib.closing(transport):
            assert await asyncio.wait_for(messages.get(), 30) == b"greeting"
            transport.write(b"request")
            assert await asyncio.wait_for(messages.get(), 30) == b"request"
            await assert_clock_jumps()

    messages = asyncio.Queue()
    run_virtual(main, idle_timeout=0.01)


async def test_thread_that_reads_from_another_process_prevents_a_jump(virtual, server_address):
    with socket.create_connection(server_address) as client:
        await asyncio.wait_for(call_on_new_thread(lambda: client.recv(99)), 30)
