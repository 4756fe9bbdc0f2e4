"""The PBKDF2 job, on every kernel. `hashlib` is the oracle."""

import asyncio
import hashlib
import hmac
import mmap
import random

import pytest
from loop_helpers import wait_until
from pool_helpers import MAX_PBKDF2_ITERATIONS, cancel_and_wait, start_task

from reactorloop import Executor, _core, hashing

KERNELS = _core.get_kernel_widths()
METHODS = [None, *KERNELS, "serial", "hmac"]
SHA2_KERNELS = [name for name, sha512_width in KERNELS.items() if sha512_width]
requires_kernel = pytest.mark.skipif(not SHA2_KERNELS, reason="this processor has no vector kernel")


async def derive_key(executor, method, name, password, salt, rounds, size=None):
    algorithm = _core.fetch_algorithm(name)
    return await _core.pbkdf2_hmac(executor._pool, algorithm, password, salt, rounds, size, method)


def get_job_counts(executor):
    statistics = executor.statistics()
    return statistics.busy, statistics.queued


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        # RFC 6070
        (("sha1", b"password", b"salt", 1, 20), "0c60c80f961f0e71f3a9b524af6012062fe037a6"),
        (("sha1", b"password", b"salt", 4096, 20), "4b007901b765489abead49d926f721d065a429c1"),
        (("sha1", b"pass\0word", b"sa\0lt", 4096, 16), "56fa6aa75548099dcc37d7f03425e0c3"),
        # RFC 7914, section 11
        (
            ("sha256", b"passwd", b"salt", 1, 64),
            "55ac046e56e3089fec1691c22544b605f94185216dde0465e68b9d57c20dacbc"
            "49ca9cccf179b645991664b39d77ef317c71b845b1e30bd509112041d3a19783",
        ),
        (
            ("sha256", b"Password", b"NaCl", 80000, 64),
            "4ddcd8f60b98be21830cee5ef22701f9641a4418d04c0414aeff08876b34ab56"
            "a1d425a1225833549adb841b51c9b3176a272bdebba1d078478f62b397f33c8d",
        ),
    ],
)
@pytest.mark.usefixtures("libcrypto")
async def test_keys_match_rfc_vectors(reactor, arguments, key):
    with Executor(2) as executor:
        keys = await asyncio.gather(
            *[derive_key(executor, method, *arguments) for method in METHODS]
        )
    assert [derived.hex() for derived in keys] == [key] * len(METHODS)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("libcrypto")
async def test_mixed_concurrent_jobs_match_hashlib(loop, method):
    generator = random.Random(str(method))
    jobs = [
        (
            generator.choice(["sha256", "sha512", "sha256", "sha512", "sha1"]),
            generator.randbytes(generator.choice([0, 1, 63, 64, 65, 127, 128, 129, 300])),
            generator.randbytes(generator.choice([0, 8, 51, 52, 107, 108, 200])),
            generator.choice([1, 2, 3, 40, 512, 513, 514, 1100]),
            generator.choice([None, None, 1, 31, 33, 64, 65, 200, 512, 513, 1100]),
        )
        for _ in range(80)
    ]
    with Executor(2) as executor:
        keys = await asyncio.gather(*[derive_key(executor, method, *job) for job in jobs])
    assert keys == [hashlib.pbkdf2_hmac(*job) for job in jobs]
    assert executor.statistics().completed == len(jobs)


@requires_kernel
@pytest.mark.usefixtures("libcrypto")
async def test_short_job_shares_lanes_with_a_long_job_and_finishes_first(loop):
    kernel = SHA2_KERNELS[0]
    with Executor(1) as executor:
        long_task = await start_task(
            derive_key(executor, kernel, "sha512", b"a", b"b", MAX_PBKDF2_ITERATIONS)
        )
        for password in b"first", b"second":
            key = await derive_key(executor, kernel, "sha512", password, b"b", 700)
            assert key == hashlib.pbkdf2_hmac("sha512", password, b"b", 700)
        concurrent_task = await start_task(
            derive_key(executor, kernel, "sha512", b"c", b"b", 20_000)
        )
        await cancel_and_wait(long_task)
        assert await concurrent_task == hashlib.pbkdf2_hmac("sha512", b"c", b"b", 20_000)


@requires_kernel
@pytest.mark.usefixtures("libcrypto")
async def test_lane_sharing_does_not_starve_other_jobs(reactor):
    kernel = SHA2_KERNELS[0]

    async def derive_keys_forever(rounds):
        while True:
            await derive_key(executor, kernel, "sha256", b"a", b"b", rounds)

    with Executor(1) as executor:
        load = await start_task(
            asyncio.gather(*[derive_keys_forever(600 + 97 * n) for n in range(40)])
        )
        for _ in range(3):
            assert await asyncio.wait_for(executor.run(int, 1), 20) == 1
        await cancel_and_wait(load)


@pytest.mark.parametrize(("workers", "busy_counts"), [(4, [4, 1]), (2, [2, 2, 1])])
@pytest.mark.usefixtures("libcrypto")
async def test_job_that_fills_the_lanes_does_not_share_its_worker(reactor, workers, busy_counts):
    with Executor(workers) as executor:
        job = ("sha512", b"a", b"b", MAX_PBKDF2_ITERATIONS, 512)
        tasks = [await start_task(hashing.pbkdf2_hmac(*job, executor=executor)) for _ in range(5)]
        for busy_count in busy_counts:
            expected = (busy_count, len(tasks) - busy_count)
            await wait_until(lambda expected=expected: get_job_counts(executor) == expected)
            await asyncio.sleep(0.005)  # This is long enough for many batches of rounds.
            assert executor.statistics().queued == len(tasks) - busy_count
            for _ in range(busy_count):
                await cancel_and_wait(tasks.pop(0))


@pytest.mark.parametrize("name", ["sha1", "sha256", "sha512"])
@pytest.mark.usefixtures("libcrypto")
async def test_cancelling_stops_the_job_and_then_frees_its_buffers(loop, name):
    password = bytearray(b"secret")
    with Executor(1) as executor:
        task = await start_task(
            hashing.pbkdf2_hmac(name, password, b"", MAX_PBKDF2_ITERATIONS, executor=executor)
        )
        await wait_until(lambda: executor.statistics().busy)
        with pytest.raises(BufferError):
            password.clear()
        await cancel_and_wait(task)
        await executor.run(int)
    password.clear()
    assert executor.statistics().completed == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("unknown", b"", b"", 1),
        (b"sha256", b"", b"", 1),
        (None, b"", b"", 1),
        ("sha256", "text", b"", 1),
        ("sha256", b"", None, 1),
        ("sha256", memoryview(b"abcd")[::2], b"", 1),
        ("sha256", b"", b"", 0),
        ("sha256", b"", b"", -1),
        ("sha256", b"", b"", 1.0),
        ("sha256", b"", b"", 2**31),
        ("sha256", b"", b"", 2**70),
        ("sha256", b"", b"", 1, 0),
        ("sha256", b"", b"", 1, -1),
        ("sha256", b"", b"", 1, "1"),
        ("sha256", b"", b"", 1, 2**31),
        ("sha256", b"", b"", 1, 2**70),
    ],
)
@pytest.mark.usefixtures("provider")
async def test_errors_match_hashlib(reactor, arguments):
    with pytest.raises((TypeError, ValueError, OverflowError, BufferError)) as expected:
        hashlib.pbkdf2_hmac(*arguments)
    with pytest.raises(expected.type):
        await hashing.pbkdf2_hmac(*arguments)


async def test_oversized_password_is_rejected_without_being_read(reactor):
    with (
        mmap.mmap(-1, 2**31) as oversized_buffer,
        pytest.raises(OverflowError, match="password is too long"),
    ):
        await hashing.pbkdf2_hmac("sha256", oversized_buffer, b"", 1)


async def test_oversized_hmac_key_falls_back_to_the_hmac_module(reactor, monkeypatch):
    monkeypatch.setattr(hmac, "digest", lambda key, *_: len(key))  # Avoid hashing 2 GiB.
    with mmap.mmap(-1, 2**31) as oversized_buffer:
        assert await hashing.hmac_digest(oversized_buffer, b"", "sha256") == 2**31


@pytest.mark.usefixtures("libcrypto")
async def test_unknown_kernel_is_rejected(reactor):
    with pytest.raises(ValueError, match="got 'unknown'"):
        await derive_key(Executor(1), "unknown", "sha256", b"", b"", 1)
