"""File operations through reactorloop.fs, aiofiles, anyio, and pathlib on a loop's threads."""

import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import random
import subprocess
import tempfile
import time
import types
from collections.abc import Iterator
from pathlib import Path

from ..measurement import Measurement, Sample, Stopwatch, check_result, compute_percentile

CLONE_NEWNS = 0x20000
SMALL_CONTENT = random.Random(1).randbytes(4096)
BLOCK = random.Random(2).randbytes(1 << 20)


def compute_file_sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


async def call_blocking(function, *args):
    return function(*args)


def get_file_operations(measurement: Measurement) -> types.SimpleNamespace:
    """Return each file operation in the form that the implementation's documentation shows."""
    operations = types.SimpleNamespace()
    if measurement.is_reactorloop:
        from reactorloop import fs, hashing

        operations.read, operations.write, operations.stat = fs.read_bytes, fs.write_bytes, fs.stat
        operations.open = fs.open
        operations.digest = lambda path: hashing.file_digest(path, "sha256")
    elif measurement.implementation.startswith("aiofiles"):
        import aiofiles.os

        async def read_file(path: Path) -> bytes:
            async with aiofiles.open(path, "rb") as file:
                return await file.read()

        async def write_file(path: Path, data: bytes) -> None:
            async with aiofiles.open(path, "wb") as file:
                await file.write(data)

        operations.read, operations.write, operations.stat = read_file, write_file, aiofiles.os.stat
        operations.open = aiofiles.open
    elif measurement.implementation == "anyio":
        import anyio

        operations.read = lambda path: anyio.Path(path).read_bytes()
        operations.write = lambda path, data: anyio.Path(path).write_bytes(data)
        operations.stat = lambda path: anyio.Path(path).stat()
        operations.open = anyio.open_file
    else:
        run_function = (
            call_blocking if measurement.implementation == "blocking" else asyncio.to_thread
        )
        operations.read, operations.write, operations.stat, operations.digest = (
            functools.partial(run_function, function)
            for function in (Path.read_bytes, Path.write_bytes, os.stat, compute_file_sha256)
        )
    return operations


@contextlib.contextmanager
def create_temporary_file(parent: Path, content: bytes = SMALL_CONTENT) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        path = Path(directory, "file")
        path.write_bytes(content)
        yield path


@contextlib.contextmanager
def mount_overlay(parent: Path) -> Iterator[Path]:
    """Mount an overlayfs in a namespace of this thread and the threads that it starts later."""
    check_result(ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "unshare(CLONE_NEWNS) succeeds")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        for name in "lower", "upper", "work", "merged":
            Path(directory, name).mkdir()
        layers = "-olowerdir=lower,upperdir=upper,workdir=work"
        subprocess.run(
            ["mount", "-ntoverlay", layers, "overlay", "merged"], cwd=directory, check=True
        )
        try:
            yield Path(directory, "merged")
        finally:
            subprocess.run(["umount", "-n", "merged"], cwd=directory, check=True)


async def measure_overlay_read(measurement: Measurement) -> Sample:
    with mount_overlay(measurement.directory) as directory:
        return await measure_cached_read(dataclasses.replace(measurement, directory=directory))


async def measure_cached_read(measurement: Measurement) -> Sample:
    read_file = get_file_operations(measurement).read

    async def run_operation() -> None:
        check_result(await read_file(path) == SMALL_CONTENT, "the data read equals the file")

    with create_temporary_file(measurement.directory) as path:
        return await measurement.time_calls(run_operation)


async def measure_uncached_read(measurement: Measurement) -> Sample:
    read_file, latencies, cpu_seconds = get_file_operations(measurement).read, [], 0.0
    with create_temporary_file(measurement.directory) as path, path.open("rb") as file:
        os.fsync(file)
        await read_file(path)
        deadline = time.perf_counter() + measurement.duration_seconds
        while time.perf_counter() < deadline:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            stopwatch = Stopwatch()
            content = await read_file(path)
            read_sample = stopwatch.take_sample()
            check_result(content == SMALL_CONTENT, "the data read equals the file")
            latencies.append(read_sample["wall"])
            cpu_seconds += read_sample["cpu"]
    read_count = len(latencies)
    return {
        "wall": sum(latencies) / read_count,
        "cpu": cpu_seconds / read_count,
        "p99": compute_percentile(latencies, 0.99),
    }


async def measure_small_write(measurement: Measurement) -> Sample:
    # Each write creates a file, because ext4 flushes a truncated and rewritten file on close.
    write_file, paths = get_file_operations(measurement).write, []

    async def run_operation() -> None:
        paths.append(Path(f"{directory}/{len(paths)}"))
        await write_file(paths[-1], SMALL_CONTENT)

    with tempfile.TemporaryDirectory(dir=measurement.directory) as directory:
        sample = await measurement.time_calls(run_operation)
        check_result(
            all(path.read_bytes() == SMALL_CONTENT for path in paths), "each file has the data"
        )
    return sample


async def measure_stat(measurement: Measurement) -> Sample:
    get_stat = get_file_operations(measurement).stat

    async def run_operation() -> None:
        check_result(
            (await get_stat(path)).st_size == len(SMALL_CONTENT), "st_size is the file's size"
        )

    with create_temporary_file(measurement.directory) as path:
        return await measurement.time_calls(run_operation)


@contextlib.asynccontextmanager
async def open_file(measurement: Measurement, path: Path, mode: str):
    file = await get_file_operations(measurement).open(
        path, mode, encoding=None if "b" in mode else "utf-8"
    )
    try:
        yield file
    finally:
        await (file.aclose() if measurement.implementation == "anyio" else file.close())


def generate_lines(line_count: int) -> list[str]:
    return [f"{number:6} {'word ' * (number % 20)}\n" for number in range(line_count)]


async def measure_lines(measurement: Measurement) -> Sample:
    expected = generate_lines(5000)

    async def run_batch() -> None:
        async with open_file(measurement, path, "r") as file:
            check_result([line async for line in file] == expected, "the lines read equal the file")

    with create_temporary_file(measurement.directory, "".join(expected).encode()) as path:
        return await measurement.time_batches(run_batch, len(expected))


async def measure_whole_read(measurement: Measurement, mode: str) -> Sample:
    text = "".join(generate_lines(20_000))[: 1 << 20]
    expected = text.encode() if "b" in mode else text

    async def run_operation() -> None:
        async with open_file(measurement, path, mode) as file:
            check_result(await file.read() == expected, "the data read equals the file")

    with create_temporary_file(measurement.directory, text.encode()) as path:
        return await measurement.time_calls(run_operation)


async def measure_line_writes(measurement: Measurement) -> Sample:
    lines = generate_lines(2000)

    async def run_batch() -> None:
        async with open_file(measurement, path, "w") as file:
            for line in lines:
                await file.write(line)
        check_result(path.stat().st_size == size, "the file has the total size of the lines")
        path.unlink()

    size = sum(map(len, lines))
    with create_temporary_file(measurement.directory) as path:
        return await measurement.time_batches(run_batch, len(lines))


async def measure_random_reads(measurement: Measurement) -> Sample:
    generator, block_count = random.Random(3), 16

    async def run_operation() -> None:
        start = generator.randrange(len(BLOCK) - 4096)
        await file.seek(generator.randrange(block_count) * len(BLOCK) + start)
        check_result(
            await file.read(4096) == BLOCK[start : start + 4096], "the data read equals the file"
        )

    with create_temporary_file(measurement.directory, BLOCK * block_count) as path:
        async with open_file(measurement, path, "rb") as file:
            return await measurement.time_calls(run_operation)


def get_large_file(measurement: Measurement, size: int) -> Path:
    def write_blocks(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines([BLOCK] * (measurement.scale_size(size) // len(BLOCK)))
            file.flush()
            os.fsync(file)  # Otherwise writeback would disturb a later row.

    return measurement.get_shared_file("large", write_blocks)


async def measure_fastest_call(operation, clean_up=lambda: None) -> tuple[Sample, object]:
    """Call `operation` three times, and return the fastest sample and the last result.

    In a virtual machine, the first access to a page can cost ten times more than a later access,
    and the host reclaims free pages at any time. So each call starts as soon as the previous call's
    memory is freed.
    """
    samples = []
    for _ in range(3):
        result = None
        clean_up()
        await asyncio.sleep(0)  # The awaited future keeps its result until the task yields.
        stopwatch = Stopwatch()
        result = await operation()
        samples.append(stopwatch.take_sample())
    return min(samples, key=lambda sample: sample["wall"]), result


async def measure_large_read(measurement: Measurement, size: int) -> Sample:
    read_file, path = get_file_operations(measurement).read, get_large_file(measurement, size)
    sample, content = await measure_fastest_call(lambda: read_file(path))
    check_result(len(content) == path.stat().st_size, "the data read has the file's size")
    offsets = range(0, len(content), len(BLOCK))
    check_result(
        all(content.startswith(BLOCK, offset) for offset in offsets), "each block equals BLOCK"
    )
    return sample


async def measure_large_write(measurement: Measurement, size: int) -> Sample:
    write_file = get_file_operations(measurement).write
    content = BLOCK * (measurement.scale_size(size) // len(BLOCK))
    with tempfile.TemporaryDirectory(dir=measurement.directory) as directory:
        path = Path(directory, "file")
        sample, _ = await measure_fastest_call(
            lambda: write_file(path, content), lambda: path.unlink(missing_ok=True)
        )
        check_result(path.stat().st_size == len(content), "the file has the size of the data")
        with path.open("rb") as file:
            chunks = iter(lambda: file.read(len(BLOCK)), b"")
            check_result(all(chunk == BLOCK for chunk in chunks), "each block equals BLOCK")
    return sample


async def measure_large_digest(measurement: Measurement, size: int) -> Sample:
    compute_digest, path = (
        get_file_operations(measurement).digest,
        get_large_file(measurement, size),
    )
    stopwatch = Stopwatch()
    actual = await compute_digest(path)
    sample = stopwatch.take_sample()
    expected = measurement.get_shared_file(
        "large.sha256", lambda output: output.write_bytes(compute_file_sha256(path))
    )
    check_result(actual == expected.read_bytes(), "the digest equals hashlib's")
    return sample
