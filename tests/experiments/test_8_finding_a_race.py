"""Finds, repeats and fixes a race that an ordinary run does not show."""

import asyncio
import functools
import re

import pytest

import reactorloop
from reactorloop.testing import explore


class Cache:
    """Loads a key once, unless a second request arrives during the load."""

    def __init__(self):
        self.values, self.load_count = {}, 0

    async def get(self, key):
        if key not in self.values:
            self.load_count += 1
            self.values[key] = await asyncio.to_thread(str.upper, key)
        return self.values[key]


class FixedCache(Cache):
    def __init__(self):
        super().__init__()
        self.lock = asyncio.Lock()

    async def get(self, key):
        async with self.lock:
            return await super().get(key)


async def request_twice(cache_class):
    cache = cache_class()
    first = asyncio.create_task(cache.get("key"))
    await asyncio.sleep(0.01)
    assert await cache.get("key") == await first == "KEY"
    assert cache.load_count == 1


def get_failure_note(**options):
    with pytest.raises(AssertionError) as caught:
        explore(functools.partial(request_twice, Cache), virtual_time=True, **options)
    return caught.value.__notes__[-1]


@pytest.mark.skipif(
    "epoll" not in reactorloop._core.BACKENDS,
    reason="elsewhere a thread keeps the clock at real speed, so the result depends on the load",
)
def test_finding_a_race(show_result):
    # Virtual time makes the result independent of the machine's load.
    clock = reactorloop.testing.VirtualClock()
    with asyncio.Runner(loop_factory=lambda: reactorloop.new_event_loop(clock=clock)) as runner:
        runner.run(request_twice(Cache))  # an unperturbed run passes

    note = get_failure_note(seed=1)
    show_result("8. A race, found", note)

    seed = int(re.search(r"seed (\d+)", note)[1])
    for _ in range(3):
        assert get_failure_note(runs=1, seed=seed).splitlines()[1:] == note.splitlines()[1:]

    explore(functools.partial(request_twice, FixedCache), runs=30, seed=seed, virtual_time=True)
