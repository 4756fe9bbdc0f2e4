"""Derives five keys on 4 workers and then on 2, while an echo server keeps responding."""

import asyncio
import time

import reactorloop
from reactorloop import hashing


async def echo_lines(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while line := await reader.readline():
        writer.write(line)
    writer.close()


async def measure_latencies(
    address: tuple[str, int], keys: asyncio.Future[list[float]]
) -> list[float]:
    """Send a request every millisecond until `keys` is done, and return each one's latency."""
    reader, writer = await asyncio.open_connection(*address)
    latencies = []
    while not keys.done():
        scheduled_time = time.monotonic() + 0.001
        await asyncio.sleep(0.001)
        writer.write(b"ping\n")
        await reader.readline()
        latencies.append(time.monotonic() - scheduled_time)
    writer.write_eof()
    await reader.read()
    writer.close()
    return latencies


async def derive_key(executor: reactorloop.Executor, start: float) -> float:
    await hashing.pbkdf2_hmac("sha512", b"a", b"b", 100_000, 512, executor=executor)
    return time.monotonic() - start


async def main() -> None:
    async with await asyncio.start_server(echo_lines, "127.0.0.1", 0) as server:
        for workers in 4, 2:
            with reactorloop.Executor(workers) as executor, reactorloop.trace() as trace:
                start = time.monotonic()
                keys = asyncio.gather(*(derive_key(executor, start) for _ in range(5)))
                latencies = await measure_latencies(server.sockets[0].getsockname(), keys)
            print(f'\nFive pbkdf2_hmac("sha512", b"a", b"b", 100_000, 512) on {workers} workers')
            for number, seconds in enumerate(keys.result(), 1):
                print(f"  job {number} finished after {seconds * 1e3:4.0f} ms")
            count, max_ms = len(latencies), max(latencies, default=0) * 1e3
            print(f"  the server answered {count} times, at worst {max_ms:.1f} ms late\n")
            print(trace)


if __name__ == "__main__":
    reactorloop.run(main())
