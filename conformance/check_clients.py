"""Real clients against real servers, on the loop that CONFORMANCE_LOOP selects."""

import asyncio
import json
import os
import random
import ssl
import sys

import pytest

from conformance import services
from conformance.services import HOST
from conformance.web_server import fetch_page, run_server

LOOP = os.environ["CONFORMANCE_LOOP"]
LARGE_PAYLOAD = random.Random(1).randbytes(3 << 20)


def run_on_selected_loop(main) -> None:
    with asyncio.Runner() as runner:
        loop, errors = runner.get_loop(), []
        assert type(loop).__module__.startswith(LOOP)
        loop.set_exception_handler(lambda loop, context: errors.append(context))
        runner.run(main)
    assert errors == []


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_asyncpg_queries_copies_listens_and_cancels(tls: bool) -> None:
    import asyncpg

    async def main(server: services.Postgres) -> None:
        context = tls and ssl.create_default_context(cafile=server.certificate)
        async with asyncpg.create_pool(server.url, ssl=context, min_size=2, max_size=5) as pool:
            encryption_query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
            assert await pool.fetchval(encryption_query) is tls
            squares = [pool.fetchval("SELECT $1::int * $1::int", n) for n in range(200)]
            assert await asyncio.gather(*squares) == [n * n for n in range(200)]
            assert await pool.fetchval("SELECT $1::bytea", LARGE_PAYLOAD) == LARGE_PAYLOAD

            await pool.execute("CREATE TABLE numbers (n int)")
            await pool.copy_records_to_table("numbers", records=[(n,) for n in range(100_000)])
            assert await pool.fetchval("SELECT sum(n) FROM numbers") == sum(range(100_000))

            async with pool.acquire() as connection:
                with pytest.raises(TimeoutError):
                    await connection.execute("SELECT pg_sleep(30)", timeout=0.05)
                notifications = asyncio.Queue()

                def handle_notification(connection, pid: int, channel: str, payload: str) -> None:
                    notifications.put_nowait(payload)

                await connection.add_listener("news", handle_notification)
                await pool.execute("NOTIFY news, 'hello'")
                assert await notifications.get() == "hello"
                await connection.remove_listener("news", handle_notification)

    with services.run_postgres() as server:
        run_on_selected_loop(main(server))


def test_redis_pipelines_blocks_and_publishes() -> None:
    import redis.asyncio

    async def main(port: int) -> None:
        async with redis.asyncio.Redis(host=HOST, port=port) as client:
            counts = await asyncio.gather(*[client.incr("count") for _ in range(50)])
            assert sorted(counts) == list(range(1, 51))
            await client.set("large", LARGE_PAYLOAD)
            assert await client.get("large") == LARGE_PAYLOAD

            async with client.pipeline() as pipeline:
                for _ in range(5000):
                    pipeline.incr("piped")
                assert await pipeline.execute() == list(range(1, 5001))

            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.blpop("nothing"), 0.05)
            pop_task = asyncio.create_task(client.blpop("jobs"))
            await client.rpush("jobs", "first")
            assert tuple(await pop_task) == (b"jobs", b"first")

            async with client.pubsub() as subscriber:
                await subscriber.subscribe("news")
                assert (await subscriber.get_message(timeout=10))["type"] == "subscribe"
                await client.publish("news", "hello")
                assert (await subscriber.get_message(timeout=10))["data"] == b"hello"

    with services.run_redis() as port:
        run_on_selected_loop(main(port))


def test_grpc_calls_streams_and_enforces_deadlines() -> None:
    import grpc

    async def reverse_bytes(request: bytes, context) -> bytes:
        return request[::-1]

    async def uppercase_stream(requests, context):
        async for request in requests:
            yield request.upper()

    async def wait_forever(request: bytes, context) -> None:
        await asyncio.Event().wait()

    async def main() -> None:
        methods = {
            "Reverse": grpc.unary_unary_rpc_method_handler(reverse_bytes),
            "Uppercase": grpc.stream_stream_rpc_method_handler(uppercase_stream),
            "Wait": grpc.unary_unary_rpc_method_handler(wait_forever),
        }
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Text", methods)])
        port = server.add_insecure_port(f"{HOST}:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
            requests = [b"request %d" % n for n in range(100)] + [LARGE_PAYLOAD]
            replies = await asyncio.gather(*map(channel.unary_unary("/Text/Reverse"), requests))
            assert replies == [request[::-1] for request in requests]
            stream = channel.stream_stream("/Text/Uppercase")(iter(requests))
            assert [reply async for reply in stream] == [request.upper() for request in requests]
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await channel.unary_unary("/Text/Wait")(b"", timeout=0.05)
            assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        await server.stop(None)

    run_on_selected_loop(main())
    run_on_selected_loop(
        main()
    )  # grpc shares one socket between a process's loops, even closed ones.


FASTAPI_SITE = f"""
import asyncio, os
import fastapi, uvicorn_worker

class Worker(uvicorn_worker.UvicornWorker):
    CONFIG_KWARGS = {{"loop": "{LOOP}:new_event_loop"}}

app = fastapi.FastAPI()

@app.get("/")
async def describe_worker(pid: int = fastapi.Depends(lambda: os.getpid())):  # Runs on a thread.
    return {{"loop": type(asyncio.get_running_loop()).__module__, "pid": pid}}
"""


def test_fastapi_serves_from_several_gunicorn_workers(tmp_path) -> None:
    (tmp_path / "shop.py").write_text(FASTAPI_SITE)
    port, workers = services.find_free_port(), 3
    command = [sys.executable, "-m", "gunicorn", "shop:app", "--worker-class=shop.Worker"]
    command += ["--preload", f"--workers={workers}", f"--bind={HOST}:{port}", "--no-control-socket"]
    with run_server(command, port, tmp_path) as log:
        pids = set()
        while len(pids) < workers:
            response = json.loads(fetch_page(port))
            assert response["loop"].startswith(LOOP)
            pids.add(response["pid"])
        assert services.finish_wrk(services.start_wrk(f"http://{HOST}:{port}/", 1)).requests
    assert log.read_text().count("Booting worker") == workers
    assert log.read_text().count("Application shutdown complete") == workers


def test_dask_moves_data_between_workers_over_tcp() -> None:
    from distributed import Client, Scheduler, Worker

    async def main() -> None:
        loopback_options = {"host": HOST, "protocol": "tcp", "dashboard_address": f"{HOST}:0"}
        async with (
            Scheduler(port=0, **loopback_options) as scheduler,
            Worker(scheduler.address, nthreads=1, **loopback_options) as first,
            Worker(scheduler.address, nthreads=1, **loopback_options) as second,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            assert scheduler.address.startswith("tcp://")
            assert await client.submit(sum, client.map(abs, range(-300, 0))) == sum(range(301))
            remote_data = await client.scatter(LARGE_PAYLOAD, workers=[first.address])
            assert (
                await client.submit(bytes.upper, remote_data, workers=[second.address])
                == LARGE_PAYLOAD.upper()
            )
            assert second.state.transfer_incoming_count_total > 0

    run_on_selected_loop(main())
