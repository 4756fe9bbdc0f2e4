"""Six HTTPS requests are in flight concurrently while every worker is busy."""

import asyncio
import threading

import reactorloop

REQUEST_COUNT = 6


async def trace_requests(tls):
    loop, barrier = asyncio.get_running_loop(), asyncio.Barrier(REQUEST_COUNT)

    async def handle_request(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await barrier.wait()  # the server responds only when all six requests have arrived
        await asyncio.sleep(0.05)
        writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        writer.close()
        await writer.wait_closed()

    async def fetch_status(address):
        reader, writer = await asyncio.open_connection(*address, **tls.get_client_options())
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        response = await reader.read()
        writer.close()
        await writer.wait_closed()
        return response.split()[1]

    loop.set_default_executor(reactorloop.Executor(2))
    release_event = threading.Event()
    async with await asyncio.start_server(
        handle_request, "127.0.0.1", 0, ssl=tls.create_server_context()
    ) as server:
        with reactorloop.trace() as trace:
            blocking_jobs = [loop.run_in_executor(None, release_event.wait) for _ in range(2)]
            try:
                address = server.sockets[0].getsockname()
                statuses = await asyncio.gather(
                    *(fetch_status(address) for _ in range(REQUEST_COUNT))
                )
            finally:
                release_event.set()
            await asyncio.gather(*blocking_jobs)
    return statuses, trace


def test_sockets_use_no_worker(show_result, tls):
    statuses, trace = reactorloop.run(trace_requests(tls))
    show_result("7. Six HTTPS requests beside a saturated pool", trace, "https")
    assert statuses == [b"204"] * REQUEST_COUNT
    assert [job.name for job in trace.jobs] == ["Event.wait"] * 2
