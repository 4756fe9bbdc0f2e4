"""A service with every tuning option keeps flat memory under load.

REACTORLOOP_SOAK_SECONDS sets the duration of the load. The default is ten minutes.
"""

import asyncio
import contextlib
import itertools
import json
import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest
from loop_helpers import HOST, build_python_command

MIB = 1 << 20
DURATION_SECONDS = float(os.environ.get("REACTORLOOP_SOAK_SECONDS", 600))
CONNECTION_COUNT = 200
SAMPLE_COUNT = 90
MAX_GROWTH_BYTES = 8 * MIB
EXPECTED_RESPONSES = {"/models": 20, "/cycle": 2, "/login": 32, "/thread": 3}

pytestmark = [pytest.mark.soak, pytest.mark.timeout(DURATION_SECONDS + 120)]


@pytest.fixture
def service():
    """The service's process ID and address."""
    for name in "asgiref", "fastapi", "uvicorn":
        pytest.importorskip(name)
    with socket.create_server((HOST, 0), backlog=CONNECTION_COUNT) as listener:
        command = build_python_command(
            Path(__file__).with_name("tuned_service.py"), listener.fileno()
        )
        command["env"]["REACTORLOOP_TUNE"] = "all"
        with subprocess.Popen(**command, pass_fds=[listener.fileno()]) as process:
            try:
                yield process.pid, listener.getsockname()
            finally:
                process.kill()


async def fetch_json(reader, writer, path):
    writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    body_size = int(head.partition(b"content-length: ")[2].split()[0])
    return json.loads(await reader.readexactly(body_size))


async def send_requests(address, stop_event):
    """Send requests on one connection until `stop_event` is set, and return their count."""
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer):
        assert "writes" in await fetch_json(reader, writer, "/options")
        for request_count, path in enumerate(itertools.cycle(EXPECTED_RESPONSES), 1):
            assert await fetch_json(reader, writer, path) == EXPECTED_RESPONSES[path]
            if stop_event.is_set():
                return request_count


def read_resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


async def test_tuned_service_has_flat_memory(reactor, service, capsys):
    pid, address = service
    stop_event, samples = asyncio.Event(), []
    async with asyncio.TaskGroup() as group:
        clients = [
            group.create_task(send_requests(address, stop_event)) for _ in range(CONNECTION_COUNT)
        ]
        for _ in range(SAMPLE_COUNT):
            await asyncio.sleep(DURATION_SECONDS / SAMPLE_COUNT)
            samples.append(read_resident_bytes(pid))
        stop_event.set()

    # The first third is the warm-up.
    _, middle_peak, final_peak = map(
        max, itertools.batched(samples, SAMPLE_COUNT // 3, strict=True)
    )
    request_count = sum(client.result() for client in clients)
    with capsys.disabled():
        print(f"\n{request_count} requests; {middle_peak / MIB:.1f}, {final_peak / MIB:.1f} MiB")
    assert final_peak - middle_peak < MAX_GROWTH_BYTES
