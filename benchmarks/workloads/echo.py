"""An echo server on each of asyncio's interfaces, loaded by a client written in C."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Awaitable, Iterator

from ..measurement import HOST, WARM_UP_FRACTION, Measurement, Sample, check_result, run_in_thread

BACKLOG = 4096
STREAM_READ_BYTES = 256 * 1024
SOCKET_READ_BYTES = 64 * 1024


class EchoProtocol(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.transport.write(data)


async def echo_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(STREAM_READ_BYTES):
            writer.write(data)
            await writer.drain()


async def echo_socket(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, contextlib.suppress(ConnectionError):
        while data := await loop.sock_recv(connection, SOCKET_READ_BYTES):
            await loop.sock_sendall(connection, data)


@contextlib.asynccontextmanager
async def run_server(pending_server: Awaitable[asyncio.Server]) -> AsyncIterator[int]:
    """Await `pending_server`, yield the server's port, and close the server on exit."""
    with contextlib.closing(await pending_server) as server:
        yield server.sockets[0].getsockname()[1]


def run_protocol_server(protocol_factory=EchoProtocol, **options):
    loop = asyncio.get_running_loop()
    return run_server(loop.create_server(protocol_factory, HOST, 0, backlog=BACKLOG, **options))


def run_stream_server():
    return run_server(asyncio.start_server(echo_stream, HOST, 0, backlog=BACKLOG))


@contextlib.asynccontextmanager
async def run_socket_server() -> AsyncIterator[int]:
    loop, tasks = asyncio.get_running_loop(), []

    async def accept_connections() -> None:
        while True:
            connection, _ = await loop.sock_accept(listener)
            tasks.append(asyncio.create_task(echo_socket(connection)))

    with socket.create_server((HOST, 0), backlog=BACKLOG) as listener:
        listener.setblocking(False)
        tasks.append(asyncio.create_task(accept_connections()))
        yield listener.getsockname()[1]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextlib.contextmanager
def run_c_server(measurement: Measurement, *arguments: str) -> Iterator[tuple[int, int]]:
    """Yield the port and process ID of echo_server.c, which exits when its stdin is closed."""
    command = [measurement.compile_program("echo_server"), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline()), process.pid


async def apply_load(
    measurement: Measurement,
    port: int,
    server_pid: int,
    connection_count: int,
    size: int,
    pause_seconds: float = 0,
) -> Sample:
    duration = measurement.duration_seconds
    arguments = [port, server_pid, connection_count, size]
    arguments += [duration * WARM_UP_FRACTION, duration, pause_seconds]
    command = [measurement.compile_program("echo_load"), *map(str, arguments)]
    process = await run_in_thread(subprocess.run, command, capture_output=True, text=True)
    check_result(process.returncode == 0, f"echo_load succeeds, got {process.stderr.strip()!r}")
    return json.loads(process.stdout)


SERVERS_BY_INTERFACE = {
    "protocol": run_protocol_server,
    "streams": run_stream_server,
    "sockets": run_socket_server,
}


async def measure_echo(
    measurement: Measurement,
    interface: str = "protocol",
    size: int = 1024,
    connection_count: int = 32,
    pause_seconds: float = 0,
) -> Sample:
    if measurement.implementation == "c":
        with run_c_server(measurement) as (port, pid):
            return await apply_load(measurement, port, pid, connection_count, size)
    async with SERVERS_BY_INTERFACE[interface]() as port:
        return await apply_load(
            measurement, port, os.getpid(), connection_count, size, pause_seconds
        )
