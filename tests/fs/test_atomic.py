"""An atomic write leaves the old file or the new, and never widens access."""

import asyncio
import errno
import functools
import gc
import os
import signal
import stat
import struct
import sys
import textwrap

import pytest
from loop_helpers import WINDOWS, count_open_descriptors, run_python
from pool_helpers import cancel_and_wait, run_program

from reactorloop import fs

ACL, NOBODY = "system.posix_acl_access", 65534


def encode_acl(uid):
    """Encode the ACL user::rw- user:UID:rw- group::--- mask::rw- other::---"""
    entries = [(1, 6, -1), (2, 6, uid), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except AttributeError, OSError:
        pytest.skip(f"this file system has no {name}")


def get_permissions(path):
    status = os.stat(path)
    names = os.listxattr(path) if hasattr(os, "listxattr") else []
    return status.st_mode, status.st_uid, status.st_gid, {n: os.getxattr(path, n) for n in names}


def read_directory(path):
    return {entry.name: entry.read_bytes() for entry in path.parent.iterdir()}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "file").chmod(0o600)
    return tmp_path / "file"


@pytest.fixture(params=["whole", "streamed"])
def replace(request):
    async def write_streamed(path, data):
        async with fs.open(path, "wb", atomic=True) as file:
            await file.write(data)

    if request.param == "whole":
        return functools.partial(fs.write_bytes, atomic=True)
    return write_streamed


@pytest.mark.posix("modes")
async def test_mode_and_symlink_are_preserved(reactor, replace, tmp_path):
    target, link, plain = tmp_path / "target", tmp_path / "link", tmp_path / "plain"
    link.symlink_to(target.name)
    plain.touch()
    await replace(link, b"new")
    assert get_permissions(target) == get_permissions(plain)
    target.chmod(0o741)
    with target.open() as earlier_reader:
        await replace(link, b"newer")
        assert (earlier_reader.read(), target.read_text()) == ("new", "newer")
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o741)
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError, match="regular file"):
        await replace(tmp_path / "fifo", b"")


@pytest.mark.parametrize("on_directory", [False, True])
@pytest.mark.parametrize("on_file", [False, True])
@pytest.mark.posix("modes")
async def test_permissions_are_preserved_and_never_widened(
    reactor, replace, on_file, on_directory, path, monkeypatch
):
    path.chmod(0o640)
    set_attribute(path, "user.origin", b"here")
    if on_file:
        set_attribute(path, ACL, encode_acl(12345))
    if on_directory:
        set_attribute(path.parent, "system.posix_acl_default", encode_acl(54321))
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    before, steps = get_permissions(path), []

    def wrap_step(original_function):
        def record_and_call_step(file, *args, **options):
            steps.append(
                get_permissions(file if isinstance(file, int) else path.parent / os.fsdecode(file))
            )
            return original_function(file, *args, **options)

        return record_and_call_step

    for name in "chown", "setxattr", "removexattr", "chmod", "replace":
        monkeypatch.setattr(os, name, wrap_step(getattr(os, name)))
    await replace(path, b"new")
    assert (get_permissions(path), read_directory(path)) == (before, {"file": b"new"})
    assert len(steps) > 3
    assert [step for step in steps if step[0] & 0o477 and step != before] == []


@pytest.mark.parametrize("step", ["getxattr", "setxattr", "chmod", "fsync", "replace"])
@pytest.mark.not_macos("os.fsync() step, since it uses F_FULLFSYNC", step="fsync")
async def test_failed_step_leaves_the_old_file(reactor, replace, step, path, monkeypatch):
    def raise_error(*args, **options):
        raise OSError(errno.EIO, "broken")

    if step not in ("fsync", "replace"):
        set_attribute(path, "user.origin", b"here")
    before = count_open_descriptors()
    monkeypatch.setattr(os, step, raise_error)
    with pytest.raises(OSError, match="broken"):
        await replace(path, b"new")
    assert (read_directory(path), count_open_descriptors()) == ({"file": b"old"}, before)


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="only root can act as another user")
def test_group_that_cannot_be_preserved_raises(path):
    source = f"""
        import os, sys, reactorloop
        from reactorloop import fs
        os.chdir(sys.argv[1])

        async def main():
            await fs.listdir()  # completes the imports before chroot
            os.chroot(".")  # The parent directories may be inaccessible.
            os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
            try:
                await fs.write_bytes("file", b"new", atomic=True)
            except PermissionError as error:
                print(error.strerror, flush=True)

        reactorloop.run(main())
        os._exit(0)  # A sanitizer needs /proc at a normal exit.
    """
    os.chown(path.parent, NOBODY, NOBODY)
    os.chown(path, NOBODY, 12345)
    path.chmod(0o640)
    assert run_program(source, path.parent) == "Cannot keep the file's owner and group"
    assert read_directory(path) == {"file": b"old"}


@pytest.mark.posix("modes")
async def test_permissions_are_read_again_at_commit(reactor, path):
    path.chmod(0o644)
    async with fs.open(path, "w+", atomic=True) as file:
        await file.write("new")
        await file.seek(0)
        assert (await file.read(), path.read_text(), file.name) == ("new", "old", str(path))
        path.chmod(0o600)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


async def test_only_a_clean_close_replaces_the_file(reactor, path):
    with pytest.raises(KeyError):
        async with fs.open(path, "w", atomic=True) as file:
            await file.write("new" * 100_000)
            raise KeyError
    assert (file.closed, read_directory(path)) == (True, {"file": b"old"})
    file = await fs.open(path, "w", atomic=True)
    await file.write("new")
    with pytest.warns(ResourceWarning):
        del file
        gc.collect()
    assert read_directory(path) == {"file": b"old"}
    file = await fs.open(path, "w", atomic=True)
    await file.write("new")
    await file.close()
    assert read_directory(path) == {"file": b"new"}


async def test_unsupported_arguments_raise(reactor, path):
    for target, mode, opener in [
        *[(path, mode, None) for mode in ("r", "r+", "a", "x")],
        (path, "w", os.open),
        (999, "w", None),
    ]:
        with pytest.raises(ValueError, match="atomic=True needs"):
            await fs.open(target, mode, opener=opener, atomic=True)
    assert read_directory(path) == {"file": b"old"}


@pytest.mark.posix("limit on a file's size")
def test_ignored_write_error_or_exit_leaves_the_old_file(path):
    source = """
        import resource, sys, warnings, reactorloop
        from reactorloop import fs
        warnings.simplefilter("ignore", ResourceWarning)

        async def main():
            file = await fs.open(sys.argv[1], "wb", atomic=True)
            unlimited = resource.RLIM_INFINITY
            for limit, call in (1000, file.write(bytes(300_000))), (unlimited, file.close()):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited))
                try:
                    await call
                except OSError as error:
                    print(error.errno)
            left_open = await fs.open(sys.argv[1], "wb", atomic=True)
            await left_open.write(b"new")
            return left_open

        kept = reactorloop.run(main())
    """
    assert run_program(source, path).split() == [str(errno.EFBIG)] * 2
    assert read_directory(path) == {"file": b"old"}


@pytest.mark.parametrize(
    ("step", "expected"), [("chmod", b"old"), ("fsync", b"old"), ("replace", b"new")]
)
@pytest.mark.posix("fork")
@pytest.mark.not_macos("os.fsync() step, since it uses F_FULLFSYNC", step="fsync")
def test_kill_after_any_step_leaves_a_complete_file(step, expected, tmp_path):
    source = """
        import os, signal, sys
        path, step = sys.argv[1:]
        if os.fork():
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            sys.exit()
        import reactorloop
        original = getattr(os, step)
        def call_and_die(*args, **options):
            original(*args, **options)
            signal.raise_signal(signal.SIGKILL)

        setattr(os, step, call_and_die)
        reactorloop.run(reactorloop.fs.write_bytes(path, b"new", atomic=True))
    """
    (tmp_path / "file").write_bytes(b"old")
    assert run_program(source, tmp_path / "file", step) == str(-signal.SIGKILL)
    assert (tmp_path / "file").read_bytes() == expected


@pytest.mark.parametrize(
    ("method", "argument", "error_type"),
    [
        ("write", "K\xf6ln", UnicodeEncodeError),
        ("write", b"bytes", TypeError),
        ("writelines", ["x"] * 100 + ["\xf6"], UnicodeEncodeError),
        ("writelines", None, ZeroDivisionError),
        ("truncate", -1, OSError),
    ],
)
async def test_close_raises_after_any_failed_change(reactor, method, argument, error_type, path):
    file = await fs.open(path, "w", encoding="ascii", atomic=True)
    await file.write("header")
    with pytest.raises(error_type):
        await getattr(file, method)(argument or (str(1 / divisor) for divisor in (1, 0)))
    with pytest.raises(error_type):
        await file.close()
    assert (file.closed, read_directory(path)) == (True, {"file": b"old"})


async def test_close_raises_after_a_cancelled_write(reactor, path):
    file = await fs.open(path, "wb", atomic=True)
    first, second = (asyncio.create_task(file.write(bytes(300_000))) for _ in range(2))
    await asyncio.sleep(0)
    await cancel_and_wait(second)
    await first
    with pytest.raises(OSError, match="interrupted"):
        await file.close()
    assert read_directory(path) == {"file": b"old"}


@pytest.mark.posix("directory descriptors")
@pytest.mark.not_macos("os.fsync() step, since it uses F_FULLFSYNC")
async def test_error_after_the_rename_is_logged(reactor, replace, path, monkeypatch, caplog):
    def fail_for_directories(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EIO, "broken")

    monkeypatch.setattr(os, "fsync", fail_for_directories)
    await replace(path, b"new")
    assert (read_directory(path), "broken" in caplog.text) == ({"file": b"new"}, True)


@pytest.mark.posix("symbolic links")
@pytest.mark.parametrize(
    "name",
    [
        "missing/../file",
        "file/",
        "new/",
        "missing/.",
        "to_new",
        "to_slash",
        "to_missing",
        "up/../x",
    ],
)
async def test_target_is_the_file_that_open_writes(reactor, replace, name, tmp_path, monkeypatch):
    results = []
    for root in tmp_path / "expected", tmp_path / "actual":
        (root / "a/b").mkdir(parents=True)
        monkeypatch.chdir(root)
        (root / "file").write_bytes(b"old")
        links = {"to_new": "a/new", "to_slash": "new/", "to_missing": "no/../file", "up": "a/b"}
        for link, target in links.items():
            os.symlink(target, link)
        message = None
        try:
            if root.name == "actual":
                await replace(name, b"new")
            else:
                with open(name, "wb") as file:
                    file.write(b"new")
        except OSError as error:
            message = str(error)
        files = [entry for entry in root.rglob("*") if entry.is_file()]
        results.append((message, {entry.relative_to(root): entry.read_bytes() for entry in files}))
    assert results[1] == results[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_deleted_file_cannot_be_replaced(reactor, replace, path):
    with open(path, "rb") as file:
        path.unlink()
        with pytest.raises(OSError, match="with a name"):
            await replace(f"/proc/self/fd/{file.fileno()}", b"new")
    assert read_directory(path) == {}


def test_loop_that_closes_during_the_open_leaves_no_temporary_file(tmp_path):
    program = """
        import gc, os, sys, time, reactorloop
        from reactorloop import fs

        def wait_for_entry_count(expected_count):
            for _ in range(1000):
                gc.collect()
                if len(os.listdir(sys.argv[1])) == expected_count:
                    return print(expected_count)
                time.sleep(0.005)

        loop = reactorloop.new_event_loop()
        loop.create_task(fs.write_bytes(os.path.join(sys.argv[1], "file"), b"", atomic=True))
        loop.call_soon(loop.stop)
        loop.run_forever()
        wait_for_entry_count(1)
        loop.close()
        del loop
        wait_for_entry_count(0)
    """
    assert run_python("-c", textwrap.dedent(program), tmp_path).stdout == "1\n0\n"
