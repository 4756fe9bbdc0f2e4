"""Named pipes and subprocess pipes, which use the Proactor loop's transports."""

import asyncio
import contextlib
import gc
import os
import threading
import uuid
from asyncio import windows_utils
from subprocess import PIPE

import pytest
from loop_helpers import (
    CAT_COMMAND,
    LARGE_PAYLOAD,
    CollectingProtocol,
    EchoProtocol,
    build_sleep_command,
    check_python_output,
    count_open_descriptors,
    run_iterations,
    wait_until,
)

import reactorloop


@pytest.fixture
def address():
    return rf"\\.\pipe\reactorloop-{uuid.uuid4()}"


def create_overlapped_pipe():
    return map(windows_utils.PipeHandle, windows_utils.pipe(duplex=True))


async def test_a_named_pipe_serves_many_clients(loop, address):
    (server,) = await loop.start_serving_pipe(EchoProtocol, address)
    with contextlib.closing(server):
        clients = [
            (await loop.create_pipe_connection(CollectingProtocol, address))[1] for _ in range(5)
        ]
        await run_iterations()
        for index, client in enumerate(clients):
            client.transport.write(LARGE_PAYLOAD[index:200_000])
        for index, client in enumerate(clients):
            await wait_until(
                lambda client=client, offset=index: client.data == LARGE_PAYLOAD[offset:200_000]
            )
            assert client.transport.get_extra_info("addr") == address
            client.transport.close()
            await client.lost
    await asyncio.sleep(0.05)
    with pytest.raises(FileNotFoundError):
        await loop.create_pipe_connection(CollectingProtocol, address)


async def test_named_pipe_listens_again_after_two_iterations(loop, address):
    [server] = await loop.start_serving_pipe(asyncio.Protocol, address)
    for _ in range(20):
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        open(address, "r+b", buffering=0).close()
    server.close()
    await asyncio.sleep(0.1)


async def test_pipe_transfers_all_data_with_flow_control(loop):
    read_end, write_end = create_overlapped_pipe()
    _, reader = await loop.connect_read_pipe(CollectingProtocol, read_end)
    _, writer = await loop.connect_write_pipe(CollectingProtocol, write_end)
    writer.transport.write(LARGE_PAYLOAD)
    writer.transport.write_eof()
    await asyncio.gather(reader.lost, writer.lost)
    assert (reader.data, reader.events) == (LARGE_PAYLOAD, ["made", "eof", "lost"])
    assert writer.events == ["made", "pause", "resume", "lost"]


async def test_writer_detects_that_the_reader_has_closed(loop):
    read_end, write_end = create_overlapped_pipe()
    _, writer = await loop.connect_write_pipe(CollectingProtocol, write_end)
    read_end.close()
    assert await writer.lost is None


def test_open_pipe_keeps_the_loop_from_being_idle(reactor):
    read_end, write_end = create_overlapped_pipe()
    _, reader = reactor.run_until_complete(reactor.connect_read_pipe(CollectingProtocol, read_end))
    assert len(reactor.pending().io) == 1
    threading.Timer(0.05, write_end.close).start()
    reactor.run_until_idle()
    assert (reader.events, len(reactor.pending().io)) == (["made", "eof", "lost"], 0)


async def test_child_is_pending_until_it_exits(reactor):
    child = await asyncio.create_subprocess_exec(*build_sleep_command(30))
    assert [entry.event for entry in reactor.pending().io] == ["exit"]
    child.kill()
    assert (await child.wait(), len(reactor.pending().io)) == (1, 0)


def test_subprocess_on_a_secondary_thread_leaks_no_handles_or_threads():
    async def main():
        child = await asyncio.create_subprocess_exec(*CAT_COMMAND, stdin=PIPE, stdout=PIPE)
        outputs.append((await child.communicate(b"data"))[0])

    gc.collect()
    outputs, before = [], (count_open_descriptors(), threading.active_count())
    thread = threading.Thread(target=reactorloop.run, args=[main()])
    thread.start()
    thread.join()
    gc.collect()
    assert (outputs, count_open_descriptors(), threading.active_count()) == ([b"data"], *before)


@pytest.mark.parametrize("exit_statement", ["loop.close()", "del loop; gc.collect()", "pass"])
def test_program_can_exit_with_a_pending_pipe_and_child(exit_statement, address):
    program = f"""
        import asyncio, gc, sys, reactorloop
        from loop_helpers import CAT_COMMAND
        sys.unraisablehook = lambda _: None  # ignore warnings about unclosed transports
        loop = reactorloop.new_event_loop()
        loop.run_until_complete(loop.start_serving_pipe(asyncio.Protocol, {address!r}))
        loop.run_until_complete(loop.subprocess_exec(asyncio.SubprocessProtocol, *CAT_COMMAND))
        {exit_statement}
        print("ended")
    """
    assert check_python_output(program, "-Wignore") == "ended\n"


async def test_child_receives_its_working_directory_and_environment(loop, tmp_path):
    child = await asyncio.create_subprocess_shell(
        "echo %WORD%& cd", stdout=PIPE, cwd=tmp_path, env=os.environ | {"WORD": "word"}
    )
    assert (await child.communicate())[0].decode().splitlines() == ["word", str(tmp_path)]
