"""PathSendMiddleware, with Starlette under uvicorn and with scripted ASGI servers."""

import asyncio
import contextlib
import os
import random
import socket

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, StreamingResponse
from starlette.routing import Route

from reactorloop import fs
from reactorloop.integrations.asgi import _CHUNK_BYTES as CHUNK_BYTES
from reactorloop.integrations.asgi import PathSendMiddleware

PATHSEND = "http.response.pathsend"
CONTENT = random.Random(0).randbytes(3 * CHUNK_BYTES + 17)
LARGE_FILE_BYTES = 128 << 20  # This size exceeds the socket buffers of both endpoints.
TIMEOUT_SECONDS = 30


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "café data.bin"
    path.write_bytes(CONTENT)
    return path


@pytest.fixture
def opened_files(monkeypatch):
    """The files that `fs.open` has returned."""
    files, original_open = [], fs.open

    @contextlib.asynccontextmanager
    async def open_and_record_file(*args, **keywords):
        async with original_open(*args, **keywords) as file:
            files.append(file)
            yield file

    monkeypatch.setattr(fs, "open", open_and_record_file)
    return files


class Recorder:
    """The outermost application, which records the sent body sizes and the raised exception."""

    def __init__(self, app):
        self.app = app
        self.body_sizes = []
        self.error = None
        self.finished = asyncio.Event()

    async def __call__(self, scope, receive, send):
        async def record_and_send_message(message):
            await send(message)
            if message["type"] == "http.response.body":
                self.body_sizes.append(len(message["body"]))

        try:
            await self.app(scope, receive, record_and_send_message)
        except Exception as error:
            self.error = error
            raise
        finally:
            self.finished.set()


def create_app(path, *outer_middleware, use_pathsend=True, **response_options):
    async def get_file(request):
        return FileResponse(path, **response_options)

    middleware = list(outer_middleware)
    if use_pathsend:
        middleware.append(Middleware(PathSendMiddleware))
    routes = [Route("/", get_file, methods=["GET", "POST"])]
    return Recorder(Starlette(routes=routes, middleware=middleware))


@contextlib.asynccontextmanager
async def run_uvicorn(app):
    """Serve `app` on a loopback port, and yield an httpx client for that port."""
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, interface="asgi3")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    await server.startup([listener])  # Server.serve() would add 0.2 s of sleeps to each test.
    try:
        async with httpx.AsyncClient(
            base_url=url, trust_env=False, verify=False, timeout=TIMEOUT_SECONDS
        ) as client:
            yield client
    finally:
        server.servers[0].close()
        await server.servers[0].wait_closed()
        await asyncio.gather(*server.server_state.tasks)


async def send_request(app, method="GET", **options):
    async with run_uvicorn(app) as client:
        return await client.request(method, "/", **options)


@pytest.mark.parametrize("size", [0, 1, 50_000, CHUNK_BYTES, CHUNK_BYTES + 1, len(CONTENT)])
async def test_response_equals_starlettes_own(loop, path, opened_files, size):
    os.truncate(path, size)
    expected = await send_request(create_app(path, use_pathsend=False))
    app = create_app(path)
    actual = await send_request(app)
    assert actual.content == CONTENT[:size]
    assert (actual.status_code, actual.headers) == (200, expected.headers)
    assert max(app.body_sizes) == min(size, CHUNK_BYTES)
    assert [file.closed for file in opened_files] == [True]


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("HEAD", {}, 200),
        ("HEAD", {"range": "bytes=5-9"}, 206),
        ("GET", {"range": "bytes=5-500000"}, 206),
        ("GET", {"range": "bytes=-10"}, 206),
        ("GET", {"range": "bytes=0-1,10-19"}, 206),
        ("GET", {"range": "bytes=99999999-"}, 416),
        ("GET", {"range": "bytes=0-1", "if-range": '"stale"'}, 200),
    ],
)
async def test_ranges_and_head_are_unchanged(loop, path, monkeypatch, method, headers, status):
    monkeypatch.setattr("starlette.responses.token_hex", lambda size: "boundary")
    expected = await send_request(create_app(path, use_pathsend=False), method, headers=headers)
    actual = await send_request(create_app(path), method, headers=headers)
    assert actual.status_code == expected.status_code == status
    assert (actual.headers, actual.content) == (expected.headers, expected.content)


@pytest.mark.parametrize("size", [50_000, 2 * CHUNK_BYTES + 5])
async def test_outer_middleware_compresses_the_file(loop, path, opened_files, size):
    path.write_bytes(b"x" * size)
    response = await send_request(create_app(path, Middleware(GZipMiddleware)))
    assert response.headers["content-encoding"] == "gzip"
    assert response.content == b"x" * size
    assert response.num_bytes_downloaded < size / 10
    assert len(opened_files) == 1


async def test_outer_middleware_sees_the_route(loop, path, opened_files):
    async def add_endpoint_header(request, call_next):
        response = await call_next(request)
        response.headers["endpoint"] = request.scope["endpoint"].__name__
        return response

    app = create_app(path, Middleware(BaseHTTPMiddleware, add_endpoint_header))
    response = await send_request(app)
    assert (response.headers["endpoint"], response.content) == ("get_file", CONTENT)
    assert len(opened_files) == 1


async def test_outer_middleware_can_substitute_its_own_file(loop, path, tmp_path):
    async def replace_response(request, call_next):
        await call_next(request)
        return FileResponse(replacement_path)

    replacement_path = tmp_path / "replacement"
    replacement_path.write_bytes(b"replacement")
    app = create_app(path, Middleware(BaseHTTPMiddleware, replace_response))
    assert (await send_request(app)).content == b"replacement"


async def test_inner_base_http_middleware_forwards_the_path(loop, path, opened_files):
    inner_app = BaseHTTPMiddleware(
        FileResponse(path), lambda request, call_next: call_next(request)
    )
    assert (await send_request(PathSendMiddleware(inner_app))).content == CONTENT
    assert len(opened_files) == 1


async def test_headers_of_a_stream_are_sent_before_its_body_exists(loop):
    async def generate_body():
        await headers_received.wait()
        yield b"event"

    headers_received = asyncio.Event()
    app = PathSendMiddleware(StreamingResponse(generate_body()))
    async with run_uvicorn(app) as client, client.stream("GET", "/") as response:
        headers_received.set()
        assert await response.aread() == b"event"


@pytest.mark.parametrize("declared_size", [0, 100, CHUNK_BYTES, CHUNK_BYTES + 100])
async def test_file_that_grew_is_cut_at_the_declared_length(loop, path, declared_size):
    os.truncate(path, declared_size)
    app = create_app(path, stat_result=path.stat())
    path.write_bytes(CONTENT)
    async with run_uvicorn(app) as client:
        for _ in range(2):  # The second request reuses the connection.
            assert (await client.get("/")).content == CONTENT[:declared_size]
    assert app.error is None


@pytest.mark.parametrize("actual_size", [0, 100, CHUNK_BYTES, len(CONTENT) - 1])
async def test_file_that_shrank_aborts_the_response(loop, path, opened_files, actual_size):
    app = create_app(path, stat_result=path.stat())
    os.truncate(path, actual_size)
    with pytest.raises(httpx.RemoteProtocolError):
        await send_request(app)
    assert isinstance(app.error, RuntimeError)
    assert f"after {actual_size} bytes, but Content-Length is {len(CONTENT)}" in str(app.error)
    assert opened_files[0].closed


async def test_file_that_vanished_aborts_the_response(loop, path):
    app = create_app(path, stat_result=path.stat())
    path.unlink()
    with pytest.raises(httpx.RemoteProtocolError):
        await send_request(app)
    assert isinstance(app.error, FileNotFoundError)


@pytest.mark.parametrize("request_body", [b"", bytes(200_000)], ids=["no body", "unread body"])
async def test_slow_client_pauses_the_read_and_a_disconnect_stops_it(
    loop, path, opened_files, request_body
):
    os.truncate(path, LARGE_FILE_BYTES)
    app = create_app(path)
    async with run_uvicorn(app) as client:
        async with client.stream("POST", "/", content=request_body):
            sent_count = 0
            while not sent_count or sent_count < len(app.body_sizes):
                sent_count = len(app.body_sizes)
                await asyncio.sleep(0.05)
            assert not app.finished.is_set()
            assert await opened_files[0].tell() < LARGE_FILE_BYTES / 2
        await asyncio.wait_for(app.finished.wait(), TIMEOUT_SECONDS)
    assert sum(app.body_sizes) < LARGE_FILE_BYTES / 2
    assert app.error is None
    assert opened_files[0].closed


class ScriptedServer:
    """An ASGI server that delivers each queued message once, and accepts sends on demand."""

    def __init__(self, max_sent_messages=100):
        self.incoming = asyncio.Queue()
        self.outgoing = asyncio.Queue(max_sent_messages)

    async def run_app(self, app, method="GET"):
        scope = {"type": "http", "method": method}
        await PathSendMiddleware(app)(scope, self.receive, self.outgoing.put)

    async def receive(self):
        message = await self.incoming.get()
        if isinstance(message, Exception):
            raise message
        return message

    def drain_messages(self):
        return [self.outgoing.get_nowait() for _ in range(self.outgoing.qsize())]


def create_raw_app(path, headers=()):
    async def send_path(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": PATHSEND, "path": str(path)})

    return send_path


async def test_whole_file_is_sent_without_content_length(loop, path):
    server = ScriptedServer()
    await server.run_app(create_raw_app(path))
    _, *bodies = server.drain_messages()
    assert b"".join(message["body"] for message in bodies) == CONTENT
    assert [message["more_body"] for message in bodies] == [True] * (len(bodies) - 1) + [False]


async def test_headers_may_be_an_iterator_in_any_case(loop, path):
    server, headers = ScriptedServer(), [(b"Content-Length", b"5")]
    await server.run_app(create_raw_app(path, iter(headers)))
    start, body = server.drain_messages()
    assert (start["headers"], body["body"], body["more_body"]) == (headers, CONTENT[:5], False)


async def test_head_request_does_not_open_the_file(loop, path, opened_files):
    server = ScriptedServer()
    await server.run_app(create_raw_app(path, [(b"content-length", b"5")]), "HEAD")
    _, body = server.drain_messages()
    assert (body["body"], body["more_body"], opened_files) == (b"", False, [])


async def test_cancelling_closes_the_file_and_leaves_no_task(loop, path, opened_files):
    server, initial_tasks = ScriptedServer(max_sent_messages=1), asyncio.all_tasks()
    request_task = asyncio.create_task(server.run_app(create_raw_app(path)))
    for _ in range(2):
        await server.outgoing.get()
    request_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request_task
    await asyncio.sleep(0)
    assert opened_files[0].closed
    assert asyncio.all_tasks() == initial_tasks


@pytest.mark.parametrize("listens_first", [True, False], ids=["before", "during"])
async def test_single_disconnect_reaches_both_app_and_transfer(loop, path, listens_first):
    async def listen_and_send_response(scope, receive, send):
        async def listen_for_disconnect():
            if not listens_first:
                await transfer_started.wait()
            received.append(await receive())

        await asyncio.gather(listen_for_disconnect(), create_raw_app(path)(scope, receive, send))

    os.truncate(path, LARGE_FILE_BYTES)
    server, transfer_started, received = ScriptedServer(max_sent_messages=2), asyncio.Event(), []
    request_task = asyncio.create_task(server.run_app(listen_and_send_response))
    for _ in range(3):
        await server.outgoing.get()
    transfer_started.set()
    await asyncio.sleep(0)
    assert received == []
    server.incoming.put_nowait({"type": "http.disconnect"})
    sent_after_disconnect = []
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not request_task.done():
            sent_after_disconnect += server.drain_messages()
            await asyncio.sleep(0.001)
    await request_task
    assert received == [{"type": "http.disconnect"}]
    assert len(sent_after_disconnect) <= 3  # Two messages were queued, and one was being read.


async def test_error_from_receive_ends_the_transfer(loop, path, opened_files):
    os.truncate(path, LARGE_FILE_BYTES)
    server = ScriptedServer()
    server.incoming.put_nowait(ConnectionResetError())
    with pytest.raises(ConnectionResetError):
        await server.run_app(create_raw_app(path))
    assert opened_files[0].closed


@pytest.mark.parametrize(
    "scope",
    [{"type": "lifespan"}, {"type": "websocket"}, {"type": "http", "extensions": {PATHSEND: {}}}],
    ids=["lifespan", "websocket", "server has pathsend"],
)
async def test_other_scopes_are_passed_through(loop, scope):
    async def record_arguments(*arguments):
        actual.extend(arguments)

    actual, expected = [], [scope, object(), object()]
    await PathSendMiddleware(record_arguments)(*expected)
    assert list(map(id, actual)) == list(map(id, expected))


async def test_outer_scope_receives_the_apps_changes_but_not_the_extension(loop):
    async def route_request_and_fail(scope, receive, send):
        assert scope["extensions"] == {"tls": {}, PATHSEND: {}}
        scope["route"] = "/items"
        outer_scope["user"] = "changed by outer middleware"
        raise LookupError

    outer_scope = {"type": "http", "extensions": {"tls": {}}, "user": "original"}
    with pytest.raises(LookupError):
        await PathSendMiddleware(route_request_and_fail)(outer_scope, None, None)
    assert outer_scope == {
        "type": "http",
        "extensions": {"tls": {}},
        "user": "changed by outer middleware",
        "route": "/items",
    }
