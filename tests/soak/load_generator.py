"""The clients of the soak test, on the standard loop in a process of their own.

The arguments are the TCP port, the TLS port and the connection count. For each line on standard
input, the program runs one round and prints the number of echoed bytes that it verified.
"""

import asyncio
import contextlib
import random
import socket
import sys

from loop_helpers import HOST, LARGE_PAYLOAD, reset_connection

RANDOM = random.Random(1)


async def check_echo(reader, writer, size, delay_seconds=0.0):
    offset = RANDOM.randrange(251)
    writer.write(LARGE_PAYLOAD[offset : offset + size])
    await asyncio.sleep(delay_seconds)
    assert await reader.readexactly(size) == LARGE_PAYLOAD[offset : offset + size]
    return size


async def send_and_reset(port, data):
    loop, sock = asyncio.get_running_loop(), socket.socket()
    sock.setblocking(False)
    with contextlib.suppress(ConnectionError):
        await loop.sock_connect(sock, (HOST, port))
        await loop.sock_sendall(sock, data)
        await asyncio.sleep(RANDOM.random() * 0.5)
    reset_connection(sock)
    return 0


async def flood_connection(port):
    reader, writer = await asyncio.open_connection(HOST, port)
    with contextlib.closing(writer):
        while True:
            await check_echo(reader, writer, 1_000_000)


async def main(plain_port, tls_port, connection_count):
    connections = [await asyncio.open_connection(HOST, plain_port) for _ in range(connection_count)]
    while await asyncio.to_thread(sys.stdin.readline):
        flood_task = asyncio.create_task(flood_connection(plain_port))
        coroutines = [
            check_echo(*streams, RANDOM.choice([1, 100, 3000])) for streams in connections[50:]
        ]
        coroutines += [
            check_echo(*streams, 1_000_000, delay_seconds=0.3) for streams in connections[:50]
        ]
        # These clients reset their connections.
        coroutines += [send_and_reset(plain_port, LARGE_PAYLOAD[:50_000]) for _ in range(100)]
        # These clients send an incomplete handshake.
        coroutines += [send_and_reset(tls_port, b"\x16\x03\x01\x02") for _ in range(100)]
        coroutines += [send_and_reset(tls_port, b"GET / HTTP/1.1\r\n\r\n") for _ in range(100)]
        verified_byte_count = sum(await asyncio.gather(*coroutines))
        assert not flood_task.done()
        flood_task.cancel()
        print(verified_byte_count, flush=True)
    for _, writer in connections:
        writer.close()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
