"""Helpers for the tests of the pool, hashing and files."""

import asyncio
import contextlib
import os
import threading
import time

import pytest
from loop_helpers import WINDOWS, check_python_output

MAX_PBKDF2_ITERATIONS = 2**31 - 1  # PBKDF2 runs this many iterations until it is cancelled.
TIMEOUT_SECONDS = 20


def wait_until(condition):
    """Block the calling thread until `condition()` is true, and fail after the timeout."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def occupy_workers(executor, workers=1):
    """Keep workers busy until the `with` block ends or the yielded event is set."""
    release_event, started = threading.Event(), threading.Semaphore(0)

    def block_worker():
        started.release()
        release_event.wait()

    try:
        for _ in range(workers):
            executor.submit(block_worker)
            assert started.acquire(timeout=TIMEOUT_SECONDS)
        yield release_event
    finally:
        release_event.set()


async def start_task(awaitable):
    """Return a task for `awaitable` that has run until it waits for a job or I/O."""
    task = asyncio.ensure_future(awaitable)
    for _ in range(4):
        await asyncio.sleep(0)
    return task


async def cancel_and_wait(task):
    """Cancel `task`, and assert that awaiting it raises `CancelledError`."""
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def create_pipe(directory):
    """Return the read and write ends of a new pipe: FIFO paths, or descriptors on Windows."""
    if WINDOWS:
        return os.pipe()
    (directory / "fifo").unlink(missing_ok=True)
    os.mkfifo(directory / "fifo")
    return directory / "fifo", directory / "fifo"


def run_program(source, *args, **variables):
    """Run `source` in a new interpreter with the environment `variables`. Return its output."""
    return check_python_output(source, arguments=args, environment=variables).strip()
