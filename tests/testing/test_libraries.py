"""Real libraries on virtual time."""

import asyncio
import http.server
import threading
import time

import aiolimiter
import aiosqlite
import cachetools
import fastapi
import httpx
import pytest
import tenacity
from clock_helpers import assert_clock_jumps, needs_thread_states
from loop_helpers import HOST, get_server_address

pytestmark = needs_thread_states


async def test_tenacity_stops_after_its_delay(virtual):
    attempts = []

    @tenacity.retry(wait=tenacity.wait_fixed(10), stop=tenacity.stop_after_delay(30))
    async def raise_error():
        attempts.append(virtual.time())
        raise OSError

    with pytest.raises(tenacity.RetryError):
        await raise_error()
    assert attempts == [0, 10, 20, 30]


async def test_aiolimiter_keeps_its_rate(virtual):
    limiter = aiolimiter.AsyncLimiter(10, 1)
    for _ in range(400):
        await limiter.acquire()
    assert virtual.time() == pytest.approx(39, abs=0.01)


@pytest.fixture
def filled_cache():
    cache = cachetools.TTLCache(9, ttl=600)
    cache["early"] = True
    return cache


async def test_cachetools_expires_what_was_stored_before_and_during_the_run(virtual, filled_cache):
    await asyncio.sleep(300)
    filled_cache["late"] = True
    snapshots = [sorted(filled_cache)]
    for _ in range(2):
        await asyncio.sleep(301)
        snapshots.append(sorted(filled_cache))
    assert snapshots == [["early", "late"], ["late"], []]


async def test_aiosqlite_never_times_out(virtual):
    async with asyncio.timeout(7200), aiosqlite.connect(":memory:") as database:
        for number in range(50):
            cursor = await asyncio.wait_for(database.execute("select ?", [number]), 30)
            assert await cursor.fetchone() == (number,)
            await asyncio.sleep(60)
    assert 3000 <= virtual.time() < 3030


async def test_httpx_against_a_server_on_the_loop(virtual):
    async def handle_request(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(int(request.split()[1][1:]))
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nhello")
        writer.close()

    server = await asyncio.start_server(handle_request, HOST, 0)
    url = "http://{}:{}/".format(*get_server_address(server))
    async with server, httpx.AsyncClient(timeout=30, trust_env=False, verify=False) as client:
        assert (await client.get(f"{url}29")).text == "hello"
        with pytest.raises(httpx.ReadTimeout):
            await client.get(f"{url}31")
        assert virtual.time() == pytest.approx(59, abs=1)
        await asyncio.sleep(2)


async def test_httpx_against_a_slow_server_on_a_thread(virtual):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.05)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello")

    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            async with httpx.AsyncClient(timeout=30, trust_env=False, verify=False) as client:
                reply = await client.get(f"http://{HOST}:{server.server_port}/")
                await assert_clock_jumps()
            assert reply.text == "hello"
        finally:
            server.shutdown()


async def test_fastapi_with_def_endpoints(virtual):
    app = fastapi.FastAPI()

    @app.get("/")
    def get_time():
        start_time = time.time()
        time.sleep(0.01)
        return start_time

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        first = await asyncio.wait_for(client.get("/"), 30)
        await asyncio.sleep(3600)
        replies = await asyncio.wait_for(asyncio.gather(*(client.get("/") for _ in range(5))), 30)
    assert 3600 <= min(reply.json() for reply in replies) - first.json() < 3660
