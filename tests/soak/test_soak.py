"""Load tests on loopback that are too slow for the default suite. `make soak` runs them."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import socket
import threading
from pathlib import Path
from subprocess import PIPE

import pytest
from loop_helpers import (
    HOST,
    EchoProtocol,
    build_python_command,
    count_open_descriptors,
    get_server_address,
    receive_bytes,
    run_protocol_server,
    wait_until,
)

import reactorloop
from reactorloop import timers

MIB = 1 << 20
CONNECTION_COUNT = 10_000

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


def measure_resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture
def raised_descriptor_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (CONNECTION_COUNT + 2000, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class FlowControlledEcho(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)

    def pause_writing(self):
        self.transport.pause_reading()

    def resume_writing(self):
        self.transport.resume_reading()


async def test_ten_thousand_connections_among_faulty_clients(
    reactor, tls, raised_descriptor_limit, capsys
):
    before, timer_delays = count_open_descriptors(), []

    def measure_timer_delay():
        """Record a due timer's delay in iterations, which must be 1 under any socket load."""
        iteration = reactor.statistics().turns
        timers.set_timeout(0, lambda: timer_delays.append(reactor.statistics().turns - iteration))

    plain_server = await reactor.create_server(FlowControlledEcho, HOST, 0, backlog=1000)
    tls_server = await reactor.create_server(
        FlowControlledEcho,
        HOST,
        0,
        backlog=1000,
        ssl=tls.create_server_context(),
        ssl_handshake_timeout=0.25,
    )
    ports = [get_server_address(server)[1] for server in (plain_server, tls_server)]
    command = build_python_command(
        Path(__file__).with_name("load_generator.py"), *ports, CONNECTION_COUNT
    )
    load_generator = await asyncio.create_subprocess_exec(
        *command["args"], env=command["env"], stdin=PIPE, stdout=PIPE
    )
    interval_timer, memory_samples, verified_byte_count = (
        timers.set_interval(0.02, measure_timer_delay),
        [],
        0,
    )
    async with plain_server, tls_server:
        for _ in range(20):
            load_generator.stdin.write(b"round\n")
            verified_byte_count += int(await load_generator.stdout.readline())
            await wait_until(lambda: count_open_descriptors() < before + CONNECTION_COUNT + 10)
            assert count_open_descriptors() > before + CONNECTION_COUNT
            memory_samples.append(measure_resident_bytes())
        await load_generator.communicate(b"")
        load_generator.stdin.close()
    interval_timer.cancel()
    await wait_until(lambda: count_open_descriptors() == before)
    growth_bytes = min(memory_samples[-3:]) - min(memory_samples[5:8])
    with capsys.disabled():
        print(
            f"\n{verified_byte_count / MIB:.0f} MiB verified; "
            f"memory grew by {growth_bytes / MIB:.2f} MiB"
        )
    assert (load_generator.returncode, set(timer_delays)) == (0, {1})
    assert growth_bytes < 2 * MIB


async def test_server_accepts_its_backlog_when_descriptors_become_available(reactor, reports):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with run_protocol_server(EchoProtocol, backlog=300) as (address, protocols):
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(socket.create_connection(address)) for _ in range(200)]
            resource.setrlimit(resource.RLIMIT_NOFILE, (clients[-1].fileno() + 50, limits[1]))
            try:
                await wait_until(lambda: len(reports) == 2)
                assert 0 < len(protocols) < 200
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for index, client in enumerate(clients):
                client.setblocking(False)
                client.send(b"%03d" % index)
                assert await receive_bytes(client, 3) == b"%03d" % index


def test_ten_thousand_loops_leak_nothing():
    async def use_loop():
        client, server = socket.socketpair()
        with server:
            _, writer = await asyncio.open_connection(sock=client)
            writer.write(b"x")
            assert await asyncio.to_thread(server.recv, 1) == b"x"
            writer.close()

    for _ in range(200):
        reactorloop.run(use_loop())
    before = count_open_descriptors(), threading.active_count(), measure_resident_bytes()
    for _ in range(10_000):
        reactorloop.run(use_loop())
    assert (count_open_descriptors(), threading.active_count()) == before[:2]
    assert measure_resident_bytes() - before[2] < 2 * MIB


@pytest.mark.parametrize("kind", ["timers", "jobs"])
async def test_cancelling_a_million_timers_or_jobs_frees_their_memory(reactor, kind):
    release_event = threading.Event()
    with reactorloop.Executor(1) as executor:
        blocking_job = reactor.run_in_executor(executor, release_event.wait)
        try:
            before = measure_resident_bytes()
            if kind == "timers":
                pending = [reactor.call_later(3600, int) for _ in range(1_000_000)]
            else:
                pending = [reactor.run_in_executor(executor, int) for _ in range(1_000_000)]
            peak = measure_resident_bytes()
            for item in pending:
                item.cancel()
            del pending, item
            for _ in range(3):
                await asyncio.sleep(0.01)
            after = measure_resident_bytes()
        finally:
            release_event.set()
        await blocking_job
    assert after - before < (peak - before) / 20
