"""Arguments, attributes and errors of `fs.open`, compared with the built-in."""

import array
import asyncio
import copy
import errno
import gc
import io
import os
import socket

import pytest
from loop_helpers import WINDOWS, count_open_descriptors, wait_until
from pool_helpers import cancel_and_wait, create_pipe, occupy_workers, start_task

from reactorloop import Executor, fs, hashing

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("missing", {}),
        ("missing/file", {"mode": "w"}),
        ("file/file", {}),
        (".", {}),
        (".", {"mode": "w"}),
        ("", {}),
        ("nul\0", {}),
        ("n" * 300, {}),
        (None, {}),
        (-1, {}),
        (999, {}),
        ("file", {"mode": "x"}),
        ("file", {"mode": "rw"}),
        ("file", {"mode": "wbt"}),
        ("file", {"mode": ""}),
        ("file", {"mode": "wb", "encoding": "ascii"}),
        ("file", {"mode": "w", "buffering": 0}),
        ("file", {"mode": "w", "buffering": "1"}),
        ("file", {"mode": "w", "encoding": "nonesuch"}),
        ("file", {"mode": "w", "encoding": "hex"}),
        ("file", {"encoding": "nonesuch"}),
        ("missing", {"encoding": "nonesuch"}),
        ("file", {"mode": "w", "newline": "x"}),
        ("file", {"mode": "w", "closefd": False}),
        ("file", {"opener": lambda name, flags: -2}),
        ("file", {"opener": lambda name, flags: None}),
        (".", {"opener": os.open}),
    ],
)
async def test_failed_open_raises_like_the_builtin_and_changes_nothing(
    reactor, name, options, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    await fs.write_bytes("file", b"kept")
    initial_fds = count_open_descriptors()
    with pytest.raises(Exception) as actual:
        await fs.open(name, **options)
    assert (count_open_descriptors(), await fs.read_bytes("file")) == (initial_fds, b"kept")
    with pytest.raises(actual.type) as expected:
        open(name, **options)  # noqa: SIM115
    assert (expected.type, str(expected.value)) == (actual.type, str(actual.value))


@pytest.mark.parametrize("mode", ["r", "rt", "w+", "a", "br", "r+b", "w+b", "ab+", "wb", "xb+"])
async def test_attributes_match_the_builtin(reactor, mode, tmp_path):
    def get_attributes(file):
        names = ["name", "mode", "closed", "encoding", "errors", "newlines"]
        methods = [file.readable, file.writable, file.seekable, file.isatty]
        return [getattr(file, name, "absent") for name in names] + [method() for method in methods]

    def prepare_path():
        path.unlink(missing_ok=True) if "x" in mode else path.touch()
        return path

    path = tmp_path / "file"
    with open(prepare_path(), mode) as builtin_file:
        expected = get_attributes(builtin_file)
    file = await asyncio.create_task(fs.open(prepare_path(), mode))
    assert get_attributes(file) == expected
    assert not os.get_inheritable(file.fileno())
    assert repr(str(path)) in repr(file)
    with pytest.raises(TypeError, match="cannot pickle"):
        copy.copy(file)
    await file.close()
    await file.close()
    assert file.closed


@pytest.mark.parametrize("mode", ["r+", "r+b"])
async def test_calls_on_a_closed_file_raise(reactor, mode, tmp_path):
    (tmp_path / "file").write_bytes(b"one\ntwo\n")
    async with fs.open(tmp_path / "file", mode) as file:
        line = await file.readline()
    calls = [file.readline, file.tell, file.flush, file.fsync, file.__anext__, file.__aenter__]
    for call in [*calls, lambda: file.read(1), lambda: file.write(line), lambda: file.seek(0)]:
        with pytest.raises(ValueError, match="closed file"):
            await call()


async def test_invalid_arguments_raise(reactor, tmp_path):
    async with fs.open(tmp_path / "a", "w+") as text, fs.open(tmp_path / "b", "w+b") as binary:
        for error, call in [
            (TypeError, text.write(b"bytes")),
            (TypeError, binary.write("text")),
            (BufferError, binary.write(memoryview(b"abcd")[::2])),
            (TypeError, binary.readinto(b"fixed")),
            (TypeError, binary.read(1.5)),
            (ValueError, binary.read(-2)),
            (OSError, binary.pread(1, -1)),
            (OSError, binary.pread(-1, 0)),
            (io.UnsupportedOperation, text.pread(1, 0)),
        ]:
            with pytest.raises(error):
                await call
        assert await binary.write(array.array("i", [1, 2])) == 8


async def test_pread_and_pwrite_keep_the_position_beyond_4_gib(loop, tmp_path):
    offset = 5 * 2**30
    async with fs.open(tmp_path / "sparse", "w+b") as file:
        await file.write(b"abcdef")
        assert await file.pread(3, 1) == b"bcd"
        await file.seek(0)
        assert await file.read(2) == b"ab"
        assert await file.pwrite(b"XY", 2) == await file.pwrite(b"!!", offset) == 2
        assert (await file.read1(3), await file.tell()) == (b"XYe", 5)
        assert await file.pread(10, offset - 1) == b"\0!!"
        assert await file.seek(offset + 1) == offset + 1
        await file.write(b"?\n")
        assert await file.seek(-3, os.SEEK_END) == offset
        assert await file.read1() == b"!?\n"
        await file.fsync()


async def test_concurrent_calls_run_in_order(loop, tmp_path):
    chunks = [bytes([n]) * (200_000 if n % 7 == 0 else 10) for n in range(60)]
    file = await fs.open(tmp_path / "file", "w+b")
    reads = [file.read(len(chunk)) for chunk in chunks]
    results = await asyncio.gather(*map(file.write, chunks), file.seek(0), *reads, file.close())
    assert results[len(chunks) + 1 : -1] == chunks


@pytest.mark.parametrize("mode", ["r", "rb"])
@pytest.mark.parametrize("method", ["read", "readline", "readlines"])
async def test_cancelled_read_consumes_nothing(loop, method, mode, tmp_path):
    content = "first\n" + "long" * 100_000 + "\nlast"
    (tmp_path / "file").write_text(content, newline="")
    expected = content[6:] if mode == "r" else content[6:].encode()
    with Executor(1) as executor:
        async with fs.open(tmp_path / "file", mode, executor=executor) as file:
            await file.readline()
            with occupy_workers(executor):
                await cancel_and_wait(await start_task(getattr(file, method)()))
            assert await file.read() == expected

    read_end, write_end = create_pipe(tmp_path)
    async with fs.open(read_end, mode, encoding=None if "b" in mode else "utf-8") as file:
        with open(write_end, "wb", buffering=0) as writer:
            writer.write(b"par\xc3")
            task = await start_task(getattr(file, method)())
            await asyncio.sleep(0.001)
            await cancel_and_wait(task)
            assert await file.read(1) in ("p", b"p")
            writer.write(b"\xa9t")
        assert await file.read() in ("arét", "arét".encode())


async def test_cancelled_readinto_consumes_nothing(loop):
    read_end, write_end = os.pipe()
    os.write(write_end, b"half")
    async with fs.open(read_end, "rb") as file:
        task = await start_task(file.readinto(buffer := bytearray(8)))
        await wait_until(lambda: buffer.startswith(b"half"))
        await cancel_and_wait(task)
        os.write(write_end, b"more")
        os.close(write_end)
        buffer = bytearray(9)
        assert (await file.readinto(buffer), buffer) == (8, b"halfmore\0")


@needs_full_device
async def test_close_reports_a_full_device(loop):
    initial_fds = count_open_descriptors()
    file = await fs.open("/dev/full", "w")
    await file.write("buffered")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        await file.close()
    assert (file.closed, count_open_descriptors()) == (True, initial_fds)


async def test_both_fifo_ends_share_one_loop_and_worker(loop, tmp_path):
    read_end, write_end = create_pipe(tmp_path)
    lines = [f"line {number}\n" for number in range(30_000)]
    with Executor(1) as executor:
        async with fs.open(read_end, executor=executor) as reader:
            reading = await start_task(reader.readlines())
            async with fs.open(write_end, "w", executor=executor) as writer:
                await writer.writelines(lines)
                if not WINDOWS:  # On Windows the built-in reports a pipe as seekable.
                    with pytest.raises(io.UnsupportedOperation):
                        await writer.seek(0)
            assert await reading == lines


@pytest.mark.posix("descriptors for sockets")
async def test_blocking_sockets_stay_blocking(loop):
    data = os.urandom(1_000_000)
    read_end, write_end = socket.socketpair()
    with read_end, write_end:
        reader = await fs.open(read_end.fileno(), "rb", closefd=False)
        writer = await fs.open(write_end.fileno(), "wb", buffering=0, closefd=False)
        assert await asyncio.gather(reader.read(len(data)), writer.write(data)) == [data, len(data)]
        await writer.write(b"some")
        assert await reader.read1(100) == b"some"
        await asyncio.gather(reader.close(), writer.close())
        assert os.get_blocking(read_end.fileno())


async def test_descriptor_offset_matches_the_builtin(loop, tmp_path):
    with open(tmp_path / "file", "w+b", buffering=0) as raw:
        raw.write(b"one\ntwo\nthree")
        raw.seek(4)
        async with fs.open(raw.fileno(), "rb", 6, closefd=False) as file:
            assert await file.readline() == b"two\n"
        offset = raw.tell()
        raw.seek(4)
        with open(raw.fileno(), "rb", 6, closefd=False) as expected:
            expected.readline()
        assert offset == raw.tell()


@pytest.mark.posix("FIFOs")
async def test_child_process_can_read_a_fifo(loop, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    async with fs.open(tmp_path / "fifo", "rb") as reader:
        async with fs.open(tmp_path / "fifo", "wb") as writer:
            assert os.get_blocking(reader.fileno()) and os.get_blocking(writer.fileno())
            child = await asyncio.create_subprocess_exec("cat", stdin=reader, stdout=-1)
            await writer.write(b"data")
        assert await child.communicate() == (b"data", None)


async def test_interrupted_read_consumes_nothing(reactor, tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    (tmp_path / "file").write_text("x" * 20_000)
    async with fs.open(tmp_path / "file") as file:
        await file.read(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(fs._binary.BinaryLayer, "read1", raise_interrupt)
            await file.readline()
        assert (await file.tell(), len(await file.read())) == (1, 19_999)


@pytest.mark.parametrize("buffering", [0, -1])
async def test_readall_and_readinto1(reactor, buffering, tmp_path):
    (tmp_path / "file").write_bytes(b"ab" + bytes(300_000))
    async with fs.open(tmp_path / "file", "rb", buffering) as file:
        assert (await file.readinto1(start_task := bytearray(2)), start_task) == (2, b"ab")
        assert (await file.readall(), await file.readall()) == (bytes(300_000), b"")


@pytest.mark.posix("pseudo-terminals")
async def test_terminal_is_line_buffered(reactor):
    master, slave = os.openpty()
    async with fs.open(master, "rb", buffering=0) as screen, fs.open(slave, "w") as terminal:
        assert terminal.isatty()
        await terminal.write("shown\n")
        assert await screen.readline() == b"shown\r\n"


@pytest.mark.posix("/dev")
async def test_devices_and_procfs_files(reactor):
    async with fs.open("/dev/zero", "rb") as zeros, fs.open("/dev/null", "r+") as null:
        assert await zeros.read(300_000) == bytes(300_000)
        assert (await null.write("x"), await null.seek(0), await null.read()) == (1, 0, "")
    if os.path.exists("/proc/self/limits"):
        async with fs.open("/proc/self/limits") as actual:
            with open(actual.name) as expected:
                assert [line async for line in actual] == expected.readlines()


async def test_line_iteration_is_buffered_and_yields(reactor, tmp_path):
    (tmp_path / "file").write_bytes(b"line\n" * 50_000)
    iteration_count = 0

    async def count_iterations():
        nonlocal iteration_count
        while True:
            iteration_count += 1
            await asyncio.sleep(0)

    with Executor(1) as executor:
        async with fs.open(tmp_path / "file", executor=executor) as file:
            assert len([line async for line in file]) == 50_000
    assert executor.statistics().completed < 40  # one job per 8 KiB
    counter = asyncio.create_task(count_iterations())
    async with fs.open(tmp_path / "file") as file:
        assert len([line async for line in file]) == 50_000
    assert iteration_count > 25
    await cancel_and_wait(counter)


async def test_file_and_hasher_keep_their_executor_alive(reactor, tmp_path):
    async with fs.open(tmp_path / "file", "w", executor=Executor(1)) as file:
        hasher = hashing.Hasher("md5", executor=Executor(1))
        gc.collect()
        await asyncio.gather(file.write("text"), hasher.update(b""))
    assert (tmp_path / "file").read_text() == "text"
