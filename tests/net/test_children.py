"""Pipe transports and child processes."""

import asyncio
import contextlib
import errno
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from subprocess import PIPE

import pytest
from loop_helpers import (
    CAT_COMMAND,
    CAT_PROGRAM,
    LARGE_PAYLOAD,
    WINDOWS,
    CollectingProtocol,
    build_sleep_command,
    count_open_descriptors,
    run_iterations,
    wait_until,
)

import reactorloop


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as reading, open(writer, "wb", 0) as writing:
        yield reading, writing


@pytest.fixture(params=["handle"] if WINDOWS else ["descriptor", "thread"])
def each_child_watcher(request, monkeypatch):
    if request.param == "thread":
        monkeypatch.setattr(reactorloop._core, "open_process_descriptor", lambda pid: -1)


@pytest.mark.posix("readiness for pipes")
async def test_pipe_transfers_all_data_with_flow_control(loop, pipe):
    _, reader = await loop.connect_read_pipe(CollectingProtocol, pipe[0])
    _, writer = await loop.connect_write_pipe(CollectingProtocol, pipe[1])
    assert reader.transport.get_extra_info("pipe") is pipe[0]
    reader.transport.pause_reading()
    writer.transport.write(LARGE_PAYLOAD)
    writer.transport.writelines([b"a", b"b"])
    writer.transport.write_eof()
    writer.transport.write(b"too late")
    await run_iterations()
    assert repr(reader.transport).endswith(f"fd={pipe[0].fileno()} idle>")
    assert f"closing fd={pipe[1].fileno()} polling bufsize=" in repr(writer.transport)
    reader.transport.resume_reading()
    await reader.lost
    assert (reader.data, reader.events) == (LARGE_PAYLOAD + b"ab", ["made", "eof", "lost"])
    assert writer.events == ["made", "pause", "resume", "lost"]
    assert pipe[0].closed and pipe[1].closed


@pytest.mark.parametrize(
    ("data", "error"), [(b"", type(None)), (LARGE_PAYLOAD, BrokenPipeError)], ids=["idle", "unsent"]
)
@pytest.mark.posix("readiness for pipes")
async def test_writer_is_notified_when_the_read_end_closes(loop, pipe, data, error):
    _, writer = await loop.connect_write_pipe(CollectingProtocol, pipe[1])
    writer.transport.write(data)
    pipe[0].close()
    assert type(await writer.lost) is error


@pytest.mark.posix("pseudo-terminals")
@pytest.mark.not_macos("EIO for a terminal hangup")
async def test_terminal_hangup_is_not_reported_as_an_error(loop):
    master, slave = os.openpty()
    _, reader = await loop.connect_read_pipe(CollectingProtocol, open(master, "rb", 0))  # noqa: SIM115
    os.write(slave, b"last")
    os.close(slave)
    assert ((await reader.lost).errno, reader.data) == (errno.EIO, b"last")


@pytest.mark.posix("readiness for pipes")
async def test_regular_file_is_not_a_pipe(loop):
    with open(__file__, "rb") as file:
        for connect in loop.connect_read_pipe, loop.connect_write_pipe:
            with pytest.raises(ValueError, match="Pipe transport is"):
                await connect(CollectingProtocol, file)
        assert not file.closed


async def test_child_communicates_through_pipes(loop, each_child_watcher, tmp_path):
    command = "cat; echo oops >&2; exit 3"
    if WINDOWS:
        (script := tmp_path / "child.py").write_text(CAT_PROGRAM + "\nos.write(2, b'oops\\n')")
        command = f'"{sys.executable}" -IS "{script}" & exit 3'
    child = await asyncio.create_subprocess_shell(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert (await child.communicate(LARGE_PAYLOAD), child.returncode) == (
        (LARGE_PAYLOAD, b"oops\n"),
        3,
    )


async def test_each_child_reports_its_return_code(loop, each_child_watcher):
    children = [await asyncio.create_subprocess_shell(f"exit {code}") for code in range(8)]
    children.append(await asyncio.create_subprocess_exec(*build_sleep_command(30)))
    children[-1].terminate()
    assert [await child.wait() for child in children] == [
        *range(8),
        1 if WINDOWS else -signal.SIGTERM,
    ]


async def test_missing_program_raises_file_not_found(loop):
    with pytest.raises(FileNotFoundError):
        await asyncio.create_subprocess_exec("/nonexistent/program", stdout=PIPE)


@pytest.mark.posix("signals")
async def test_extra_info_is_the_standard_popen(loop):
    transport, _ = await loop.subprocess_exec(asyncio.SubprocessProtocol, "cat", stderr=None)
    process = transport.get_extra_info("subprocess")
    assert type(process) is subprocess.Popen
    assert (process.pid, process.poll(), process.stderr) == (transport.get_pid(), None, None)
    assert repr(transport).startswith(f"<_UnixSubprocessTransport pid={process.pid} running")
    process.terminate()
    assert await transport._wait() == process.returncode == -signal.SIGTERM
    transport.close()


@pytest.mark.posix("zombies")
async def test_cancelled_start_kills_and_reaps_the_child(reactor):
    start_task = reactor.create_task(asyncio.create_subprocess_exec("sleep", "30", stdin=PIPE))
    await run_iterations(1)
    (child,) = [entry for entry in reactor.pending().io if entry.event == "exit"]
    start_task.cancel()
    await wait_until(start_task.done)
    await run_iterations()
    with pytest.raises(ProcessLookupError):
        os.kill(int(child.callback.split()[-1]), 0)


@pytest.mark.posix("zombies")
async def test_return_code_is_255_if_the_child_was_reaped_elsewhere(reactor, caplog):
    child = await asyncio.create_subprocess_exec("cat", stdin=PIPE)
    os.kill(child.pid, signal.SIGKILL)
    os.waitpid(child.pid, 0)
    assert await child.wait() == 255
    assert "already read" in caplog.text


@pytest.mark.posix("zombies")
def test_child_that_outlives_its_loop_leaves_no_zombie(each_child_watcher):
    loop = reactorloop.new_event_loop()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    start = loop.subprocess_exec(asyncio.SubprocessProtocol, "sleep", "30", **streams)
    transport, _ = loop.run_until_complete(start)
    loop.close()
    os.kill(transport.get_pid(), signal.SIGKILL)
    with pytest.raises(ProcessLookupError):
        for _ in range(5000):
            os.kill(transport.get_pid(), 0)
            time.sleep(0.002)
    transport.close()


@pytest.mark.parametrize("iteration_count", range(12))
@pytest.mark.parametrize("cancel_count", [0, 1, 2])
def test_cancelling_a_child_start_leaks_no_descriptor(iteration_count, cancel_count):
    async def run_child():
        child = await asyncio.create_subprocess_exec(
            *CAT_COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        with contextlib.closing(child._transport):  # the caller must close a started child
            child.kill()
            await asyncio.shield(child.communicate())

    async def main():
        task = asyncio.create_task(run_child())
        await run_iterations(iteration_count)
        for _ in range(cancel_count):
            task.cancel()
            await run_iterations(1)
        if cancel_count:  # otherwise run() cancels the task
            await wait_until(
                lambda: task.done() and not reactorloop.get_running_loop().pending().io
            )
        return task

    gc.collect()
    initial_descriptor_count = count_open_descriptors()
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        assert reactorloop.run(main()).done()
        for thread in threading.enumerate():  # reaps a child that outlived the loop
            if thread.name.startswith("asyncio-waitpid"):
                thread.join(20)
        gc.collect()
    assert count_open_descriptors() == initial_descriptor_count
