"""`file_digest` on streams, on minimal file objects, and under fakes."""

import asyncio
import contextlib
import hashlib
import io
import os
import socket
import types
from unittest import mock

import pytest
from loop_helpers import check_python_output
from pool_helpers import cancel_and_wait, start_task

from reactorloop import Executor, hashing
from reactorloop._pool import defaults

DATA = bytes(range(256)) * 3000
DIGEST = hashlib.sha256(DATA).digest()


class PathLikeFile(io.BytesIO):
    def __fspath__(self):
        return "missing"


def make_readinto_file():
    return types.SimpleNamespace(readable=lambda: True, readinto=io.BytesIO(DATA).readinto)


@pytest.mark.parametrize(
    "make_file",
    [
        lambda: types.SimpleNamespace(getbuffer=lambda: DATA),
        make_readinto_file,
        lambda: PathLikeFile(DATA),
    ],
    ids=["getbuffer", "readinto", "path-like"],
)
async def test_any_file_object_that_hashlib_accepts_is_accepted(loop, make_file):
    assert hashlib.file_digest(make_file(), "sha256").digest() == DIGEST
    assert await hashing.file_digest(make_file(), "sha256") == DIGEST


async def test_constructor_is_called_once_and_may_return_a_minimal_hash(loop, tmp_path):
    def make_minimal_hash():
        state = hashlib.sha256()
        return types.SimpleNamespace(update=state.update, digest=state.digest)

    (tmp_path / "file").write_bytes(DATA)
    for file in tmp_path / "file", io.BytesIO(DATA):
        constructor = mock.Mock(side_effect=make_minimal_hash)
        assert await hashing.file_digest(file, constructor) == DIGEST
        assert constructor.call_count == 1


async def test_mocked_open_is_used_until_it_is_restored(loop, tmp_path):
    (path := tmp_path / "file").write_bytes(b"real")
    with mock.patch("builtins.open", mock.mock_open(read_data=DATA)) as mocked_open:
        assert await hashing.file_digest(path, "sha256") == DIGEST
    mocked_open.assert_called_once_with(path, "rb")
    assert await hashing.file_digest(path, "sha256") == hashlib.sha256(b"real").digest()


@pytest.mark.parametrize("early_import", ["", "import reactorloop.hashing"])
def test_pyfakefs_files_are_digested(tmp_path, early_import):
    pytest.importorskip("pyfakefs")
    (tmp_path / "file").write_bytes(b"real")
    program = f"""
        import sys, reactorloop
        from pyfakefs.fake_filesystem_unittest import Patcher
        {early_import}
        with Patcher() as patcher:
            from reactorloop import hashing
            patcher.fs.create_file(sys.argv[1], contents="fake")
            print(reactorloop.run(hashing.file_digest(sys.argv[1], "sha256")).hex())
    """
    output = check_python_output(program, arguments=[tmp_path / "file"])
    assert output.strip() == hashlib.sha256(b"fake").hexdigest()


def test_nothing_raises_under_blockbuster(tmp_path):
    pytest.importorskip("blockbuster")
    (tmp_path / "file").write_bytes(DATA)
    program = """
        import asyncio, sys, blockbuster, reactorloop
        from reactorloop import hashing

        async def main(file):
            hasher = hashing.Hasher("sha256")
            await asyncio.gather(*map(hasher.update, [bytes(9000), b"a", bytes(9000)]))
            results = await asyncio.gather(
                hasher.digest(),
                hashing.digest("sha256", bytes(9000)),
                hashing.hmac_digest(b"key", bytes(9000), "sha256"),
                hashing.pbkdf2_hmac("sha256", b"a", b"b", 100),
                hashing.scrypt(b"a", salt=b"b", n=2, r=1, p=1, dklen=32),
                hashing.file_digest(file.name, "sha256"),
                hashing.file_digest(file.name, "blake2b", digest_size=32),
                hashing.file_digest(file, "sha256"),
            )
            print({len(result) for result in results})

        with open(sys.argv[1], "rb") as file, blockbuster.blockbuster_ctx():
            reactorloop.run(main(file))
    """
    assert check_python_output(program, arguments=[tmp_path / "file"]) == "{32}\n"


def write_and_close_file(file, data):
    with file:
        file.write(data)


@pytest.mark.posix("FIFOs")
@pytest.mark.usefixtures("provider")
async def test_stalled_fifo_occupies_no_hashing_worker(loop, tmp_path, monkeypatch):
    os.mkfifo(path := tmp_path / "fifo")
    with Executor(1) as executor:
        monkeypatch.setitem(defaults._shared, "hashing", executor._pool)
        task = await start_task(hashing.file_digest(path, "sha256"))
        with await asyncio.to_thread(open, path, "wb") as writer:
            assert await asyncio.wait_for(hashing.digest("sha256", DATA), 20) == DIGEST
            await asyncio.to_thread(write_and_close_file, writer, DATA)
        assert await task == DIGEST


@pytest.mark.posix("FIFOs")
@pytest.mark.usefixtures("provider")
async def test_timeout_ends_the_digest_of_a_fifo_without_a_writer(loop, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(hashing.file_digest(tmp_path / "fifo", "sha256"), 0.02)


@pytest.fixture(params=["buffered pipe", "raw pipe", "socket"])
def stream(request):
    """A blocking reader, and a writer that feeds it."""
    with contextlib.ExitStack() as stack:
        if request.param == "socket":
            client, server = socket.socketpair()
            with client, server:
                files = client.makefile("rb"), server.makefile("wb")
        else:
            read_fd, write_fd = os.pipe()
            buffering = 0 if request.param == "raw pipe" else -1
            files = open(read_fd, "rb", buffering), open(write_fd, "wb")  # noqa: SIM115
        yield tuple(map(stack.enter_context, files))


@pytest.mark.posix("polling of pipes")
@pytest.mark.parametrize("prefix", [b"", b"header"])
async def test_open_stream_is_digested_from_its_position(loop, stream, prefix):
    reader, writer = stream
    writer.write(prefix + DATA[:100])
    writer.flush()
    assert reader.read(len(prefix)) == prefix  # A buffered reader also reads ahead into DATA.
    writing = asyncio.to_thread(write_and_close_file, writer, DATA[100:])
    digest, _ = await asyncio.gather(hashing.file_digest(reader, "sha256"), writing)
    assert (digest, reader.read()) == (DIGEST, b"")


@pytest.mark.posix("polling of pipes")
async def test_cancelling_ends_the_wait_for_an_open_stream(loop, stream):
    reader, writer = stream
    task = await start_task(hashing.file_digest(reader, "sha256"))
    await asyncio.sleep(0.02)
    await cancel_and_wait(task)
    write_and_close_file(writer, b"later")
    assert reader.read() == b"later"
