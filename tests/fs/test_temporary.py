"""Temporary files and directories, compared with `tempfile`."""

import asyncio
import os
import stat
import tempfile
from pathlib import Path

import pytest
from loop_helpers import WINDOWS, count_open_descriptors, wait_until
from pool_helpers import cancel_and_wait

from reactorloop import Executor, fs
from reactorloop.fs._system import system

FACTORIES = [fs.TemporaryDirectory, fs.TemporaryFile, fs.NamedTemporaryFile]


async def test_directory_is_removed_with_its_contents(loop, tmp_path):
    async with fs.TemporaryDirectory(".end", "start.", tmp_path) as directory:
        await fs.write_bytes(Path(directory, "file"), b"")
        assert Path(directory).match(f"{tmp_path}/start.*.end")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["TemporaryFile", "NamedTemporaryFile"])
@pytest.mark.parametrize(
    ("args", "data"), [((), b"a\n"), (("w+", -1, "utf-16", "\r\n"), "é\n"), (("r+b", 0), b"a")]
)
async def test_file_matches_tempfile(loop, name, args, data, tmp_path):
    def get_properties(file):
        fd = file.fileno()
        return type(file.name), stat.S_IMODE(os.fstat(fd).st_mode), system.pread(fd, 99, 0)

    initial_fds = count_open_descriptors()
    with getattr(tempfile, name)(*args) as expected:
        async with getattr(fs, name)(*args, dir=tmp_path) as actual:
            assert (await actual.write(data), await actual.seek(0)) == (expected.write(data), 0)
            expected.seek(0)
            assert (await actual.read(), get_properties(actual)) == (
                expected.read(),
                get_properties(expected),
            )
            assert len(os.listdir(tmp_path)) == (WINDOWS or name.startswith("Named"))
    assert (actual.closed, os.listdir(tmp_path), count_open_descriptors()) == (
        True,
        [],
        initial_fds,
    )


async def test_delete_false_keeps_the_file(reactor, tmp_path):
    with Executor(1) as executor:
        context = fs.NamedTemporaryFile("w", dir=tmp_path, delete=False, executor=executor)
        async with context as file:
            await file.write("kept")
    assert Path(file.name).read_text() == "kept"


@pytest.mark.parametrize("factory", FACTORIES)
async def test_cancelling_leaves_no_file_or_descriptor(loop, factory, tmp_path):
    async def enter_context_and_wait():
        async with factory(dir=tmp_path):
            entered.append(True)
            await asyncio.Event().wait()

    initial_fds = count_open_descriptors()
    for delay in [*range(1, 40, 3), None]:
        entered, task = [], asyncio.ensure_future(enter_context_and_wait())
        for _ in range(delay or 0):
            await asyncio.sleep(0)
        if delay is None:
            await wait_until(entered.__len__)
        await cancel_and_wait(task)
        assert (os.listdir(tmp_path), count_open_descriptors()) == ([], initial_fds)


async def test_invalid_arguments_leave_no_file(reactor, tmp_path):
    for error, options in [
        (ValueError, {"mode": "z"}),
        (LookupError, {"mode": "w", "encoding": "nonesuch"}),
        (TypeError, {"colour": "red"}),
    ]:
        with pytest.raises(error):
            await fs.NamedTemporaryFile(dir=tmp_path, **options).__aenter__()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("delete_on_close", [False, True])
@pytest.mark.parametrize("delete", [False, True])
async def test_file_is_deleted_when_tempfile_deletes_it(reactor, delete, delete_on_close, tmp_path):
    options = {"dir": tmp_path, "delete": delete, "delete_on_close": delete_on_close}
    with tempfile.NamedTemporaryFile(**options) as expected:
        async with fs.NamedTemporaryFile(**options) as actual:
            expected.close()
            await actual.close()
            assert os.path.exists(actual.name) == os.path.exists(expected.name)
    assert os.path.exists(actual.name) == os.path.exists(expected.name)
