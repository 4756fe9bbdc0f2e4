"""Behaviour that differs on macOS and the BSDs.

These tests pass on any build. They detect regressions on the build of `scripts/test-build macos`,
which emulates that kernel and libuv. Differences in Python's own modules are emulated in this file.
"""

import asyncio
import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import time
import types

import pytest
from loop_helpers import (
    LARGE_PAYLOAD,
    CollectingProtocol,
    check_python_output,
    run_iterations,
    wait_until,
)

from reactorloop import _core, fs

if sys.platform == "win32":
    pytest.skip("these tests require POSIX", allow_module_level=True)

import fcntl
import resource
import select

from reactorloop.fs import _posix


@pytest.fixture
def fifo(tmp_path):
    """The read end and the write end of a named FIFO."""
    os.mkfifo(tmp_path / "fifo")
    read_fd = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    with open(read_fd, "rb", 0) as reader, open(tmp_path / "fifo", "wb", 0) as writer:
        yield reader, writer


async def test_a_named_fifo_can_be_watched(loop, fifo):
    reader, writer = fifo
    transport, protocol = await loop.connect_read_pipe(CollectingProtocol, reader)
    writer.write(b"through")
    await wait_until(lambda: protocol.data == b"through")
    transport.close()
    assert await protocol.lost is None


async def test_unread_data_in_a_named_fifo_does_not_close_the_transport(reactor, fifo):
    reader, writer = fifo
    transport, protocol = await reactor.connect_write_pipe(CollectingProtocol, writer)
    transport.write(LARGE_PAYLOAD)
    received = bytearray()
    while len(received) < len(LARGE_PAYLOAD) and not protocol.lost.done():
        received += reader.read(8192) or b""
        await run_iterations(2)
    assert (protocol.lost.done(), received == LARGE_PAYLOAD) == (False, True)
    transport.close()
    await protocol.lost


async def test_anonymous_pipe_reports_that_its_read_end_is_closed(loop):
    read_fd, write_fd = os.pipe()
    with open(write_fd, "wb", 0) as writer:
        _, protocol = await loop.connect_write_pipe(CollectingProtocol, writer)
        os.close(read_fd)
        assert await protocol.lost is None


async def test_a_socket_that_stays_readable_is_reported_writable_too(loop):
    client, server = socket.socketpair()
    events = []
    with client, server:
        server.send(b"never read")
        loop.add_reader(client, events.append, "read")
        loop.add_writer(client, events.append, "write")
        await run_iterations()
        loop.remove_reader(client)
        loop.remove_writer(client)
    assert events[:4] == ["read", "write", "read", "write"]


@pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="O_PATH requires Linux")
async def test_reused_socket_fd_is_validated_again(loop):
    client, server = socket.socketpair()
    with client, server:
        loop.add_reader(client, print)
        await run_iterations()
        loop.remove_reader(client)
        path_fd = os.open(f"/proc/self/fd/{server.fileno()}", os.O_PATH)
        os.dup2(path_fd, client.fileno())
        os.close(path_fd)
        with pytest.raises(OSError, match="Bad file descriptor"):
            loop.add_reader(client, print)
        await run_iterations()


def test_loop_wakes_with_an_fd_above_fd_setsize():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2200:
        pytest.skip("the hard RLIMIT_NOFILE is below 2200")
    program = """
        import asyncio, os, resource, threading, reactorloop
        files = resource.RLIMIT_NOFILE
        resource.setrlimit(files, (2200, resource.getrlimit(files)[1]))
        async def main():
            woken = asyncio.Event()
            wake = asyncio.get_running_loop().call_soon_threadsafe
            threading.Timer(0.02, wake, [woken.set]).start()
            await asyncio.wait_for(woken.wait(), 10**9)
            print("woken")
        for max_fd in 10, 1022, 1023, 2100:
            while os.dup(0) < max_fd:
                pass
            reactorloop.run(main())
    """
    assert check_python_output(program, stdin=subprocess.DEVNULL) == "woken\n" * 4


async def test_loop_time_matches_time_monotonic(loop):
    before, now, after = time.monotonic(), loop.time(), time.monotonic()
    assert before <= now <= after
    await asyncio.sleep(0.002)
    assert time.monotonic() >= before + 0.002 - time.get_clock_info("monotonic").resolution


@pytest.fixture
def macos_child_waiting(monkeypatch):
    """Emulate macOS, which has no pidfd, and whose `waitid` also returns when a child stops."""
    monkeypatch.setattr(_core, "open_process_descriptor", lambda pid: -1)
    if original_waitid := getattr(os, "waitid", None):
        monkeypatch.setattr(
            os, "waitid", lambda *args: original_waitid(*args[:2], args[2] | os.WSTOPPED)
        )


@pytest.mark.usefixtures("macos_child_waiting")
class TestChildren:
    async def test_each_child_reports_its_own_exit_status(self, reactor):
        children = [await asyncio.create_subprocess_shell(f"exit {code}") for code in range(8)]
        assert [await child.wait() for child in children] == list(range(8))

    async def test_child_can_be_killed_during_wait(self, reactor):
        child = await asyncio.create_subprocess_exec("sleep", "30")
        await asyncio.sleep(0.01)
        child.kill()
        assert await child.wait() == -signal.SIGKILL

    async def test_stopped_child_does_not_block_the_loop(self, reactor):
        script = "echo; kill -STOP $$; exit 3"
        child = await asyncio.create_subprocess_shell(script, stdout=asyncio.subprocess.PIPE)
        await child.stdout.readline()
        await asyncio.sleep(0.05)
        while child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGCONT)
            await asyncio.sleep(0.01)
        assert (await child.communicate(), child.returncode) == ((b"", None), 3)


async def test_named_fifo_is_read_until_eof(reactor, tmp_path, monkeypatch):
    monkeypatch.setattr(_posix, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.delattr(select, "poll")
    os.mkfifo(path := tmp_path / "fifo")

    def write_then_close_later():
        with open(path, "wb", 0) as writer:
            writer.write(b"all of it")
            time.sleep(0.02)

    async def read_open_file():
        async with fs.open(path, "rb") as file:
            return await file.read()

    for read in lambda: fs.read_bytes(path), read_open_file:
        data, _ = await asyncio.gather(read(), asyncio.to_thread(write_then_close_later))
        assert data == b"all of it"


async def test_datagram_is_not_split_without_rwf_nowait(reactor):
    client, server = socket.socketpair(type=socket.SOCK_DGRAM)
    with client:
        async with fs.open(server.detach(), "wb", buffering=0) as file:
            await file.write(LARGE_PAYLOAD[:2000])
            assert os.get_blocking(file.fileno())
        assert client.recv(4000) == LARGE_PAYLOAD[:2000]


@pytest.fixture
def drive(monkeypatch):
    """Record each sync call. `F_FULLFSYNC` fails with `drive.error`, if that is set."""
    drive = types.SimpleNamespace(calls=[], error=None)

    def fake_fcntl(fd, command):
        assert command == fcntl.F_FULLFSYNC
        drive.calls.append("F_FULLFSYNC")
        if drive.error:
            raise OSError(drive.error, os.strerror(drive.error))

    monkeypatch.setattr(_posix, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fake_fcntl)
    monkeypatch.setattr(os, "fsync", lambda fd: drive.calls.append("fsync"))
    return drive


@pytest.mark.parametrize(
    ("error", "calls"), [(None, ["F_FULLFSYNC"]), (errno.ENOTSUP, ["F_FULLFSYNC", "fsync"])]
)
async def test_fsync_uses_fullfsync_where_supported(reactor, tmp_path, drive, error, calls):
    drive.error = error
    async with fs.open(tmp_path / "file", "wb") as file:
        await file.fsync()
    assert drive.calls == calls
    await fs.write_bytes(tmp_path / "file", b"new", atomic=True)
    assert drive.calls == calls * 3  # An atomic write syncs the file and its directory.


async def test_failed_fullfsync_preserves_the_old_contents(reactor, tmp_path, drive):
    (tmp_path / "file").write_bytes(b"old")
    drive.error = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        await fs.write_bytes(tmp_path / "file", b"new", atomic=True)
    assert (drive.calls, [path.read_bytes() for path in tmp_path.iterdir()]) == (
        ["F_FULLFSYNC"],
        [b"old"],
    )


def test_package_works_without_linux_only_attributes(tmp_path):
    program = """
        import os, select, signal, socket, sys
        missing = {
            os: "waitid pidfd_open eventfd pipe2 fdatasync listxattr getxattr setxattr removexattr "
            "sched_getaffinity posix_fadvise O_PATH O_TMPFILE RWF_NOWAIT",
            select: "epoll",
            signal: "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN",
            socket: "SOCK_NONBLOCK SOCK_CLOEXEC SO_PEERCRED TCP_CORK TCP_KEEPIDLE MSG_MORE",
        }
        for module, names in missing.items():
            for name in names.split():
                vars(module).pop(name, None)
        os.process_cpu_count = os.cpu_count  # os does this without sched_getaffinity.
        sys.modules.pop("selectors", None)
        import asyncio, reactorloop
        from reactorloop import fs, hashing

        async def handle_client(reader, writer):
            child = await asyncio.create_subprocess_exec("echo", "output", stdout=-1)
            writer.write((await child.communicate())[0])
            writer.close()

        async def main():
            async with await asyncio.start_server(handle_client, "127.0.0.1", 0) as server:
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                for data in b"first", await reader.read():
                    await fs.write_bytes(sys.argv[1], data, atomic=True)
                writer.close()
            async with fs.open(sys.argv[1]) as file:
                print(await file.read(), len(await hashing.file_digest(sys.argv[1], "sha256")))

        reactorloop.run(main())
    """
    assert check_python_output(program, arguments=[tmp_path / "file"]) == "output\n 32\n"
