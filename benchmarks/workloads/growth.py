"""The cost per item at two sizes (see `Measurement.scale_size`), and two parallel loops."""

import asyncio
import concurrent.futures
import multiprocessing
import random
import socket

from ..measurement import Measurement, Sample, check_result
from .echo import measure_echo
from .scheduling import CallbackCounter
from .threads import measure_batches
from .transports import MESSAGE, Sink, connect_protocols, measure_tcp


async def measure_timers(measurement: Measurement) -> Sample:
    loop, counter, generator = asyncio.get_running_loop(), CallbackCounter(), random.Random(1)
    overdue_times = [generator.uniform(0.01, 1) for _ in range(measurement.scale_size(100_000))]

    async def run_batch() -> None:
        now, callback, done_future = loop.time(), counter.add_amount, loop.create_future()
        for overdue_seconds in overdue_times:  # The timers are overdue, so the loop never sleeps.
            loop.call_at(now - overdue_seconds, callback, 1)
        loop.call_at(now, done_future.set_result, None)
        await done_future
        counter.check_and_reset(len(overdue_times))

    return await measurement.time_batches(run_batch, len(overdue_times))


async def measure_connections(measurement: Measurement) -> Sample:
    return await measure_echo(measurement, connection_count=measurement.scale_size(10_000))


class SmallBufferSink(Sink):
    def connection_made(self, transport) -> None:
        limit_socket_buffer(transport, socket.SO_RCVBUF)


def limit_socket_buffer(transport: asyncio.Transport, option: int) -> None:
    """Shrink a kernel buffer, so that the transport queues nearly every write at both sizes."""
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, 128 * 1024)


async def measure_queued_writes(measurement: Measurement) -> Sample:
    sink, write_count = SmallBufferSink(MESSAGE), measurement.scale_size(100_000)

    async def run_batch() -> None:
        done_future = sink.expect_bytes(write_count * len(MESSAGE))
        for _ in range(write_count):
            transport.write(MESSAGE)
        check_result(transport.get_write_buffer_size(), "the transport queues writes")
        check_result(await done_future, "the writes arrive in order")

    async with connect_protocols(measurement, lambda: sink, asyncio.Protocol()) as transport:
        limit_socket_buffer(transport, socket.SO_SNDBUF)
        return await measurement.time_batches(run_batch, write_count)


async def measure_jobs(measurement: Measurement) -> Sample:
    return await measure_batches(measurement, measurement.scale_size(50_000))


def measure_round_trips(loop_factory, seconds: float) -> Sample:
    measurement = Measurement(
        "reactorloop", loop_factory, seconds, quick=False, directory=None, cleanup=None
    )
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(measure_tcp(measurement))


def measure_two_loops(measurement: Measurement) -> Sample:
    if measurement.is_reactorloop:
        executor = concurrent.futures.ThreadPoolExecutor(2)
    else:
        executor = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    with executor:
        samples = list(
            executor.map(
                measure_round_trips,
                [measurement.loop_factory] * 2,
                [measurement.duration_seconds] * 2,
            )
        )
    operations_per_second = sum(1 / sample["wall"] for sample in samples)
    core_count = sum(sample["cpu"] / sample["wall"] for sample in samples)
    if measurement.is_reactorloop:
        core_count /= 2  # Each thread's sample has the CPU time of both threads.
    return {
        "wall": 1 / operations_per_second,
        "cpu": core_count / operations_per_second,
        "p99": max(sample["p99"] for sample in samples),
    }
