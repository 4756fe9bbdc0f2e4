"""Callbacks, tasks and timers."""

import asyncio
import concurrent.futures
import itertools
import random
import statistics
import time

from ..measurement import Measurement, Sample, check_result, compute_percentile

BATCH_SIZE = 1000


class CallbackCounter:
    """Sums the arguments of callbacks, to verify that each callback ran exactly once."""

    def __init__(self) -> None:
        self.total = 0

    def add_amount(self, amount: int) -> None:
        self.total += amount

    def check_and_reset(self, expected: int) -> None:
        check_result(self.total == expected, "every callback runs exactly once")
        self.total = 0


async def measure_call_soon(measurement: Measurement) -> Sample:
    loop, counter = asyncio.get_running_loop(), CallbackCounter()
    schedule, callback = loop.call_soon, counter.add_amount

    async def run_batch() -> None:
        for _ in itertools.repeat(None, BATCH_SIZE):
            schedule(callback, 1)
        await asyncio.sleep(0)
        counter.check_and_reset(BATCH_SIZE)

    return await measurement.time_batches(run_batch, BATCH_SIZE)


async def measure_sleep_zero(measurement: Measurement) -> Sample:
    loop, counter = asyncio.get_running_loop(), CallbackCounter()

    async def run_batch() -> None:
        loop.call_soon(counter.add_amount, 1)
        for _ in range(BATCH_SIZE):
            await asyncio.sleep(0)
        counter.check_and_reset(1)

    return await measurement.time_batches(run_batch, BATCH_SIZE)


async def measure_tasks(measurement: Measurement) -> Sample:
    numbers = list(range(BATCH_SIZE))

    async def return_number(number: int) -> int:
        return number

    async def run_batch() -> None:
        results = await asyncio.gather(
            *[asyncio.create_task(return_number(number)) for number in numbers]
        )
        check_result(results == numbers, "each task returns its argument")

    return await measurement.time_batches(run_batch, BATCH_SIZE)


async def measure_queue(measurement: Measurement) -> Sample:
    requests, replies = asyncio.Queue(), asyncio.Queue()

    async def echo_requests() -> None:
        while True:
            await replies.put(await requests.get())

    async def run_batch() -> None:
        total = 0
        for number in range(BATCH_SIZE):
            await requests.put(number)
            total += await replies.get()
        check_result(
            total == BATCH_SIZE * (BATCH_SIZE - 1) // 2, "each item is echoed exactly once"
        )

    responder_task = asyncio.create_task(echo_requests())
    sample = await measurement.time_batches(run_batch, BATCH_SIZE)
    responder_task.cancel()
    return sample


async def measure_timers(measurement: Measurement) -> Sample:
    loop, counter, generator = asyncio.get_running_loop(), CallbackCounter(), random.Random(1)
    call_later, callback = loop.call_later, counter.add_amount
    pending_timers = [call_later(generator.uniform(600, 1200), callback, 1) for _ in range(10_000)]
    delays = [generator.uniform(600, 1200) for _ in range(BATCH_SIZE)]

    async def run_batch() -> None:
        # The timing includes one iteration, in which some loops remove their cancelled timers.
        for timer in [call_later(delay, callback, 1) for delay in delays]:
            timer.cancel()
        await asyncio.sleep(0)

    sample = await measurement.time_batches(run_batch, BATCH_SIZE)
    call_later(0.001, callback, 1).cancel()
    call_later(0.001, callback, 2)
    await asyncio.sleep(0.005)
    counter.check_and_reset(2)
    for timer in pending_timers:
        timer.cancel()
    return sample


async def measure_threadsafe(measurement: Measurement) -> Sample:
    loop, counter, size = asyncio.get_running_loop(), CallbackCounter(), 10 * BATCH_SIZE

    def schedule_callbacks(done_future: asyncio.Future) -> None:
        schedule, callback = loop.call_soon_threadsafe, counter.add_amount
        for _ in itertools.repeat(None, size):
            schedule(callback, 1)
        schedule(done_future.set_result, None)

    async def run_batch() -> None:
        done_future = loop.create_future()
        producer.submit(schedule_callbacks, done_future)
        await done_future
        counter.check_and_reset(size)

    with concurrent.futures.ThreadPoolExecutor(1) as producer:
        return await measurement.time_batches(run_batch, size)


async def measure_sleep_error(measurement: Measurement) -> Sample:
    delay, errors = 0.0014, []

    async def record_error() -> None:
        start_time = time.perf_counter()
        await asyncio.sleep(delay)
        errors.append(time.perf_counter() - start_time - delay)

    sample = await measurement.time_batches(record_error, 1)
    absolute_errors = list(map(abs, errors))
    return sample | {
        "error": statistics.median(absolute_errors),
        "p99": compute_percentile(absolute_errors, 0.99),
        "early_count": sum(error < 0 for error in errors),
    }
