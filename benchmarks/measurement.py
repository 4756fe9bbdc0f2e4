"""The settings that a workload receives, and the functions that time it."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import fcntl
import os
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from .implementations import DEFAULT

HOST = "127.0.0.1"
PROGRAMS_DIRECTORY = Path(__file__).parent / "programs"
WARM_UP_FRACTION = 0.15

# One round's metrics by name. Lower is better for every metric that is compared: "wall" and "cpu"
# are seconds per operation, "p50" and "p99" are seconds of latency, and "peak_memory" is in bytes.
type Sample = dict[str, float]


def check_result(condition: object, expectation: str) -> None:
    """Raise AssertionError if `condition` is false. Unlike `assert`, this also runs under -O."""
    if not condition:
        raise AssertionError(f"incorrect result: expected that {expectation}")


def compute_percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[int(fraction * (len(values) - 1))]


def read_memory_bytes(field: str = "VmRSS") -> int:
    """Return a field of /proc/self/status: VmRSS is the resident size, and VmHWM is its peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def raise_mmap_threshold() -> None:
    """Put glibc's malloc in the state that it has in a long-running process.

    malloc calls mmap for each block over 128 KiB until a larger block has been freed. In a new
    process, that triples the cost of a read for the loops that receive into 256 KiB.
    """
    bytes(16 << 20)


async def run_in_thread(function: Callable, *args, **keywords):
    """Await a blocking call without using the thread pool of the measured loop."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return await asyncio.wrap_future(executor.submit(function, *args, **keywords))


class Stopwatch:
    """Measures wall time, and the CPU time of all threads of this process, since its creation."""

    def __init__(self) -> None:
        self._start_cpu = time.process_time()
        self._start_wall = time.perf_counter()

    def get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_wall

    def take_sample(self, operation_count: int = 1, latencies: Sequence[float] = ()) -> Sample:
        wall, cpu = self.get_elapsed_seconds(), time.process_time() - self._start_cpu
        check_result(operation_count > 0, "at least one operation completed")
        sample = {"wall": wall / operation_count, "cpu": cpu / operation_count}
        if latencies:
            sample["p99"] = compute_percentile(latencies, 0.99)
        return sample


@dataclasses.dataclass
class Measurement:
    """The settings and resources of one worker process, which persist across its rounds."""

    implementation: str
    loop_factory: Callable[[], asyncio.AbstractEventLoop]
    duration_seconds: float
    quick: bool
    directory: Path  # All workers of a run share this directory.
    cleanup: contextlib.ExitStack
    _resources: dict = dataclasses.field(default_factory=dict)

    @property
    def is_reactorloop(self) -> bool:
        return self.implementation == DEFAULT

    def scale_size(self, size: int) -> int:
        """Return `size`, divided by 10 in a quick run and again for the "tenth" reference."""
        if self.quick:
            size //= 10
        if self.implementation == "tenth":
            size //= 10
        return size

    def enter_once(self, factory: Callable, *args, **keywords):
        """Return the value of the context manager that `factory` creates on the first call.

        The context stays open until the worker exits, so later calls ignore their arguments.
        """
        if factory not in self._resources:
            self._resources[factory] = self.cleanup.enter_context(factory(*args, **keywords))
        return self._resources[factory]

    def get_shared_file(self, name: str, create_file: Callable[[Path], object]) -> Path:
        """Return the path of a file that all workers share, creating the file if it is missing."""
        path = self.directory / name
        with path.with_name(f"{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)  # Workers warm up concurrently.
            if not path.exists():
                partial_path = path.with_name(f"{name}.part")
                create_file(partial_path)
                partial_path.rename(path)
        return path

    def compile_program(self, name: str) -> Path:
        command = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-Wextra", "-Werror"]
        command.append(PROGRAMS_DIRECTORY / f"{name}.c")
        return self.get_shared_file(
            name, lambda path: subprocess.run([*command, "-o", path], check=True)
        )

    async def time_batches(
        self,
        run_batch: Callable[[], Awaitable],
        batch_size: int,
        latencies: list[float] | None = None,
    ) -> Sample:
        """Warm up, then time repeated calls of `run_batch`, which may append to `latencies`."""
        latencies = [] if latencies is None else latencies
        for seconds in (self.duration_seconds * WARM_UP_FRACTION, self.duration_seconds):
            latencies.clear()
            operation_count = 0
            stopwatch = Stopwatch()
            while not operation_count or stopwatch.get_elapsed_seconds() < seconds:
                await run_batch()
                operation_count += batch_size
        return stopwatch.take_sample(operation_count, latencies)

    async def time_calls(self, operation: Callable[[], Awaitable], concurrency: int = 1) -> Sample:
        """Warm up, then time each call while `concurrency` tasks call `operation` repeatedly."""
        read_clock = time.perf_counter

        async def repeat_operation(latencies: list[float], seconds: float) -> None:
            start_time = read_clock()
            deadline = start_time + seconds
            while start_time < deadline:
                await operation()
                end_time = read_clock()
                latencies.append(end_time - start_time)
                start_time = end_time

        for seconds in (self.duration_seconds * WARM_UP_FRACTION, self.duration_seconds):
            latencies: list[float] = []
            stopwatch = Stopwatch()
            await asyncio.gather(
                *(repeat_operation(latencies, seconds) for _ in range(concurrency))
            )
        return stopwatch.take_sample(len(latencies), latencies)
