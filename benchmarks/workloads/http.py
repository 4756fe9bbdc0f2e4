"""Small applications under wrk, on a uvicorn server that runs inside the worker process."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable

import uvicorn

from .. import wrk
from ..measurement import (
    HOST,
    WARM_UP_FRACTION,
    Measurement,
    Sample,
    Stopwatch,
    check_result,
    run_in_thread,
)
from ..services.meter import send_response
from .services import Server

BODY = b'{"message":"Hello, world"}'


class Site:
    """Counts requests, so that the timed interval excludes the start-up and exit of wrk."""

    def __init__(self, connection_count: int) -> None:
        self.request_count = 0
        self.connection_count = connection_count

    async def handle_request(self, scope: dict, receive: Callable, send: Callable) -> None:
        self.request_count += 1
        await send_response(send, BODY)

    async def measure_app(self, measurement: Measurement, app: Callable) -> Sample:
        duration = measurement.duration_seconds
        async with run_uvicorn(app) as server:
            body = await run_in_thread(server.fetch_body)
            check_result(body == BODY, f"the response body is {BODY}")
            load = wrk.start_load(server.get_url(), self.connection_count, duration)
            try:
                while self.request_count <= self.connection_count and load.poll() is None:
                    await asyncio.sleep(0.002)
                await asyncio.sleep(duration * WARM_UP_FRACTION)
                initial_count, stopwatch = self.request_count, Stopwatch()
                await asyncio.sleep(duration)
                sample = stopwatch.take_sample(self.request_count - initial_count)
            finally:
                wrk.stop_load(load)
            return sample | await run_in_thread(wrk.read_latencies, load)


@contextlib.asynccontextmanager
async def run_uvicorn(app: Callable) -> AsyncIterator[Server]:
    options = {"lifespan": "off", "log_level": "error", "access_log": False, "ws": "none"}
    config = uvicorn.Config(app, http="httptools", interface="asgi3", **options)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    # asyncio sets TCP_NODELAY only on a socket whose protocol is IPPROTO_TCP.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind((HOST, 0))
    port = listener.getsockname()[1]
    # These are the steps of Server.serve(), without its 0.2 s of sleeps at shutdown.
    await server.startup([listener])
    main_task = asyncio.create_task(server.main_loop())
    yield Server(port, certificate=None)
    if request_tasks := server.server_state.tasks:  # Cancelling these tasks would log errors.
        await asyncio.wait(request_tasks, timeout=1)
    main_task.cancel()
    server.servers[0].close()


async def measure_uvicorn(measurement: Measurement) -> Sample:
    site = Site(connection_count=64)
    return await site.measure_app(measurement, site.handle_request)


async def measure_traced_uvicorn(measurement: Measurement) -> Sample:
    import reactorloop

    if not measurement.is_reactorloop:
        return await measure_uvicorn(measurement)
    with reactorloop.trace() as trace:
        sample = await measure_uvicorn(measurement)
        await asyncio.to_thread(int)
    check_result(trace.jobs, "the trace records a job that runs after the load")
    return sample


async def measure_fastapi(measurement: Measurement, connection_count: int) -> Sample:
    import fastapi

    app, site = fastapi.FastAPI(), Site(connection_count)

    @app.get("/")
    async def get_greeting() -> dict[str, str]:
        site.request_count += 1
        return {"message": "Hello, world"}

    return await site.measure_app(measurement, app)
