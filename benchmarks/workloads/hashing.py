"""Key derivation and digests on reactorloop's pool, on a peer's threads and in Node.js."""

import asyncio
import concurrent.futures
import functools
import hashlib
import json
import os
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

from ..measurement import PROGRAMS_DIRECTORY, Measurement, Sample, Stopwatch, check_result
from .echo import apply_load, run_protocol_server
from .threads import get_thread_runner

SALT = b"salt"
PBKDF2_ITERATIONS = 100_000


def get_pbkdf2_function(measurement: Measurement) -> Callable:
    if measurement.is_reactorloop:
        from reactorloop.hashing import pbkdf2_hmac

        return pbkdf2_hmac
    return functools.partial(get_thread_runner(measurement), hashlib.pbkdf2_hmac)


async def measure_pbkdf2(
    measurement: Measurement, algorithm: str, key_size: int, key_count: int
) -> Sample:
    iteration_count = measurement.scale_size(PBKDF2_ITERATIONS)
    passwords = [f"password {number}" for number in range(key_count)]
    jobs = [
        (algorithm, password.encode(), SALT, iteration_count, key_size) for password in passwords
    ]

    def write_expected_keys(path: Path) -> None:
        with concurrent.futures.ThreadPoolExecutor() as executor:
            path.write_bytes(b"".join(executor.map(lambda job: hashlib.pbkdf2_hmac(*job), jobs)))

    if measurement.implementation == "node":
        arguments = map(str, (algorithm, SALT.decode(), iteration_count, key_size, *passwords))
        sample = json.loads(
            subprocess.check_output(["node", PROGRAMS_DIRECTORY / "pbkdf2.js", *arguments])
        )
        actual_keys = bytes.fromhex(sample.pop("keys"))
    else:
        derive_key = get_pbkdf2_function(measurement)
        await asyncio.gather(
            *[derive_key(algorithm, b"warm-up", SALT, 100, key_size) for _ in jobs]
        )
        stopwatch = Stopwatch()
        actual_keys = b"".join(await asyncio.gather(*[derive_key(*job) for job in jobs]))
        sample = stopwatch.take_sample()
    expected = measurement.get_shared_file(
        f"keys-{algorithm}-{key_size}-{key_count}", write_expected_keys
    )
    check_result(actual_keys == expected.read_bytes(), "the keys equal hashlib's")
    return sample


def compute_sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


async def measure_digests(measurement: Measurement) -> Sample:
    if measurement.is_reactorloop:
        from reactorloop import hashing

        compute_digest = functools.partial(hashing.digest, "sha256")
    else:
        compute_digest = functools.partial(get_thread_runner(measurement), compute_sha256)
    generator = random.Random(0)
    messages = [generator.randbytes(4096) for _ in range(200)]
    expected = list(map(compute_sha256, messages))

    async def run_batch() -> None:
        check_result(
            await asyncio.gather(*map(compute_digest, messages)) == expected,
            "the digests equal hashlib's",
        )

    return await measurement.time_batches(run_batch, len(messages))


async def measure_echo_with_full_pool(measurement: Measurement) -> Sample:
    """Measure one echo each millisecond while PBKDF2 jobs occupy every worker of the pool."""
    derive_key, job = get_pbkdf2_function(measurement), ("sha512", b"password", SALT, 20_000, 64)
    expected, is_measuring = hashlib.pbkdf2_hmac(*job), True

    async def derive_keys_repeatedly() -> None:
        while is_measuring:
            check_result(await derive_key(*job) == expected, "the keys equal hashlib's")

    deriving_tasks = asyncio.gather(*[derive_keys_repeatedly() for _ in range(16 * os.cpu_count())])
    async with run_protocol_server() as port:
        sample = await apply_load(
            measurement, port, os.getpid(), connection_count=1, size=64, pause_seconds=0.001
        )
    is_measuring = False
    await deriving_tasks
    return {"p99": sample["p99"]}
