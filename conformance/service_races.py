"""Three races in a FastAPI service on a real PostgreSQL and Redis, and their fixes.

conformance/races.py sets the two addresses. Each scenario starts its second request 20 ms after
the first, so it passes when unperturbed.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import asyncpg
import fastapi
import httpx
import redis.asyncio

from .services import HOST

REQUEST_GAP_SECONDS = 0.02
RESET_SQL = """
create table if not exists accounts (balance int);
create table if not exists orders (key text);
delete from accounts; delete from orders; insert into accounts values (0);
"""

postgres_url = ""
redis_port = 0


def create_app(pool: asyncpg.Pool, cache: redis.asyncio.Redis, fixed: bool) -> fastapi.FastAPI:
    app = fastapi.FastAPI()
    cache_lock = asyncio.Lock() if fixed else contextlib.nullcontext()

    @app.post("/deposit")
    async def deposit() -> None:
        if fixed:
            await pool.execute("update accounts set balance = balance + 1")
        else:
            balance = await pool.fetchval("select balance from accounts")
            await pool.execute("update accounts set balance = $1", balance + 1)
        async with cache_lock:
            await cache.delete("balance")

    @app.get("/balance")
    async def get_balance() -> int:
        async with cache_lock:
            if (balance := await cache.get("balance")) is None:
                balance = await pool.fetchval("select balance from accounts")
                await cache.set("balance", balance)
        return int(balance)

    @app.post("/orders/{key}")
    async def create_order(key: str) -> None:
        is_new = await cache.set(key, 1, nx=True) if fixed else not await cache.exists(key)
        if is_new:
            await pool.execute("insert into orders values ($1)", key)
            await cache.set(key, 1)

    @app.get("/orders")
    async def count_orders() -> int:
        return await pool.fetchval("select count(*) from orders")

    return app


@contextlib.asynccontextmanager
async def open_client(fixed: bool) -> AsyncIterator[httpx.AsyncClient]:
    async with (
        asyncpg.create_pool(postgres_url, min_size=2, max_size=2, ssl=False) as pool,
        redis.asyncio.Redis(host=HOST, port=redis_port) as cache,
    ):
        await pool.execute(RESET_SQL)
        await cache.flushdb()
        transport = httpx.ASGITransport(create_app(pool, cache, fixed))
        async with httpx.AsyncClient(transport=transport, base_url="http://service") as client:
            yield client


async def send_later(send: Callable[[str], Awaitable[object]], path: str) -> None:
    await asyncio.sleep(REQUEST_GAP_SECONDS)
    await send(path)


async def database_lost_update(fixed: bool) -> None:
    async with open_client(fixed) as client:
        await asyncio.gather(client.post("/deposit"), send_later(client.post, "/deposit"))
        assert (await client.get("/balance")).json() == 2


async def stale_cache(fixed: bool) -> None:
    async with open_client(fixed) as client:
        await asyncio.gather(client.get("/balance"), send_later(client.post, "/deposit"))
        assert (await client.get("/balance")).json() == 1


async def duplicate_order(fixed: bool) -> None:
    async with open_client(fixed) as client:
        await asyncio.gather(client.post("/orders/a"), send_later(client.post, "/orders/a"))
        assert (await client.get("/orders")).json() == 1


RACES = [database_lost_update, stale_cache, duplicate_order]
