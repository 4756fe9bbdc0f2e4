"""Reading and writing whole files."""

import asyncio
import codecs
import errno
import os
import random
import sys
from pathlib import Path

import pytest
from loop_helpers import WINDOWS, WINE, count_open_descriptors
from pool_helpers import cancel_and_wait, run_program, start_task

from reactorloop import Executor, _core, fs
from reactorloop._pool import defaults

DATA = random.Random(0).randbytes(5_000_000)
UNUSUAL_NAMES = ["plain", "sp ace" if WINDOWS else "sp ace\n", "é日本", "-"]
if sys.platform == "linux" or (WINDOWS and not WINE):
    UNUSUAL_NAMES.append("\udcff\udcfe")  # not UTF-8


@pytest.mark.parametrize("atomic", [False, True])
async def test_bytes_round_trip_for_any_size_and_name(loop, atomic, tmp_path):
    initial_fds = count_open_descriptors()
    sizes = [0, 1, 256 * 1024, 256 * 1024 + 1, len(DATA)]
    with Executor(1) as executor:
        for size, name in zip(sizes, UNUSUAL_NAMES * 2, strict=False):
            path, data = tmp_path / name, DATA[:size]
            assert await fs.write_bytes(path, memoryview(data), atomic=atomic) == size
            assert path.read_bytes() == await fs.read_bytes(bytes(path)) == data
            assert await fs.read_bytes(path, executor=executor) == data
    assert sorted(os.listdir(tmp_path)) == sorted(UNUSUAL_NAMES)
    assert count_open_descriptors() == initial_fds


async def test_uncached_file_is_read(reactor, tmp_path):
    with open(tmp_path / "file", "wb", buffering=0) as file:
        file.write(DATA[:100_000])
        os.fsync(file)
        for cached_bytes in 0, 0, 4096:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), cached_bytes, 0, os.POSIX_FADV_DONTNEED)
            assert await fs.read_bytes(file.name) == DATA[:100_000]


@pytest.mark.parametrize("newline", [None, "", "\r\n"])
@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16", "cp1252"])
async def test_text_matches_open(reactor, encoding, newline, tmp_path):
    text, actual, expected = "café\r\nb\rc\n€", tmp_path / "actual", tmp_path / "expected"
    options = {"encoding": encoding, "newline": newline}
    assert await fs.write_text(actual, text, **options) == expected.write_text(text, **options)
    assert actual.read_bytes() == expected.read_bytes()
    with open(expected, **options) as file:
        assert await fs.read_text(actual, **options) == file.read()


async def test_encoding_is_not_guessed_and_bad_data_changes_nothing(reactor, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(codecs.BOM_UTF8 + b"\xff")
    assert await fs.read_text(path, "utf-8", "replace") == "\ufeff\ufffd"
    for error, call in [
        (UnicodeDecodeError, fs.read_text(path, "utf-8")),
        (UnicodeEncodeError, fs.write_text(path, "é", "ascii")),
        (LookupError, fs.write_text(path, "", "nonesuch")),
        (TypeError, fs.write_text(path, b"")),
        (TypeError, fs.write_bytes(path, "")),
        (TypeError, fs.write_bytes(path, "", atomic=True)),
    ]:
        with pytest.raises(error):
            await call
    assert path.read_bytes() == codecs.BOM_UTF8 + b"\xff"


@pytest.mark.parametrize("name", ["missing/file", "file/file", ".", "", "loop", "nul\0", "n" * 300])
async def test_errors_match_open(reactor, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await fs.write_bytes("file", b"")
    os.mkdir("loop") if WINDOWS else os.symlink("loop", "loop")
    for mode, call in [
        ("rb", fs.read_bytes(name)),
        ("wb", fs.write_bytes(name, b"")),
        ("wb", fs.write_bytes(name, b"", atomic=True)),
    ]:
        with pytest.raises((OSError, ValueError)) as expected:
            open(name, mode)  # noqa: SIM115
        with pytest.raises(expected.type) as actual:
            await call
        if getattr(actual.value, "winerror", None):  # Only the rename rejects this name.
            assert (actual.value.errno, actual.value.filename) == (expected.value.errno, name)
        else:
            assert expected.type is ValueError or str(actual.value) == str(expected.value)
    assert sorted(os.listdir()) == ["file", "loop"]


@pytest.mark.posix("FIFOs")
async def test_waiting_on_a_fifo_occupies_no_worker(loop, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with Executor(1) as executor:
        calls = [
            lambda: fs.read_bytes(fifo, executor=executor),
            lambda: fs.write_bytes(fifo, DATA, executor=executor),
        ]
        for first, second in calls, calls[::-1]:
            task = await start_task(first())
            assert await fs.listdir(tmp_path, executor=executor) == ["fifo"]
            await cancel_and_wait(task)
            task = await start_task(first())
            assert set(await asyncio.gather(task, second())) == {DATA, len(DATA)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs procfs and sysfs")
async def test_procfs_files_and_failing_devices(reactor):
    for name in "/proc/self/limits", "/sys/devices/system/cpu/online", "/dev/null":
        for _ in range(2):
            assert await fs.read_bytes(name) == Path(name).read_bytes()
    for code, call in [
        (errno.ENOSPC, fs.write_bytes("/dev/full", b"x")),
        (errno.EIO, fs.read_bytes("/proc/self/mem")),
    ]:
        with pytest.raises(OSError, match=os.strerror(code)) as caught:
            await call
        assert caught.value.filename is None


@pytest.mark.posix("limit on a file's size")
def test_short_write_raises_and_atomic_write_keeps_the_old_file(tmp_path):
    source = """
        import os, resource, sys, reactorloop
        from reactorloop import fs
        os.chdir(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        async def main():
            for name in "plain", "atomic":
                await fs.write_bytes(name, b"old")
                try:
                    await fs.write_bytes(name, bytes(2000), atomic=name == "atomic")
                except OSError as error:
                    print(error.errno)

        reactorloop.run(main())
    """
    assert run_program(source, tmp_path).split() == [str(errno.EFBIG)] * 2
    assert sorted(os.listdir(tmp_path)) == ["atomic", "plain"]
    assert (tmp_path / "atomic").read_bytes() == b"old"


async def test_cached_reads_use_no_worker_and_yield(reactor, tmp_path):
    await fs.write_bytes(path := tmp_path / "file", b"cached")
    pool = defaults.get_shared_pool("files")
    if not isinstance(probe := _core.read_file(pool, path, True), bytes):
        await probe
        pytest.skip("this file system has no fast path")
    completed = pool.get_counts()[4]
    for call in fs.read_bytes, fs.stat:
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(100):
            assert await call(path)
        assert other.done()
    async with fs.open(path) as file:
        assert await file.read() == "cached"
    assert pool.get_counts()[4] == completed


@pytest.mark.skipif(
    "san." in os.environ.get("LD_PRELOAD", ""), reason="sanitizers need the address space"
)
@pytest.mark.posix("limit on address space")
@pytest.mark.not_macos("enforced RLIMIT_AS")
def test_file_too_large_for_memory_raises_memory_error(tmp_path):
    source = """
        import resource, sys, reactorloop
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        try:
            reactorloop.run(reactorloop.fs.read_bytes(sys.argv[1]))
        except MemoryError:
            print("refused")
    """
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**37)
    assert run_program(source, file.name) == "refused"
