"""Several loops can use one `File` or `Hasher`, in sequence or concurrently."""

import asyncio
import gc
import hashlib
import os
import sys
import threading

import pytest
from loop_helpers import run_iterations, wait_until
from pool_helpers import occupy_workers, start_task

from reactorloop import Executor, fs, hashing
from reactorloop.fs._system import system

CHUNKS = [bytes([number]) * 300_000 for number in range(4)]


@pytest.fixture
def run(new_loop):
    """Run a coroutine on a new loop, and close the loop without cancelling its tasks."""

    def run_coroutine(coroutine):
        loop = new_loop()
        loop.set_exception_handler(lambda *_: None)  # ignores the reports of pending tasks
        try:
            return loop.run_until_complete(coroutine)
        finally:
            loop.close()

    yield run_coroutine
    gc.collect()


def test_calls_are_serialized_on_each_loop(run, tmp_path):
    async def write_concurrently(chunks):
        await asyncio.gather(*map(file.write, chunks), *map(hasher.update, chunks))

    file, hasher = run(fs.open(tmp_path / "file", "wb")), hashing.Hasher("sha256")
    run(write_concurrently(CHUNKS[:2]))
    run(write_concurrently(CHUNKS[2:]))
    run(file.close())
    assert (tmp_path / "file").read_bytes() == b"".join(CHUNKS)
    assert run(hasher.digest()) == hashlib.sha256(b"".join(CHUNKS)).digest()


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("collected", [False, True])
def test_queued_calls_of_a_closed_loop_never_run(run, cancelled, collected, tmp_path):
    async def start_calls():
        tasks = [await start_task(call(CHUNKS[0])) for call in [file.write, hasher.update] * 2]
        for task in tasks if cancelled else ():
            task.cancel()
        return [] if collected else tasks

    async def resume_calls():
        calls = await start_task(asyncio.gather(file.write(CHUNKS[1]), hasher.update(CHUNKS[1])))
        release.set()
        await calls
        await file.close()
        return await hasher.digest()

    with Executor(1) as executor:
        file = run(fs.open(tmp_path / "file", "wb", executor=executor))
        hasher = hashing.Hasher("sha256", executor=executor)
        with occupy_workers(executor) as release:
            tasks = run(start_calls())
            gc.collect()
            assert run(resume_calls()) == hashlib.sha256(CHUNKS[1]).digest()
    assert ((tmp_path / "file").read_bytes(), len(tasks)) == (CHUNKS[1], 0 if collected else 4)


def test_running_job_of_a_closed_loop_finishes_first(run, tmp_path, monkeypatch):
    entered, release, original = threading.Event(), threading.Event(), system.pwrite
    monkeypatch.setattr(
        system, "pwrite", lambda *args: (entered.set(), release.wait(), original(*args))[2]
    )

    async def start_call():
        await start_task(file.pwrite(b"first", 0))
        await wait_until(entered.is_set)

    async def resume_calls():
        reading = await start_task(file.read())
        await run_iterations()
        waited = not reading.done()
        release.set()
        return waited, await reading

    file = run(fs.open(tmp_path / "file", "w+b"))
    run(start_call())
    assert run(resume_calls()) == (True, b"first")
    run(file.close())


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_abandoned_read_consumes_nothing(run, mode):
    async def start_call():
        await start_task(file.readline())
        await wait_until(lambda: not system.is_readable(read_fd))

    read_fd, write_fd = os.pipe()
    with Executor(1) as executor:
        file = run(fs.open(read_fd, mode, executor=executor))
        os.write(write_fd, b"half")
        run(start_call())
        os.write(write_fd, b" a line\n")
        os.close(write_fd)
        assert os.fsdecode(run(file.read(2))) + os.fsdecode(run(file.read())) == "half a line\n"
        run(file.close())


def test_second_loop_raises_while_the_first_has_a_call(new_loop, run):
    read_fd, write_fd = os.pipe()
    with asyncio.Runner(loop_factory=new_loop) as first:
        file = first.run(asyncio.wait_for(fs.open(read_fd, "rb"), None))
        reading = first.run(start_task(file.read()))
        with pytest.raises(RuntimeError, match="another event loop"):
            run(file.read())
        os.write(write_fd, b"data")
        os.close(write_fd)
        assert first.get_loop().run_until_complete(reading) == b"data"
    run(file.close())


def call_from_three_loops(new_loop, call, call_count):
    """Return the results of `call_count` calls on each of three threads, retrying conflicts."""

    async def call_repeatedly():
        results = []
        while len(results) < call_count:
            try:
                results.append(await call())
            except RuntimeError as error:
                assert "another event loop" in str(error)
                await asyncio.sleep(0)
        return results

    def run_loop(_):
        return asyncio.run(asyncio.wait_for(call_repeatedly(), 30), loop_factory=new_loop)

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Executor(3) as threads:
            return [result for results in threads.map(run_loop, range(3)) for result in results]
    finally:
        sys.setswitchinterval(switch_interval)


@pytest.mark.parametrize("mode", ["w+", "w+b"])
def test_concurrent_loops_write_and_read_each_record_once(new_loop, run, mode, tmp_path):
    records = [f"{index} {'x' * (index % 7 * 100)}\n" for index in range(1500)]
    records = [record.encode() for record in records] if "b" in mode else records
    file = run(fs.open(tmp_path / "file", mode, 4096))
    call_from_three_loops(new_loop, lambda: file.write(records[6]), 500)
    run(file.seek(0))
    assert run(file.readlines()) == [records[6]] * 1500
    run(file.seek(0))
    run(file.writelines(records))
    run(file.seek(0))
    assert sorted(call_from_three_loops(new_loop, file.__anext__, 500)) == sorted(records)
    run(file.close())


def test_concurrent_loops_update_one_hasher(new_loop, run):
    hasher = hashing.Hasher("md5")
    call_from_three_loops(new_loop, lambda: hasher.update(bytes(3000)), 200)
    assert run(hasher.digest()) == hashlib.md5(bytes(3000 * 600)).digest()
