import socket

import pytest
from loop_helpers import (
    HOST,
    MACOS,
    WINDOWS,
    DatagramCollectingProtocol,
    create_udp_socket,
    has_ipv6,
    run_iterations,
    wait_until,
)


async def close_endpoint(protocol):
    protocol.transport.close()
    assert await protocol.lost is None


@pytest.mark.parametrize("host", [HOST, "127.10.200.3", "::1"] if has_ipv6() else [HOST])
@pytest.mark.not_macos("other loopback address by default", host="127.10.200.3")
async def test_addresses_match_the_socket_module(loop, host):
    datagram = bytes(9000 if MACOS else 60_000)  # The default limit on macOS is 9216 bytes.
    transport, protocol = await loop.create_datagram_endpoint(DatagramCollectingProtocol, (host, 0))
    with create_udp_socket(host) as first, create_udp_socket(host) as second:
        for peer in first, first, second:
            peer.sendto(datagram, transport.get_extra_info("sockname"))
            await wait_until(lambda: protocol.received)
            assert protocol.received.pop() == (datagram, peer.getsockname())
            address = peer.getsockname()
            for data in bytearray(b"one"), memoryview(b"two"):
                transport.sendto(data, addr=address)
                assert await loop.sock_recvfrom(peer, 9) == (data, transport._sock.getsockname())
    await close_endpoint(protocol)


@pytest.mark.readiness
async def test_sendto_resolves_a_host_name(loop):
    transport, protocol = await loop.create_datagram_endpoint(
        DatagramCollectingProtocol, family=socket.AF_INET
    )
    with create_udp_socket() as peer:
        transport.sendto(b"x", ("localhost", peer.getsockname()[1]))
        assert await loop.sock_recv(peer, 9) == b"x"
    await close_endpoint(protocol)


@pytest.mark.parametrize("address", [None, (HOST,), (HOST, 70_000), (HOST + "\0", 9), (HOST, "9")])
@pytest.mark.readiness
async def test_malformed_address_is_fatal(loop, reports, address):
    transport, protocol = await loop.create_datagram_endpoint(DatagramCollectingProtocol, (HOST, 0))
    transport.sendto(b"x", address)
    assert isinstance(await protocol.lost, (TypeError, OverflowError))
    assert [report["message"] for report in reports] == ["Fatal write error on datagram transport"]


@pytest.mark.readiness
@pytest.mark.not_wine("errors from ICMP")
async def test_network_errors_are_passed_to_error_received(loop):
    with create_udp_socket() as peer:
        address = peer.getsockname()
        peer.connect(address)  # makes `peer` reject all other senders
        transport, protocol = await loop.create_datagram_endpoint(
            DatagramCollectingProtocol, remote_addr=address
        )
        transport.sendto(bytes(70_000))
        transport.sendto(b"x", address)
        await wait_until(lambda: len(protocol.errors) == 2)
        with pytest.raises(ValueError, match="Invalid address"):
            transport.sendto(b"x", (HOST, 9))
        with pytest.raises(TypeError, match="bytes-like"):
            transport.sendto("text")
    refused_error = ConnectionResetError if WINDOWS else ConnectionRefusedError
    assert [type(error) for error in protocol.errors] == [OSError, refused_error]
    await close_endpoint(protocol)
    transport.sendto(b"dropped")


@pytest.mark.readiness
async def test_empty_datagram_is_sent(loop):
    with create_udp_socket() as peer:
        transport, protocol = await loop.create_datagram_endpoint(
            DatagramCollectingProtocol, remote_addr=peer.getsockname(), allow_broadcast=True
        )
        transport.sendto(b"")
        transport.sendto(b"next")
        assert await loop.sock_recv(peer, 9) == b""
    await close_endpoint(protocol)


@pytest.mark.posix("Unix sockets")
@pytest.mark.not_macos("autobind or flow control for Unix datagrams")
async def test_full_socket_queues_datagrams_and_close_sends_them(loop):
    local_socket, peer_socket = socket.socketpair(type=socket.SOCK_DGRAM)
    with peer_socket:
        peer_socket.setblocking(False)
        peer_socket.bind("")  # asyncio sends only to a bound peer
        transport, protocol = await loop.create_datagram_endpoint(
            DatagramCollectingProtocol, sock=local_socket
        )
        datagrams = [b"%04d" % number * 250 for number in range(600)]
        for datagram in datagrams:
            transport.sendto(datagram)
        datagram_size = 1000 + 8  # includes the UDP header
        assert transport.get_write_buffer_size() % datagram_size == 0
        transport.close()
        assert [await loop.sock_recv(peer_socket, 2000) for _ in datagrams] == datagrams
        await protocol.lost
    assert protocol.events == ["made", "pause", "resume", "lost"]


@pytest.mark.posix("Unix sockets")
async def test_unbound_sender_is_none_and_a_protocol_error_keeps_the_endpoint_open(loop, reports):
    local_socket, peer_socket = socket.socketpair(type=socket.SOCK_DGRAM)
    with peer_socket:
        _, protocol = await loop.create_datagram_endpoint(
            DatagramCollectingProtocol, sock=local_socket
        )
        protocol.datagram_received = lambda *_: 1 / 0
        peer_socket.send(b"first")
        await run_iterations()
        del protocol.datagram_received
        peer_socket.send(b"second")
        await wait_until(lambda: protocol.received)
    unbound_address = "" if MACOS else None
    assert (protocol.received, len(reports)) == ([(b"second", unbound_address)], 1)
    await close_endpoint(protocol)


@pytest.mark.skipif(not hasattr(socket, "AF_NETLINK"), reason="needs another address family")
async def test_other_address_families_use_the_socket_methods(loop):
    local_socket, peer_socket = (
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 2) for _ in range(2)
    )
    with peer_socket:
        for sock in local_socket, peer_socket:
            sock.bind((0, 0))
        transport, protocol = await loop.create_datagram_endpoint(
            DatagramCollectingProtocol, sock=local_socket
        )
        assert transport.get_extra_info("sockname") == local_socket.getsockname()
        peer_socket.sendto(b"x" * 16, local_socket.getsockname())
        await wait_until(lambda: protocol.received)
        assert protocol.received == [(b"x" * 16, peer_socket.getsockname())]
    await close_endpoint(protocol)
