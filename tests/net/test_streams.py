import array
import asyncio
import contextvars
import gc
import math
import os
import select
import socket
import sys
from functools import partial

import pytest
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    BufferedCollectingProtocol,
    CollectingProtocol,
    EchoProtocol,
    create_tcp_pair,
    has_ipv6,
    open_protocol_connection,
    receive_bytes,
    reset_connection,
    run_iterations,
    run_protocol_server,
    wait_until,
)

VARIABLE = contextvars.ContextVar("VARIABLE", default="unset")
with_each_protocol_type = pytest.mark.parametrize(
    "factory", [CollectingProtocol, BufferedCollectingProtocol]
)


@with_each_protocol_type
async def test_all_data_is_received_before_eof(loop, factory):
    async with open_protocol_connection(factory) as (protocol, peer_socket):
        await loop.sock_sendall(peer_socket, LARGE_PAYLOAD)
        peer_socket.shutdown(socket.SHUT_WR)
        assert await protocol.lost is None
    assert (protocol.data, protocol.events) == (LARGE_PAYLOAD, ["made", "eof", "lost"])


async def test_asyncio_streams_echo_large_messages(loop):
    async with run_protocol_server(EchoProtocol) as (address, _):
        reader, writer = await asyncio.open_connection(*address)
        for _ in range(4):
            writer.write(LARGE_PAYLOAD)
            assert await reader.readexactly(len(LARGE_PAYLOAD)) == LARGE_PAYLOAD
        writer.close()
        await writer.wait_closed()


@pytest.mark.readiness
@pytest.mark.posix("short send on the standard loop", new_loop="stdlib")
async def test_writer_is_paused_and_close_flushes_the_buffer(loop):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.write(LARGE_PAYLOAD)
        assert 0 < protocol.transport.get_write_buffer_size() < len(LARGE_PAYLOAD)
        assert "write=<polling, bufsize=" in repr(protocol.transport)
        protocol.transport.close()
        assert await receive_bytes(peer_socket) == LARGE_PAYLOAD
    assert protocol.events == ["made", "pause", "resume", "lost"]
    assert " closed fd=" in repr(protocol.transport)


@pytest.mark.readiness
async def test_half_close_follows_the_buffered_data(loop):
    async with open_protocol_connection() as (protocol, peer_socket):
        assert protocol.transport.can_write_eof()
        protocol.transport.write(data=LARGE_PAYLOAD)
        protocol.transport.write_eof()
        with pytest.raises(RuntimeError, match="after write_eof"):
            protocol.transport.write(b"x")
        with pytest.raises(RuntimeError, match="after write_eof"):
            protocol.transport.writelines([b"x"])
        assert await receive_bytes(peer_socket) == LARGE_PAYLOAD
        peer_socket.send(b"reply")
        await wait_until(lambda: protocol.data == b"reply")


async def test_protocol_can_keep_writing_after_the_peers_eof(loop):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.keep_open = True
        peer_socket.shutdown(socket.SHUT_WR)
        await wait_until(lambda: "eof" in protocol.events)
        await run_iterations()
        protocol.transport.write(b"late")
        assert await receive_bytes(peer_socket, 4) == b"late"
        assert protocol.events == ["made", "eof"]


@pytest.mark.parametrize("chunks", [[], [b""], [b"a", b"", bytearray(b"b"), memoryview(b"c")]])
async def test_writelines_takes_any_iterable(reactor, chunks):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.writelines(iter([b"<", *chunks]))
        protocol.transport.close()
        assert await receive_bytes(peer_socket) == b"<" + b"".join(chunks)


async def test_thousands_of_chunks_are_sent_in_order(loop):
    chunks = [LARGE_PAYLOAD[start : start + 401] for start in range(0, len(LARGE_PAYLOAD), 401)]
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.writelines(chunks)
        for chunk in chunks:
            protocol.transport.write(chunk)
        protocol.transport.writelines(chunks[:2])
        protocol.transport.close()
        assert await receive_bytes(peer_socket) == LARGE_PAYLOAD * 2 + LARGE_PAYLOAD[:802]


async def test_buffer_may_be_changed_once_write_has_returned(reactor):
    async with open_protocol_connection() as (protocol, peer_socket):
        buffer = bytearray(LARGE_PAYLOAD)
        protocol.transport.write(buffer)
        protocol.transport.writelines([memoryview(buffer)[:9]])
        buffer.clear()
        numbers = array.array("I", range(1000))
        protocol.transport.write(memoryview(numbers))
        protocol.transport.close()
        assert (
            await receive_bytes(peer_socket)
            == LARGE_PAYLOAD + LARGE_PAYLOAD[:9] + numbers.tobytes()
        )


async def test_invalid_data_is_rejected_and_nothing_is_sent(reactor):
    async with open_protocol_connection() as (protocol, peer_socket):
        for call in ("write", "text"), ("writelines", [b"a"] * 9 + ["text"]), ("writelines", 1):
            with pytest.raises(TypeError):
                getattr(protocol.transport, call[0])(call[1])
        with pytest.raises(BufferError):
            protocol.transport.write(memoryview(b"strided")[::2])
        protocol.transport.writelines([])
        protocol.transport.write(b"")
        protocol.transport.close()
        assert await receive_bytes(peer_socket) == b""


async def test_paused_transport_reads_nothing(loop):
    async with open_protocol_connection() as (protocol, peer_socket):
        for _ in range(2):
            protocol.transport.pause_reading()
        peer_socket.send(b"x")
        await run_iterations()
        assert (protocol.data, protocol.transport.is_reading()) == (b"", False)
        for _ in range(2):
            protocol.transport.resume_reading()
        await wait_until(lambda: protocol.data == b"x")


async def test_set_protocol_switches_to_a_buffered_protocol(loop):
    async with open_protocol_connection() as (first, peer_socket):
        second = BufferedCollectingProtocol()
        first.transport.set_protocol(second)
        peer_socket.send(b"x")
        await wait_until(lambda: second.data == b"x")
        assert first.transport.get_protocol() is second
        first.transport.set_protocol(protocol=first)


async def test_write_buffer_limits_are_validated_and_applied(loop):
    async with open_protocol_connection() as (protocol, _):
        transport = protocol.transport
        assert transport.get_write_buffer_limits() == (16384, 65536)
        with pytest.raises(ValueError, match=r"high \(1\) must be >= low \(2\) must be >= 0"):
            transport.set_write_buffer_limits(1, 2)
        with pytest.raises(TypeError):
            transport.set_write_buffer_limits("1")
        transport.set_write_buffer_limits(math.inf, 5)
        transport.write(LARGE_PAYLOAD)
        assert protocol.events == ["made"]
        transport.set_write_buffer_limits(low=10)
        assert (transport.get_write_buffer_limits(), protocol.events[-1]) == ((10, 40), "pause")


@with_each_protocol_type
async def test_reset_is_passed_to_connection_lost(loop, factory):
    async with open_protocol_connection(factory) as (protocol, peer_socket):
        reset_connection(peer_socket)
        assert isinstance(await protocol.lost, ConnectionResetError)


@pytest.mark.parametrize("buffered_first", [False, True])
@pytest.mark.parametrize("method", ["write", "writelines"])
async def test_write_after_reset_calls_connection_lost(loop, buffered_first, method):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.pause_reading()
        if buffered_first:
            protocol.transport.write(LARGE_PAYLOAD)
        reset_connection(peer_socket)
        getattr(protocol.transport, method)(b"x" if method == "write" else [b"x"])
        assert isinstance(await protocol.lost, ConnectionError)


async def test_writes_after_abort_are_dropped_with_a_warning(loop, caplog):
    async with open_protocol_connection() as (protocol, _):
        protocol.transport.abort()
        for _ in range(6):
            protocol.transport.write(b"x")
    assert caplog.messages == ["socket.send() raised exception."] * 2


@pytest.mark.parametrize(
    ("factory", "method"),
    [
        (CollectingProtocol, "data_received"),
        (CollectingProtocol, "eof_received"),
        (BufferedCollectingProtocol, "get_buffer"),
        (BufferedCollectingProtocol, "buffer_updated"),
    ],
)
@pytest.mark.readiness
async def test_protocol_error_is_reported_and_closes_the_connection(loop, reports, factory, method):
    async with open_protocol_connection(factory) as (protocol, peer_socket):
        setattr(protocol, method, lambda *_: 1 / 0)
        peer_socket.send(b"x")
        peer_socket.shutdown(socket.SHUT_WR)
        error = await protocol.lost
    message = f"Fatal error: protocol.{method}() call failed."
    assert reports == [
        {"message": message, "exception": error, "transport": protocol.transport}
        | {"protocol": protocol}
    ]


@pytest.mark.parametrize(("buffer", "error"), [(bytearray(), RuntimeError), (b"fixed", TypeError)])
async def test_empty_or_read_only_buffer_closes_the_connection(loop, reports, buffer, error):
    async with open_protocol_connection(BufferedCollectingProtocol) as (protocol, peer_socket):
        protocol.get_buffer = lambda _: buffer
        peer_socket.send(b"x")
        assert type(await protocol.lost) is error
    assert len(reports) == 1


@pytest.mark.readiness
@pytest.mark.posix("short send on the standard loop", new_loop="stdlib")
async def test_flow_control_error_is_reported_and_data_is_still_sent(loop, reports):
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.pause_writing = protocol.resume_writing = lambda: 1 / 0
        protocol.transport.write(LARGE_PAYLOAD)
        assert await receive_bytes(peer_socket, len(LARGE_PAYLOAD)) == LARGE_PAYLOAD
    assert [report["message"] for report in reports] == [
        "protocol.pause_writing() failed",
        "protocol.resume_writing() failed",
    ]


@pytest.mark.parametrize("host", [HOST, "::1"] if has_ipv6() else [HOST])
@pytest.mark.parametrize("query_after_close", [False, True])
@pytest.mark.readiness
@pytest.mark.posix("TCP_NODELAY on the standard loop", new_loop="stdlib", query_after_close=False)
async def test_extra_info_of_an_accepted_connection(loop, host, query_after_close):
    protocol = CollectingProtocol()
    async with await loop.create_server(lambda: protocol, host, 0) as server:
        with socket.create_connection(server.sockets[0].getsockname()[:2]) as client:
            await wait_until(lambda: protocol.transport)
            transport = protocol.transport
            if not query_after_close:
                sock = transport.get_extra_info("socket")
                assert sock is transport.get_extra_info(name="socket")
                assert (sock.getpeername(), sock.gettimeout()) == (client.getsockname(), 0)
                assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                assert transport._sock.fileno() == sock.fileno()
            transport.close()
            await protocol.lost
            assert transport.get_extra_info("peername") == client.getsockname()
            assert transport.get_extra_info("sockname") == client.getpeername()
            assert transport.get_extra_info("nothing", "default") == "default"
            sock = transport.get_extra_info("socket")
            assert (sock.fileno(), sock.family) == (-1, client.family)
            assert sorted(transport._extra) == ["peername", "socket", "sockname"]


@pytest.mark.posix("dup2 for sockets")
async def test_write_never_uses_a_reused_descriptor(loop):
    local_socket, peer_socket = create_tcp_pair()
    transport, protocol = await loop.create_connection(CollectingProtocol, sock=local_socket)
    fd = local_socket.fileno()
    first, second = socket.socketpair()
    local_socket.close()
    with peer_socket, first, second, socket.socket(fileno=os.dup2(first.fileno(), fd)):
        transport.write(b"secret")
        assert isinstance(await protocol.lost, OSError)
        assert select.select([second], [], [], 0)[0] == []


async def test_socket_cannot_have_two_transports(reactor):
    local_socket, peer_socket = create_tcp_pair()
    with peer_socket:
        transport, protocol = await reactor.create_connection(CollectingProtocol, sock=local_socket)
        with pytest.raises(RuntimeError, match="is used by transport"):
            await reactor.create_connection(CollectingProtocol, sock=local_socket)
        transport.close()
        await protocol.lost


@pytest.mark.readiness
async def test_unreferenced_transport_warns_and_closes(loop):
    local_socket, peer_socket = create_tcp_pair()
    with peer_socket:
        transport, _ = await loop.create_connection(asyncio.Protocol, sock=local_socket)
        transport.pause_reading()
        await run_iterations()
        with pytest.warns(ResourceWarning, match="unclosed transport"):
            del transport
            gc.collect()
        assert await receive_bytes(peer_socket) == b""


@pytest.mark.readiness
async def test_context_of_each_callback(loop):
    class ContextRecorder(CollectingProtocol):
        def connection_made(self, transport):
            super().connection_made(transport)
            VARIABLE.set("connection_made")

        def data_received(self, data):
            self.events.append(VARIABLE.get())
            VARIABLE.set("data_received")

    VARIABLE.set("creator")
    async with open_protocol_connection(ContextRecorder) as (protocol, peer_socket):
        for count in 2, 3:
            peer_socket.send(b"x")
            await wait_until(lambda count=count: len(protocol.events) == count)
    first = "connection_made" if sys.version_info >= (3, 15) else "creator"
    assert protocol.events[1:3] == [first, "data_received"]


@pytest.mark.readiness
async def test_debug_mode_logs_transport_events(loop, caplog):
    caplog.set_level("DEBUG", "asyncio")
    loop.set_debug(True)
    async with open_protocol_connection() as (protocol, peer_socket):
        protocol.transport.pause_reading()
        protocol.transport.resume_reading()
        reset_connection(peer_socket)
        await protocol.lost
    suffixes = [message.rpartition(">")[2] for message in caplog.messages]
    expected = [" pauses reading", " resumes reading", ": Fatal read error on socket transport"]
    assert [suffix for suffix in suffixes if suffix in expected] == expected


@pytest.mark.readiness
async def test_each_write_is_sent_immediately(loop):
    def write_and_receive_chunks(chunks):
        for chunk in chunks:
            protocol.transport.write(chunk)
            received.append(select.select([peer_socket], [], [], 0.1)[0] and peer_socket.recv(99))

    received = []
    async with open_protocol_connection() as (protocol, peer_socket):
        for _ in range(10):
            loop.call_soon(write_and_receive_chunks, [b"head", b"body"])
            await run_iterations(1)
    assert received == [b"head", b"body"] * 10


async def test_flooded_socket_does_not_starve_another(loop):
    class OrderRecorder(CollectingProtocol):
        def data_received(self, data):
            order.append(self)
            if self is flooded:
                quiet_peer.send(b"x")

    order = []
    local_socket, peer_socket = socket.socketpair()
    with peer_socket:
        peer_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, len(LARGE_PAYLOAD))
        peer_socket.setblocking(False)
        peer_socket.send(LARGE_PAYLOAD)
        async with open_protocol_connection(OrderRecorder) as (quiet, quiet_peer):
            flooded = OrderRecorder()
            await loop.create_connection(lambda: flooded, sock=local_socket)
            await wait_until(lambda: quiet in order)
            flooded.transport.abort()
    assert order.index(quiet) <= 2


@with_each_protocol_type
@pytest.mark.readiness
async def test_overridden_send_and_recv_are_called(loop, factory):
    class UppercaseSocket(socket.socket):
        def send(self, data):
            return super().send(bytes(data).upper())

        def recv(self, size):
            return super().recv(size).upper()

        def recv_into(self, buffer):
            data = self.recv(len(buffer))
            buffer[: len(data)] = data
            return len(data)

    local_socket, peer_socket = create_tcp_pair()
    with peer_socket:
        _, protocol = await loop.create_connection(
            factory, sock=UppercaseSocket(fileno=local_socket.detach())
        )
        protocol.transport.write(b"out")
        assert await receive_bytes(peer_socket, 3) == b"OUT"
        peer_socket.send(b"in")
    await protocol.lost
    assert protocol.data == b"IN"


async def test_get_extra_info_follows_a_patch_of_the_base_class(loop, monkeypatch):
    async with open_protocol_connection() as (protocol, _):
        monkeypatch.setattr(asyncio.BaseTransport, "get_extra_info", lambda *args: args)
        assert protocol.transport.get_extra_info("name") == (protocol.transport, "name")


async def test_callbacks_scheduled_by_a_read_run_before_the_next_read(loop):
    class Scheduler(CollectingProtocol):
        def data_received(self, data):
            super().data_received(data)
            self.events.append("read")
            schedule = loop.call_soon if len(self.events) % 4 else partial(loop.call_later, 0)
            schedule(self.events.append, "scheduled")

    async with run_protocol_server(Scheduler) as (address, protocols):
        _, writer = await asyncio.open_connection(*address)
        writer.write(LARGE_PAYLOAD * 10)
        writer.close()
        await wait_until(lambda: protocols and protocols[0].lost.done())
    assert protocols[0].data == LARGE_PAYLOAD * 10
    assert "read read read" not in " ".join(protocols[0].events)
