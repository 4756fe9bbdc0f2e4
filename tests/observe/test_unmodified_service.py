"""Diagnosing faults in unmodified services on two uvicorn workers."""

import contextlib
import json
import os
import re
import signal
import threading

import pytest
from observe_helpers import (
    HAS_GIL,
    fetch_text,
    find_free_port,
    find_line_number,
    needs_ptrace,
    send_request,
    wait_until,
)

pytestmark = [pytest.mark.daemon, pytest.mark.posix("Unix sockets")]

ASGI_SERVICE = """
import asyncio, ctypes, os, time

never, leaked = asyncio.Event(), set()
sleep_with_gil = ctypes.PyDLL(None).usleep

def wait_for_file(name):
    while not os.path.exists(name): time.sleep(0.02)  # polls

async def block_loop():
    time.sleep(0.5)  # blocks

async def hang():
    wait_for_file("resume")

def search():
    time.sleep(0.05)
    sleep_with_gil(700_000)  # holds
    time.sleep(0.05)

async def hold_gil():
    await asyncio.to_thread(search)

def export():
    wait_for_file("drain")

async def fill_pool():
    leaked.update(asyncio.create_task(asyncio.to_thread(export)) for _ in range(40))

async def notify():
    await never.wait()  # leaks

async def leak_tasks():
    leaked.update(asyncio.create_task(notify()) for _ in range(500))

async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    if scope["path"] != "/":
        await globals()[scope["path"][1:]]()
    await send({"type": "http.response.body", "body": b"%d" % os.getpid()})
"""


def test_log_or_dump_names_the_cause_of_each_fault(sandbox):
    (sandbox.directory / "shop.py").write_text(ASGI_SERVICE)
    port = find_free_port()
    server = f"-m uvicorn shop:app --workers 2 --port {port} --lifespan off --no-access-log"
    server += " --loop reactorloop:new_event_loop --timeout-worker-healthcheck 60"

    def wait_for_log(name, verb, marker):
        location = rf"at \S+shop.py:{find_line_number(marker, ASGI_SERVICE)}\b"
        pattern = rf"^{name} \(.*\) {verb} the loop for (\S+) s {location}.*\(process (\d+)\)$"
        match = wait_until(lambda: re.search(pattern, sandbox.read_log(), re.M))
        return float(match[1]), int(match[2])

    with sandbox.start_python(*server.split(), REACTORLOOP_SLOW="0.2"):
        try:
            wait_until(lambda: sandbox.read_log().count("Started server process") == 2)
            assert len(sandbox.get_dump()) == 2

            pid = int(fetch_text(port, "/block_loop"))
            seconds, logged_pid = wait_for_log("block_loop", "blocked", "# blocks")
            assert (seconds >= 0.5, logged_pid) == (True, pid)

            with send_request(port, "/hang") as connection:
                _, pid = wait_for_log("wait_for_file", "has been blocking", "# polls")
                text = sandbox.get_output("dump", pid)
                assert re.search(r"STUCK for .* in wait_for_file at \S+shop.py", text)
                assert f'shop.py", line {find_line_number("resume", ASGI_SERVICE)}, in hang' in text
                (sandbox.directory / "resume").touch()
                assert int(connection.getresponse().read()) == pid

            if HAS_GIL:
                pid = int(fetch_text(port, "/hold_gil"))
                assert wait_for_log("search", "blocked", "# holds")[1] == pid
                assert "search (thread asyncio_0, holding the GIL)" in sandbox.read_log()

            # The response is sent before the tasks submit their jobs.
            pid = int(fetch_text(port, "/fill_pool"))
            pattern = r"asyncio: FULL, (\d+) of \1 workers busy"
            text = wait_until(lambda: re.search(pattern, sandbox.get_output("dump", pid))).string
            assert re.search(r"\d+ running on pool asyncio: export\n.* awaited by task Task-", text)

            pid = int(fetch_text(port, "/leak_tasks"))
            pattern = rf"500 in notify at \S+shop.py:{find_line_number('# leaks', ASGI_SERVICE)},"
            wait_until(lambda: re.search(pattern, sandbox.get_output("dump", pid)))
        finally:
            print(sandbox.read_log())  # pytest shows this if the test fails.
            (sandbox.directory / "resume").touch()
            (sandbox.directory / "drain").touch()
    assert "Traceback" not in sandbox.read_log()


FASTAPI_SERVICE = """
import os, re, signal, time
from fastapi import FastAPI

app = FastAPI()

def compute_for(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline: pass

@app.get("/users")
async def list_users(): return os.getpid()

@app.get("/orders")
async def list_orders(): return os.urandom(16).hex()

@app.get("/cart")
async def get_cart(): compute_for(0.0002)

@app.get("/stock")
async def get_stock(): return []

@app.get("/prices")
async def get_prices(): compute_for(0.04)

@app.get("/search")
async def search_catalog():
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)  # This lets the test end the hang.
    open(f"hung.{os.getpid()}", "w").close()
    re.fullmatch("(a+)+", "a" * 60 + "b")  # backtracks

@app.get("/export")
def export_report():
    while not os.path.exists("drain"): time.sleep(0.1)
"""
ENDPOINTS = {
    "/users": "list_users",
    "/orders": "list_orders",
    "/cart": "get_cart",
    "/stock": "get_stock",
    "/prices": "get_prices",
}


@contextlib.contextmanager
def generate_load(port):
    def send_requests():
        while not stopped.is_set():
            for path in ENDPOINTS:
                fetch_text(port, path)

    stopped = threading.Event()
    (thread := threading.Thread(target=send_requests)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@needs_ptrace
@pytest.mark.timeout(120)
@pytest.mark.parametrize("has_inspector", [False, True])
def test_hot_endpoint_saturated_pool_and_gil_hang_are_found_by_name(sandbox, has_inspector):
    (sandbox.directory / "shop.py").write_text(FASTAPI_SERVICE)
    port = find_free_port()
    server = f"-m uvicorn shop:app --workers 2 --port {port} --no-access-log"
    server += " --loop reactorloop:new_event_loop --timeout-worker-healthcheck 120"
    variables = {"REACTORLOOP_INSPECT": "1" if has_inspector else ""}
    with (
        sandbox.start_python(*server.split(), **variables) as master,
        contextlib.ExitStack() as stack,
    ):
        wait_until(lambda: sandbox.read_log().count("Application startup complete") == 2)
        wait_until(lambda: all(fetch_text(port, path) for path in ENDPOINTS))
        workers = [dump for dump in sandbox.get_dump(master.pid) if dump["loops"]]
        assert [("note" not in dump) for dump in workers] == [has_inspector] * 2

        with generate_load(port):
            screen = sandbox.get_output("top", master.pid, "--interval", "1.5")
        first_row = screen.partition("Mostly in")[2].splitlines()[1]
        assert re.search(r"get_prices .* compute_for \(shop.py:\d+\)", first_row), screen
        if has_inspector:
            sandbox.get_output("trace", master.pid)
            traces = [
                json.loads(path.read_text()) for path in sandbox.directory.glob("trace.*.json")
            ]
            names = {event["name"] for trace in traces for event in trace["traceEvents"]}
            assert (len(traces), set(ENDPOINTS.values()) - names) == (2, set())

        stack.callback((sandbox.directory / "drain").touch)
        for _ in range(100):  # At least one worker gets more than anyio's limit of 40.
            stack.enter_context(send_request(port, "/export"))
        patterns = ["40 in export_report at ", r"\d+ in .*, waiting for Event.wait"]
        if has_inspector:
            patterns.append("AnyIO worker thread: FULL, 40 of 40 workers busy")
        for pattern in patterns:
            wait_until(lambda: re.search(pattern, sandbox.get_output("dump", master.pid)))  # noqa: B023
        stack.close()

        with send_request(port, "/search"):
            (marker,) = wait_until(lambda: list(sandbox.directory.glob("hung.*")))
            hung_pid = int(marker.suffix[1:])
            try:
                text = sandbox.get_output("dump", master.pid, "--timeout", "1")
                screen = sandbox.get_output(
                    "top", hung_pid, "--timeout", "0.2", "--interval", "0.3"
                )
            finally:
                os.kill(hung_pid, signal.SIGUSR1)
        line_number = find_line_number("# backtracks", FASTAPI_SERVICE)
        assert re.search(rf"in search_catalog at \S+shop.py:{line_number} \(task Task-", text)
        assert re.search(rf"% .* search_catalog \(shop.py:{line_number}\)", screen)
