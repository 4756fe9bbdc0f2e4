import asyncio
import gc
import socket
import ssl
import weakref

import pytest
from loop_helpers import (
    LARGE_PAYLOAD,
    BufferedCollectingProtocol,
    CollectingProtocol,
    EchoProtocol,
    create_tcp_pair,
    open_tls_pair,
    receive_bytes,
    run_iterations,
    run_protocol_server,
    wait_until,
)

with_each_protocol_type = pytest.mark.parametrize(
    "factory", [CollectingProtocol, BufferedCollectingProtocol]
)


@with_each_protocol_type
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_data_is_delivered_before_a_clean_close(loop, tls, factory, version):
    server_context = tls.create_server_context()
    server_context.maximum_version = version
    async with open_tls_pair(tls, factory, server_context) as (client, server):
        server.transport.write(LARGE_PAYLOAD)
        server.transport.writelines([b"a", bytearray(b"b"), memoryview(b"c")])
        await wait_until(lambda: len(client.data) == len(LARGE_PAYLOAD) + 3)
        server.transport.close()
        assert [await client.lost, await server.lost] == [None, None]
    assert (client.data, client.events) == (LARGE_PAYLOAD + b"abc", ["made", "eof", "lost"])


async def test_extra_info_alpn_sni_and_client_certificates(loop, tls):
    server_context, client_context, server_names = (
        tls.create_server_context(),
        tls.create_client_context(),
        [],
    )
    server_context.set_alpn_protocols(["h2"])
    server_context.sni_callback = lambda _, name, __: server_names.append(name)
    server_context.verify_mode = ssl.CERT_REQUIRED
    server_context.load_verify_locations(tls.certificate)
    client_context.set_alpn_protocols(["http/1.1", "h2"])
    client_context.load_cert_chain(tls.certificate, tls.key)
    async with open_tls_pair(tls, server=server_context, client=client_context) as (client, server):
        info = client.transport.get_extra_info
        assert type(info("ssl_object")) is ssl.SSLObject
        assert (info("ssl_object").selected_alpn_protocol(), server_names) == ("h2", ["localhost"])
        assert (info("sslcontext"), info("cipher")) == (client_context, info("ssl_object").cipher())
        assert info("peername") == server.transport.get_extra_info("sockname")
        assert server.transport.get_extra_info("peercert") == info("peercert") != {}
        assert not client.transport.can_write_eof()
        with pytest.raises(NotImplementedError):
            client.transport.write_eof()
        with pytest.raises(TypeError, match="expecting a bytes-like instance, got str"):
            client.transport.write("text")


@pytest.mark.parametrize("failure", ["unknown issuer", "wrong name"])
async def test_unverified_server_gets_no_data(loop, tls, failure):
    class RejectingProtocol(CollectingProtocol):
        def connection_made(self, transport):
            pytest.fail("connection_made() was called for an unverified certificate")

    options = tls.get_client_options() | {
        "unknown issuer": {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
        "wrong name": {"server_hostname": "other.invalid"},
    }.get(failure)
    async with run_protocol_server(CollectingProtocol, ssl=tls.create_server_context()) as (
        address,
        protocols,
    ):
        with pytest.raises(ssl.SSLCertVerificationError):
            await loop.create_connection(RejectingProtocol, *address, **options)
    assert [protocol.events for protocol in protocols] == [[]]


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.readiness
async def test_plaintext_input_closes_the_connection(loop, reports, tls, debug):
    loop.set_debug(debug)
    async with run_protocol_server(CollectingProtocol, ssl=tls.create_server_context()) as (
        address,
        protocols,
    ):
        with socket.create_connection(address) as client:
            client.setblocking(False)
            client.send(b"GET / HTTP/1.1\r\n\r\n")
            assert await receive_bytes(client) == b""
    assert protocols[0].events == []
    assert [type(report["exception"]) for report in reports] == [ssl.SSLError] * debug


@with_each_protocol_type
async def test_corrupt_record_closes_the_connection(loop, tls, factory):
    async with open_tls_pair(tls, factory) as (client, server):
        with server.transport.get_extra_info("socket").dup() as raw:
            raw.send(b"\x17\x03\x03\x00\x20" + bytes(32))
        assert isinstance(await client.lost, ssl.SSLError)


async def test_handshake_and_shutdown_time_out(loop, tls):
    async with run_protocol_server(CollectingProtocol) as (address, _):
        with pytest.raises(ConnectionAbortedError, match=r"taking longer than 0\.02 seconds"):
            await loop.create_connection(
                CollectingProtocol, *address, **tls.get_client_options(), ssl_handshake_timeout=0.02
            )
    async with open_tls_pair(tls, ssl_shutdown_timeout=0.02) as (client, server):
        server.transport.pause_reading()
        client.transport.close()
        assert isinstance(await client.lost, TimeoutError)
        with pytest.raises(ValueError, match="should be a positive number"):
            await loop.start_tls(
                server.transport, server, tls.create_client_context(), ssl_shutdown_timeout=0
            )


async def test_read_and_write_flow_control(loop, tls):
    async with open_tls_pair(tls) as (client, server):
        assert client.transport.get_write_buffer_limits() == (131072, 524288)
        server.transport.set_read_buffer_limits(high=50_000)
        assert server.transport.get_read_buffer_limits() == (12_500, 50_000)
        client.transport.set_write_buffer_limits(high=100_000)
        server.transport.pause_reading()
        client.transport.write(LARGE_PAYLOAD)
        client.transport.write(LARGE_PAYLOAD)
        assert client.transport.get_write_buffer_size() > len(LARGE_PAYLOAD)
        await run_iterations(50)
        assert 0 < server.transport.get_read_buffer_size() < len(LARGE_PAYLOAD)
        assert (server.data, server.transport.is_reading()) == (b"", False)
        server.transport.resume_reading()
        await wait_until(lambda: len(server.data) == 2 * len(LARGE_PAYLOAD))
        assert (server.data, client.events) == (LARGE_PAYLOAD * 2, ["made", "pause", "resume"])


@with_each_protocol_type
@pytest.mark.parametrize("close_method", ["close", "abort"])
async def test_data_received_before_close_is_delivered(reactor, tls, factory, close_method):
    async with open_tls_pair(tls, factory) as (client, server):
        client.transport.pause_reading()
        await run_iterations()
        server.transport.write(LARGE_PAYLOAD[:30_000])
        getattr(server.transport, close_method)()
        await run_iterations(20)
        client.transport.resume_reading()
        await client.lost
    assert (client.data, client.events) == (LARGE_PAYLOAD[:30_000], ["made", "eof", "lost"])


@pytest.mark.parametrize("method", ["data_received", "eof_received"])
async def test_protocol_error_is_reported(loop, reports, tls, method):
    async with open_tls_pair(tls) as (client, server):
        setattr(client, method, lambda *_: 1 / 0)
        server.transport.write(b"x")
        server.transport.close()
        assert isinstance(await client.lost, ZeroDivisionError)
    assert isinstance(reports[0]["exception"], ZeroDivisionError)


async def test_writes_after_closing_are_dropped_with_a_warning(loop, tls, caplog):
    async with open_tls_pair(tls) as (client, server):
        client.transport.close()
        for _ in range(6):
            client.transport.write(b"x")
        await server.lost
    assert (server.data, caplog.messages) == (b"", ["SSL connection is closed"])


async def test_start_tls_in_both_directions_and_inside_tls(loop, tls):
    local_socket, peer_socket = create_tcp_pair()
    _, client = await loop.create_connection(CollectingProtocol, sock=local_socket)
    _, server = await loop.connect_accepted_socket(EchoProtocol, peer_socket)
    for depth in range(1, 3):
        client.transport, server.transport = await asyncio.gather(
            loop.start_tls(
                client.transport, client, tls.create_client_context(), server_hostname="localhost"
            ),
            loop.start_tls(server.transport, server, tls.create_server_context(), server_side=True),
        )
        client.transport.write(LARGE_PAYLOAD)
        await wait_until(lambda depth=depth: len(client.data) == depth * len(LARGE_PAYLOAD))
    client.transport.close()
    await asyncio.gather(client.lost, server.lost)
    await run_iterations(10)
    assert (client.data, client.events.count("made")) == (LARGE_PAYLOAD * 2, 1)


async def test_start_tls_rejects_invalid_arguments(loop, tls):
    with pytest.raises(TypeError, match="SSLContext"):
        await loop.start_tls(None, None, None)
    with pytest.raises(TypeError, match="not supported"):
        await loop.start_tls(None, None, tls.create_client_context())


async def test_overridden_ssl_write_is_called_and_may_raise_want_read(loop, tls):
    class RenegotiatingSSLObject(ssl.SSLObject):
        is_blocked = True

        def write(self, data):
            if self.is_blocked:
                raise ssl.SSLWantReadError
            return super().write(data[:1000])

    client_context = tls.create_client_context()
    client_context.sslobject_class = RenegotiatingSSLObject
    async with open_tls_pair(tls, client=client_context) as (client, server):
        client.transport.write(LARGE_PAYLOAD[:5000])
        client.transport.write(LARGE_PAYLOAD[5000:9000])
        assert client.transport.get_write_buffer_size() == 9000
        client.transport.get_extra_info("ssl_object").is_blocked = False
        server.transport.write(b"go on")
        await wait_until(lambda: server.data == LARGE_PAYLOAD[:9000])


async def test_start_tls_on_a_closing_transport_returns_none(loop, tls):
    local_socket, peer_socket = create_tcp_pair()
    with peer_socket:
        _, protocol = await loop.create_connection(CollectingProtocol, sock=local_socket)
        protocol.transport.close()
        options = {"server_hostname": "localhost"}
        assert (
            await loop.start_tls(
                protocol.transport, protocol, tls.create_client_context(), **options
            )
            is None
        )


async def test_closing_a_closed_transport_frees_its_ssl_context(loop, tls):
    async with open_tls_pair(tls) as (client, server):
        context = weakref.ref(client.transport.get_extra_info("sslcontext"))
        server.transport.close()
        await client.lost
    client.transport.close()
    gc.collect()
    assert context() is None


async def test_writing_from_several_threads_corrupts_no_memory(reactor, tls):
    def write_chunks():
        for _ in range(30):
            client.transport.write(bytes(100_000))

    async with open_tls_pair(tls) as (client, server):
        await asyncio.gather(*(asyncio.to_thread(write_chunks) for _ in range(3)))
        await wait_until(lambda: len(server.data) == 9_000_000 or server.lost.done())
    assert not any(server.data)


async def test_writer_that_was_paused_before_start_tls_is_resumed(reactor, tls):
    async def upgrade_peer():
        assert await receive_bytes(peer_socket, len(LARGE_PAYLOAD)) == LARGE_PAYLOAD
        return await reactor.connect_accepted_socket(
            CollectingProtocol, peer_socket, ssl=tls.create_server_context()
        )

    local_socket, peer_socket = create_tcp_pair()
    _, client = await reactor.create_connection(CollectingProtocol, sock=local_socket)
    client.transport.write(LARGE_PAYLOAD)
    tls_transport, (_, server) = await asyncio.gather(
        reactor.start_tls(
            client.transport, client, tls.create_client_context(), server_hostname="localhost"
        ),
        upgrade_peer(),
    )
    tls_transport.close()
    await asyncio.gather(client.lost, server.lost)
    assert client.events[:3] == ["made", "pause", "resume"]
