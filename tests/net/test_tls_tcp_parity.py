"""TLS and TCP transports give the same guarantees for contexts, buffer types and closing."""

import array
import asyncio
import contextlib
import contextvars
import ctypes
import gc
import mmap
import pickle
import socket
import ssl

import pytest
from loop_helpers import (
    LARGE_PAYLOAD,
    BufferedCollectingProtocol,
    CollectingProtocol,
    DatagramCollectingProtocol,
    create_tcp_pair,
    create_udp_socket,
    open_tls_pair,
    receive_bytes,
    run_iterations,
    wait_until,
)

OWNER = contextvars.ContextVar("owner")
CALLBACKS = (
    "connection_made data_received buffer_updated pause_writing resume_writing eof_received "
    "connection_lost"
)


@contextlib.asynccontextmanager
async def connect_tcp_pair(_, factory=CollectingProtocol):
    loop = asyncio.get_running_loop()
    local_socket, peer_socket = create_tcp_pair()
    _, client = await loop.create_connection(factory, sock=local_socket)
    _, server = await loop.create_connection(CollectingProtocol, sock=peer_socket)
    yield client, server
    for protocol in client, server:
        protocol.transport.abort()
        await protocol.lost


over_tcp_and_tls = pytest.mark.parametrize(
    "connect_pair", [connect_tcp_pair, open_tls_pair], ids=["tcp", "tls"]
)


def create_recording_protocol(base, owners):
    def wrap_callback(name):
        def call_method(self, *args):
            owners.add((name, OWNER.get()))
            return getattr(base, name)(self, *args)

        return call_method

    names = [name for name in CALLBACKS.split() if hasattr(base, name)]
    return type("RecordingProtocol", (base,), {name: wrap_callback(name) for name in names})


@over_tcp_and_tls
@pytest.mark.parametrize("base", [CollectingProtocol, BufferedCollectingProtocol])
@pytest.mark.parametrize("close_method", ["close", "abort", "peer"])
async def test_every_callback_runs_in_the_connections_context(
    reactor, tls, connect_pair, base, close_method
):
    owners = set()
    OWNER.set("connection")
    async with connect_pair(tls, create_recording_protocol(base, owners)) as (client, server):
        OWNER.set("another task")
        client.transport.pause_reading()
        server.transport.write(bytes(5000))
        await asyncio.sleep(0.005)
        client.transport.resume_reading()
        await wait_until(lambda: len(client.data) == 5000)
        for _ in range(2):
            client.transport.write(LARGE_PAYLOAD)
        await wait_until(lambda: "resume" in client.events)
        if close_method == "peer":
            server.transport.close()
        else:
            getattr(client.transport, close_method)()
        await client.lost
    assert {owner for _, owner in owners} == {"connection"} and len(owners) >= 5


async def test_context_is_preserved_when_another_task_calls_start_tls(reactor, tls):
    owners = set()
    OWNER.set("connection")
    async with connect_tcp_pair(tls, create_recording_protocol(CollectingProtocol, owners)) as (
        client,
        server,
    ):
        OWNER.set("another task")
        client_transport, server_transport = await asyncio.gather(
            reactor.start_tls(
                client.transport, client, tls.create_client_context(), server_hostname="localhost"
            ),
            reactor.start_tls(
                server.transport, server, tls.create_server_context(), server_side=True
            ),
        )
        server_transport.write(b"x")
        await wait_until(lambda: client.data)
        client_transport.close()
        await client.lost
    assert {owner for _, owner in owners} == {"connection"} and len(owners) == 4


async def test_closing_from_a_context_entered_inside_a_callback(reactor, tls):
    class ClosingProtocol(CollectingProtocol):
        def data_received(self, data):
            contextvars.Context().run(self.transport.close)

    async with open_tls_pair(tls, ClosingProtocol) as (client, server):
        server.transport.write(b"x")
        assert (await client.lost, client.events) == (None, ["made", "eof", "lost"])


@pytest.mark.parametrize(
    "steps",
    [
        "close",
        "close send_eof",
        "send_eof",
        "send_eof close",
        "send_close_notify",
        "close send_close_notify",
        "send_close_notify close",
    ],
)
async def test_shutdown_timeout_applies_to_every_close_sequence(reactor, tls, steps):
    """The peer never reads the queued data."""
    local_socket, peer_socket = create_tcp_pair()
    peer_socket.setblocking(True)
    (transport, protocol), peer_socket = await asyncio.gather(
        reactor.create_connection(
            CollectingProtocol,
            sock=local_socket,
            ssl_shutdown_timeout=0.05,
            **tls.get_client_options(),
        ),
        asyncio.to_thread(tls.create_server_context().wrap_socket, peer_socket, server_side=True),
    )
    with peer_socket:
        peer_socket.setblocking(False)
        transport.write(LARGE_PAYLOAD)
        for step in steps.split():
            with contextlib.suppress(ssl.SSLError):
                {
                    "close": transport.close,
                    "send_eof": lambda: socket.socket.shutdown(peer_socket, socket.SHUT_WR),
                    "send_close_notify": peer_socket.unwrap,
                }[step]()
            await run_iterations()
        assert type(await protocol.lost) is TimeoutError


@pytest.mark.parametrize("factory", [CollectingProtocol, BufferedCollectingProtocol])
async def test_ssl_object_subclass_may_retain_its_arguments(reactor, tls, factory):
    class RetainingSSLObject(ssl.SSLObject):
        def write(self, data):
            written.append(memoryview(data))
            return super().write(data)

        def read(self, size=1024, buffer=None):
            assert buffer is None
            return super().read(size)

    written, client_context = [], tls.create_client_context()
    client_context.sslobject_class = RetainingSSLObject
    async with open_tls_pair(tls, factory, client=client_context) as (client, server):
        buffer = bytearray(LARGE_PAYLOAD)
        client.transport.write(buffer)
        buffer.clear()
        server.transport.write(LARGE_PAYLOAD[:50_000])
        await wait_until(
            lambda: (server.data, client.data) == (LARGE_PAYLOAD, LARGE_PAYLOAD[:50_000])
        )
    assert b"".join(written) == LARGE_PAYLOAD


async def test_buffers_passed_to_the_ssl_module_are_released(reactor, tls):
    def collect_spans(*_):
        for container in gc.get_objects() if established else ():
            if type(container) is tuple:
                spans.extend(item for item in container if type(item).__name__ == "Span")

    spans, client_context, established = [], tls.create_client_context(), False
    client_context._msg_callback = collect_spans
    async with open_tls_pair(tls, client=client_context) as (client, server):
        established = True
        server.transport.write(b"x")
        await wait_until(lambda: client.data)
    if not spans:
        pytest.skip("this Python does not expose argument tuples to the garbage collector")
    for span in spans:
        with pytest.raises(BufferError):
            memoryview(span)


def generate_buffers():
    mapped = mmap.mmap(-1, 8)
    mapped.write(b"a mapped")
    yield from (array.array("I", [1, 2]), mapped, pickle.PickleBuffer(b"pickled"))
    yield from (
        (ctypes.c_short * 2 * 2)((1, 2), (3, 4)),
        memoryview(LARGE_PAYLOAD).cast("I", (1024, 502)),
    )
    yield type("Exporter", (), {"__buffer__": lambda *_: memoryview(LARGE_PAYLOAD)})()
    yield type("Bytes", (bytes,), {"__buffer__": lambda *_: memoryview(b"its buffer")})(b"not")


def join_buffers(buffers):
    return b"".join(memoryview(buffer).tobytes() for buffer in buffers)


@over_tcp_and_tls
async def test_any_buffer_can_be_written_to_a_stream(reactor, tls, connect_pair):
    buffers = list(generate_buffers())
    async with connect_pair(tls) as (client, server):
        for buffer in buffers:
            client.transport.write(buffer)
        client.transport.writelines(buffers)
        await wait_until(lambda: len(server.data) >= 2 * len(join_buffers(buffers)))
    assert server.data == 2 * join_buffers(buffers)


async def test_any_buffer_can_be_sent_on_a_socket_or_as_a_datagram(reactor):
    local_socket, peer_socket = create_tcp_pair()
    transport, protocol = await reactor.create_datagram_endpoint(
        DatagramCollectingProtocol, sock=create_udp_socket()
    )
    with local_socket, peer_socket:
        for buffer in generate_buffers():
            expected = join_buffers([buffer])
            sending = reactor.sock_sendall(local_socket, buffer)
            assert await asyncio.gather(sending, receive_bytes(peer_socket, len(expected))) == [
                None,
                expected,
            ]
            if len(expected) < 100:
                transport.sendto(buffer, transport.get_extra_info("sockname"))
                await wait_until(lambda: protocol.received)
                assert protocol.received.pop()[0] == expected
    transport.close()
