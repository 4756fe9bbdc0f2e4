"""`python -m reactorloop` in child processes, and its advice for servers."""

import json
import os
import re
import signal
import subprocess
import textwrap

import pytest
from loop_helpers import HOST, WINDOWS, build_python_command, run_python
from observe_helpers import create_sandbox, fetch_text, find_free_port, wait_until

PROCESS_TREE_PROGRAM = """
    import asyncio, multiprocessing, subprocess, sys
    def mark_trace(): pass
    async def print_loop_module(role):
        asyncio.get_running_loop().call_soon(mark_trace)
        await asyncio.sleep(0)
        print(role, type(asyncio.get_running_loop()).__module__, flush=True)
    def run_worker(role):
        asyncio.run(print_loop_module(role))
    if __name__ == "__main__":
        run_worker(sys.argv[1])
        if sys.argv[1] == "first":
            subprocess.run([sys.executable, __file__, "child"], check=True)
            subprocess.run([sys.executable, "-c", "pass"], check=True)
            for method in multiprocessing.get_all_start_methods():
                context = multiprocessing.get_context(method)
                worker = context.Process(target=run_worker, args=[method])
                worker.start()
                worker.join()
"""
OTHER_LOOP_PROGRAM = """
    import asyncio, multiprocessing, sys, types
    def run_worker():
        sys.modules.update(dict.fromkeys(sys.argv[1:], types))
        for _ in range(2):
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(asyncio.sleep(0))
    if __name__ == "__main__":
        {}
"""
TWO_WORKERS = """context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=run_worker) for _ in "ab"]
        [worker.start() for worker in workers], [worker.join() for worker in workers]"""


def launch_program(directory, source, *arguments, options=()):
    (directory / "program.py").write_text(textwrap.dedent(source))
    command = "-m", "reactorloop", *options, "program.py", *arguments
    return run_python(*command, cwd=directory, environment={"TMPDIR": str(directory)})


def read_event_names(path):
    return [event["name"] for event in json.loads(path.read_text())["traceEvents"]]


def test_every_kind_of_child_uses_the_loop_and_saves_a_trace(tmp_path):
    result = launch_program(
        tmp_path, PROCESS_TREE_PROGRAM, "first", options=["--trace", "out.json"]
    )
    assert (result.returncode, result.stderr) == (0, "")
    loops = dict(map(str.split, result.stdout.splitlines()))
    kinds = {"first", "child", "spawn", *([] if WINDOWS else ["fork", "forkserver"])}
    assert loops == dict.fromkeys(kinds, "reactorloop")
    traces = [tmp_path / "out.json", *tmp_path.glob("out.*.json")]
    assert [read_event_names(path).count("mark_trace") for path in traces] == [1] * len(kinds)


def test_a_child_still_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'custom'")
    program = f"""
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += os.pathsep + {str(tmp_path)!r}
        child = "import sitecustomize, sys; print(sitecustomize.mark, 'startup' in str(sys.path))"
        subprocess.run([sys.executable, "-c", child])
        subprocess.run([sys.executable, "-c", "print('reactorloop' in __import__('sys').modules)"])
    """
    result = launch_program(tmp_path, program)
    assert (result.stdout, result.stderr) == ("custom False\nTrue\n", "")


@pytest.mark.parametrize(
    ("start", "server", "advice"),
    [
        ("run_worker()", [], "Make it call reactorloop.new_event_loop"),
        (TWO_WORKERS, ["uvicorn.server"], "Give uvicorn `--loop reactorloop:new_event_loop`"),
    ],
    ids=["alone", "workers"],
)
def test_notice_about_another_loop_is_printed_once(tmp_path, start, server, advice):
    result = launch_program(tmp_path, OTHER_LOOP_PROGRAM.format(start), *server)
    (notice,) = result.stderr.splitlines()
    assert ("SelectorEventLoop instead" in notice, advice in notice) == (True, True)
    assert (result.returncode, os.listdir(tmp_path)) == (0, ["program.py"])


@pytest.mark.posix("SIGTERM that a process can catch")
@pytest.mark.parametrize("reraises_signal", [False, True])
def test_a_trace_is_written_after_sigterm(tmp_path, reraises_signal):
    program = f"""
        import asyncio, signal
        async def serve():
            caught = []
            if {reraises_signal}:
                previous_handler = signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
            await asyncio.sleep(0)
            print("ready", flush=True)
            while not caught:
                await asyncio.sleep(0.01)
            signal.signal(signal.SIGTERM, previous_handler)
            signal.raise_signal(signal.SIGTERM)
        asyncio.run(serve())
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = build_python_command("-m", "reactorloop", "--trace", "out.json", "program.py")
    with subprocess.Popen(**command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert (process.returncode, "serve" in read_event_names(tmp_path / "out.json")) == (
        -signal.SIGTERM,
        True,
    )


LOOP_NAME_APP = """
import asyncio
async def app(scope, receive, send):
    if scope["type"] == "http":
        body = type(asyncio.get_running_loop()).__module__.encode()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})
"""


@pytest.mark.posix("gunicorn or uvloop")
@pytest.mark.parametrize(
    "server",
    [
        "uvicorn service:app --port {port}",
        "granian service:app --interface asginl --port {port}",
        "gunicorn service:app -k asgi --asgi-lifespan off --no-control-socket -b {host}:{port}",
    ],
    ids=lambda server: server.split()[0],
)
def test_following_the_advice_puts_the_server_on_the_loop(server):
    pytest.importorskip("uvloop")  # Each of these servers prefers it to asyncio's loop.
    pytest.importorskip(server.split()[0])

    def start_and_query(sandbox, *options):
        port = find_free_port()
        arguments = "-m", "reactorloop", "-m", *server.format(host=HOST, port=port).split()
        with sandbox.start_python(*arguments, *options, REACTORLOOP_INSPECT="0"):
            loop_module = wait_until(lambda: fetch_text(port, "/"))
        return loop_module, re.findall("reactorloop: .*`(.*)`", sandbox.read_log())

    with create_sandbox() as sandbox:
        (sandbox.directory / "service.py").write_text(LOOP_NAME_APP)
        loop_module, (advice,) = start_and_query(sandbox)
        assert loop_module != "reactorloop"
        assert start_and_query(sandbox, *advice.split()) == ("reactorloop", [])
