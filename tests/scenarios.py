"""Short workloads for each subsystem, shared by the leak and fault injection tests.

Each scenario checks its results and releases its resources. A wrong result raises AssertionError;
any other exception comes from the package.
"""

import asyncio
import contextlib
import contextvars
import hashlib
import hmac
import os
import socket
from subprocess import PIPE

from loop_helpers import (
    CAT_COMMAND,
    HOST,
    LARGE_PAYLOAD,
    BufferedCollectingProtocol,
    DatagramCollectingProtocol,
    EchoProtocol,
    create_tcp_pair,
    run_iterations,
)

import reactorloop
from reactorloop import fs, hashing, timers

MESSAGE = LARGE_PAYLOAD[:300_000]
CONTEXT_VARIABLE = contextvars.ContextVar("CONTEXT_VARIABLE")
SCENARIOS = {}


def register_scenario(function):
    SCENARIOS[function.__name__.removeprefix("exercise_")] = function
    return function


@register_scenario
async def exercise_callbacks(loop, directory, tls):
    future = loop.create_future()
    loop.call_soon(int)
    CONTEXT_VARIABLE.set(1)
    loop.call_soon(max, 1, 2, 3, 4)
    loop.call_soon_threadsafe(int).cancel()
    loop.call_at(1e12, int).cancel()
    loop.call_later(0.0005, future.set_result, 1)
    timers.set_interval(1, int).unref().refresh().cancel()
    assert await asyncio.gather(future, loop.create_task(asyncio.sleep(0, 2), name="two")) == [1, 2]


@register_scenario
async def exercise_observability(loop, directory, tls):
    loop.set_debug(True)
    handle = loop.call_later(9, int)
    try:
        with reactorloop.trace() as trace:
            await asyncio.sleep(0.0001)
            assert len(loop.pending().timers) >= 1
            assert loop.statistics().turns > 0
    finally:
        handle.cancel()
        loop.set_debug(False)
    assert len(trace.events) + trace.dropped > 0


async def echo_through_streams(loop, server_options, client_options):
    # `async with` would hide an error from close(), because it then waits for the open sockets.
    with contextlib.closing(
        await loop.create_server(EchoProtocol, HOST, 0, **server_options)
    ) as server:
        address = server.sockets[0].getsockname()
        reader, writer = await asyncio.open_connection(*address, **client_options)
        try:
            writer.write(MESSAGE)
            writer.writelines([b"a", bytearray(b"b")] * 3)
            writer.get_extra_info("socket")
            assert await reader.readexactly(len(MESSAGE) + 6) == MESSAGE + b"ab" * 3
        finally:
            writer.close()
        await writer.wait_closed()
    await server.wait_closed()


@register_scenario
async def exercise_tcp(loop, directory, tls):
    await echo_through_streams(loop, {}, {})


@register_scenario
async def exercise_tls(loop, directory, tls):
    await echo_through_streams(loop, {"ssl": tls.create_server_context()}, tls.get_client_options())


@register_scenario
async def exercise_flow_control(loop, directory, tls):
    local, peer = create_tcp_pair()
    with contextlib.ExitStack() as cleanup:
        protocols = []
        for sock in cleanup.enter_context(local), cleanup.enter_context(peer):
            protocols.append(
                (await loop.create_connection(BufferedCollectingProtocol, sock=sock))[1]
            )
            cleanup.callback(protocols[-1].transport.abort)
        sender, receiver = protocols
        receiver.buffer = memoryview(bytearray(100_000))
        receiver.get_buffer = lambda _: receiver.buffer
        receiver.transport.pause_reading()
        sender.transport.write(bytearray(MESSAGE))
        sender.transport.write_eof()
        receiver.transport.resume_reading()
        for error in await asyncio.gather(sender.lost, receiver.lost):
            if error is not None:
                raise error
        assert receiver.data == MESSAGE


@register_scenario
async def exercise_datagrams(loop, directory, tls):
    future = loop.create_future()
    transport, protocol = await loop.create_datagram_endpoint(DatagramCollectingProtocol, (HOST, 0))
    with contextlib.closing(transport):
        protocol.datagram_received = lambda data, _: future.set_result(data)
        protocol.error_received = future.set_exception
        transport.sendto(b"datagram", transport._sock.getsockname())
        assert await future == b"datagram"
    await protocol.lost


@register_scenario
async def exercise_sock_calls(loop, directory, tls):
    async def receive_all():
        data, buffer = bytearray(await loop.sock_recv(accepted, 9)), bytearray(100_000)
        while len(data) < len(MESSAGE):
            data += buffer[: await loop.sock_recv_into(accepted, buffer)]
        return data

    with socket.create_server((HOST, 0)) as listener, socket.socket() as client:
        listener.setblocking(False)
        client.setblocking(False)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        await loop.sock_connect(client, listener.getsockname())
        accepted, _ = await loop.sock_accept(listener)
        with accepted:
            async with asyncio.TaskGroup() as group:
                received = group.create_task(receive_all())
                group.create_task(loop.sock_sendall(client, MESSAGE))
        assert received.result() == MESSAGE


@register_scenario
async def exercise_readers(loop, directory, tls):
    local, peer = socket.socketpair()
    with local, peer:
        future = loop.create_future()
        try:
            loop.add_reader(local, lambda: future.done() or future.set_result(local.recv(9)))
            loop.add_writer(peer, lambda: (loop.remove_writer(peer), peer.send(b"x")))
            assert await future == b"x"
        finally:
            loop.remove_reader(local)
            loop.remove_writer(peer)


@register_scenario
async def exercise_subprocess(loop, directory, tls):
    process = await asyncio.create_subprocess_exec(*CAT_COMMAND, stdin=PIPE, stdout=PIPE)
    with contextlib.closing(process._transport):
        process.stdin.write(MESSAGE[:70_000])
        process.stdin.close()
        assert await process.stdout.readexactly(70_000) == MESSAGE[:70_000]
        await process.wait()
    await run_iterations()


@register_scenario
async def exercise_executor(loop, directory, tls):
    with reactorloop.Executor(2) as pool:
        assert await loop.run_in_executor(pool, max, 1, 2) == 2
        assert await asyncio.gather(pool.run(len, "a"), asyncio.to_thread(len, "ab")) == [1, 2]
        assert await asyncio.wrap_future(pool.submit(len, "abc")) == 3
        pool.resize(1)
        assert pool.statistics().queued == 0
    assert await loop.getaddrinfo(HOST, 80, flags=socket.AI_NUMERICHOST)


EXPECTED_PBKDF2_KEY = hashlib.pbkdf2_hmac("sha512", b"a", b"b", 300, 200)


@register_scenario
async def exercise_hashing(loop, directory, tls):
    assert await hashing.pbkdf2_hmac("sha512", b"a", b"b", 300, 200) == EXPECTED_PBKDF2_KEY
    assert await hashing.pbkdf2_hmac("sha1", b"a", b"b", 9) == hashlib.pbkdf2_hmac(
        "sha1", b"a", b"b", 9
    )
    assert await hashing.digest("sha256", MESSAGE) == hashlib.sha256(MESSAGE).digest()
    inputs = [MESSAGE[: 3000 + size] for size in range(10)]
    calls = [hashing.digest("sha256", data) for data in inputs]
    with contextlib.ExitStack() as stack:
        for call in calls:
            stack.callback(call.close)
        assert [await call for call in calls] == [hashlib.sha256(data).digest() for data in inputs]
    assert await hashing.hmac_digest(b"k", MESSAGE, "sha1") == hmac.digest(b"k", MESSAGE, "sha1")
    options = {"salt": b"b", "n": 16, "r": 1, "p": 1}
    assert await hashing.scrypt(b"a", **options) == hashlib.scrypt(b"a", **options)


@register_scenario
async def exercise_files(loop, directory, tls):
    path = os.path.join(directory, "file")
    await fs.write_bytes(path, MESSAGE)
    assert await fs.read_bytes(path) == MESSAGE
    assert await hashing.file_digest(path, "md5") == hashlib.md5(MESSAGE).digest()
    await fs.write_text(path, "one\ntwo\n", atomic=True)
    async with fs.open(path, "a") as file:
        await file.write("three\n")
    async with fs.open(path) as file:
        assert [line async for line in file] == ["one\n", "two\n", "three\n"]
    assert (await fs.stat(path)).st_size == 11 + 3 * len(os.linesep)
