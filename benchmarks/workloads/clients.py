"""Client libraries, each connected to a loopback server or to a thread of its own."""

import asyncio
import contextlib
import html.parser
from collections.abc import AsyncIterator, Callable, Iterator

from conformance import services

from ..measurement import HOST, Measurement, Sample, check_result
from .echo import run_c_server

TEXT = "reactor " * 128
BYTES = TEXT.encode()
LINKS_PER_PAGE = 20


@contextlib.contextmanager
def serve_page(measurement: Measurement, page: str) -> Iterator[str]:
    """Yield the URL of a C server that responds to every request with `page`."""
    response = f"HTTP/1.1 200 OK\r\nContent-Length: {len(page)}\r\n\r\n{page}"
    with run_c_server(measurement, response) as (port, _):
        yield f"http://{HOST}:{port}/"


class LinkParser(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str]]) -> None:
        if tag == "a":
            self.links.append(dict(attributes)["href"])


async def measure_crawler(measurement: Measurement, concurrency: int) -> Sample:
    """Each operation fetches a page with aiohttp, parses its links and adds them to a graph."""
    import aiohttp

    async def visit_page() -> None:
        url, parser = await frontier.get(), LinkParser()
        async with session.get(url) as response:
            parser.feed(await response.text("utf-8"))
        check_result(len(parser.links) == LINKS_PER_PAGE, f"a page has {LINKS_PER_PAGE} links")
        link_graph[url] = parser.links
        frontier.put_nowait(f"{base_url}{parser.links[0]}/{len(link_graph)}")

    page = "".join(f'<p>Text <a href="{index}">link</a></p>' for index in range(LINKS_PER_PAGE))
    frontier, link_graph = asyncio.Queue(), {}
    with serve_page(measurement, page) as base_url:
        for index in range(concurrency):
            frontier.put_nowait(f"{base_url}seed/{index}")
        async with aiohttp.ClientSession() as session:
            return await measurement.time_calls(visit_page, concurrency)


async def measure_httpx(measurement: Measurement, concurrency: int) -> Sample:
    import httpx

    async def fetch_page() -> None:
        check_result((await client.get(url)).content == BYTES, "the body equals the page")

    with serve_page(measurement, TEXT) as url:
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            return await measurement.time_calls(fetch_page, concurrency)


@contextlib.asynccontextmanager
async def connect_websockets(handler: Callable, client_count: int) -> AsyncIterator[tuple]:
    """Yield a WebSocket server and a list of connected clients, all on the running loop."""
    from websockets.asyncio.client import connect
    from websockets.asyncio.server import serve

    async with serve(handler, HOST, 0, compression=None) as server:
        url = f"ws://{HOST}:{server.sockets[0].getsockname()[1]}"
        clients = [await connect(url, compression=None, proxy=None) for _ in range(client_count)]
        yield server, clients
        await asyncio.gather(*(client.close() for client in clients))


async def measure_websocket_echo(measurement: Measurement, concurrency: int) -> Sample:
    async def echo_messages(connection) -> None:
        async for message in connection:
            await connection.send(message)

    async def exchange_message() -> None:
        client = idle_clients.pop()
        await client.send(TEXT)
        check_result(await client.recv() == TEXT, "the echo equals the message")
        idle_clients.append(client)

    async with connect_websockets(echo_messages, concurrency) as (_, idle_clients):
        return await measurement.time_calls(exchange_message, concurrency)


async def measure_broadcast(measurement: Measurement, client_count: int) -> Sample:
    """Each operation sends one message and waits until every client has received the message."""
    from websockets.asyncio.server import ServerConnection, broadcast

    async def broadcast_message() -> None:
        broadcast(server.connections, TEXT)
        for client in clients:
            check_result(await client.recv() == TEXT, "each client receives the message")

    async with connect_websockets(ServerConnection.wait_closed, client_count) as (server, clients):
        return await measurement.time_calls(broadcast_message)


async def measure_asyncpg(measurement: Measurement, concurrency: int) -> Sample:
    import asyncpg

    async def run_query() -> None:
        connection = idle_connections.pop()
        check_result(await connection.fetchval("SELECT $1::int + 1", 41) == 42, "41 + 1 is 42")
        idle_connections.append(connection)

    url = measurement.enter_once(services.run_postgres).url
    idle_connections = [await asyncpg.connect(url, ssl=False) for _ in range(concurrency)]
    sample = await measurement.time_calls(run_query, concurrency)
    await asyncio.gather(*(connection.close() for connection in idle_connections))
    return sample


async def measure_redis(measurement: Measurement, concurrency: int) -> Sample:
    import redis.asyncio

    async def get_value() -> None:
        check_result(await client.get("key") == BYTES, "GET returns the stored value")

    port = measurement.enter_once(services.run_redis)
    async with redis.asyncio.Redis(host=HOST, port=port) as client:
        await client.set("key", BYTES)
        return await measurement.time_calls(get_value, concurrency)


async def measure_aiosqlite(measurement: Measurement) -> Sample:
    import aiosqlite

    async def run_query() -> None:
        async with database.execute("SELECT ? + 1", (41,)) as cursor:
            check_result(await cursor.fetchone() == (42,), "41 + 1 is 42")

    async with aiosqlite.connect(":memory:") as database:
        return await measurement.time_calls(run_query)


async def measure_sync_to_async(measurement: Measurement) -> Sample:
    import asgiref.sync

    async def call_function() -> None:
        check_result(await double_number(21) == 42, "2 * 21 is 42")

    double_number = asgiref.sync.sync_to_async(lambda number: 2 * number)
    return await measurement.time_calls(call_function)
