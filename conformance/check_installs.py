"""Installs the package outside the checkout, from each kind of source, and runs servers on it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.environments import ROOT
from conformance.services import HOST, find_free_port, finish_wrk, start_wrk
from conformance.web_server import fetch_page, run_server

ASGI_SITE = """
import asyncio, hashlib, sys

async def app(scope, receive, send):
    assert asyncio.get_running_loop()._batches_writes, "the loop must be tuned"
    await asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", b"password", b"salt", 1000)
    module = sys.modules[type(asyncio.get_running_loop()).__module__]
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": module.__file__.encode()})
"""

AIOHTTP_EXCHANGE = """
import asyncio, os
import aiohttp, aiohttp.test_utils, aiohttp.web
import reactorloop

async def echo(request):
    return aiohttp.web.Response(body=await request.read())

async def post_and_compare(client, body):
    async with client.post("/", data=body) as response:
        return await response.read() == body

async def main():
    app = aiohttp.web.Application()
    app.router.add_post("/", echo)
    async with aiohttp.test_utils.TestClient(aiohttp.test_utils.TestServer(app)) as client:
        bodies = [os.urandom(5000 * n) for n in range(100)]
        matches = await asyncio.gather(*[post_and_compare(client, body) for body in bodies])
    print(sum(matches), isinstance(asyncio.get_running_loop(), reactorloop.Loop))

reactorloop.run(main())
"""


def run_command(*command: object, cwd: Path) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("sdist")
    build = f"import setuptools.build_meta as backend; backend.build_sdist({str(directory)!r})"
    run_command(sys.executable, "-c", build, cwd=ROOT)
    return next(directory.glob("*.tar.gz"))


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def venv(request: pytest.FixtureRequest, sdist: Path, tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp(request.param)
    run_command(sys.executable, "-m", "venv", "venv", cwd=directory)
    pip = (directory / "venv" / "bin" / "python", "-m", "pip", "--quiet")
    if request.param == "wheel":
        run_command(*pip, "wheel", "--no-deps", sdist, cwd=directory)
        source = next(directory.glob("*.whl"))
    else:
        source = sdist if request.param == "sdist" else f"git+{ROOT.as_uri()}"
    run_command(*pip, "install", source, "uvicorn", "httptools", "aiohttp", cwd=directory)
    return directory / "venv"


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_tuned_uvicorn_serves_under_load_and_exits_cleanly(
    venv: Path, stop_signal: int, tmp_path: Path
) -> None:
    (tmp_path / "shop.py").write_text(ASGI_SITE)
    port = find_free_port()
    command = [venv / "bin" / "uvicorn", "shop:app", "--loop", "reactorloop:new_event_loop"]
    command += ["--port", port, "--lifespan", "off", "--no-access-log"]
    environment = os.environ | {"REACTORLOOP_TUNE": "all"}
    with run_server(command, port, tmp_path, stop_signal, env=environment) as log:
        loop_file = Path(fetch_page(port))
        assert loop_file.is_relative_to(venv)
        assert loop_file.parent.name == "reactorloop"
        assert finish_wrk(start_wrk(f"http://{HOST}:{port}/", 1)).requests
    assert "Finished server process" in log.read_text()


def test_aiohttp_client_and_server_exchange_bodies(venv: Path, tmp_path: Path) -> None:
    assert (
        run_command(venv / "bin" / "python", "-c", AIOHTTP_EXCHANGE, cwd=tmp_path) == "100 True\n"
    )
