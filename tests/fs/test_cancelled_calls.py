"""When a cancelled call returns, it has taken effect or never will."""

import asyncio
import codecs
import contextlib
import errno
import gc
import hashlib
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import anyio
import pytest
from loop_helpers import WINDOWS, count_open_descriptors, run_iterations, wait_until
from pool_helpers import cancel_and_wait, create_pipe, occupy_workers, start_task

from reactorloop import Executor, _core, fs, hashing
from reactorloop.fs._system import system

LARGE = bytes(300_000)  # larger than any buffer


@pytest.fixture
def executor():
    with Executor(1) as executor:
        yield executor


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_file(name):
    with open(name, "rb") as file:
        return file.read()


async def cancel_during(call, owner, name, uncancel=False):
    """Return the finished task of `call`, cancelled repeatedly while a worker ran `owner.name`."""
    original, entered, release = getattr(owner, name), threading.Event(), threading.Event()

    def call_when_released(*args, **options):
        entered.set()
        release.wait()
        return original(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call_when_released)
        try:
            task = asyncio.ensure_future(call())
            await wait_until(entered.is_set)
            for _ in range(3):
                task.cancel()
                await run_iterations()
                if uncancel:
                    task.uncancel()
            assert not task.done()
        finally:
            release.set()
        await asyncio.wait([task])
    return task


CHANGES = {
    "write": lambda file: file.write(LARGE if "b" in file.mode else LARGE.decode()),
    "writelines": lambda file: file.writelines([b"x" if "b" in file.mode else "x"] * 100),
    "truncate": lambda file: file.truncate(1),
    "seek": lambda file: file.seek(0, os.SEEK_END),
    "pwrite": lambda file: file.pwrite(b"x", 4),
}


@pytest.mark.parametrize(
    ("name", "mode"), [(name, "r+b") for name in CHANGES] + [(name, "r+") for name in CHANGES][:-1]
)
async def test_queued_file_change_is_dequeued(loop, name, mode, executor):
    await fs.write_bytes("file", b"12345")
    async with fs.open("file", mode, executor=executor) as file:
        with occupy_workers(executor):
            queued, waiting = (
                await start_task(CHANGES[name](file)),
                await start_task(CHANGES[name](file)),
            )
            await cancel_and_wait(waiting)
            await cancel_and_wait(queued)
        await file.write(b"ab" if "b" in mode else "ab")
    assert read_file("file") == b"ab345"


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: fs.write_bytes("file", b"new", **options),
        lambda **options: fs.write_text("file", "new", atomic=True, **options),
        lambda **options: fs.open("file", "w", **options),
        lambda **options: fs.remove("file", **options),
        lambda **options: fs.move("file", "other", **options),
        lambda **options: fs.TemporaryDirectory(dir=".", **options).__aenter__(),
    ],
)
async def test_queued_path_call_is_dequeued(loop, call, executor):
    await fs.write_bytes("file", b"old")
    with occupy_workers(executor):
        await cancel_and_wait(await start_task(call(executor=executor)))
    await executor.run(int)
    assert (os.listdir(), read_file("file")) == (["file"], b"old")


@pytest.mark.parametrize(
    ("owner", "name", "args", "expected"),
    [
        (os, "rename", ["a", "b"], ["b"]),
        (os, "remove", ["a"], []),
        (os, "link", ["a", "b"], ["a", "b"]),
        (os, "makedirs", ["b"], ["a", "b"]),
        (shutil, "copy2", ["a", "b"], ["a", "b"]),
        (shutil, "move", ["a", "b"], ["b"]),
    ],
)
async def test_running_path_call_is_awaited(loop, owner, name, args, expected):
    await fs.write_bytes("a", b"")
    task = await cancel_during(lambda: getattr(fs, name)(*args), owner, name)
    assert (task.cancelled(), sorted(os.listdir())) == (True, expected)


async def test_error_of_a_running_change_is_raised(loop):
    task = await cancel_during(lambda: fs.rmdir("missing"), os, "rmdir")
    assert isinstance(task.exception(), FileNotFoundError)
    async with fs.open("file", "wb") as file:
        task = await cancel_during(lambda: file.pwrite(b"x", -1), system, "pwrite")
        assert task.exception().errno == errno.EINVAL


async def test_running_write_bytes_completes(loop, executor):
    data = LARGE * 100
    task = await start_task(fs.write_bytes("file", data, executor=executor))
    while not os.path.exists("file"):
        pass  # Yielding to the loop could let the task finish.
    if task.cancel():
        await asyncio.wait([task])
    assert os.path.getsize("file") == len(data)


@pytest.mark.parametrize("uncancel", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("step", "expected"), [("fsync", b"old"), ("replace", b"new")])
@pytest.mark.not_macos("os.fsync() step, since it uses F_FULLFSYNC", step="fsync")
async def test_atomic_write_raises_only_before_the_rename(loop, uncancel, streamed, step, expected):
    async def replace_file():
        if not streamed:
            return await fs.write_bytes("file", b"new", atomic=True)
        async with fs.open("file", "wb", atomic=True) as file:
            await file.write(b"new")

    await fs.write_bytes("file", b"old")
    task = await cancel_during(replace_file, os, step, uncancel)
    assert (os.listdir(), read_file("file")) == (["file"], expected)
    assert task.cancelled() == (expected == b"old")


async def test_running_text_seek_completes(loop, executor):
    await fs.write_text("file", "上日本語 " * 5000, "utf-7")
    async with fs.open("file", encoding="utf-7", executor=executor) as file:
        await file.read(6)
        position = await file.tell()
        await file.read()
        task = await cancel_during(lambda: file.seek(position), codecs, "lookup")
        assert (task.cancelled(), await file.read(3)) == (True, "日本語")


async def test_cancelled_close_waits_for_earlier_calls(loop, executor):
    initial_fds = count_open_descriptors()
    file = await fs.open("file", "wb", executor=executor)
    with occupy_workers(executor):
        writing, last = await start_task(file.write(LARGE)), await start_task(file.write(b"last"))
        closing = await start_task(file.close())
        closing.cancel()
        await run_iterations()
        assert not (closing.done() or file.closed)
    await cancel_and_wait(closing)
    assert (file.closed, read_file("file"), count_open_descriptors()) == (
        True,
        LARGE + b"last",
        initial_fds,
    )
    assert (await writing, await last) == (len(LARGE), 4)


async def test_cancel_scope_flushes_and_reports_a_full_disk(loop):
    async def write_and_be_cancelled(name):
        with anyio.CancelScope() as scope:
            async with fs.open(name, "w") as file:
                await file.write("kept")
                scope.cancel()
                await anyio.sleep_forever()
        return file.closed, scope.cancelled_caught

    assert (await write_and_be_cancelled("file"), read_file("file")) == ((True, True), b"kept")
    if os.path.exists("/dev/full"):
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            await write_and_be_cancelled("/dev/full")


@pytest.mark.not_wine("non-blocking write to a pipe")
async def test_write_to_a_full_pipe_is_cancelled_whole(loop):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    filler = b"f" * os.write(write_end, b"f" * 2**20)
    async with fs.open(read_end, "rb") as reader:
        async with fs.open(write_end, "wb") as writer:
            await cancel_and_wait(await start_task(writer.write(LARGE)))
            reading = await start_task(reader.read())
            await writer.write(b"last")
        assert await reading == filler + b"last"


@pytest.mark.posix("FIFOs")
async def test_cancelled_open_leaks_no_descriptor(loop, executor):
    os.mkfifo("fifo")
    initial_fds = count_open_descriptors()
    task = await cancel_during(lambda: fs.open("file", "w"), _core, "open_nonblocking")
    assert (task.cancelled(), count_open_descriptors()) == (True, initial_fds)
    task = await start_task(fs.open("fifo", "w", executor=executor))
    await wait_until(lambda: executor.statistics().completed)
    await cancel_and_wait(task)
    assert count_open_descriptors() == initial_fds


async def test_cancelling_waiters_takes_linear_time(reactor, executor):
    async def count_cancel_steps(call, call_count):
        steps = 0

        def count_step(*_):
            nonlocal steps
            steps += 1
            return count_step

        with occupy_workers(executor):
            tasks = [asyncio.ensure_future(call(LARGE)) for _ in range(call_count)]
            await run_iterations()
            with contextlib.ExitStack() as stack:
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(count_step)
                for task in reversed(tasks):
                    task.cancel()
                await asyncio.wait(tasks)
        return steps

    hasher = hashing.Hasher("md5", executor=executor)
    async with fs.open("file", "wb", executor=executor) as file:
        for call in file.write, hasher.update:
            assert await count_cancel_steps(call, 2000) < 11 * await count_cancel_steps(call, 200)
    assert (read_file("file"), await hasher.digest()) == (b"", hashlib.md5().digest())


@pytest.mark.parametrize("target", ["file", "fifo"])
@pytest.mark.parametrize(("mode", "buffering"), [("w", -1), ("w", 1), ("wb", -1), ("wb", 0)])
async def test_randomly_cancelled_writes_are_whole_and_ordered(loop, target, mode, buffering):
    rng, lines, finished = random.Random(f"{mode}{buffering}"), [], set()
    if target == "fifo":
        read_end, write_end = create_pipe(Path())
        reading = asyncio.ensure_future(
            asyncio.to_thread(read_file, read_end) if WINDOWS else fs.read_bytes(read_end)
        )
    newline = None if "b" in mode else ""
    async with fs.open(
        write_end if target == "fifo" else target, mode, buffering, newline=newline
    ) as file:
        for number in range(150):
            lines.append(f"{number} {'x' * rng.choice([1, 5000, 20_000, 200_000])}\n")
            task = asyncio.ensure_future(
                file.write(lines[-1].encode() if "b" in mode else lines[-1])
            )
            await run_iterations(rng.choice([0, 1, 2, 3, 8, 30]))
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                assert task.result() == len(lines[-1])
                finished.add(number)
    received = (await reading if target == "fifo" else read_file(target)).decode().splitlines(True)
    numbers = {int(line.split()[0]) for line in received}
    assert received == [lines[number] for number in sorted(numbers | finished)]


async def test_cancellation_during_the_rename_reaches_the_next_await(loop):
    async def write_then_wait():
        sizes.append(await fs.write_bytes("file", b"new", atomic=True))
        await asyncio.Event().wait()

    sizes = []
    task = await cancel_during(write_then_wait, os, "replace")
    assert (task.cancelled(), task.cancelling(), sizes) == (True, 3, [3])


async def test_uncancelled_pread_returns_no_partial_result(loop, executor):
    await fs.write_bytes("file", b"12345")
    async with fs.open("file", "rb", executor=executor) as file:
        task = await cancel_during(lambda: file.pread(5, 0), os, "fstat", uncancel=True)
    assert task.cancelled()


@pytest.mark.parametrize(("atomic", "expected"), [(False, b"new"), (True, b"old")])
def test_coroutine_destroyed_after_its_loop_closed_releases_the_file(tmp_path, atomic, expected):
    path = tmp_path / "file"
    path.write_bytes(b"old")

    async def write_and_wait():
        async with fs.open(path, "wb", atomic=atomic) as file:
            await file.write(b"new")
            loop.stop()
            await loop.create_future()

    loop, coroutine = asyncio.new_event_loop(), write_and_wait()
    loop.set_exception_handler(lambda *_: None)  # The task is destroyed while it is pending.
    task = loop.create_task(coroutine)
    loop.run_forever()
    loop.close()
    with pytest.warns(ResourceWarning, match="unclosed file"):
        coroutine.close()
        gc.collect()
    assert not task.done()
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"file": expected}
