"""add_reader(), add_writer() and their removal, including closed and reused descriptors."""

import asyncio
import errno
import os
import socket
import tempfile
import threading
import time

import pytest
from loop_helpers import (
    count_open_descriptors,
    open_protocol_connection,
    run_iterations,
    wait_until,
)

pytestmark = pytest.mark.readiness


@pytest.fixture
def socket_pair():
    local, peer = socket.socketpair()
    with local, peer:
        local.setblocking(False)
        yield local, peer


async def test_reader_and_writer_share_a_descriptor(loop, socket_pair):
    local, peer = socket_pair
    events = []
    peer.send(b"x")
    loop.add_writer(local, events.append, "write")
    loop.add_reader(local.fileno(), events.append, "read")
    await run_iterations(2)
    assert events == ["read", "write"]
    assert [loop.remove_reader(local), loop.remove_reader(local)] == [True, False]
    events.clear()
    await run_iterations(2)
    assert events == ["write"] * 2
    assert [loop.remove_writer(fd=local), loop.remove_writer(local)] == [True, False]


async def test_replacing_a_reader_drops_its_queued_event(loop, socket_pair):
    local, peer = socket_pair
    events = []
    loop.add_reader(local, events.append, "old")
    peer.send(b"x")
    loop.call_soon(loop.add_reader, local, lambda: events.append(local.recv(1)))
    await run_iterations()
    assert events == [b"x"]
    loop.remove_reader(local)


@pytest.mark.posix("readiness polling for pipes")
async def test_all_ready_descriptors_are_handled_in_one_iteration(loop):
    pipes, events = [os.pipe() for _ in range(150)], []
    for _, fd in pipes:
        loop.add_writer(fd, lambda fd=fd: (events.append(fd), loop.remove_writer(fd)))
    await run_iterations(2)
    assert sorted(events) == sorted(fd for _, fd in pipes)
    for pipe_fds in pipes:
        for fd in pipe_fds:
            os.close(fd)


@pytest.mark.parametrize("invalid_fd", [-1, "text", None, 1.5])
def test_invalid_descriptor_raises_value_error(loop, invalid_fd):
    with pytest.raises(ValueError, match="Invalid file"):
        loop.add_reader(invalid_fd, print)
    with pytest.raises(ValueError, match="Invalid file"):
        loop.remove_writer(invalid_fd)


@pytest.mark.posix("descriptors for sockets")
def test_unpollable_descriptor_raises_os_error(loop):
    with pytest.raises(OSError) as caught:
        loop.add_reader(2**31 - 1, print)
    assert caught.value.errno == errno.EBADF


@pytest.mark.posix("descriptors for sockets")
@pytest.mark.not_macos("poller that rejects a regular file")
def test_regular_file_raises_permission_error(loop):
    with tempfile.TemporaryFile() as file:
        with pytest.raises(PermissionError):
            loop.add_writer(file, print)
        assert not loop.remove_writer(file)


@pytest.mark.posix("select() that accepts a closed socket", new_loop="stdlib")
async def test_socket_can_be_removed_after_it_was_closed(loop, socket_pair):
    local, _ = socket_pair
    loop.add_reader(local, pytest.fail, "the reader of a closed socket ran")
    local.close()
    await asyncio.sleep(0.002)
    assert loop.remove_reader(local)


async def test_descriptor_owned_by_a_transport_is_rejected_until_close(loop):
    async with open_protocol_connection() as (protocol, _):
        sock = protocol.transport.get_extra_info("socket")
        for method, *args in (loop.add_reader, sock, print), (loop.remove_writer, sock.fileno()):
            with pytest.raises(RuntimeError, match="is used by transport"):
                method(*args)
        protocol.transport.close()
        assert not loop.remove_reader(sock)


@pytest.mark.posix("descriptors for sockets")
async def test_closed_descriptor_with_a_live_duplicate_does_not_spin_the_loop(reactor, socket_pair):
    local, peer = socket_pair
    fd = os.dup(local.fileno())
    reactor.add_reader(fd, int)
    await run_iterations()
    os.close(fd)
    reactor.remove_reader(fd)
    peer.send(b"x")
    events = []
    reactor.add_reader(peer, lambda: events.append(peer.recv(1)))
    before = reactor.statistics().turns
    await asyncio.sleep(0.05)
    assert reactor.statistics().turns - before < 20
    local.send(b"y")
    await wait_until(lambda: events == [b"y"])
    reactor.remove_reader(peer)


@pytest.mark.posix("readiness polling for pipes")
async def test_reused_descriptor_can_be_watched_without_removing_the_old_reader(
    reactor, socket_pair
):
    local, peer = socket_pair
    reader, writer = os.pipe()
    reactor.add_reader(reader, pytest.fail, "the old reader ran")
    await run_iterations()
    os.dup2(local.fileno(), reader)
    events = []
    reactor.add_reader(reader, lambda: events.append(os.read(reader, 1)))
    peer.send(b"x")
    await wait_until(lambda: events == [b"x"])
    reactor.remove_reader(reader)
    os.close(reader)
    os.close(writer)


@pytest.mark.posix("synchronous readiness polling", new_loop="reactor")
async def test_event_is_delivered_in_the_next_iteration(loop, socket_pair):
    local, peer = socket_pair
    events, descriptor_count = [], count_open_descriptors()
    loop.add_reader(local, lambda: events.append(local.recv(9)))
    for idle_iterations in [900, *range(70), 500]:
        await run_iterations(idle_iterations)
        peer.send(b"data")
        await run_iterations(2)
        assert events.pop() == b"data"
        await run_iterations(idle_iterations)
        loop.add_writer(peer, lambda: (events.append("writable"), loop.remove_writer(peer)))
        await run_iterations(2)
        assert events.pop() == "writable"
        await run_iterations(idle_iterations)
        peer.send(b"read early")
        local.recv(99)
    loop.remove_reader(local)
    assert (events, count_open_descriptors()) == ([], descriptor_count)


@pytest.mark.posix("synchronous readiness polling", new_loop="reactor")
def test_busy_loop_can_move_from_thread_to_thread(loop, socket_pair):
    async def exchange_message():
        loop.add_reader(local, lambda: events.append(local.recv(9)))
        await run_iterations(3000)
        peer.send(b"x")
        time.sleep(10e-6)  # a busy loop polls only every 10 us
        await run_iterations(2)
        loop.remove_reader(local)

    local, peer = socket_pair
    events = []
    for _ in range(20):
        thread = threading.Thread(target=loop.run_until_complete, args=[exchange_message()])
        thread.start()
        thread.join()
    assert events == [b"x"] * 20
