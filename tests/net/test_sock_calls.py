import asyncio
import io
import socket

import pytest
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    WINDOWS,
    create_tcp_pair,
    create_udp_socket,
    open_protocol_connection,
    receive_bytes,
    reset_connection,
    run_iterations,
)


class SocketSubclass(socket.socket):
    pass


@pytest.fixture(params=[socket.socket, SocketSubclass])
def socket_pair(request):
    local_socket, peer_socket = (request.param(fileno=sock.detach()) for sock in create_tcp_pair())
    with local_socket, peer_socket:
        local_socket.setblocking(False)
        peer_socket.setblocking(False)
        yield local_socket, peer_socket


@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
@pytest.mark.readiness
async def test_concurrent_send_and_receive_on_one_socket(loop, socket_pair, buffer_type):
    local_socket, peer_socket = socket_pair
    results = await asyncio.gather(
        loop.sock_sendall(local_socket, buffer_type(LARGE_PAYLOAD)),
        receive_bytes(local_socket, len(LARGE_PAYLOAD)),
        loop.sock_sendall(peer_socket, buffer_type(LARGE_PAYLOAD)),
        receive_bytes(peer_socket, len(LARGE_PAYLOAD)),
    )
    assert results == [None, LARGE_PAYLOAD, None, LARGE_PAYLOAD]


@pytest.mark.readiness
async def test_zero_large_and_invalid_sizes(loop, socket_pair):
    local_socket, peer_socket = socket_pair
    buffer = bytearray(3)
    assert await loop.sock_recv(local_socket, 0) == b""
    assert await loop.sock_recv_into(local_socket, bytearray()) == 0
    await loop.sock_sendall(peer_socket, b"")
    loop.call_soon(peer_socket.send, b"abcdef")
    assert (await loop.sock_recv_into(local_socket, buffer), buffer) == (3, b"abc")
    assert await loop.sock_recv(local_socket, 1 << 22) == b"def"
    with pytest.raises(ValueError):
        await loop.sock_recv(local_socket, -1)
    for call in loop.sock_recv, loop.sock_recv_into, loop.sock_sendall:
        with pytest.raises(TypeError):
            await call(local_socket, "text")


async def test_reset_raises_in_the_pending_call(loop, socket_pair):
    local_socket, peer_socket = socket_pair
    loop.call_soon(reset_connection, peer_socket)
    with pytest.raises(ConnectionResetError):
        await loop.sock_recv(local_socket, 1)
    with pytest.raises(ConnectionResetError if WINDOWS else BrokenPipeError):
        await loop.sock_sendall(local_socket, b"x")


@pytest.mark.parametrize("iterations_before_data", range(3))
@pytest.mark.readiness
async def test_cancelled_call_removes_its_reader_and_loses_no_data(
    loop, socket_pair, iterations_before_data
):
    local_socket, peer_socket = socket_pair
    task = loop.create_task(loop.sock_recv(local_socket, 9))
    await run_iterations()
    task.cancel()
    await run_iterations(iterations_before_data)
    peer_socket.send(b"kept")
    await run_iterations()
    assert (task.cancelled(), loop.remove_reader(local_socket)) == (True, False)
    assert await loop.sock_recv(local_socket, 9) == b"kept"


@pytest.mark.readiness
async def test_call_waits_again_after_spurious_readiness(loop, socket_pair):
    local_socket, peer_socket = socket_pair
    task = loop.create_task(loop.sock_recv(local_socket, 9))
    await run_iterations()
    peer_socket.send(b"taken")
    loop.call_soon(local_socket.recv, 9)
    await run_iterations()
    peer_socket.send(b"next")
    assert await task == b"next"


async def test_reused_descriptor_can_be_watched(loop):
    for _ in range(3):
        local_socket, peer_socket = create_tcp_pair()
        with local_socket, peer_socket:
            loop.call_soon(peer_socket.send, b"x")
            assert await loop.sock_recv(local_socket, 1) == b"x"


@pytest.mark.readiness
async def test_accept_and_connect(loop):
    with socket.create_server((HOST, 0)) as listener, SocketSubclass() as client:
        listener.setblocking(False)
        client.setblocking(False)
        (accepted, address), _ = await asyncio.gather(
            loop.sock_accept(listener),
            loop.sock_connect(client, ("localhost", listener.getsockname()[1])),
        )
        with accepted:
            assert (address, accepted.gettimeout()) == (client.getsockname(), 0)


@pytest.mark.posix("Unix sockets")
async def test_immediate_connect_error_is_raised(loop):
    with socket.socket(socket.AF_UNIX) as client, pytest.raises(FileNotFoundError):
        client.setblocking(False)
        await loop.sock_connect(client, "/nonexistent/socket")


@pytest.mark.readiness
async def test_sock_sendto_and_sock_recvfrom_into(loop):
    with create_udp_socket() as local_socket, create_udp_socket() as peer_socket:
        buffer = bytearray(9)
        results = await asyncio.gather(
            loop.sock_recvfrom_into(peer_socket, buffer),
            loop.sock_sendto(local_socket, b"abc", peer_socket.getsockname()),
        )
        assert (results, buffer[:3]) == ([(3, local_socket.getsockname()), 3], b"abc")


@pytest.mark.readiness
async def test_ssl_owned_and_blocking_sockets_are_rejected(loop, tls):
    wrapped = tls.create_client_context().wrap_socket(socket.socket(), server_hostname="localhost")
    with wrapped, pytest.raises(TypeError, match="SSLSocket"):
        await loop.sock_recv(wrapped, 1)
    async with open_protocol_connection() as (protocol, _):
        with pytest.raises(RuntimeError, match="is used by transport"):
            await loop.sock_recv(protocol.transport._sock, 1)
    loop.set_debug(True)
    with socket.socket() as blocking, pytest.raises(ValueError, match="non-blocking"):
        await loop.sock_sendall(blocking, b"x")


@pytest.mark.readiness
async def test_coroutine_supports_send_close_and_throw(loop, socket_pair):
    local_socket, _ = socket_pair
    call = loop.sock_recv(local_socket, 9)
    future = call.send(None)
    call.close()
    future.cancel()
    await run_iterations()
    assert not loop.remove_reader(local_socket)
    call = loop.sock_recv(local_socket, 9)
    future = call.send(None)
    with pytest.raises(KeyError):
        call.throw(KeyError)
    future.cancel()


@pytest.fixture(params=["native", "fallback"])
def file(request, tmp_path):
    (tmp_path / "file").write_bytes(LARGE_PAYLOAD)
    with (
        open(tmp_path / "file", "rb")
        if request.param == "native"
        else io.BytesIO(LARGE_PAYLOAD) as file
    ):
        yield file


async def test_sock_sendfile(loop, socket_pair, file):
    local_socket, peer_socket = socket_pair
    results = await asyncio.gather(
        loop.sock_sendfile(local_socket, file, 7),
        receive_bytes(peer_socket, len(LARGE_PAYLOAD) - 7),
    )
    assert (results, file.tell()) == (
        [len(LARGE_PAYLOAD) - 7, LARGE_PAYLOAD[7:]],
        len(LARGE_PAYLOAD),
    )


@pytest.mark.parametrize("file", ["native"], indirect=True)
async def test_sendfile_without_fallback_rejects_only_files_without_a_descriptor(
    loop, socket_pair, file
):
    async with open_protocol_connection() as (protocol, peer_socket):
        for send, local_socket, peer in (
            (loop.sock_sendfile, *socket_pair),
            (loop.sendfile, protocol.transport, peer_socket),
        ):
            with pytest.raises(asyncio.SendfileNotAvailableError):
                await send(local_socket, io.BytesIO(LARGE_PAYLOAD), fallback=False)
            assert await send(local_socket, file, 3, 100, fallback=False) == 100
            assert await receive_bytes(peer, 100) == LARGE_PAYLOAD[3:103]


async def test_sendfile_waits_for_earlier_writes(loop, file):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.write(LARGE_PAYLOAD)
        received = loop.create_task(receive_bytes(peer_socket))
        assert await loop.sendfile(protocol.transport, file, 5, 400_000) == 400_000
        assert protocol.transport.is_reading()
        protocol.transport.write(b"end")
        protocol.transport.close()
        assert await received == LARGE_PAYLOAD + LARGE_PAYLOAD[5:400_005] + b"end"


@pytest.mark.parametrize("earlier_write", [b"", LARGE_PAYLOAD], ids=["sending", "waiting"])
async def test_abort_interrupts_sendfile(reactor, file, earlier_write):
    async with open_protocol_connection() as (protocol, _):
        protocol.transport.write(earlier_write)
        sendfile_task = reactor.create_task(reactor.sendfile(protocol.transport, file))
        await asyncio.sleep(0.05)
        protocol.transport.abort()
        with pytest.raises(ConnectionError):
            await sendfile_task


@pytest.mark.parametrize("file", ["native"], indirect=True)
@pytest.mark.posix("sendfile call")
async def test_write_is_rejected_during_sendfile_and_allowed_after_cancellation(loop, file):
    async with open_protocol_connection() as (protocol, _):
        sendfile_task = loop.create_task(loop.sendfile(protocol.transport, file))
        await run_iterations()
        with pytest.raises(RuntimeError, match="sendfile is in progress"):
            protocol.transport.write(b"x")
        sendfile_task.cancel()
        await run_iterations()
        protocol.transport.write(b"x")
        assert sendfile_task.cancelled()
