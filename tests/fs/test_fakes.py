"""`fs` calls the functions that a test has replaced, and satisfies BlockBuster."""

import asyncio
import os
from unittest import mock

import pytest
from pool_helpers import cancel_and_wait, run_program, start_task

from reactorloop import fs


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("real")
    yield str(tmp_path / "file")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["real"]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("target", ["builtins.open", "io.open"])
async def test_mock_open_receives_reads_and_writes(reactor, target, atomic, path):
    with mock.patch(target, mock.mock_open(read_data="one\ntwo\n")) as fake_open:
        assert await fs.read_text(path, "utf-8") == "one\ntwo\n"
        fake_open.assert_called_once_with(path, "r", encoding="utf-8")
        async with fs.open(path) as file:
            assert [line async for line in file] == ["one\n", "two\n"]
        await fs.write_text(path, "text", atomic=atomic)
        await fs.write_bytes(path, b"bytes", atomic=atomic)
    assert fake_open.return_value.write.mock_calls == [mock.call("text"), mock.call(b"bytes")]


@pytest.mark.parametrize(
    "name", ["os.stat", "os.lstat", "os.unlink", "os.remove", "os.path.isfile", "os.path.getsize"]
)
async def test_replaced_os_function_is_called(reactor, name, path):
    await fs.stat(path)  # enables the fast path
    with mock.patch(name, return_value=True) as fake:
        assert await getattr(fs, name.rpartition(".")[2])(path) is True
    fake.assert_called_once_with(path)


@pytest.mark.posix("FIFOs")
async def test_stream_from_a_wrapped_open_is_cancellable(reactor, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with mock.patch("builtins.open", wraps=open) as wrapped_open:
        async with fs.open(fifo, "rb") as reader:
            await cancel_and_wait(await start_task(reader.read()))
            assert await asyncio.gather(reader.read(), fs.write_bytes(fifo, b"x")) == [b"x", 1]
    assert wrapped_open.call_count == 2


CALLS = """
    async def main(path):
        for atomic in False, True, False:
            await fs.write_text(path, "one", atomic=atomic)
            assert (await fs.read_bytes(path), await fs.getsize(path)) == (b"one", 3)
            async with fs.open(path, "w+", atomic=atomic) as file:
                await file.writelines(["two\\n", "three\\n"])
                await file.seek(0)
                assert [line async for line in file] == ["two\\n", "three\\n"]
            async with fs.open(path, "r+b") as file:
                await file.pwrite(b"T", 0)
                assert await file.pread(2, 0) == await file.read(2) == b"Tw"
                await file.fsync()
            async with fs.open(path, "rb") as file:
                assert await file.read(3) == b"Two"
        async with fs.NamedTemporaryFile("w") as file:
            await file.write("temporary")
            await file.flush()
            assert await fs.read_text(file.name) == "temporary"
        assert not await fs.exists(file.name)
"""


def test_pyfakefs_receives_every_call(path):
    pytest.importorskip("pyfakefs")
    source = """
    import sys, reactorloop
    from pyfakefs.fake_filesystem_unittest import Patcher
    from reactorloop import fs
    """
    source += CALLS
    source += """
    with Patcher() as patcher:
        patcher.fs.create_file(sys.argv[1], contents="fake")
        reactorloop.run(main(sys.argv[1]))
        print(*patcher.fs.get_object(sys.argv[1]).contents.split())
    """
    assert run_program(source, path) == "Two three"


def test_blockbuster_reports_no_blocking_call(tmp_path):
    pytest.importorskip("blockbuster")
    source = """
    import sys, reactorloop
    from blockbuster import blockbuster_ctx
    """
    source += CALLS
    source += """
    with blockbuster_ctx():
        from reactorloop import fs
        reactorloop.run(main(sys.argv[1]))
    """
    run_program(source, tmp_path / "file")
    assert (tmp_path / "file").read_text().split() == ["Two", "three"]
