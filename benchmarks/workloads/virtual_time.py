"""Virtual time and schedule exploration."""

import asyncio
import functools

from ..measurement import Measurement, Sample, Stopwatch, check_result

DAY_SECONDS = 24 * 60 * 60


def measure_virtual_day(measurement: Measurement) -> Sample:
    from reactorloop.testing import VirtualClock

    async def sleep_for_day() -> Sample:
        loop = asyncio.get_running_loop()
        start_time, stopwatch = loop.time(), Stopwatch()
        for _ in range(DAY_SECONDS):
            await asyncio.sleep(1)
        sample = stopwatch.take_sample()
        check_result(
            loop.time() - start_time == DAY_SECONDS, "the loop's clock advances by one day"
        )
        return sample

    factory = functools.partial(measurement.loop_factory, clock=VirtualClock())
    with asyncio.Runner(loop_factory=factory) as runner:
        return runner.run(sleep_for_day())


async def run_three_tasks(orders: set[tuple[int, ...]]) -> None:
    lock, order = asyncio.Lock(), []

    async def append_number(number: int) -> None:
        await asyncio.sleep(0.001)
        async with lock:
            await asyncio.sleep(0.001)
            order.append(number)

    await asyncio.gather(*map(append_number, range(3)))
    orders.add(tuple(order))


def measure_exploration(measurement: Measurement) -> Sample:
    from reactorloop.testing import explore

    run_count, orders, stopwatch = measurement.scale_size(1000), set(), Stopwatch()
    explore(functools.partial(run_three_tasks, orders), runs=run_count, seed=0, virtual_time=True)
    sample = stopwatch.take_sample(run_count)
    check_result(len(orders) == 6, "the three tasks finish in all 6 orders")
    return sample
