"""Seeded random programs, run on `fs.open` and on the built-in."""

import asyncio
import codecs
import contextlib
import os
import random
import re
import subprocess
import threading

import pytest
from loop_helpers import WINDOWS, run_iterations, wait_until
from pool_helpers import create_pipe

from reactorloop import Executor, _core, fs

if not WINDOWS:
    import fcntl
    import termios

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "iso2022_jp", "gb18030"]
NEWLINES = [None, "", "\n", "\r", "\r\n"]
FRAGMENTS = ["\n", "\r\n", "\r", "word ", "x", "上", "日本語", "y" * 90]
SEEDS = range(int(os.environ.get("REACTORLOOP_FUZZ_SEEDS", "40")))


@pytest.fixture(params=["remote"] if WINDOWS else ["local", "remote"], autouse=True)
def file_system_kind(request, monkeypatch):
    """Also treat files as remote, so that every system call needs a worker."""
    if request.param == "remote":
        monkeypatch.setattr(_core, "is_local", lambda fd: False)
        monkeypatch.setattr(_core, "open_cached", lambda name: None)


def generate_text(rng, sizes=(0, 1, 5, 40, 2000, 12_000)):
    text = "".join(rng.choices(FRAGMENTS, k=rng.choice(sizes)))
    return text + "z" * 40_000 + text[:50] if rng.random() < 0.1 else text


def write_from_child(fd):
    return subprocess.call(["printf", "from a child"], stdout=fd, stderr=subprocess.DEVNULL)


def read_from_child(fd):
    return subprocess.run(["dd", "bs=5", "count=1"], stdin=fd, capture_output=True).stdout


def generate_call(rng, binary, positions):
    def generate_data():
        text = generate_text(rng)
        return text.encode() if binary else text

    size = rng.choice([0, 1, 2, 7, 100, 8192, 30_000, 200_000])
    calls = [
        *[("readline",)] * 5,
        *[("read", size)] * 3,
        ("readlines", -1),
        *[("tell",)] * 3,
        *[("seek", rng.choice(positions))] * 2,
        ("read",),
        ("readline", size),
        ("readlines", size),
        ("seek", 0, rng.choice([0, 1, 2])),
        ("seek", rng.choice([-3, 3]), rng.choice([1, 2, 7])),
        ("write", generate_data),
        ("write", generate_data),
        ("writelines", lambda: [generate_data(), *[generate_data()[:9]] * rng.choice([1, 50])]),
        ("truncate", rng.choice([None, size])),
        ("flush",),
        ("write", rng.choice([None, "\udc80", memoryview(b"abcd")[::2]])),
        ("writelines", lambda: [generate_data(), None]),
        ("read", 1.5),
        (os.write, b"from outside\n"),
        (os.read, size),
        (os.lseek, size, rng.choice([0, 2])),
        (os.ftruncate, size),
    ]
    if not WINDOWS:
        calls += [(os.pwrite, b"over", size), (rng.choice([write_from_child, read_from_child]),)]
    if binary:
        calls += [("readinto", lambda: bytearray(size)), ("seek", size), ("peek",), ("read1", size)]
    name, *args = rng.choice(calls)
    return name, [arg() if callable(arg) else arg for arg in args]


async def capture_result(file, name, args):
    args = [arg.copy() if isinstance(arg, bytearray) else arg for arg in args]
    try:
        result = name(file.fileno(), *args) if callable(name) else getattr(file, name)(*args)
        result = await result if asyncio.iscoroutine(result) else result
    except (OSError, ValueError, TypeError, BufferError) as error:
        return type(error), getattr(error, "errno", None)
    return result, args


def get_kernel_state(file):
    with open(file.name, "rb") as reopened:
        flags = None if WINDOWS else fcntl.fcntl(file, fcntl.F_GETFL)
        return os.lseek(file.fileno(), 0, 1), flags, reopened.read()


def is_defined(file, name, args):
    if callable(name):
        return True
    if name.startswith("read") and not file.readable():
        return name == "read" and args != [0]  # Other reads raise only when they need data.
    if name == "seek" and getattr(file, "encoding", "") == "iso2022_jp":
        # Other seek arguments can crash the built-in.
        return args in ([0], [0, 0], [0, 2]) or args[0] > 2**64
    return hasattr(file, name)


def open_with_plain_readlines(*args, **options):
    """Open with the built-in, but with a `readlines` that does not disable `tell`."""

    def readlines(hint):
        lines, total = [], 0
        while not 0 < hint < total and (line := file.readline()):
            lines.append(line)
            total += len(line)
        return lines

    file = open(*args, **options)  # noqa: SIM115
    if "encoding" in options:
        file.readlines = readlines
    return file


@pytest.mark.parametrize("mode", ["r", "r+", "w+", "a+", "w", "a", "rb", "r+b", "w+b", "a+b", "wb"])
async def test_random_calls_on_a_regular_file(reactor, mode, tmp_path):
    for seed in SEEDS:
        rng, binary = random.Random(f"{mode}{seed}"), "b" in mode
        options = {"buffering": rng.choice([-1, -1, 0 if binary else 1, 50])}
        if not binary:
            options["encoding"] = rng.choice(ENCODINGS)
            options["newline"] = rng.choice(NEWLINES)
            options["errors"] = rng.choice(["strict", "replace"])
        content = generate_text(rng).encode(options.get("encoding", "utf-8"))
        paths = tmp_path / f"actual{seed}", tmp_path / f"expected{seed}"
        for path in paths:
            path.write_bytes(content)
        actual_file = await fs.open(paths[0], mode, **options)
        expected_file = open_with_plain_readlines(paths[1], mode, **options)
        positions, history = [0], f"{seed} {options}"
        for _ in range(25):
            name, args = generate_call(rng, binary, positions)
            if not is_defined(expected_file, name, args):
                continue
            history += f"\n{name} {args!s:.30}"
            expected = await capture_result(expected_file, name, args)
            if name == "tell" and expected == (OSError, None):
                continue  # The built-in cannot reconstruct a position after a repeated BOM.
            assert await capture_result(actual_file, name, args) == expected, history
            assert get_kernel_state(actual_file) == get_kernel_state(expected_file), history
            if name == "tell" and isinstance(expected[0], int):
                positions.append(expected[0])
            if expected[0] in (UnicodeError, UnicodeDecodeError):
                # The position is undefined after the error.
                assert await actual_file.seek(0) == expected_file.seek(0)
        assert await capture_result(actual_file, "close", []) == await capture_result(
            expected_file, "close", []
        ), history
        assert paths[0].read_bytes() == paths[1].read_bytes(), seed


async def call_after_cancellations(file, name, args, rng):
    """Cancel, and sometimes uncancel, a read at random times before completing it."""
    for _ in range(2):
        task = asyncio.ensure_future(capture_result(file, name, args))
        for _ in range(rng.choice([1, 2, 3, 8, 30])):
            await asyncio.sleep(0)
        if task.cancel() and rng.random() < 0.5:
            task.uncancel()
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
    return await capture_result(file, name, args)


def write_in_chunks(path, content, rng):
    with open(path, "wb", buffering=0) as fifo:
        view = memoryview(content)
        while view:
            view = view[fifo.write(view[: rng.choice([1, 3, 500, 70_000])]) :]


@pytest.mark.parametrize("source", ["file", "fifo"])
@pytest.mark.parametrize("mode", ["r", "rb"])
async def test_cancelled_reads_lose_no_data(reactor, mode, source, tmp_path):
    for seed in SEEDS:
        rng, options = random.Random(f"{mode}{seed}"), {}
        if mode == "r":
            options = {"encoding": rng.choice(ENCODINGS), "newline": rng.choice(NEWLINES)}
        content = generate_text(rng).encode(options.get("encoding", "utf-8"))
        (tmp_path / "file").unlink(missing_ok=True)
        (tmp_path / "file").write_bytes(content)
        read_end, write_end = (
            create_pipe(tmp_path) if source == "fifo" else (tmp_path / "file", None)
        )
        writer = threading.Thread(
            target=write_in_chunks, args=(write_end, content, random.Random(seed)), daemon=True
        )
        async with fs.open(read_end, mode, **options) as actual_file:
            if source == "fifo":
                writer.start()
            with open(tmp_path / "file", mode, **options) as expected_file:
                for _ in range(12):
                    name = rng.choice(["read", "readline", "readlines"])
                    args = [rng.choice([1, 2, 7, 100, 9000] + [-1] * (name == "readline") * 4)]
                    expected = await capture_result(expected_file, name, args)
                    assert await call_after_cancellations(actual_file, name, args, rng) == expected
                    if source == "file" and mode == "rb":
                        assert await actual_file.tell() == expected_file.tell()
                rest = (
                    await actual_file.readlines()
                    if seed % 2
                    else [line async for line in actual_file]
                )
                assert rest == expected_file.readlines()
                assert mode == "rb" or actual_file.newlines == expected_file.newlines
        if source == "fifo":
            writer.join()


@pytest.mark.parametrize(
    "encoding", ["utf-7", "unicode_escape", "idna", "hz", "cp037", "shift_jis", "punycode"]
)
async def test_unusual_codecs(reactor, encoding, tmp_path):
    paths = tmp_path / "actual", tmp_path / "expected"
    for mode, name, args in [("w", "write", ["one.two\n~3."]), ("r", "readlines", [])]:
        async with fs.open(paths[0], mode, encoding=encoding) as actual_file:
            with open(paths[1], mode, encoding=encoding) as expected_file:
                assert await capture_result(actual_file, name, args) == await capture_result(
                    expected_file, name, args
                )
        assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize("good_lines", [3, 5000, 100_000])
async def test_decode_error_stops_readlines_like_the_builtin(reactor, good_lines, tmp_path):
    (tmp_path / "file").write_bytes(b"line\n" * good_lines + b"\xff" + b"more\n" * 5000)
    async with fs.open(tmp_path / "file", encoding="utf-8") as actual_file:
        with open(actual_file.name, encoding="utf-8") as expected_file:
            with pytest.raises(UnicodeDecodeError) as expected:
                expected_file.readlines()
            with pytest.raises(UnicodeDecodeError, match=re.escape(str(expected.value))):
                await actual_file.readlines()
            assert await actual_file.readlines() == expected_file.readlines()


async def test_codec_with_only_an_encoder_or_a_decoder(reactor, tmp_path):
    def find_codec(name):
        attribute = {"reads": "incrementaldecoder", "writes": "incrementalencoder"}.get(name)
        ascii_codec = codecs.lookup("ascii")
        return attribute and codecs.CodecInfo(
            None, None, **{attribute: getattr(ascii_codec, attribute)}
        )

    codecs.register(find_codec)
    try:
        async with fs.open(tmp_path / "file", "w", encoding="writes") as file:
            await file.write("one")
        async with fs.open(tmp_path / "file", encoding="reads") as file:
            assert await file.read() == await fs.read_text(file.name, "reads") == "one"
        assert await fs.write_text(file.name, "two", "writes") == 3
    finally:
        codecs.unregister(find_codec)


@pytest.mark.parametrize("mode", ["r", "rb"])
async def test_growing_file_is_read_like_the_builtin(reactor, mode, tmp_path):
    rng = random.Random(mode)
    with open(tmp_path / "log", "ab", buffering=0) as log, open(log.name, mode) as expected_file:
        async with fs.open(log.name, mode) as actual_file:
            for _ in range(400):
                log.write(rng.choice([b"", b"", b"", b"one\n", b"two\nlines\n", b"part"]))
                name, *args = rng.choice([["readline"]] * 5 + [["read", 6], ["readlines"]])
                assert await capture_result(actual_file, name, args) == await capture_result(
                    expected_file, name, args
                )


async def test_line_iteration_needs_few_jobs(reactor, tmp_path):
    (tmp_path / "file").write_text("line\n" * 1000)
    with Executor(1) as executor:
        async with fs.open(tmp_path / "file", executor=executor) as file:
            assert [line async for line in file] == ["line\n"] * 1000
    assert executor.statistics().completed <= 4


def open_terminal(input_bytes):
    """Return the master and slave descriptors of a terminal whose input queue has `input_bytes`."""
    master_fd, slave_fd = os.openpty()
    attributes = termios.tcgetattr(slave_fd)
    attributes[3] &= ~termios.ECHO
    termios.tcsetattr(slave_fd, termios.TCSANOW, attributes)
    os.write(master_fd, input_bytes)
    return master_fd, slave_fd


@pytest.mark.posix("pseudo-terminals")
@pytest.mark.parametrize("mode", ["r", "rb"])
async def test_cancelled_terminal_reads_lose_no_end_of_file(reactor, mode):
    async def write_terminal_input(fd):
        for keys in keystrokes:
            await run_iterations(rng.choice([0, 3, 20]))
            os.write(fd, keys)

    for seed in SEEDS:
        rng = random.Random(f"{mode}{seed}")
        keystrokes = rng.choices([b"line\n", b"part", b"\x04", b"\x04\x04"], k=12)
        keystrokes.append(b"\x04" * 30)  # enough ends of file that no call waits forever
        calls = [["readline"], ["readlines"], ["read"], ["read", 3], ["read", 20]]
        expected_master, expected_slave = open_terminal(b"".join(keystrokes))
        actual_master, actual_slave = open_terminal(b"")
        with open(expected_slave, mode) as expected_file:
            async with fs.open(actual_slave, mode) as actual_file:
                typing = asyncio.create_task(write_terminal_input(actual_master))
                for name, *args in rng.choices(calls, k=8):
                    actual = await call_after_cancellations(actual_file, name, args, rng)
                    assert actual == await capture_result(expected_file, name, args), (seed, name)
                await typing
        os.close(expected_master)
        os.close(actual_master)


@pytest.mark.posix("FIFOs")
async def test_fifo_with_several_users_delivers_each_record_once(reactor, tmp_path):
    async def read_records(file):
        while record := (await call_after_cancellations(file, "read", [8], rng))[0]:
            received.append(record)

    def read_with_builtin():
        with open(path, "rb", buffering=0) as file:
            reader_opened.set()
            received.extend(iter(lambda: file.read(8), b""))

    async def write_records(file, first_index):
        async with file:
            for record in records[first_index::2]:
                await file.write(record)
                await run_iterations(rng.choice([0, 0, 5]))

    os.mkfifo(path := tmp_path / "fifo")
    records = [b"%08d" % index for index in range(60)]
    for seed in SEEDS:
        rng, received, reader_opened = random.Random(seed), [], threading.Event()
        async with fs.open(path, "rb", 0) as first, fs.open(path, "rb", 0) as second:
            writers = [await fs.open(path, "wb", 0) for _ in range(2)]
            builtin_reader = asyncio.create_task(asyncio.to_thread(read_with_builtin))
            await wait_until(reader_opened.is_set)
            readers = builtin_reader, read_records(first), read_records(second)
            await asyncio.gather(*readers, *map(write_records, writers, (0, 1), strict=True))
        assert sorted(received) == records


async def test_atomic_write_commits_everything_or_nothing(reactor, tmp_path):
    async def write_ignoring_errors():
        file = await fs.open(path, "w", encoding="utf-8", newline="", atomic=True)
        for text in texts:
            with contextlib.suppress(TypeError, UnicodeError, asyncio.CancelledError):
                await file.write(text)
        await file.close()

    path = tmp_path / "file"
    for seed in SEEDS:
        rng = random.Random(seed)
        path.write_bytes(b"old")
        texts = [generate_text(rng), rng.choice(["", "x", "y", "\udc80", None]), "end"]
        task = asyncio.create_task(write_ignoring_errors())
        await run_iterations(rng.choice([1, 10, 100, 1000]))
        if rng.random() < 0.7 and task.cancel() and rng.random() < 0.5:
            task.uncancel()
        await asyncio.wait([task])
        failed = task.cancelled() or task.exception() is not None
        assert path.read_bytes() == (b"old" if failed else "".join(texts).encode()), seed
        assert os.listdir(tmp_path) == ["file"]
