"""Monkeypatches of the standard library have the same effect as on the standard loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import selectors
import signal
import socket
import ssl
import threading
import time
from unittest import mock

import pytest
from loop_helpers import (
    LARGE_PAYLOAD,
    WINDOWS,
    CollectingProtocol,
    DatagramCollectingProtocol,
    EchoProtocol,
    check_python_output,
    create_udp_socket,
    is_reactorloop,
    open_protocol_connection,
    open_tls_pair,
    receive_bytes,
    run_iterations,
    run_protocol_server,
    wait_until,
)
from pool_helpers import occupy_workers

import reactorloop

SELECTOR_LOOP = asyncio.SelectorEventLoop
REQUEST = contextvars.ContextVar("request", default=None)


@pytest.fixture
def spy(monkeypatch):
    """A function that wraps `owner.name` as tracers do, and returns the list of recorded calls."""

    def wrap_attribute(owner, name):
        calls, original = [], getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args, **kwargs):
            calls.append(args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, wrapper)
        return calls

    return wrap_attribute


def find_defining_class(name):
    return next(cls for cls in SELECTOR_LOOP.__mro__ if name in vars(cls))


async def exercise_loop_methods(loop, tls):
    assert await loop.create_task(asyncio.sleep(0.001, "slept")) == "slept"
    loop.call_later(0, pytest.fail, "a cancelled timer ran").cancel()
    loop.call_soon(pytest.fail, "a cancelled callback ran").cancel()
    called = loop.create_future()
    await asyncio.to_thread(loop.call_soon_threadsafe, called.set_result, "called")
    assert await called == "called"
    assert await loop.getnameinfo(("127.0.0.1", 1), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    async with run_protocol_server(EchoProtocol) as (address, _):
        with socket.socket() as sock:
            sock.setblocking(False)
            await loop.sock_connect(sock, (await loop.getaddrinfo(*address))[0][4])
            await loop.sock_sendall(sock, b"ab")
            assert await loop.sock_recv(sock, 1) == b"a"
            assert await loop.sock_recv_into(sock, bytearray(1)) == 1
            for add, remove in (
                (loop.add_reader, loop.remove_reader),
                (loop.add_writer, loop.remove_writer),
            ):
                add(sock, int)
                assert remove(sock)
    with create_udp_socket() as sock:
        receiving = loop.create_task(loop.sock_recvfrom(sock, 9))
        await run_iterations()
        await loop.sock_sendto(sock, b"x", sock.getsockname())
        assert (await receiving)[0] == b"x"
    async with run_protocol_server(EchoProtocol, ssl=tls.create_server_context()) as (address, _):
        reader, writer = await asyncio.open_connection(*address)
        await writer.start_tls(tls.create_client_context(), server_hostname="localhost")
        writer.write(b"secret")
        assert await reader.readexactly(6) == b"secret"
        writer.close()
        await writer.wait_closed()
    if WINDOWS:
        return loop.is_running()
    signalled = loop.create_future()
    loop.add_signal_handler(signal.SIGUSR1, signalled.set_result, None)
    signal.raise_signal(signal.SIGUSR1)
    await signalled
    assert loop.remove_signal_handler(signal.SIGUSR1) and loop.is_running()


PATCHED_METHODS = """
    __init__ _call_soon _check_closed _ensure_resolved _run_once add_reader add_signal_handler
    add_writer call_at call_later call_soon call_soon_threadsafe create_connection create_future
    create_server create_task get_debug getaddrinfo getnameinfo is_closed is_running remove_reader
    remove_signal_handler remove_writer run_forever run_in_executor run_until_complete
    shutdown_default_executor sock_connect sock_recv sock_recv_into sock_recvfrom sock_sendall
    sock_sendto start_tls stop time close
""".split()
PATCHED_METHODS = [name for name in PATCHED_METHODS if not (WINDOWS and "signal" in name)]


def run_loop_exercise(new_loop, tls):
    with asyncio.Runner(loop_factory=new_loop) as runner:
        loop = runner.get_loop()
        runner.run(exercise_loop_methods(loop, tls))
    return loop


@pytest.mark.parametrize("name", PATCHED_METHODS)
@pytest.mark.readiness
def test_wrapped_standard_loop_method_is_called(new_loop, tls, spy, name):
    calls = spy(find_defining_class(name), name)
    loop = run_loop_exercise(new_loop, tls)
    assert calls and {args[0] for args in calls} == {loop}


@pytest.mark.parametrize("debug", ["", "1"])
def test_all_methods_can_be_wrapped_together(tls, spy, monkeypatch, debug):
    monkeypatch.setenv("PYTHONASYNCIODEBUG", debug)
    methods = [name for name in PATCHED_METHODS if name not in ("__init__", "close")]
    calls = {name: spy(find_defining_class(name), name) for name in methods}
    spy(asyncio.Handle, "_run")
    run_loop_exercise(reactorloop.new_event_loop, tls)
    assert [name for name in methods if not calls[name]] == []


async def test_patch_and_unpatch_take_effect_immediately(loop):
    original = asyncio.BaseEventLoop.create_future
    with mock.patch.object(asyncio.BaseEventLoop, "create_future", return_value="mocked"):
        assert loop.create_future() == "mocked"
    assert type(loop.create_future()) is asyncio.Future
    assert asyncio.BaseEventLoop.create_future is original
    assert not is_reactorloop(loop) or type(loop.call_soon(int)) is reactorloop._core.Handle


async def test_wrapper_can_store_the_original_under_a_new_name(loop, monkeypatch):
    base = asyncio.BaseEventLoop
    monkeypatch.setattr(base, "_tools_own_time", base.time, raising=False)
    monkeypatch.setattr(base, "time", lambda self: self._tools_own_time() + 1000)
    assert loop.time() > time.monotonic() + 999


async def test_function_with_replaced_code_counts_as_patched(loop, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.BaseEventLoop.create_future, "__code__", (lambda self: 7).__code__)
        assert loop.create_future() == 7


async def test_run_once_patched_during_the_run_is_called_in_each_iteration(loop, spy):
    calls = spy(asyncio.BaseEventLoop, "_run_once")
    await run_iterations(10)
    assert len(calls) == 10


async def test_standard_handles_run_in_order_and_are_listed_as_pending(loop, spy):
    results = []
    loop.call_soon(results.append, 1)
    loop.call_later(0.002, results.append, 5)
    spy(asyncio.BaseEventLoop, "call_soon")
    spy(asyncio.BaseEventLoop, "call_at")
    loop.call_soon(results.append, 2)
    loop.call_at(0, results.append, 4)
    loop.call_soon(results.append, 3)
    distant_timer = loop.call_later(1000, print)
    assert type(distant_timer) is asyncio.TimerHandle
    await wait_until(lambda: len(results) == 5)
    assert results == [1, 2, 3, 4, 5]
    if is_reactorloop(loop):
        assert [timer.callback for timer in loop.pending().timers] == ["print"]
        distant_timer.cancel()
        assert not loop.pending()


@pytest.mark.parametrize("target", ["time.monotonic", "asyncio.base_events.time"])
async def test_timers_follow_a_replaced_clock(loop, monkeypatch, target):
    fired, patched_time = [], time.monotonic() + 4000
    loop.call_later(3600, fired.append, "fired")
    clock = mock.Mock(return_value=patched_time, **{"monotonic.return_value": patched_time})
    with monkeypatch.context() as patch:
        patch.setattr(target, clock)
        assert (loop.time(), loop.call_later(5, print).when()) == (patched_time, patched_time + 5)
        await run_iterations()
    assert (fired, loop.time() < patched_time) == (["fired"], True)


async def test_replaced_classes_are_instantiated(loop, monkeypatch):
    for module, name, create_instance in [
        (asyncio.futures, "Future", lambda: loop.create_future()),
        (asyncio.tasks, "Task", lambda: loop.create_task(asyncio.sleep(0))),
        (asyncio.events, "Handle", lambda: loop.call_soon(int)),
        (asyncio.events, "TimerHandle", lambda: loop.call_later(0, int)),
    ]:
        subclass = type(name, (getattr(module, name),), {})
        with monkeypatch.context() as patch:
            patch.setattr(module, name, subclass)
            assert type(create_instance()) is subclass
        await run_iterations()


async def test_every_callback_goes_through_a_wrapped_handle_run(loop, spy, reports):
    async with open_protocol_connection() as (protocol, peer):
        calls = spy(asyncio.Handle, "_run")
        REQUEST.set("mine")
        results = []
        handles = [
            loop.call_soon(lambda: results.append(REQUEST.get())),
            loop.call_later(0, divmod),
        ]
        await run_iterations()
        assert results == ["mine"] and all((handle,) in calls for handle in handles)
        peer.send(b"x")
        await wait_until(lambda: protocol.data)
    assert "_read_ready" in [
        getattr(args[0]._callback, "__name__", "_read_ready") for args in calls
    ]
    assert [type(report["exception"]) for report in reports] == [TypeError]


@pytest.mark.posix("selector in its default loop")
def test_the_loop_waits_in_a_replaced_selector(new_loop, monkeypatch):
    class Selector(selectors.DefaultSelector):
        def select(self, timeout=None):
            timeouts.append(timeout)
            return super().select(timeout)

    timeouts = []
    monkeypatch.setattr(selectors, "DefaultSelector", Selector)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(asyncio.sleep(0.05))
        assert runner.run(asyncio.to_thread(time.sleep, 0.05)) is None
    assert (
        0 in timeouts
        and None in timeouts
        and any(recorded_timeout and recorded_timeout <= 0.051 for recorded_timeout in timeouts)
    )


@pytest.mark.parametrize("name", ["send", "recv", "shutdown"])
@pytest.mark.readiness
async def test_wrapped_socket_methods_are_called_on_open_connections(loop, spy, name):
    async with run_protocol_server(CollectingProtocol) as (address, protocols):
        with socket.create_connection(address) as peer:
            await wait_until(lambda: protocols and protocols[0].transport)
            calls = spy(socket.socket, name)
            peer.sendall(b"in")
            await wait_until(lambda: protocols[0].data == b"in")
            protocols[0].transport.write(b"out")
            protocols[0].transport.write_eof()
            assert socket.SocketType.recv(peer, 9) == b"out"
            assert len(calls) == 1


@pytest.mark.parametrize("name", ["accept", "connect", "setsockopt", "getsockopt", "getsockname"])
@pytest.mark.readiness
async def test_wrapped_socket_methods_are_called_during_connection_setup(loop, spy, name):
    async with run_protocol_server(EchoProtocol) as (address, _):
        calls = spy(socket.socket, name)
        _, client = await loop.create_connection(CollectingProtocol, *address)
        client.transport.writelines([LARGE_PAYLOAD, b"", LARGE_PAYLOAD])
        await wait_until(lambda: len(client.data) == 2 * len(LARGE_PAYLOAD))
        client.transport.close()
    assert calls and client.data == 2 * LARGE_PAYLOAD


@pytest.mark.parametrize("name", ["sendto", "recvfrom"])
@pytest.mark.readiness
async def test_wrapped_socket_methods_are_called_for_datagrams(loop, spy, name):
    transport, protocol = await loop.create_datagram_endpoint(
        DatagramCollectingProtocol, sock=create_udp_socket()
    )
    calls = spy(socket.socket, name)
    transport.sendto(b"x", transport.get_extra_info("sockname"))
    await wait_until(lambda: protocol.received)
    transport.close()
    assert len(calls) == 1


@pytest.mark.posix("readiness for pipes")
async def test_pipes_go_through_a_wrapped_os(loop, spy):
    read_fd, write_fd = os.pipe()
    _, reader = await loop.connect_read_pipe(CollectingProtocol, open(read_fd, "rb", 0))  # noqa: SIM115
    _, writer = await loop.connect_write_pipe(CollectingProtocol, open(write_fd, "wb", 0))  # noqa: SIM115
    reads, writes = spy(os, "read"), spy(os, "write")
    writer.transport.write(LARGE_PAYLOAD)
    writer.transport.close()
    await reader.lost
    assert (reader.data, reads[0][0], writes[0][0]) == (LARGE_PAYLOAD, read_fd, write_fd)


@pytest.mark.parametrize("name", ["read", "write"])
async def test_wrapped_ssl_methods_are_called_on_open_connections(loop, tls, spy, name):
    async with open_tls_pair(tls) as (client, server):
        calls = spy(ssl.SSLObject, name)
        client.transport.write(b"secret")
        await wait_until(lambda: server.data == b"secret")
        assert calls


@pytest.fixture
def context_propagating_submit(monkeypatch):
    original_submit = concurrent.futures.ThreadPoolExecutor.submit

    def submit(self, function, /, *args, **kwargs):
        return original_submit(self, contextvars.copy_context().run, function, *args, **kwargs)

    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", submit)


async def test_wrapped_submit_is_called_for_every_job(
    loop, context_propagating_submit, monkeypatch
):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: REQUEST.get())
    with reactorloop.Executor(1) as executor:
        for name in "abc":
            REQUEST.set(name)
            assert await loop.run_in_executor(None, REQUEST.get) == name
            assert await loop.run_in_executor(executor, REQUEST.get) == name
            assert await loop.getaddrinfo("host", 1) == name
            assert executor.submit(REQUEST.get).result() == name
            assert list(executor.map(REQUEST.get, [0])) == [name]
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.submit(int)


async def test_max_queued_is_enforced_with_a_wrapped_submit(reactor, context_propagating_submit):
    with reactorloop.Executor(1, max_queued=0) as executor:
        with occupy_workers(executor):
            with pytest.raises(reactorloop.ExecutorFull):
                executor.submit(int)
            queued_future = reactor.run_in_executor(executor, int, "7")
            assert [job.name for job in reactor.pending().jobs] == ["int"]
        assert await queued_future == 7


async def test_submit_replaced_on_one_executor_is_called(loop, spy):
    with reactorloop.Executor(1) as executor:
        calls = spy(executor, "submit")
        assert await loop.run_in_executor(executor, int, "7") == 7
    assert calls == [(int, "7")]


async def test_default_executor_uses_a_replaced_class(loop, monkeypatch):
    class CustomExecutor(concurrent.futures.ThreadPoolExecutor):
        def __init__(self, **options):
            super().__init__(thread_name_prefix="custom")

    assert reactorloop.Executor
    monkeypatch.setattr(concurrent.futures, "ThreadPoolExecutor", CustomExecutor)
    assert (await asyncio.to_thread(threading.current_thread)).name == "custom_0"


def test_patch_applied_before_import_takes_effect_until_removed():
    program = """
        import asyncio, time
        original_monotonic, time.monotonic = time.monotonic, lambda: 5.0
        original_call_soon = asyncio.BaseEventLoop.call_soon
        asyncio.BaseEventLoop.call_soon = lambda *args, **kw: original_call_soon(*args, **kw)
        import reactorloop
        loop = reactorloop.new_event_loop()
        print(loop.time(), type(loop.call_soon(int)).__module__)
        time.monotonic, asyncio.BaseEventLoop.call_soon = original_monotonic, original_call_soon
        print(loop.time() != 5, type(loop.call_soon(int)).__module__)
        loop.close()
    """
    assert check_python_output(program) == "5.0 asyncio.events\nTrue reactorloop._core\n"


AUDIT_PROGRAM = """
import asyncio, socket, sys, reactorloop
from loop_helpers import *

async def main():
    loop = asyncio.get_running_loop()
    async with run_protocol_server(CollectingProtocol) as (address, protocols):
        sys.addaudithook(lambda event, args: events.append(event))
        _, client = await loop.create_connection(CollectingProtocol, *address)
        await wait_until(lambda: protocols and protocols[0].transport)
        protocols[0].transport.writelines([b"a", b"b"])
        await wait_until(lambda: client.data == b"ab")
        client.transport.close()
    sock = create_udp_socket()
    transport, _ = await loop.create_datagram_endpoint(DatagramCollectingProtocol, sock=sock)
    transport.sendto(b"x", transport.get_extra_info("sockname"))
    transport.close()
    if not WINDOWS:  # the selector loop has no subprocess support on Windows
        await (await asyncio.create_subprocess_exec("true")).wait()
    print([e for e in events if e.startswith(("socket", "subprocess", "_posix", "reactorloop"))])

events = []
factory = asyncio.SelectorEventLoop if sys.argv[1] == "stdlib" else reactorloop.new_event_loop
with asyncio.Runner(loop_factory=factory) as runner:
    runner.run(main())
"""


def test_audit_hooks_receive_the_same_events_as_on_the_standard_loop():
    expected, actual = (
        check_python_output(AUDIT_PROGRAM, arguments=[name]) for name in ("stdlib", "reactor")
    )
    assert actual == expected and "socket.sendto" in actual
    assert ("socket.sendmsg" in actual) == (not WINDOWS)


async def test_abort_from_a_socket_method_causes_no_use_after_free(reactor):
    class AbortingSocket(socket.socket):
        def __getattribute__(self, name):
            if name.startswith("send") and should_abort:
                protocol.transport.abort()
            return super().__getattribute__(name)

    should_abort = False
    local, peer = socket.socketpair()
    with peer:
        peer.setblocking(False)
        _, protocol = await reactor.create_connection(
            CollectingProtocol, sock=AbortingSocket(fileno=local.detach())
        )
        protocol.transport.write(bytearray(LARGE_PAYLOAD))
        should_abort = True
        assert LARGE_PAYLOAD.startswith(await receive_bytes(peer))


def test_patches_are_detected_when_no_dict_watcher_is_available():
    program = """
        import asyncio, ctypes, time
        callback = ctypes.CFUNCTYPE(ctypes.c_int)(int)
        try:
            while True:
                ctypes.pythonapi.PyDict_AddWatcher(callback)
        except RuntimeError:
            import reactorloop
        loop = reactorloop.new_event_loop()
        print(loop.time() > 0)
        time.monotonic = lambda: -1.0
        print(loop.time())
        loop.close()
    """
    assert check_python_output(program) == "True\n-1.0\n"
