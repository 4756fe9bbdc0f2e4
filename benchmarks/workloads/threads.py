"""Python functions on the loop's default executor."""

import asyncio
from collections.abc import Callable

from ..measurement import Measurement, Sample, check_result


def get_thread_runner(measurement: Measurement) -> Callable:
    """Return the function with which the implementation awaits a blocking call."""
    if measurement.implementation == "anyio":
        import anyio.to_thread

        return anyio.to_thread.run_sync
    return asyncio.to_thread


def double_number(number: int) -> int:
    return 2 * number


async def measure_to_thread(measurement: Measurement) -> Sample:
    async def call_function() -> None:
        check_result(await asyncio.to_thread(double_number, 21) == 42, "2 * 21 is 42")

    return await measurement.time_calls(call_function)


async def measure_batches(measurement: Measurement, size: int = 500) -> Sample:
    loop, expected = asyncio.get_running_loop(), list(map(double_number, range(size)))

    async def run_batch() -> None:
        results = await asyncio.gather(
            *[loop.run_in_executor(None, double_number, number) for number in range(size)]
        )
        check_result(results == expected, "each job returns its own result")

    return await measurement.time_batches(run_batch, size)
