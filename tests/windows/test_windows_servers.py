"""uvicorn and aiohttp, started as documented, serve requests and stop on Ctrl-C."""

import asyncio
import socket
import subprocess

import pytest
from loop_helpers import HOST, LARGE_PAYLOAD, build_python_command

aiohttp = pytest.importorskip("aiohttp")

APPLICATION = """
import asyncio, signal, threading

def build_response_body(path, body):
    if path == "/stop":
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    return type(asyncio.get_running_loop()).__module__.encode() + body

async def asgi_app(scope, receive, send):
    body, more_body = b"", True
    while more_body:
        message = await receive()
        body, more_body = body + message["body"], message["more_body"]
    await send({"type": "http.response.start", "status": 200})
    response_body = build_response_body(scope["path"], body)
    await send({"type": "http.response.body", "body": response_body})

def serve_with_aiohttp(host, port):
    import reactorloop
    from aiohttp import web

    async def handle_request(request):
        return web.Response(body=build_response_body(request.path, await request.read()))

    application = web.Application(client_max_size=2**22)
    application.router.add_post("/{path:.*}", handle_request)
    web.run_app(application, host=host, port=port, loop=reactorloop.new_event_loop())
"""
UVICORN_ARGUMENTS = (
    "-m uvicorn application:asgi_app --loop reactorloop:new_event_loop"
    " --lifespan off --no-access-log"
)


@pytest.mark.parametrize("server", ["uvicorn h11", "uvicorn httptools", "aiohttp"])
async def test_server_responds_to_aiohttp_client_and_stops_on_sigint(reactor, server, tmp_path):
    async def check_post(path, body):
        async with session.post(f"http://{HOST}:{port}{path}", data=body) as response:
            assert await response.read() == b"reactorloop" + body

    (tmp_path / "application.py").write_text(APPLICATION)
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["-c", f"import application; application.serve_with_aiohttp({HOST!r}, {port})"]
    if server != "aiohttp":
        for package in server.split():
            pytest.importorskip(package)
        arguments = [*UVICORN_ARGUMENTS.split(), "--http", server.split()[1], "--port", port]
    with subprocess.Popen(
        **build_python_command(*arguments), cwd=tmp_path, stderr=subprocess.PIPE
    ) as child:
        try:
            async with aiohttp.ClientSession() as session:
                while not await is_listening(port):
                    assert child.poll() is None, child.stderr.read()
                await asyncio.gather(*(check_post("/", b"%d" % number) for number in range(200)))
                await check_post("/", LARGE_PAYLOAD[:1_000_000])
                await check_post("/stop", b"")
            log = child.communicate(timeout=30)[1]
        finally:
            child.kill()
    assert (child.returncode, "Traceback" in log, "Warning" in log) == (0, False, False), log


async def is_listening(port):
    try:
        (await asyncio.open_connection(HOST, port))[1].close()
    except ConnectionRefusedError:
        return await asyncio.sleep(0.1, False)
    return True
