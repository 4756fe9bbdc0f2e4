"""Watching sockets through a completion port, Ctrl-C, and features that Windows lacks."""

import _thread
import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import threading
import time

import pytest
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    CollectingProtocol,
    DatagramCollectingProtocol,
    build_python_command,
    check_python_output,
    create_tcp_pair,
    create_udp_socket,
    open_protocol_connection,
    reset_connection,
    run_iterations,
    wait_until,
)

import reactorloop


async def test_unix_sockets_and_signal_handlers_are_not_implemented(loop):
    for call in loop.create_unix_connection, loop.create_unix_server:
        with pytest.raises(NotImplementedError):
            await call(CollectingProtocol, "path")
    with pytest.raises(NotImplementedError):
        loop.add_signal_handler(signal.SIGINT, print)
    with pytest.raises(NotImplementedError):
        loop.remove_signal_handler(signal.SIGINT)


async def test_only_a_socket_can_be_watched(reactor):
    read_fd, write_fd = os.pipe()
    for fd in read_fd, 2**31 - 1:
        with pytest.raises(OSError) as caught:
            reactor.add_reader(fd, print)
        assert caught.value.winerror == errno.WSAENOTSOCK
        assert not reactor.remove_reader(fd)
    os.close(read_fd)
    os.close(write_fd)


async def test_more_events_than_one_packet_batch_are_handled_in_one_iteration(reactor):
    with contextlib.ExitStack() as stack:
        sockets, events = [stack.enter_context(create_udp_socket()) for _ in range(600)], []
        for sock in sockets:
            reactor.add_writer(sock, lambda s=sock: (events.append(s), reactor.remove_writer(s)))
        await run_iterations(2)
        assert set(events) == set(sockets) and len(events) == 600


async def test_reader_is_called_once_per_message(reactor):
    local, peer = create_tcp_pair()
    with local, peer:
        events = []
        reactor.add_reader(local, lambda: events.append(local.recv(9)))
        for count in range(1, 50):
            peer.send(b"x")
            await wait_until(lambda count=count: len(events) == count)
        reactor.remove_reader(local)


async def test_reader_is_not_called_for_data_that_was_already_read(reactor):
    local, peer = create_tcp_pair()
    with local, peer:
        reactor.add_reader(local, pytest.fail, "the reader ran without data to read")
        await run_iterations()
        peer.send(b"x")
        time.sleep(0.02)
        local.recv(9)
        await asyncio.sleep(0.02)
        assert reactor.remove_reader(local)


async def test_watching_leaves_a_socket_blocking(reactor):
    local, peer = socket.socketpair()
    with local, peer:
        reactor.add_reader(local.fileno(), int)
        await run_iterations()
        reactor.remove_reader(local.fileno())
        sender = threading.Timer(0.05, peer.send, [b"late"])
        sender.start()
        assert local.recv(9) == b"late"
        sender.join()


async def test_reused_socket_handle_can_be_watched_again(reactor):
    old_socket, events = create_udp_socket(), []
    fd = old_socket.fileno()
    reactor.add_reader(fd, pytest.fail, "the old reader ran")
    await run_iterations()
    old_socket.close()
    with contextlib.ExitStack() as stack:
        candidates = (stack.enter_context(create_udp_socket()) for _ in range(500))
        new_socket = next(sock for sock in candidates if sock.fileno() == fd)
        reactor.add_reader(fd, lambda: events.append(new_socket.recv(9)))
        new_socket.sendto(b"x", new_socket.getsockname())
        await wait_until(lambda: events == [b"x"])
        reactor.remove_reader(fd)


@pytest.mark.parametrize("removed", [False, True])
def test_a_closed_socket_with_a_live_duplicate_neither_spins_nor_hangs_the_loop(removed):
    with create_udp_socket() as sock, contextlib.closing(reactorloop.new_event_loop()) as loop:
        duplicate = sock.dup()
        loop.add_reader(duplicate, int)
        loop.run_until_complete(run_iterations())
        duplicate.close()
        if removed:
            loop.remove_reader(duplicate)
        sock.sendto(b"x", sock.getsockname())
        before = loop.statistics().turns
        loop.run_until_complete(asyncio.sleep(0.05))
        assert loop.statistics().turns - before < 20


def test_two_loops_watching_one_listener_both_wake_without_spinning():
    async def watch_listener():
        loop, ready = reactorloop.get_running_loop(), asyncio.Event()
        loop.add_reader(listener, ready.set)
        started = time.monotonic()
        barrier.wait(20)
        await ready.wait()
        loop.remove_reader(listener)
        iteration_rates.append(loop.statistics().turns / (time.monotonic() - started))

    iteration_rates, barrier = [], threading.Barrier(3)
    with socket.create_server((HOST, 0)) as listener:
        threads = [
            threading.Thread(target=reactorloop.run, args=[watch_listener()]) for _ in range(2)
        ]
        for thread in threads:
            thread.start()
        barrier.wait(20)
        time.sleep(0.5)
        with socket.create_connection(listener.getsockname()):
            for thread in threads:
                thread.join()
    assert len(iteration_rates) == 2
    assert max(iteration_rates) < 1500  # per second, since each iteration sleeps for 1 ms


async def test_another_thread_can_change_a_watch_while_the_loop_sleeps(reactor):
    local, peer = create_tcp_pair()
    with local, peer:
        for _ in range(20):
            ready = asyncio.Event()
            thread = threading.Timer(0.002, reactor.add_writer, [local, ready.set])
            thread.start()
            await ready.wait()
            thread.join()
            reactor.remove_writer(local)


async def test_write_only_transport_detects_a_reset(loop):
    async with open_protocol_connection() as (protocol, peer):
        protocol.transport.pause_reading()
        for _ in range(3):
            protocol.transport.write(LARGE_PAYLOAD)
        await asyncio.sleep(0.05)
        reset_connection(peer)
        error = await protocol.lost
    assert isinstance(error, ConnectionError) and error.winerror


@pytest.mark.not_wine("errors from ICMP")
async def test_unreachable_peer_causes_no_error_on_an_unconnected_endpoint(reactor):
    with create_udp_socket() as closed_socket:
        closed_address = closed_socket.getsockname()
    transport, protocol = await reactor.create_datagram_endpoint(
        DatagramCollectingProtocol, (HOST, 0)
    )
    with create_udp_socket() as peer, contextlib.closing(transport):
        transport.sendto(b"lost", closed_address)
        await asyncio.sleep(0.02)
        peer.sendto(b"next", transport.get_extra_info("sockname"))
        await wait_until(lambda: protocol.received)
        assert (protocol.received, protocol.errors) == ([(b"next", peer.getsockname())], [])
    await protocol.lost


async def test_sock_calls_accept_blocking_sockets(loop):
    with socket.create_server((HOST, 0)) as listener, socket.socket() as client:
        (accepted, _), _ = await asyncio.gather(
            loop.sock_accept(listener), loop.sock_connect(client, listener.getsockname())
        )
        with accepted:
            data, _ = await asyncio.gather(
                loop.sock_recv(accepted, 9), loop.sock_sendall(client, b"data")
            )
            assert (data, accepted.gettimeout(), client.gettimeout()) == (b"data", None, None)


@pytest.mark.parametrize(
    "previous_loop", ["no loop", "closed on this thread", "closed on another thread"]
)
def test_an_interrupt_wakes_an_idle_loop(reactor, previous_loop):
    if previous_loop != "no loop":
        other_loop = reactorloop.new_event_loop()
        if previous_loop == "closed on this thread":
            other_loop.close()
        else:
            thread = threading.Thread(target=other_loop.close)
            thread.start()
            thread.join()
    timeout_timer = reactor.call_later(10, reactor.stop)
    threading.Timer(0.02, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        reactor.run_forever()
    assert reactor.time() < timeout_timer.when()
    timeout_timer.cancel()


@pytest.mark.parametrize("during_the_run", [False, True])
def test_wakeup_descriptor_set_by_the_program_still_receives_signals(reactor, during_the_run):
    async def main():
        if during_the_run:
            signal.set_wakeup_fd(sender.fileno())
        signal.raise_signal(signal.SIGBREAK)

    handler = signal.signal(signal.SIGBREAK, lambda *_: None)
    receiver, sender = socket.socketpair()
    with receiver, sender:
        sender.setblocking(False)
        if not during_the_run:
            signal.set_wakeup_fd(sender.fileno())
        reactor.run_until_complete(main())
        signal.signal(signal.SIGBREAK, handler)
        assert signal.set_wakeup_fd(-1) == sender.fileno()
        assert receiver.recv(9) == bytes([signal.SIGBREAK])


def test_loop_preserves_the_error_mode():
    program = """
        import asyncio, msvcrt, reactorloop
        msvcrt.SetErrorMode(0)
        reactorloop.run(asyncio.sleep(0.001))
        print(msvcrt.GetErrorMode())
    """
    assert check_python_output(program) == "0\n"


def test_run_restores_the_wakeup_descriptor():
    program = """
        import asyncio, signal, reactorloop
        reactorloop.run(asyncio.sleep(0))
        print(signal.set_wakeup_fd(-1))
    """
    assert check_python_output(program) == "-1\n"


@pytest.mark.parametrize("module", ["asyncio", "reactorloop"])
def test_ctrl_c_at_the_console_cancels_the_main_task(module):
    program = f"""
import asyncio, ctypes, os, signal, threading, {module}
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # the parent may ignore Ctrl-C
async def main():
    threading.Timer(0.1, os.kill, [0, signal.CTRL_C_EVENT]).start()
    try:
        await asyncio.Event().wait()
    finally:
        print("cleaned up")
{module}.run(main())
"""
    console_options = {"creationflags": subprocess.CREATE_NO_WINDOW, "stdin": subprocess.DEVNULL}
    result = subprocess.run(
        **build_python_command("-c", program), **console_options, capture_output=True, timeout=30
    )
    assert (result.stdout, result.stderr.splitlines()[-1]) == ("cleaned up\n", "KeyboardInterrupt")
