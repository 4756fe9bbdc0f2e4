import asyncio
import errno
import os
import socket
import sys
from pathlib import Path

import pytest
from loop_helpers import (
    HOST,
    LARGE_PAYLOAD,
    MACOS,
    CollectingProtocol,
    EchoProtocol,
    check_python_output,
    get_server_address,
    receive_bytes,
    run_iterations,
    run_protocol_server,
    wait_until,
)


async def test_queued_clients_are_all_accepted_in_order(loop):
    async with run_protocol_server(CollectingProtocol) as (address, protocols):
        clients = [socket.create_connection(address) for _ in range(30)]
        await wait_until(lambda: len(protocols) == 30 and protocols[-1].transport)
        peers = [protocol.transport.get_extra_info("peername") for protocol in protocols]
        assert peers == [client.getsockname() for client in clients]
        for client in clients:
            client.close()


async def accept_burst_then_close(loop):
    """Return how many of 64 queued clients one iteration accepts, and the elapsed loop time."""
    server = await loop.create_server(asyncio.Protocol, HOST, 0)
    start = loop.time()
    clients = [socket.create_connection(get_server_address(server)) for _ in range(64)]
    await run_iterations(3)
    accepted_count = len(server._clients)
    server.close()
    server.abort_clients()
    await server.wait_closed()
    for client in clients:
        client.close()
    return accepted_count, loop.time() - start


@pytest.mark.readiness
async def test_burst_is_accepted_in_one_iteration(loop):
    accepted_count, _ = await accept_burst_then_close(loop)
    assert accepted_count == 64


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's sleeps")
@pytest.mark.parametrize("keeps_connections", [False, True])
def test_server_yields_to_other_processes_only_while_connections_stay_open(keeps_connections):
    program = f"""
        import asyncio, resource, socket, reactorloop

        class Protocol(asyncio.Protocol):
            def connection_made(self, transport):
                transports.append(transport)
                if not {keeps_connections}:
                    transport.abort()

        async def main():
            server = await asyncio.get_running_loop().create_server(Protocol, "{HOST}", 0)
            initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            for _ in range(100):
                clients.append(client := socket.socket())
                client.setblocking(False)
                client.connect_ex(server.sockets[0].getsockname())
                # Connections that queue up would be accepted together, and so be open together.
                while len(transports) < len(clients):
                    await asyncio.sleep(0)
            print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - initial_count)
            for resource_to_close in server, *transports, *clients:
                resource_to_close.close()

        clients, transports = [], []
        reactorloop.run(main())
    """
    sleep_count = int(check_python_output(program))
    assert (sleep_count >= 8) == keeps_connections


async def test_burst_takes_no_virtual_time(virtual):
    assert await accept_burst_then_close(virtual) == (64, 0)


@pytest.mark.readiness
async def test_connection_flood_does_not_starve_other_callbacks(loop):
    class FloodedSocket(socket.socket):
        """A listening socket that connects a new client after each accept."""

        def accept(self):
            result = super().accept()
            clients.append(socket.create_connection(self.getsockname()))
            return result

    listener, clients, accepted_counts = FloodedSocket(), [], []
    listener.bind((HOST, 0))
    async with await loop.create_server(asyncio.Protocol, sock=listener, backlog=9) as server:
        clients += [socket.create_connection(listener.getsockname()) for _ in range(2)]
        for _ in range(4):
            await run_iterations(1)
            accepted_counts.append(len(clients) - 2)
        loop.remove_reader(listener)
        await run_iterations()
        server.abort_clients()
    for client in clients:
        client.close()
    assert accepted_counts == [0, 10, 20, 30]


@pytest.mark.readiness
async def test_refused_connection_raises_with_the_address(loop):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        address = unused.getsockname()
        if MACOS:  # macOS ignores a connection to a bound socket that is not listening.
            unused.close()
        with pytest.raises(ConnectionRefusedError) as caught:
            await loop.create_connection(CollectingProtocol, *address)
    assert caught.value.args[:2] == (errno.ECONNREFUSED, f"Connect call failed {address}")


@pytest.mark.parametrize(
    "options",
    [{}, {"happy_eyeballs_delay": 0.01}, {"local_addr": (HOST, 0)}, {"family": socket.AF_INET}],
)
@pytest.mark.parametrize("host", [HOST, "localhost"])
async def test_create_connection_options(loop, host, options):
    async with run_protocol_server(EchoProtocol) as ((_, port), _):
        transport, protocol = await loop.create_connection(
            CollectingProtocol, host, port, **options
        )
        transport.write(b"ping")
        await wait_until(lambda: protocol.data == b"ping")
        assert transport.get_extra_info("peername") == (HOST, port)
        transport.close()
        await protocol.lost


@pytest.mark.parametrize("abstract", [False, True] if sys.platform == "linux" else [False])
@pytest.mark.posix("Unix sockets")
async def test_unix_server_echoes_and_removes_its_path(loop, tmp_path, monkeypatch, abstract):
    monkeypatch.chdir(tmp_path)
    file_name = "socket" if MACOS else "socket-\udcff"  # macOS requires UTF-8 names.
    path = f"\0reactorloop-{os.getpid()}" if abstract else file_name
    accepted = EchoProtocol()
    async with await loop.create_unix_server(lambda: accepted, path):
        transport, protocol = await loop.create_unix_connection(CollectingProtocol, path)
        transport.write(b"ping")
        await wait_until(lambda: protocol.data == b"ping")
        names = [accepted.transport.get_extra_info(name) for name in ("sockname", "peername")]
        assert names == [path.encode() if abstract else path, ""]
        transport.close()
        await accepted.lost
    assert os.listdir() == []


@pytest.mark.posix("Unix sockets")
@pytest.mark.not_macos("EAGAIN for a full accept queue")
async def test_unix_client_retries_while_the_accept_queue_is_full(reactor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        listener.listen(1)
        listener.setblocking(False)
        clients = asyncio.gather(*(asyncio.open_unix_connection("socket") for _ in range(6)))
        for _ in range(6):
            with (await reactor.sock_accept(listener))[0] as sock:
                sock.send(b"served")
        for reader, writer in await clients:
            assert await reader.read() == b"served"
            writer.close()


@pytest.mark.readiness
async def test_overridden_accept_is_called(loop):
    class CountingSocket(socket.socket):
        accepted = 0

        def accept(self):
            result = super().accept()
            self.accepted += 1
            return result

    listener, protocol = CountingSocket(), CollectingProtocol()
    listener.bind((HOST, 0))
    async with await loop.create_server(lambda: protocol, sock=listener):
        with socket.create_connection(listener.getsockname()) as client:
            client.send(b"x")
        await protocol.lost
    assert (listener.accepted, protocol.data) == (1, b"x")


@pytest.mark.parametrize("debug", [False, True])
async def test_protocol_factory_error_closes_the_client_and_is_reported_in_debug_mode(
    reactor, reports, debug
):
    reactor.set_debug(debug)
    async with run_protocol_server(lambda: 1 / 0) as (address, _):
        with socket.create_connection(address) as client:
            client.setblocking(False)
            assert await receive_bytes(client) == b""
    messages = [report["message"] for report in reports]
    assert messages == ["Error on transport creation for incoming connection"] * debug


@pytest.mark.parametrize("iterations_before_close", range(5))
async def test_closing_the_server_in_any_iteration_leaks_no_client(
    reactor, iterations_before_close
):
    class ClosingProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()

    server = await reactor.create_server(ClosingProtocol, HOST, 0)
    with socket.create_connection(get_server_address(server)) as client:
        client.setblocking(False)
        await run_iterations(iterations_before_close)
        server.close()
        await server.wait_closed()
        try:
            assert await receive_bytes(client) == b""
        except ConnectionResetError:
            assert iterations_before_close < 2


@pytest.mark.not_macos("accept() that keeps the connection after EMFILE")
async def test_server_backs_off_on_emfile(reactor, reports, monkeypatch):
    monkeypatch.setattr(asyncio.constants, "ACCEPT_RETRY_DELAY", 0.05)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with run_protocol_server(EchoProtocol) as (address, _):
        with socket.create_connection(address) as client:
            client.setblocking(False)
            resource.setrlimit(resource.RLIMIT_NOFILE, (client.fileno(), limits[1]))
            try:
                await run_iterations(10)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            client.send(b"ping")
            assert await receive_bytes(client, 4) == b"ping"
    assert [report["exception"].errno for report in reports] == [errno.EMFILE]


async def test_connect_accepted_socket_delivers_data(loop):
    local_socket, peer_socket = socket.socketpair()
    with peer_socket:
        _, protocol = await loop.connect_accepted_socket(CollectingProtocol, local_socket)
        peer_socket.send(b"x")
    await protocol.lost
    assert protocol.data == b"x"


async def test_all_errors_are_raised_as_a_group(loop):
    with socket.socket() as unlistening_socket, pytest.raises(ExceptionGroup) as caught:
        unlistening_socket.bind((HOST, 0))
        address = unlistening_socket.getsockname()
        if MACOS:  # macOS ignores a connection to a bound socket that is not listening.
            unlistening_socket.close()
        await loop.create_connection(CollectingProtocol, *address, all_errors=True)
    assert list(map(type, caught.value.exceptions)) == [ConnectionRefusedError]


@pytest.mark.posix("SO_REUSEPORT")
async def test_two_servers_share_a_port_only_with_reuse_port(loop):
    async with run_protocol_server(CollectingProtocol, reuse_port=True) as (address, _):
        async with await loop.create_server(
            CollectingProtocol, *address, reuse_port=True
        ) as second:
            assert get_server_address(second) == address
        with pytest.raises(OSError) as caught:
            await loop.create_server(CollectingProtocol, *address)
    assert caught.value.errno == errno.EADDRINUSE


@pytest.mark.parametrize("keep_alive", [False, True])
async def test_keep_alive_is_inherited_by_accepted_connections(loop, keep_alive):
    async with run_protocol_server(CollectingProtocol, keep_alive=keep_alive) as (
        address,
        protocols,
    ):
        with socket.create_connection(address):
            await wait_until(lambda: protocols and protocols[0].transport)
            accepted = protocols[0].transport.get_extra_info("socket")
            assert bool(accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)) is keep_alive


@pytest.mark.parametrize("cleanup", [False, True])
@pytest.mark.posix("Unix sockets")
async def test_cleanup_socket_decides_whether_the_path_is_removed(
    loop, tmp_path, monkeypatch, cleanup
):
    monkeypatch.chdir(tmp_path)  # The absolute path can be too long for a Unix socket.
    path = Path("socket")
    async with await loop.create_unix_server(CollectingProtocol, path, cleanup_socket=cleanup):
        assert path.exists()
    assert path.exists() is not cleanup


@pytest.mark.parametrize("close_method", ["close_clients", "abort_clients"])
async def test_close_clients_flushes_and_abort_clients_discards_buffered_data(loop, close_method):
    protocol = CollectingProtocol()
    async with await loop.create_server(lambda: protocol, HOST, 0) as server:
        with socket.create_connection(get_server_address(server)) as client:
            client.setblocking(False)
            await wait_until(lambda: protocol.transport)
            sent = 0
            while not protocol.transport.get_write_buffer_size():
                protocol.transport.write(LARGE_PAYLOAD)
                sent += len(LARGE_PAYLOAD)
            getattr(server, close_method)()
            received = len(await receive_bytes(client))
    assert (received == sent) is (close_method == "close_clients")
    assert await protocol.lost is None
