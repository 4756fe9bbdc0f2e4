"""Names, line endings, sizes and errors that are specific to Windows."""

import _winapi
import asyncio
import ctypes
import hashlib
import os
import stat
import uuid

import pytest
from loop_helpers import count_open_descriptors, wait_until
from pool_helpers import cancel_and_wait, start_task

from reactorloop import Executor, fs, hashing
from reactorloop._cpython.windows import files

DATA = b"\r\n\x1a\n" * 1000  # The C library's text mode would alter these bytes.


def get_error_fields(error):
    return type(error.value), str(error.value), error.value.errno, error.value.winerror


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("name", ["é日本😀", "long"])
async def test_unicode_and_long_names_round_trip(loop, name, atomic, tmp_path):
    directory = rf"\\?\{tmp_path}" + ("\\" + "n" * 200) * 3 if name == "long" else str(tmp_path)
    await fs.makedirs(directory, exist_ok=True)
    path = os.path.join(directory, name)
    await fs.write_bytes(path, DATA, atomic=atomic)
    with open(path, "rb") as file:
        assert file.read() == await fs.read_bytes(path) == DATA
    assert await hashing.file_digest(path, "sha256") == hashlib.sha256(DATA).digest()
    async with fs.open(path, "w+b", atomic=atomic) as file:
        await file.write(DATA[1:])
        assert await file.pread(9, 0) == DATA[1:10]
    assert (await fs.listdir(directory), await fs.getsize(path)) == ([name], len(DATA) - 1)
    await fs.remove(path)


@pytest.mark.parametrize("atomic", [False, True])
async def test_lines_end_with_crlf(reactor, atomic, tmp_path):
    await fs.write_text(path := tmp_path / "file", "one\n", atomic=atomic)
    assert path.read_bytes() == b"one\r\n"
    async with fs.open(path, "w", atomic=atomic) as file:
        await file.write("two\n")
    assert (path.read_bytes(), await fs.read_text(path)) == (b"two\r\n", "two\n")


@pytest.mark.timeout(300)
async def test_file_over_4_gib_is_read_completely(reactor, tmp_path):
    expected, zeros = hashlib.sha1(), bytes(2**20)
    with open(path := tmp_path / "sparse", "wb") as file:
        file.seek(2**32)
        file.write(b"end")
    for _ in range(2**12):
        expected.update(zeros)
    expected.update(b"end")
    try:
        assert await fs.getsize(path) == 2**32 + 3
        assert await hashing.file_digest(path, "sha1") == expected.digest()
    finally:
        path.unlink()


async def test_errors_have_the_standard_winerror(reactor, tmp_path):
    (other := tmp_path / "other").touch()
    with open(path := tmp_path / "file", "wb"):
        for name, *args in ("remove", path), ("rename", other, path), ("listdir", tmp_path / "no"):
            with pytest.raises(OSError) as expected:
                getattr(os, name)(*args)
            with pytest.raises(OSError) as actual:
                await getattr(fs, name)(*args)
            assert get_error_fields(actual) == get_error_fields(expected) and actual.value.winerror


@pytest.mark.parametrize("name", ["a?b", "a<b", "read-only"])
async def test_invalid_name_raises_like_open(reactor, name, tmp_path):
    (tmp_path / "read-only").touch()
    (tmp_path / "read-only").chmod(stat.S_IREAD)
    path = str(tmp_path / name)
    try:
        open(path, "wb").close()
    except OSError as error:
        expected = type(error), error.errno, path
    else:
        pytest.skip("Wine lets root write to any file")
    for call in fs.write_bytes(path, b""), fs.open(path, "w"), fs.open(path, "w", atomic=True):
        with pytest.raises(OSError) as actual:
            await call
        assert (actual.type, actual.value.errno, actual.value.filename) == expected


async def test_open_file_is_not_replaced(reactor, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    initial_fds = count_open_descriptors()
    with open(path, "rb"), pytest.raises(PermissionError) as caught:
        await fs.write_bytes(path, b"new", atomic=True)
    assert (caught.value.filename, bool(caught.value.winerror)) == (str(path), True)
    assert (os.listdir(tmp_path), path.read_bytes(), count_open_descriptors()) == (
        ["file"],
        b"old",
        initial_fds,
    )


async def test_atomic_write_applies_the_acl_at_creation(reactor, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    default_acl = files.Access(path).acl
    descriptor = create_owner_only_descriptor(path)
    assert files._set_security(str(path), files._DACL_SECURITY_INFORMATION, descriptor)
    private_acl = files.Access(path).acl
    assert private_acl != default_acl
    async with fs.open(path, "wb", atomic=True) as file:
        (temporary,) = set(tmp_path.iterdir()) - {path}
        assert files.Access(temporary).acl == private_acl
        await file.write(b"new")
    assert (path.read_bytes(), files.Access(path).acl) == (b"new", private_acl)


def create_owner_only_descriptor(path):
    text, descriptor, security = ctypes.c_wchar_p(), ctypes.c_void_p(), ctypes.windll.advapi32
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        files._read_security_descriptor(path, files._OWNER),
        1,
        files._OWNER,
        ctypes.byref(text),
        None,
    )
    assert security.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        f"D:P(A;;FA;;;{text.value.removeprefix('O:')})", 1, ctypes.byref(descriptor), None
    )
    return descriptor


async def test_named_pipe_read_is_cancellable(reactor):
    name = rf"\\.\pipe\reactorloop-{uuid.uuid4()}"
    with Executor(1) as executor:
        for cancelled in True, False:
            pipe = _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 2, 99, 99, 0, 0)
            task = await start_task(fs.read_bytes(name, executor=executor))
            await asyncio.to_thread(wait_for_client, pipe)
            _winapi.WriteFile(pipe, b"some")
            await wait_until(lambda: not executor.statistics().busy)
            if cancelled:
                await cancel_and_wait(task)
            _winapi.CloseHandle(pipe)
        assert await task == b"some"


def wait_for_client(pipe):
    try:
        _winapi.ConnectNamedPipe(pipe)
    except OSError as error:
        assert error.winerror == _winapi.ERROR_PIPE_CONNECTED


async def test_null_device(reactor):
    async with fs.open(os.devnull, "r+") as null:
        assert (await null.write("x"), await null.flush(), await null.read()) == (1, None, "")
    assert (await fs.write_bytes(os.devnull, DATA), await fs.read_bytes(os.devnull)) == (4000, b"")
