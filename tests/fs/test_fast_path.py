"""The loop's thread reads only cached data, and only a bounded amount per iteration."""

import asyncio
import collections
import os
import sys
from pathlib import Path

import pytest
from pool_helpers import run_program

from reactorloop import Executor, fs

IO_COUNTERS = Path("/proc/thread-self/io")
needs_io_counters = pytest.mark.skipif(
    sys.platform != "linux" or not IO_COUNTERS.exists(), reason="needs per-thread I/O counters"
)


def get_thread_io():
    fields = dict(line.split(": ") for line in IO_COUNTERS.read_text().splitlines())
    return collections.Counter(read=int(fields["rchar"]), written=int(fields["wchar"]))


async def read_in_chunks(file):
    return sum([len(await file.read(50_000)) for _ in range(200)])


async def read_by_lines(file):
    return sum([len(line) async for line in file])


async def read_in_one_call(file, method, *args):
    result = await getattr(file, method)(*args)
    return sum(map(len, result)) if method == "readlines" else len(result)


@needs_io_counters
@pytest.mark.parametrize("mode", ["r", "rb"])
@pytest.mark.parametrize("line", [b"x" * 999 + b"\n", b"x" * 1000], ids=["lines", "one line"])
@pytest.mark.parametrize(
    "reader",
    [
        [read_in_chunks],
        [read_by_lines],
        [read_in_one_call, "read"],
        [read_in_one_call, "read", 2**25],
        [read_in_one_call, "readlines"],
    ],
)
async def test_each_iteration_reads_a_bounded_amount(loop, mode, line, reader, tmp_path):
    (tmp_path / "log").write_bytes(b"first\n")
    async with fs.open(tmp_path / "log", mode) as file:
        assert [len(await file.readline()) for _ in range(2)] == [6, 0]
        with open(tmp_path / "log", "ab") as log:
            log.write(line * 8000)
        task, max_read_bytes = asyncio.ensure_future(reader[0](file, *reader[1:])), 0
        while not task.done():
            before = get_thread_io()
            await asyncio.sleep(0)
            max_read_bytes = max(max_read_bytes, (get_thread_io() - before)["read"])
        assert (task.result(), max_read_bytes < 2**20) == (8_000_000, True), max_read_bytes


@needs_io_counters
@pytest.mark.parametrize(("mode", "buffering"), [("w+", -1), ("w+", 1), ("w+b", -1), ("w+b", 0)])
async def test_loop_thread_never_writes(reactor, mode, buffering, tmp_path):
    line = b"x" * 999 + b"\n" if "b" in mode else "x" * 999 + "\n"
    before = get_thread_io()
    async with fs.open(tmp_path / "file", mode, buffering) as file:
        for call in file.flush, file.tell, file.read, file.truncate, lambda: file.seek(0, 2):
            await file.writelines(line for _ in range(200))
            await file.write(line)
            await call()
    assert (get_thread_io() - before)["written"] < len(line)
    assert (tmp_path / "file").stat().st_size == 5 * 201 * 1000


@pytest.mark.parametrize("mode", ["w", "wb"])
async def test_buffered_writes_need_no_job(reactor, mode, tmp_path):
    with Executor(1) as executor:
        async with fs.open(tmp_path / "file", mode, 2**20, executor=executor) as file:
            for size in [10] * 1000 + [50_000] * 10:
                await file.write(b"x" * size if "b" in mode else "x" * size)
    assert (executor.statistics().completed, os.path.getsize(file.name)) == (2, 510_000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux mount namespaces")
def test_cached_mount_kind_does_not_outlive_the_mount(tmp_path):
    source = """
        import ctypes, os, sys, reactorloop
        from reactorloop import fs
        libc, directory = ctypes.CDLL(None), os.fsencode(sys.argv[1])
        NEW_NAMESPACE, ALL_PRIVATE = 0x20000, 0x44000
        if libc.unshare(NEW_NAMESPACE) or libc.mount(None, b"/", None, ALL_PRIVATE, None):
            sys.exit(print("refused"))

        async def main():
            for _ in range(5):
                assert libc.mount(b"tmpfs", directory, b"tmpfs", 0, b"size=64k") == 0
                await fs.write_bytes(directory + b"/file", b"x")
                assert libc.umount(directory) == 0
                assert libc.mount(b"proc", directory, b"proc", 0, None) == 0
                with open(directory + b"/version", "rb") as expected:
                    async with fs.open(expected.name, "rb") as actual:
                        data = await fs.read_bytes(actual.name)
                        print(expected.read() == await actual.read() == data)
                assert libc.umount(directory) == 0

        reactorloop.run(main())
    """
    output = run_program(source, tmp_path)
    if output == "refused":
        pytest.skip("this user may not mount")
    assert output.split() == ["True"] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs fanotify")
@pytest.mark.parametrize("first_call", ["fs.stat", "fs.read_bytes", "open_file"])
def test_loop_waits_for_a_scanner_at_most_once(first_call, tmp_path):
    source = f"""
        import ctypes, os, struct, sys, threading, time, reactorloop
        from reactorloop import fs
        libc, path, openers = ctypes.CDLL(None), sys.argv[1], []
        CLASS_CONTENT, REPORT_TID, MARK_ADD, OPEN_PERM, ALLOW = 4, 0x100, 1, 0x10000, 1
        group_fd = libc.fanotify_init(CLASS_CONTENT | REPORT_TID, os.O_RDONLY)
        if libc.fanotify_mark(group_fd, MARK_ADD, ctypes.c_uint64(OPEN_PERM), 0, path.encode()):
            sys.exit(print("unsupported"))

        def scan_opens():
            for _ in range({4 if first_call == "fs.stat" else 5}):
                *_, event_fd, thread_id = struct.unpack("IBBHQii", os.read(group_fd, 24))
                openers.append(thread_id)
                time.sleep(0.01)
                os.write(group_fd, struct.pack("iI", event_fd, ALLOW))
                os.close(event_fd)

        async def open_file(path):
            await (await fs.open(path)).close()

        async def main():
            for call in {first_call}, fs.read_bytes, open_file, fs.read_bytes, open_file:
                await call(path)

        scanner = threading.Thread(target=scan_opens, daemon=True)
        scanner.start()
        reactorloop.run(main())
        scanner.join()
        print(openers.count(threading.get_native_id()))
    """
    (tmp_path / "file").write_bytes(b"data")
    output = run_program(source, tmp_path / "file")
    if output == "unsupported":
        pytest.skip("this user may not use fanotify")
    assert int(output) <= (1 if first_call == "fs.stat" else 0)
