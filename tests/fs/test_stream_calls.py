"""Calls on pipes, FIFOs, terminals and sockets can always be cancelled, and stall nothing else."""

import asyncio
import os
import socket

import pytest
from loop_helpers import run_iterations
from pool_helpers import cancel_and_wait, occupy_workers, start_task

from reactorloop import Executor, _core, fs

pytestmark = pytest.mark.posix("FIFOs or pseudo-terminals")


@pytest.fixture(params=["pipe", "fifo", "socket", "terminal slave", "terminal master"])
def stream(request, tmp_path):
    """A blocking descriptor for reading, and the blocking descriptor that writes to it."""
    if request.param == "pipe":
        read_fd, write_fd = os.pipe()
    elif request.param == "fifo":
        os.mkfifo(tmp_path / "fifo")
        read_fd = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
        write_fd = os.open(tmp_path / "fifo", os.O_WRONLY)
        os.set_blocking(read_fd, True)
    elif request.param == "socket":
        read_fd, write_fd = (end.detach() for end in socket.socketpair())
    else:
        import tty

        master_fd, slave_fd = os.openpty()
        tty.setraw(slave_fd)
        is_slave = request.param == "terminal slave"
        read_fd, write_fd = (slave_fd, master_fd) if is_slave else (master_fd, slave_fd)
    yield read_fd, write_fd
    assert os.get_blocking(read_fd) and os.get_blocking(write_fd)
    os.close(read_fd)
    os.close(write_fd)


def test_read_does_not_block_after_another_user_takes_the_data(stream):
    read_fd, write_fd = stream
    os.write(write_fd, b"x")
    assert _core.wait_for_stream(read_fd, False, 20_000)
    assert os.read(read_fd, 1) == b"x"
    assert _core.read_nowait(read_fd, 1) is None


async def test_timeout_ends_a_write_and_the_data_arrives_later(loop, stream):
    data = bytes(range(256)) * 4096
    async with fs.open(stream[0], "rb", closefd=False) as reader:
        async with fs.open(stream[1], "wb", closefd=False) as writer:
            await cancel_and_wait(await start_task(writer.write(data)))
            reading = asyncio.create_task(reader.read(len(data)))
        assert await reading == data


async def test_cancelled_read_leaves_the_data_for_other_users(loop, stream):
    async with fs.open(stream[0], "rb", 0, closefd=False) as reader:
        reading = await start_task(reader.read(1))
        os.write(stream[1], b"x")
        await cancel_and_wait(reading)
    assert os.read(stream[0], 1) == b"x"


async def test_close_interrupts_waiting_reads(loop, stream):
    reader = await fs.open(stream[0], closefd=False)
    reads = [await start_task(reader.readline()) for _ in range(2)]
    await asyncio.wait_for(reader.close(), 20)
    for read in reads:
        with pytest.raises(ValueError, match="closed file"):
            await read


async def test_cancelled_close_interrupts_a_waiting_write(loop):
    read_fd, write_fd = os.pipe()
    writer = await fs.open(write_fd, "wb")
    writing = await start_task(writer.write(bytes(500_000)))
    await cancel_and_wait(await start_task(writer.close()))
    assert writer.closed
    with pytest.raises(ValueError, match="closed file"):
        await writing
    async with fs.open(read_fd, "rb") as reader:
        assert await reader.read() == bytes(500_000)


async def test_waiting_read_does_not_delay_a_write(loop):
    client, server = socket.socketpair()
    with server:
        async with fs.open(client.detach(), "r+b", 0) as file:
            reading = await start_task(file.readline())
            await asyncio.wait_for(file.write(b"request\n"), 20)
            server.sendall(server.recv(100))
            assert await reading == b"request\n"


async def test_reads_and_writes_need_no_worker(reactor, stream):
    with Executor(1) as executor:
        options = {"buffering": 0, "closefd": False, "executor": executor}
        reader = await fs.open(stream[0], "rb", **options)
        async with reader, fs.open(stream[1], "wb", **options) as writer:
            with occupy_workers(executor):
                calls = asyncio.gather(reader.read(1), writer.write(b"x"))
                assert await asyncio.wait_for(calls, 20) == [b"x", 1]


async def test_endless_device_does_not_delay_close(reactor):
    file = await fs.open("/dev/zero", "rb")
    reading = await start_task(file.readline())
    await run_iterations()
    await file.close()
    with pytest.raises(ValueError, match="closed file"):
        await reading
