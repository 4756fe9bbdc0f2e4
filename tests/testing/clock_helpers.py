"""Runs one coroutine on a virtual clock."""

import asyncio
import contextlib
import os
import threading
import time
from typing import NamedTuple

import pytest

import reactorloop
from reactorloop.testing import VirtualClock

# Only the Linux build has epoll. The POSIX build and Wine have /proc too, but do not read it.
needs_thread_states = pytest.mark.skipif(
    "epoll" not in reactorloop._core.BACKENDS or not os.path.exists("/proc/self/syscall"),
    reason="only Linux reports the state of threads",
)


class RunResult(NamedTuple):
    value: object
    end_time: float


def run_virtual(main, **options):
    """Return the result of main(clock), and the clock's time when it returned."""
    clock = VirtualClock(**options)

    async def run_main():
        return RunResult(await main(clock), clock.time())

    with asyncio.Runner(loop_factory=lambda: reactorloop.new_event_loop(clock=clock)) as runner:
        return runner.run(run_main())


async def assert_clock_jumps():
    """Sleep for an hour. If the clock does not jump, the test's timeout fails the test."""
    start_time = time.monotonic()
    await asyncio.sleep(3600)
    assert time.monotonic() - start_time >= 3600


@contextlib.contextmanager
def run_thread(target, stop, **options):
    """Run `target` on a thread during the block. `stop` must make it return."""
    thread = threading.Thread(target=target, **options)
    thread.start()
    try:
        yield thread
    finally:
        stop()
        thread.join()
