"""FastAPI applications. Only `create_file_app` contains code that is specific to reactorloop."""

import asyncio
import hashlib
import hmac
import logging
import os
import zlib
from collections.abc import Callable

import fastapi
import pydantic
from fastapi.responses import FileResponse

GREETING = {"message": "Hello, world"}
MODELS_PER_REQUEST = 20
BACKEND_DELAY_SECONDS = 0.05
PBKDF2_ITERATIONS = 100_000
HEAP_RECORD_BYTES = 720  # This is the approximate memory use of one record of the heap.
COMPUTE_ITERATIONS = 240_000  # These take about 17 ms on the hardware in docs/performance.md.


class Item(pydantic.BaseModel):
    id: int
    name: str
    price: float
    tags: list[str]


def create_models_app(heap_size: int = 0) -> fastapi.FastAPI:
    """Each request keeps its models alive while it waits for a simulated back end."""
    app = fastapi.FastAPI()
    app.state.cache = [
        {"id": index, "tags": [index], "text": f"{index:400}"}
        for index in range(heap_size // HEAP_RECORD_BYTES)
    ]

    @app.get("/")
    async def list_items() -> list[Item]:
        items = [
            Item(id=index, name=f"item {index}", price=index * 1.5, tags=["new", "sale"])
            for index in range(MODELS_PER_REQUEST)
        ]
        await asyncio.sleep(BACKEND_DELAY_SECONDS)
        return items

    return app


def create_threaded_app() -> fastapi.FastAPI:
    app = fastapi.FastAPI()

    @app.get("/")
    def get_greeting() -> dict[str, str]:
        return GREETING

    return app


def create_login_app() -> fastapi.FastAPI:
    app, salt = fastapi.FastAPI(), b"0123456789abcdef"
    # The stored key is a constant from OpenSSL, so an incorrect kernel fails the row.
    stored_key = bytes.fromhex("a75190a792cd59d6d9c8c3a63b11c276ad449972b7886e1c2d819c286053366f")

    @app.get("/")
    def log_in() -> dict[str, str]:
        key = hashlib.pbkdf2_hmac("sha256", b"password", salt, PBKDF2_ITERATIONS)
        if not hmac.compare_digest(key, stored_key):
            raise fastapi.HTTPException(401)
        return GREETING

    return app


def create_file_app(path: str, use_pathsend: bool) -> fastapi.FastAPI:
    app = fastapi.FastAPI()

    @app.get("/")
    async def get_file() -> FileResponse:
        return FileResponse(path)

    if use_pathsend:
        from reactorloop.integrations.asgi import PathSendMiddleware

        app.add_middleware(PathSendMiddleware)
    return app


def create_latency_app(redis_port: int, log_path: str | None) -> fastapi.FastAPI:
    import redis.asyncio

    app, client = fastapi.FastAPI(), redis.asyncio.Redis(host="127.0.0.1", port=redis_port)
    logger = logging.getLogger(__name__)
    if log_path:
        logger.addHandler(logging.FileHandler(log_path))
        logger.setLevel(logging.INFO)

    @app.get("/")
    async def get_session() -> dict[str, str]:
        await client.set("message", GREETING["message"])
        request_count = await client.incr("requests")
        message = await client.get("message")
        logger.info("request %d", request_count)
        return {"message": message.decode()}

    @app.get("/compute")
    def compute_sum() -> int:
        total = 0
        for number in range(COMPUTE_ITERATIONS):
            total += number * number
        return total

    return app


def create_middleware_app() -> fastapi.FastAPI:
    app = fastapi.FastAPI()

    @app.middleware("http")  # FastAPI implements this decorator with BaseHTTPMiddleware.
    async def add_request_id(request: fastapi.Request, call_next: Callable) -> fastapi.Response:
        response = await call_next(request)
        response.headers["x-request-id"] = os.urandom(8).hex()
        return response

    @app.get("/")
    async def get_greeting() -> dict[str, str]:
        return GREETING

    return app


def create_upload_app(checksum: int) -> fastapi.FastAPI:
    """Starlette spools an upload of over 1 MiB to a temporary file, using worker threads."""
    app = fastapi.FastAPI()

    @app.post("/")
    async def receive_upload(file: fastapi.UploadFile) -> dict[str, str]:
        if zlib.crc32(await file.read()) != checksum:
            raise fastapi.HTTPException(422)
        return GREETING

    return app


def create_cycles_app() -> fastapi.FastAPI:
    """Each request leaves 1 MiB in a single cycle, which the collector's counts barely register."""
    app = fastapi.FastAPI()

    @app.get("/")
    async def get_greeting() -> dict[str, str]:
        document = {"content": b"x" * (1 << 20)}
        document["root"] = document
        await asyncio.sleep(0.005)
        return GREETING

    return app
