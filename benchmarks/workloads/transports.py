"""Transports whose two endpoints both run on the measured loop, and child processes."""

import asyncio
import contextlib
import json
import random
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable

from conformance.services import write_certificate

from ..measurement import HOST, PROGRAMS_DIRECTORY, Measurement, Sample, check_result, run_in_thread
from .echo import EchoProtocol, run_protocol_server

MESSAGE = random.Random(1).randbytes(1024)
ROUND_TRIPS_PER_BATCH = 200
DATAGRAMS_PER_BURST = 64  # A burst fits in the default receive buffer, so no datagram is dropped.


def create_tls_contexts(
    measurement: Measurement, tls: bool
) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    """Return the server's and the client's contexts, which are both None unless `tls` is true."""
    if not tls:
        return None, None
    certificate = measurement.get_shared_file("server.pem", write_certificate)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate)
    return server, ssl.create_default_context(cafile=certificate)


@contextlib.asynccontextmanager
async def connect_protocols(
    measurement: Measurement, server_protocol, client, tls: bool = False
) -> AsyncIterator:
    """Connect the protocol `client` to a server on the same loop, and yield its transport."""
    server_context, client_context = create_tls_contexts(measurement, tls)
    async with run_protocol_server(server_protocol, ssl=server_context) as port:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(lambda: client, HOST, port, ssl=client_context)
        with contextlib.closing(transport):
            yield transport


class RoundTripClient(asyncio.Protocol, asyncio.DatagramProtocol):
    """Sends MESSAGE again whenever the complete echo has been received."""

    def __init__(self) -> None:
        self.latencies: list[float] = []
        self.partial_echo = b""
        # A copy avoids contention on the reference count when loops run on two threads.
        self.message = bytes(memoryview(MESSAGE))

    async def measure_round_trips(
        self, measurement: Measurement, send: Callable[[bytes], None]
    ) -> Sample:
        self.send = send
        return await measurement.time_batches(self.run_batch, ROUND_TRIPS_PER_BATCH, self.latencies)

    async def run_batch(self) -> None:
        self.remaining_count = ROUND_TRIPS_PER_BATCH
        self.done_future = asyncio.get_running_loop().create_future()
        self.send_time = time.perf_counter()
        self.send(self.message)
        check_result(await self.done_future, "the echo equals the message")

    def data_received(self, data: bytes, address: object = None) -> None:
        if data != self.message:
            self.partial_echo += data
            if len(self.partial_echo) < len(self.message):
                return
            if self.partial_echo != self.message:
                self.done_future.set_result(False)
                return
            self.partial_echo = b""
        now = time.perf_counter()
        self.latencies.append(now - self.send_time)
        self.send_time = now
        self.remaining_count -= 1
        if self.remaining_count:
            self.send(self.message)
        else:
            self.done_future.set_result(True)

    datagram_received = data_received


async def measure_tcp(measurement: Measurement, tls: bool = False) -> Sample:
    client_protocol = RoundTripClient()
    async with connect_protocols(measurement, EchoProtocol, client_protocol, tls) as transport:
        return await client_protocol.measure_round_trips(measurement, transport.write)


class DatagramEchoProtocol(EchoProtocol, asyncio.DatagramProtocol):
    def datagram_received(self, data: bytes, address: tuple) -> None:
        self.transport.sendto(data, address)


async def measure_udp(measurement: Measurement) -> Sample:
    loop = asyncio.get_running_loop()
    server, _ = await loop.create_datagram_endpoint(DatagramEchoProtocol, local_addr=(HOST, 0))
    address = server.get_extra_info("sockname")
    client, protocol = await loop.create_datagram_endpoint(RoundTripClient, remote_addr=address)
    with contextlib.closing(server), contextlib.closing(client):
        return await protocol.measure_round_trips(measurement, client.sendto)


class BurstReceiver(asyncio.DatagramProtocol):
    def expect_burst(self) -> asyncio.Future[list[bytes]]:
        self.datagrams = []
        self.done_future = asyncio.get_running_loop().create_future()
        return self.done_future

    def datagram_received(self, data: bytes, address: tuple) -> None:
        self.datagrams.append(data)
        if len(self.datagrams) == DATAGRAMS_PER_BURST:
            self.done_future.set_result(self.datagrams)


async def measure_udp_burst(measurement: Measurement) -> Sample:
    """Measure the time to receive a datagram that is already queued, excluding the sending."""
    loop, burst_times = asyncio.get_running_loop(), []
    expected = [index.to_bytes(64) for index in range(DATAGRAMS_PER_BURST)]

    async def run_burst() -> None:
        done_future = receiver.expect_burst()
        for datagram in expected:
            sender.send(datagram)
        start_time = time.perf_counter()
        actual = await done_future
        burst_times.append(time.perf_counter() - start_time)
        check_result(actual == expected, "the datagrams arrive in order")

    transport, receiver = await loop.create_datagram_endpoint(BurstReceiver, local_addr=(HOST, 0))
    with contextlib.closing(transport), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.connect(transport.get_extra_info("sockname"))
        await measurement.time_batches(run_burst, DATAGRAMS_PER_BURST, burst_times)
    return {"wall": sum(burst_times) / len(burst_times) / DATAGRAMS_PER_BURST}


class Sink(asyncio.Protocol):
    """Receives repetitions of `block`, and checks only the first and last byte of each read.

    Checking every byte would cost more than the transfer.
    """

    def __init__(self, block: bytes) -> None:
        self.block = block
        self.received_bytes = self.expected_bytes = 0

    def expect_bytes(self, size: int) -> asyncio.Future:
        self.expected_bytes += size
        self.done_future = asyncio.get_running_loop().create_future()
        return self.done_future

    def data_received(self, data: bytes) -> None:
        block, start = self.block, self.received_bytes
        self.received_bytes = end = start + len(data)
        is_correct = (
            data[0] == block[start % len(block)] and data[-1] == block[end % len(block) - 1]
        )
        if not is_correct or end >= self.expected_bytes:
            self.done_future.set_result(is_correct and end == self.expected_bytes)


class Source(asyncio.Protocol):
    def __init__(self) -> None:
        self.writable = asyncio.Event()
        self.writable.set()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()


async def measure_bulk(measurement: Measurement) -> Sample:
    block, block_count = random.Random(1).randbytes(1 << 20), 16
    sink, source = Sink(block), Source()

    async def run_batch() -> None:
        done_future = sink.expect_bytes(block_count * len(block))
        for _ in range(block_count):
            transport.write(block)
            await source.writable.wait()
        check_result(await done_future, "the data arrives in order")

    async with connect_protocols(measurement, lambda: sink, source) as transport:
        return await measurement.time_batches(run_batch, block_count)


class SingleEchoServer(EchoProtocol):
    def data_received(self, data: bytes) -> None:
        self.transport.write(data)
        # The server closes first, so that TIME_WAIT does not exhaust the client's ports.
        self.transport.close()


class SingleEchoClient(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply = b""
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport) -> None:
        transport.write(MESSAGE)

    def data_received(self, data: bytes) -> None:
        self.reply += data

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(self.reply)


async def measure_connect(measurement: Measurement) -> Sample:
    loop = asyncio.get_running_loop()

    async def exchange_message() -> None:
        _, client = await loop.create_connection(SingleEchoClient, HOST, port)
        check_result(await client.closed == MESSAGE, "the echo equals the message")

    async with run_protocol_server(SingleEchoServer) as port:
        return await measurement.time_calls(exchange_message)


async def measure_spawn(measurement: Measurement) -> Sample:
    program = shutil.which("false")

    async def run_child() -> None:
        child = await asyncio.create_subprocess_exec(program)
        check_result(await child.wait() == 1, "the child's exit status is 1")

    return await measurement.time_calls(run_child)


async def measure_handshake_delay(measurement: Measurement, client_count: int = 120) -> Sample:
    """Measure the maximum echo latency of an open connection during a burst of handshakes."""
    async with run_protocol_server(ssl=create_tls_contexts(measurement, tls=True)[0]) as port:
        command = [
            sys.executable,
            PROGRAMS_DIRECTORY / "handshake_burst.py",
            str(port),
            str(client_count),
        ]
        process = await run_in_thread(subprocess.run, command, capture_output=True, text=True)
    check_result(process.returncode == 0, f"the burst succeeds, got {process.stderr[-80:]!r}")
    return json.loads(process.stdout)
