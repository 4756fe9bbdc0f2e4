"""With batch_writes, writes are buffered until the iteration ends or an operation needs them."""

import array
import asyncio
import contextlib
import socket
import ssl
import time

import pytest
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    WINDOWS,
    CollectingProtocol,
    check_python_output,
    manage_loop,
    open_protocol_connection,
    receive_bytes,
    reset_connection,
    run_iterations,
    wait_until,
)

import reactorloop


@pytest.fixture
def reactor(request):
    yield from manage_loop(request, lambda: reactorloop.new_event_loop(batch_writes=True))


def receive_available(sock):
    """Return the bytes that `sock` can receive without blocking."""
    try:
        return sock.recv(1 << 20)
    except BlockingIOError, ssl.SSLWantReadError:
        return b""


@contextlib.asynccontextmanager
async def connect_tcp(tls, factory=CollectingProtocol):
    local_socket, peer_socket = socket.socketpair()
    peer_socket.setblocking(False)
    with peer_socket:
        _, protocol = await asyncio.get_running_loop().create_connection(factory, sock=local_socket)
        yield protocol, peer_socket
        protocol.transport.abort()
        await protocol.lost


@contextlib.asynccontextmanager
async def connect_tls(tls, factory=CollectingProtocol):
    """Yield a protocol and its peer, an SSLSocket whose recv() returns one record per call."""
    local_socket, peer_socket = socket.socketpair()
    (_, protocol), peer_socket = await asyncio.gather(
        asyncio.get_running_loop().create_connection(
            factory, sock=local_socket, **tls.get_client_options()
        ),
        asyncio.to_thread(tls.create_server_context().wrap_socket, peer_socket, server_side=True),
    )
    peer_socket.setblocking(False)
    with peer_socket:
        yield protocol, peer_socket
        protocol.transport.abort()
        await protocol.lost


over_tcp_and_tls = pytest.mark.parametrize("connect", [connect_tcp, connect_tls])


@over_tcp_and_tls
async def test_writes_are_buffered_until_the_iteration_ends(reactor, tls, connect):
    async with connect(tls) as (protocol, peer_socket):
        transport, mutable_buffer = protocol.transport, bytearray(b"b")
        transport.write(b"a")
        transport.write(mutable_buffer)
        mutable_buffer[0] = 0
        transport.writelines([b"c", b"", array.array("B", b"d")])
        assert (receive_available(peer_socket), transport.get_write_buffer_size()) == (b"", 4)
        await asyncio.sleep(0)
        assert (receive_available(peer_socket), transport.get_write_buffer_size()) == (b"abcd", 0)
    assert "pause" not in protocol.events


@pytest.mark.posix("SOCK_SEQPACKET sockets")
@pytest.mark.not_macos("SOCK_SEQPACKET Unix sockets")
async def test_batch_is_sent_in_one_system_call(reactor):
    local_socket, peer_socket = socket.socketpair(
        type=socket.SOCK_SEQPACKET
    )  # preserves the boundary of each send
    with peer_socket:
        transport = reactor._make_socket_transport(local_socket, protocol := CollectingProtocol())
        for number in range(30):
            transport.write(bytes([number]))
        await asyncio.sleep(0)
        assert peer_socket.recv(99) == bytes(range(30))
        transport.close()
        await protocol.lost


@over_tcp_and_tls
@pytest.mark.parametrize("close_method", ["close", "abort"])
async def test_batch_is_flushed_before_close_and_abort(reactor, tls, connect, close_method):
    async with connect(tls) as (protocol, peer_socket):
        protocol.transport.pause_reading()
        protocol.transport.write(b"last")
        getattr(protocol.transport, close_method)()
        if (connect, close_method) == (connect_tls, "close"):
            await asyncio.sleep(0)  # the data is batched with close_notify in the lower transport
        assert receive_available(peer_socket) == b"last"


@over_tcp_and_tls
async def test_batch_is_flushed_when_the_protocol_raises(reactor, reports, tls, connect):
    class FailingProtocol(CollectingProtocol):
        def data_received(self, data):
            self.transport.write(b"sorry")
            raise ZeroDivisionError

    async with connect(tls, FailingProtocol) as (protocol, peer_socket):
        peer_socket.send(b"?")
        assert type(await protocol.lost) is ZeroDivisionError
        assert receive_available(peer_socket) == b"sorry"


async def test_batch_is_flushed_before_write_eof(reactor, tls):
    async with connect_tcp(tls) as (protocol, peer_socket):
        protocol.transport.write(b"last")
        protocol.transport.write_eof()
        assert [peer_socket.recv(9), peer_socket.recv(9)] == [b"last", b""]


@over_tcp_and_tls
@pytest.mark.parametrize(
    ("method", "args", "keeps_batching"),
    [
        ("setsockopt", (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), True),
        ("getsockopt", (socket.SOL_SOCKET, socket.SO_ERROR), True),
        ("fileno", (), False),
        ("dup", (), False),
    ],
)
async def test_writes_precede_use_of_the_exposed_socket(
    reactor, tls, connect, method, args, keeps_batching
):
    async with connect(tls) as (protocol, peer_socket):
        sock = protocol.transport.get_extra_info("socket")
        protocol.transport.write(b"first")
        result = getattr(sock, method)(*args)
        if method == "dup":
            result.close()
        assert receive_available(peer_socket) == b"first"
        protocol.transport.write(b"second")
        assert receive_available(peer_socket) == (b"" if keeps_batching else b"second")


@over_tcp_and_tls
async def test_writes_precede_shutdown_of_the_exposed_socket(reactor, tls, connect):
    async with connect(tls) as (protocol, peer_socket):
        sock = protocol.transport.get_extra_info("socket")
        protocol.transport.write(b"last")
        sock.shutdown(how=socket.SHUT_RDWR)
        assert receive_available(peer_socket) == b"last"


async def test_describing_the_exposed_socket_keeps_writes_batched(reactor):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.write(b"x")
        sock = protocol.transport.get_extra_info("socket")
        assert isinstance(sock, asyncio.trsock.TransportSocket)
        assert (sock.family, sock.type, sock.proto) == (
            peer_socket.family,
            peer_socket.type,
            socket.getaddrinfo(HOST, 0, type=socket.SOCK_STREAM)[0][2],  # 0 on Windows
        )
        assert (sock.getsockname(), sock.getpeername()) == (
            peer_socket.getpeername(),
            peer_socket.getsockname(),
        )
        assert repr(sock).startswith("<asyncio.TransportSocket fd=")
        assert protocol.transport.get_write_buffer_size() == 1
    assert sock.fileno() == -1


async def test_batch_is_flushed_before_sendfile(reactor, tmp_path):
    (tmp_path / "file").write_bytes(b"body")
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.write(b"head")
        with open(tmp_path / "file", "rb") as file:
            await reactor.sendfile(protocol.transport, file)
        assert await receive_bytes(peer_socket, 8) == b"headbody"


async def test_batch_is_flushed_before_start_tls(reactor, tls):
    def accept_tls():
        peer_socket.setblocking(True)
        return peer_socket.recv(5), tls.create_server_context().wrap_socket(
            peer_socket, server_side=True
        )

    async with open_protocol_connection() as (protocol, peer_socket):
        server_future = reactor.run_in_executor(None, accept_tls)
        protocol.transport.write(b"plain")
        await reactor.start_tls(
            protocol.transport, protocol, tls.create_client_context(), server_hostname="localhost"
        )
        greeting, tls_socket = await server_future
        with tls_socket:
            assert greeting == b"plain"


@over_tcp_and_tls
async def test_batch_is_flushed_at_the_high_water_mark_without_pausing(reactor, tls, connect):
    async with connect(tls) as (protocol, peer_socket):
        transport = protocol.transport
        transport.set_write_buffer_limits(4)
        transport.write(b"abc")
        assert receive_available(peer_socket) == b""
        transport.write(b"de")
        assert transport.get_write_buffer_size() == 0
        assert "pause" not in protocol.events
        await run_iterations()
        assert receive_available(peer_socket) + receive_available(peer_socket) == b"abcde"


@over_tcp_and_tls
async def test_lowering_the_high_water_mark_leaves_no_writer_paused(reactor, tls, connect):
    async with connect(tls) as (protocol, peer_socket):
        protocol.transport.write(b"abc")
        protocol.transport.set_write_buffer_limits(0)
        await asyncio.sleep(0)
        assert receive_available(peer_socket) == b"abc"
        assert protocol.events.count("pause") == protocol.events.count("resume")


@over_tcp_and_tls
async def test_batch_is_flushed_between_callbacks_after_a_millisecond(reactor, tls, connect):
    async with connect(tls) as (protocol, peer_socket):
        received = []
        reactor.call_soon(protocol.transport.write, b"early")
        reactor.call_soon(time.sleep, 0.002)
        reactor.call_soon(lambda: received.append(receive_available(peer_socket)))
        await run_iterations()
        assert received == [b"early"]


async def test_slow_reader_receives_all_data_in_order(reactor):
    async with open_protocol_connection() as (protocol, peer_socket):
        for iteration, start in enumerate(range(0, len(LARGE_PAYLOAD), 6000)):
            chunk_size = 3 if iteration % 50 == 0 else 1000  # 3 exceeds sendmsg's iovec limit
            for offset in range(start, start + 6000, chunk_size):
                protocol.transport.write(LARGE_PAYLOAD[offset : offset + chunk_size])
            await asyncio.sleep(0)
        protocol.transport.close()
        assert await receive_bytes(peer_socket) == LARGE_PAYLOAD
        # On Windows the socket buffers grow late, so the writer may pause again.
        pause_count = max(protocol.events.count("pause"), 1) if WINDOWS else 1
        assert protocol.events == ["made", *["pause", "resume"] * pause_count, "lost"]


async def test_send_error_is_passed_to_connection_lost(reactor):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.pause_reading()
        reset_connection(peer_socket)
        await wait_until(lambda: protocol.transport.write(b"x") or protocol.lost.done())
        assert isinstance(await protocol.lost, ConnectionError)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_batch_is_flushed_on_stop_and_a_stopped_loop_does_not_batch(reactor, error):
    def write_and_stop():
        transport.write(b"last")
        if error:
            raise error
        reactor.stop()

    local_socket, peer_socket = socket.socketpair()
    with peer_socket:
        transport, protocol = reactor.run_until_complete(
            reactor.create_connection(CollectingProtocol, sock=local_socket)
        )
        peer_socket.setblocking(False)
        reactor.call_soon(write_and_stop)
        with pytest.raises(error) if error else contextlib.nullcontext():
            reactor.run_forever()
        assert receive_available(peer_socket) == b"last"
        transport.write(b"outside")
        assert receive_available(peer_socket) == b"outside"
        transport.close()
        reactor.run_until_complete(protocol.lost)


@pytest.mark.posix("fork")
def test_batch_is_flushed_once_before_fork():
    program = """
        import asyncio, os, socket, reactorloop
        async def main():
            local_socket, peer_socket = socket.socketpair()
            _, writer = await asyncio.open_connection(sock=local_socket)
            writer.write(b"once")
            if (child := os.fork()) == 0:
                writer.transport.abort()
                os._exit(0)
            os.waitpid(child, 0)
            writer.close()
            await writer.wait_closed()
            with peer_socket:
                print(peer_socket.recv(99, socket.MSG_WAITALL))
        reactorloop.run(main(), batch_writes=True)
    """
    assert check_python_output(program) == "b'once'\n"


@pytest.mark.parametrize(
    ("variable", "argument", "buffered_size"),
    [("", None, 0), ("0", None, 0), ("1", None, 1), ("1", False, 0), ("0", True, 1)],
)
def test_argument_overrides_the_environment_variable(
    monkeypatch, variable, argument, buffered_size
):
    async def main():
        async with open_protocol_connection() as (protocol, _):
            protocol.transport.write(b"x")
            return protocol.transport.get_write_buffer_size()

    monkeypatch.setenv("REACTORLOOP_BATCH_WRITES", variable)
    assert reactorloop.run(main(), batch_writes=argument) == buffered_size


def test_invalid_environment_value_is_rejected(monkeypatch):
    monkeypatch.setenv("REACTORLOOP_BATCH_WRITES", "yes")
    with pytest.raises(ValueError, match="REACTORLOOP_BATCH_WRITES must be 0 or 1"):
        reactorloop.new_event_loop()
