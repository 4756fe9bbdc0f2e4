"""Accepted bytes are delivered whether a file is closed, dropped or left open at exit."""

import asyncio
import gc
import os
import socket
import subprocess
import threading

import pytest
from loop_helpers import WINDOWS, count_open_descriptors, run_python, wait_until
from pool_helpers import cancel_and_wait, run_program, start_task

from reactorloop import Executor, fs

DATA = bytes(range(32, 127)) * 2000  # exceeds a pipe's capacity


async def open_buffered_writer(target, mode):
    file = await fs.open(target, mode, 2**20)
    await file.write(DATA if "b" in mode else DATA.decode())
    return file


def is_draining_finished():
    return "reactorloop-drain" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("mode", ["w", "wb"])
@pytest.mark.parametrize("in_a_cycle", [False, True])
async def test_dropped_file_is_flushed(loop, mode, in_a_cycle, tmp_path):
    references = [await open_buffered_writer(tmp_path / "file", mode)]
    references.append(references if in_a_cycle else None)
    with pytest.warns(ResourceWarning, match="unclosed file"):
        del references
        gc.collect()
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("mode", ["w", "wb"])
async def test_dropped_pipes_occupy_no_worker(loop, mode):
    initial_fds, pipes = count_open_descriptors(), [os.pipe() for _ in range(40)]
    writers = [await open_buffered_writer(write_fd, mode) for _, write_fd in pipes]
    with pytest.warns(ResourceWarning, match="unclosed file"):
        del writers
        gc.collect()
    for read_fd, _ in reversed(pipes):
        async with fs.open(read_fd, "rb") as reader:
            assert await reader.read() == DATA
    await wait_until(is_draining_finished)
    assert count_open_descriptors() == initial_fds


@pytest.mark.posix("sh")
async def test_dropped_pipe_is_drained_when_no_thread_can_start(reactor, tmp_path, monkeypatch):
    def fail_thread_start(thread):
        raise RuntimeError("can't start new thread")

    with open(tmp_path / "copy", "wb") as copy:
        child = subprocess.Popen(["sh", "-c", "sleep 0.1; cat"], stdin=subprocess.PIPE, stdout=copy)
    with child:
        writer = await open_buffered_writer(os.dup(child.stdin.fileno()), "wb")
        with monkeypatch.context() as patch, pytest.warns(ResourceWarning):
            patch.setattr(threading.Thread, "start", fail_thread_start)
            del writer
            gc.collect()
    assert (tmp_path / "copy").read_bytes() == DATA


@pytest.mark.parametrize("exit_path", ["close", "block"])
async def test_cancelled_close_returns_and_delivers_later(loop, exit_path):
    async def wait_in_context():
        async with writer:
            await asyncio.Event().wait()

    read_fd, write_fd = os.pipe()
    writer = await open_buffered_writer(write_fd, "w")
    await cancel_and_wait(
        await start_task(writer.close() if exit_path == "close" else wait_in_context())
    )
    assert writer.closed
    with open(read_fd, "rb") as reader:
        assert reader.read() == DATA
    await wait_until(is_draining_finished)


async def test_close_raises_when_the_reader_has_closed(loop):
    initial_fds, (read_fd, write_fd) = count_open_descriptors(), os.pipe()
    writer = await open_buffered_writer(write_fd, "w")
    closing = await start_task(writer.close())
    os.close(read_fd)
    with pytest.raises(OSError if WINDOWS else BrokenPipeError):
        await closing
    assert (writer.closed, count_open_descriptors()) == (True, initial_fds)


@pytest.mark.parametrize("target", ["file", "pipe"])
@pytest.mark.parametrize(
    "exit_path",
    [
        "reactorloop.run(write_data())",
        "reactorloop.run(write_data()); files.clear()",
        "loop = reactorloop.new_event_loop(); task = loop.create_task(stop_loop()); "
        "loop.run_forever()",
    ],
    ids=["kept", "dropped", "in a task"],
)
@pytest.mark.posix("sh", target="pipe")
def test_open_file_is_flushed_at_exit(target, exit_path, tmp_path):
    source = f"""
        import asyncio, subprocess, sys, warnings, reactorloop
        warnings.simplefilter("ignore", ResourceWarning)
        target, files = sys.argv[1], []
        if {target == "pipe"}:
            import os
            read_fd, target = os.pipe()
            command = ["sh", "-c", 'sleep 0.2; cat >"$0"', sys.argv[1]]
            child = subprocess.Popen(command, stdin=read_fd)

        async def write_data():
            files.append(await reactorloop.fs.open(target, "w", 2**20))
            await files[0].writelines(["x" * 1000] * 200)
            await files[0].write("end")

        async def stop_loop():
            await write_data()
            file = files.pop()
            loop.set_exception_handler(lambda *_: None)
            loop.stop()
            await asyncio.sleep(99)

        {exit_path}
    """
    run_program(source, tmp_path / "file")  # This waits for the child, which shares stderr.
    assert (tmp_path / "file").read_text() == "x" * 200_000 + "end"


@pytest.mark.posix("limit on a file's size")
def test_failed_flush_is_retried_like_the_builtin(tmp_path):
    source = """
        import asyncio, resource, sys, reactorloop

        async def main(file):
            async def resolve_result(result):
                return await result if asyncio.iscoroutine(result) else result

            file = await file if not hasattr(file, "write") else file
            await resolve_result(file.write(b"0123456789"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (7, resource.RLIM_INFINITY))
            try:
                await resolve_result(file.flush())
            except OSError as error:
                print(error.strerror, end=" ")
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            await resolve_result(file.close())
            with open(sys.argv[1]) as reopened:
                print(reopened.read())

        for opener in reactorloop.fs.open, open:
            reactorloop.run(main(opener(sys.argv[1], "wb")))
    """
    actual, expected = run_program(source, tmp_path / "file").splitlines()
    assert actual == expected == "File too large 0123456789"


async def test_close_flushes_after_executor_shutdown(reactor, tmp_path):
    with Executor(1) as executor:
        file = await fs.open(tmp_path / "file", "w", executor=executor)
    await file.write("one")
    with pytest.raises(RuntimeError, match="after shutdown"):
        await file.close()
    assert (file.closed, (tmp_path / "file").read_text()) == (True, "one")


@pytest.mark.posix("descriptors for sockets")
async def test_datagram_is_not_split(reactor):
    receiver, sender = socket.socketpair(type=socket.SOCK_DGRAM)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)  # macOS defaults to 2048 bytes.
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    with receiver:
        async with fs.open(sender.detach(), "wb", buffering=0) as file:
            await file.write(DATA[:10_000])
        assert receiver.recv(20_000) == DATA[:10_000]


@pytest.mark.parametrize("use_fs", [False, True])
def test_file_is_usable_in_every_atexit_handler(use_fs, tmp_path):
    source = f"""
        import atexit, sys, warnings, reactorloop
        warnings.simplefilter("ignore", ResourceWarning)
        run = reactorloop.run if {use_fs} else lambda result: result

        def write_footer():
            run(file.write("x" * 300_000))
            run(file.flush())
            run(file.write("end"))

        atexit.register(write_footer)
        file = run((reactorloop.fs.open if {use_fs} else open)(sys.argv[1], "w"))
        run(file.write("start"))
    """
    run_program(source, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "start" + "x" * 300_000 + "end"


@pytest.mark.parametrize("closed", [False, True])
def test_exit_reports_a_stalled_reader_and_ends(closed):
    source = f"""if True:
        import asyncio, contextlib, os, reactorloop
        from reactorloop.fs import _drain
        _drain.EXIT_TIMEOUT_SECONDS = 0.1

        async def main():
            file = await reactorloop.fs.open(os.pipe()[1], "wb", 2**20)
            await file.write(bytes(500_000))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(file.close() if {closed} else file.flush(), 0.02)
            return file

        file = reactorloop.run(main())
    """
    result = run_python("-W", "ignore", "-c", source)
    assert (result.returncode, result.stderr.count("was not delivered")) == (0, 1), result.stderr
