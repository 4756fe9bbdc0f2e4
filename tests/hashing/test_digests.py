"""Digests, HMACs, scrypt and `Hasher`. `hashlib` and `hmac` are the oracles."""

import array
import asyncio
import concurrent.futures
import hashlib
import hmac
import io
import mmap
import random
import re

import pytest
from loop_helpers import WINDOWS, wait_until
from pool_helpers import cancel_and_wait, occupy_workers, start_task

from reactorloop import Executor, _core, fs, hashing

NAMES = [*sorted(hashlib.algorithms_guaranteed), "SHA256", "SHA-512", "sha3-256", "sha512_256"]
DATA = random.Random(0).randbytes(600_000)


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize("name", NAMES)
async def test_every_function_matches_hashlib(reactor, name, tmp_path):
    length = 77 if name.startswith("shake") else None
    for size in 0, 1, 2048, 2049, 256 * 1024, len(DATA):
        data = DATA[:size]
        expected = hashlib.new(name, data).digest(*filter(None, [length]))
        (tmp_path / str(size)).write_bytes(data)
        hasher = hashing.Hasher(name)
        await asyncio.gather(*map(hasher.update, [data[:9000], data[9000:9010], data[9010:]]))
        assert await hashing.digest(name, data, length=length) == expected
        assert await hashing.file_digest(tmp_path / str(size), name, length=length) == expected
        assert await hasher.hexdigest(length) == expected.hex()
        if length is None:
            key = data[:200]
            assert await hashing.hmac_digest(key, data, name) == hmac.digest(key, data, name)
    if length is None:
        job = (name, b"password", b"salt", 5, 100)
        assert await hashing.pbkdf2_hmac(*job) == hashlib.pbkdf2_hmac(*job)


@pytest.mark.usefixtures("libcrypto")
def test_every_guaranteed_algorithm_is_native():
    assert all(hashing._get_algorithm(name).native for name in hashlib.algorithms_guaranteed)
    assert _core.fetch_algorithm("unknown") is None


@pytest.mark.usefixtures("provider")
async def test_results_match_rfc_vectors(loop):
    # These vectors are cases 2 and 6 of RFC 4231.
    mac = await hashing.hmac_digest(b"Jefe", b"what do ya want for nothing?", "sha256")
    assert mac.hex() == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
    message = b"Test Using Larger Than Block-Size Key - Hash Key First"
    mac = await hashing.hmac_digest(b"\xaa" * 131, message, hashlib.sha256)
    assert mac.hex() == "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54"
    # This vector is from section 12 of RFC 7914.
    key = await hashing.scrypt(b"password", salt=b"NaCl", n=1024, r=8, p=16)
    assert key.hex() == (
        "fdbabe1c9d3472007856e7190d01e9fe7c6ad7cbc8237830e77376634b373162"
        "2eaf30d92e22a3886ff109279d9830dac727afb94a83ee6d8360cbdfa2cc0640"
    )


async def test_scrypt_enforces_maxmem(reactor):
    options = {"salt": b"", "n": 1024, "r": 8, "p": 1}
    with pytest.raises(ValueError, match="memory"):
        await hashing.scrypt(b"", **options, maxmem=1024 * 1024)
    key = await hashing.scrypt(b"", **options, maxmem=2 * 1024 * 1024, dklen=5)
    assert key == hashlib.scrypt(b"", **options, dklen=5)


@pytest.mark.usefixtures("provider")
async def test_any_contiguous_buffer_and_constructor_is_accepted(loop):
    def create_personalized_hash(data=b""):
        return hashlib.blake2s(data, person=b"me")

    with mmap.mmap(-1, 10_000) as mapped:
        for data in bytearray(DATA), array.array("d", range(9)), memoryview(DATA)[5:], mapped:
            assert await hashing.digest("sha1", data) == hashlib.sha1(data).digest()
    assert await hashing.hmac_digest(b"k", b"m", create_personalized_hash) == hmac.digest(
        b"k", b"m", create_personalized_hash
    )
    assert await hashing.digest("shake_128", b"", length=0) == b""


@pytest.mark.parametrize(
    "arguments",
    [("unknown", b""), (5, b""), ("md5", "text"), ("md5", 5), ("md5", memoryview(b"abcd")[::2])],
)
@pytest.mark.usefixtures("provider")
async def test_errors_match_hashlib(reactor, arguments):
    name, data = arguments
    errors = (TypeError, ValueError, BufferError)
    with pytest.raises(errors) as expected:
        hashlib.new(name, data)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        await hashing.digest(name, data)
    with pytest.raises(expected.type):
        await hashing.Hasher(name).update(data)
    with pytest.raises((*errors, AttributeError)) as expected:
        hmac.digest(b"", data, name)
    with pytest.raises(expected.type):
        await hashing.hmac_digest(b"", data, name)


@pytest.mark.usefixtures("provider")
async def test_invalid_length_executor_or_file_raises(reactor, tmp_path):
    for name, length, error in [
        ("shake_128", None, TypeError),
        ("md5", 16, TypeError),
        ("shake_128", -1, ValueError),
        ("shake_128", 2**29, ValueError),
    ]:
        with pytest.raises(error, match="length"):
            await hashing.digest(name, b"", length=length)
    with pytest.raises(TypeError, match=r"reactorloop\.Executor"):
        await hashing.digest("md5", b"", executor=concurrent.futures.ThreadPoolExecutor())
    directory_error = PermissionError if WINDOWS else IsADirectoryError
    for path, error in (tmp_path / "missing", FileNotFoundError), (tmp_path, directory_error):
        with pytest.raises(error) as caught:
            await hashing.file_digest(path, "md5")
        assert caught.value.filename == str(path)
    with pytest.raises(TypeError):
        await hashing.file_digest(3, "md5")


@pytest.mark.usefixtures("libcrypto")
@pytest.mark.posix("sparse files by default")
async def test_cancelling_stops_a_long_digest(loop, tmp_path):
    with Executor(1) as executor, mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE, mmap.PROT_READ) as zeros:
        with open(tmp_path / "sparse", "wb") as file:
            file.truncate(2**36)
        for call in (
            hashing.digest("sha3_512", zeros, executor=executor),
            hashing.file_digest(file.name, "md5", executor=executor),
        ):
            task = await start_task(call)
            await wait_until(lambda: executor.statistics().busy)
            await cancel_and_wait(task)
            await wait_until(lambda: not executor.statistics().busy)
        await executor.run(int)
    assert executor.statistics().completed == 1


async def test_update_cancelled_before_it_starts_hashes_nothing(loop):
    with Executor(1) as executor:
        hasher = hashing.Hasher("sha256", executor=executor)
        with occupy_workers(executor):
            queued, waiting = (
                await start_task(hasher.update(b"a")),
                await start_task(hasher.update(b"b")),
            )
            await cancel_and_wait(waiting)
            await cancel_and_wait(queued)
            last = await start_task(hasher.update(b"c"))
        await last
        assert await hasher.digest() == hashlib.sha256(b"c").digest()


@pytest.mark.parametrize("size", [3, 600_000])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("md5", {"usedforsecurity": False}),
        ("sha256", {"usedforsecurity": True}),
        ("blake2b", {"digest_size": 20, "key": b"key", "salt": b"salt", "person": b"me"}),
        ("blake2s", {"fanout": 2, "depth": 2, "last_node": True, "usedforsecurity": False}),
    ],
)
async def test_hashlib_options_are_accepted(reactor, name, options, size, tmp_path):
    (tmp_path / "file").write_bytes(data := b"x" * size)
    hasher = hashing.Hasher(name, **options)
    await hasher.update(data)
    assert [
        await hasher.digest(),
        await hashing.digest(name, data, **options),
        await hashing.file_digest(tmp_path / "file", name, **options),
    ] == [hashlib.new(name, data, **options).digest()] * 3


@pytest.mark.parametrize(
    ("name", "options"), [("blake2s", {"digest_size": 33}), ("blake2b", {"unknown": 1})]
)
async def test_invalid_options_raise_as_in_hashlib(reactor, name, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        hashlib.new(name, **options)
    with pytest.raises(expected.type) as actual:
        await hashing.digest(name, b"", **options)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("name", ["sha256", hashlib.sha1, lambda: hmac.new(b"key", None, "md5")])
async def test_open_file_is_digested_from_its_position(loop, name, tmp_path):
    (path := tmp_path / "file").write_bytes(data := bytes(range(256)) * 3000)
    expected = hashlib.file_digest(io.BytesIO(data[5:]), name).digest()
    assert await hashing.file_digest(io.BytesIO(data[5:]), name) == expected
    with open(path, "rb") as builtin_file:
        builtin_file.read(5)
        assert (await hashing.file_digest(builtin_file, name), builtin_file.tell()) == (
            expected,
            len(data),
        )
    async with fs.open(path, "rb") as async_file:
        await async_file.read(5)
        assert (await hashing.file_digest(async_file, name), await async_file.tell()) == (
            expected,
            len(data),
        )


async def test_text_or_write_only_file_is_rejected(reactor, tmp_path):
    for mode in "wb", "r":
        async with fs.open(tmp_path / "file", mode) as async_file:
            with open(async_file.name, mode) as builtin_file:
                for file in async_file, builtin_file:
                    with pytest.raises(ValueError):
                        await hashing.file_digest(file, "md5")
    with pytest.raises(TypeError, match="a path or an open file"):
        await hashing.file_digest(None, "md5")


@pytest.mark.usefixtures("provider")
async def test_consecutive_inline_digests_yield_to_other_tasks(loop):
    for call in lambda: hashing.digest("md5", b""), lambda: hashing.hmac_digest(b"", b"", "md5"):
        other_task = asyncio.create_task(asyncio.sleep(0))
        for _ in range(100):
            await call()
        assert other_task.done()


@pytest.mark.parametrize("size", [1, 4096])
def test_hasher_shared_by_several_loops_counts_every_accepted_update(new_loop, size):
    hasher = hashing.Hasher("sha256")

    async def count_accepted_updates():
        accepted_count = 0
        for _ in range(300):
            try:
                await hasher.update(bytes(size))
            except RuntimeError as error:
                assert "another event loop" in str(error)
            else:
                accepted_count += 1
        return accepted_count

    def run_loop(_):
        return asyncio.run(asyncio.wait_for(count_accepted_updates(), 20), loop_factory=new_loop)

    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        total_count = sum(executor.map(run_loop, range(4)))
    assert asyncio.run(hasher.digest()) == hashlib.sha256(bytes(size * total_count)).digest()
