"""Memory use, start-up time and idle CPU use."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import time

from ..measurement import (
    PROGRAMS_DIRECTORY,
    Measurement,
    Sample,
    Stopwatch,
    check_result,
    read_memory_bytes,
    run_in_thread,
)
from .echo import run_protocol_server
from .transports import create_tls_contexts


def read_memory_after_collection() -> int:
    gc.collect()
    return read_memory_bytes()


async def measure_connection_memory(
    measurement: Measurement, connection_count: int, tls: bool = False
) -> Sample:
    """Measure the server's memory per connection that has exchanged one message and is idle."""
    connection_count, warm_up_count = measurement.scale_size(connection_count), 20

    async def open_connections(additional_count: int) -> None:
        print(additional_count, file=clients.stdin, flush=True)
        check_result(
            await run_in_thread(clients.stdout.readline) == "open\n",
            "each client receives its echo",
        )

    async with run_protocol_server(ssl=create_tls_contexts(measurement, tls)[0]) as port:
        command = [
            sys.executable,
            PROGRAMS_DIRECTORY / "idle_clients.py",
            str(port),
            "tls" if tls else "tcp",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as clients:
            await open_connections(warm_up_count)
            initial_bytes = read_memory_after_collection()
            await open_connections(connection_count)
            return {"memory": (read_memory_after_collection() - initial_bytes) / connection_count}


async def measure_timer_memory(measurement: Measurement) -> Sample:
    loop, timer_count = asyncio.get_running_loop(), measurement.scale_size(200_000)
    handles, calls = [None] * timer_count, []
    callback = calls.append
    initial_bytes = read_memory_after_collection()
    for index in range(timer_count):
        handles[index] = loop.call_later(3600, callback, True)
    await asyncio.sleep(0.001)
    added_bytes = read_memory_after_collection() - initial_bytes
    check_result(
        not calls and not any(handle.cancelled() for handle in handles),
        "every timer is still pending",
    )
    return {"memory": added_bytes / timer_count}


def measure_import(measurement: Measurement) -> Sample:
    # The timing includes creating a loop, so that it counts any import deferred until then.
    program = f"""
import asyncio, time
cpu, wall = time.process_time(), time.perf_counter()
import {measurement.implementation}
loop = {measurement.implementation}.new_event_loop()
print([time.perf_counter() - wall, time.process_time() - cpu])
loop.close()
"""
    # The first run caches bytecode, as installing does. -E ignores PYTHONDONTWRITEBYTECODE.
    for _ in range(2):
        wall, cpu = json.loads(subprocess.check_output([sys.executable, "-E", "-c", program]))
    return {"wall": wall, "cpu": cpu}


def measure_new_loop(measurement: Measurement) -> Sample:
    def run_loop_once() -> None:
        loop = measurement.loop_factory()
        check_result(
            loop.run_until_complete(asyncio.sleep(0, 42)) == 42, "the loop returns the result"
        )
        loop.close()

    run_loop_once()
    loop_count, stopwatch = 0, Stopwatch()
    while stopwatch.get_elapsed_seconds() < measurement.duration_seconds:
        run_loop_once()
        loop_count += 1
    return stopwatch.take_sample(loop_count)


async def measure_idle(measurement: Measurement) -> Sample:
    await asyncio.gather(*[asyncio.to_thread(time.sleep, 0.002) for _ in range(4)])
    await asyncio.sleep(0.01)
    # One second makes the cost of the final wake-up negligible.
    seconds = max(measurement.duration_seconds, 1)
    stopwatch = Stopwatch()
    await asyncio.sleep(seconds)
    sample = stopwatch.take_sample()
    check_result(sample["wall"] > 0.99 * seconds, "the loop sleeps for the whole duration")
    return {"share": sample["cpu"] / sample["wall"]}


async def measure_dump_delay(measurement: Measurement) -> Sample:
    """Measure the maximum delay, during a dump, of a task that wakes each millisecond."""

    async def handle_request(delay: float) -> None:
        await asyncio.sleep(delay)

    task_count = measurement.scale_size(100_000)
    tasks = [asyncio.create_task(handle_request(3600 + index)) for index in range(task_count)]
    await asyncio.sleep(0.01)
    command = [sys.executable, "-m", "reactorloop", "dump", "--json", str(os.getpid())]
    dump_task = asyncio.create_task(run_in_thread(subprocess.check_output, command))
    await asyncio.sleep(0.01)
    max_delay = 0.0
    while not dump_task.done():
        stopwatch = Stopwatch()
        await asyncio.sleep(0.001)
        max_delay = max(max_delay, stopwatch.get_elapsed_seconds() - 0.001)
    (loop,) = json.loads(dump_task.result())[0]["loops"]
    check_result(loop["tasks"]["groups"][0]["count"] == len(tasks), "the dump counts every task")
    return {"delay": max_delay}
