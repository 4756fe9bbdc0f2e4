"""Third-party tools that patch the standard library, each in a subprocess with no exporter."""

import importlib.util
import sys

import pytest
from loop_helpers import check_python_output

PREAMBLE = """
import asyncio, importlib, sys
def run_main(main):
    with asyncio.Runner(loop_factory=importlib.import_module(sys.argv[1]).new_event_loop) as runner:
        return runner.run(main)
"""


@pytest.fixture(params=["asyncio", "reactorloop"])
def run_with_tool(request):
    """A function that runs `program` on each loop and returns its stdout."""

    def run_program(package, program, prelude=""):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed for this Python version")
        return check_python_output(
            prelude + PREAMBLE + program, "-Wignore", arguments=[request.param]
        )

    return run_program


@pytest.mark.parametrize("prelude", ["", "import reactorloop.fs"], ids=["before", "after"])
def test_sentry_attributes_each_job_to_its_request(run_with_tool, prelude):
    program = """
import sentry_sdk
from loop_helpers import NOOP_COMMAND
from sentry_sdk.integrations.asyncio import AsyncioIntegration

def print_event(event, hint):
    print(event["message"], event["tags"]["request"])  # returning None drops the event

async def handle_request(name):
    with sentry_sdk.isolation_scope() as scope:
        scope.set_tag("request", name)
        await asyncio.get_running_loop().run_in_executor(None, sentry_sdk.capture_message, name)
        await (await asyncio.create_subprocess_exec(*NOOP_COMMAND)).wait()

async def main():
    sentry_sdk.init(before_send=print_event, integrations=[AsyncioIntegration()])
    for name in "abc":
        await asyncio.create_task(handle_request(name))

run_main(main())
"""
    assert run_with_tool("sentry_sdk", program, prelude) == "a a\nb b\nc c\n"


def test_opentelemetry_span_propagates_to_a_job(run_with_tool):
    program = """
from opentelemetry import trace
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import TracerProvider

async def main():
    loop, tracer = asyncio.get_running_loop(), TracerProvider().get_tracer("test")
    await loop.run_in_executor(None, int)
    ThreadingInstrumentor().instrument()
    for name in "abc":
        with tracer.start_as_current_span(name):
            print((await loop.run_in_executor(None, trace.get_current_span)).name)

run_main(main())
"""
    assert run_with_tool("opentelemetry", program) == "a\nb\nc\n"


def test_freezegun_advances_timers_unless_real_asyncio_is_set(run_with_tool):
    program = """
import freezegun

async def main():
    with freezegun.freeze_time("2020-01-01") as frozen:
        sleeper = asyncio.create_task(asyncio.sleep(3600, "woken"))
        await asyncio.sleep(0)
        frozen.tick(3601)
        print(await sleeper)
    with freezegun.freeze_time("2020-01-01", real_asyncio=True):
        print(await asyncio.sleep(0.01, "slept"))

run_main(main())
"""
    assert run_with_tool("freezegun", program) == "woken\nslept\n"


@pytest.mark.parametrize("run_with_tool", ["reactorloop"], indirect=True)
@pytest.mark.posix("selector in its default loop")
def test_gevent_greenlets_run_concurrently_with_the_loop(run_with_tool):
    """The standard loop treats a worker greenlet as the loop's thread, and misses its results."""
    program = """
import gevent, hashlib, time, reactorloop

async def handle_echo(reader, writer):
    writer.write(await reader.read(9))
    writer.close()

async def main():
    loop = asyncio.get_running_loop()
    loop.set_debug(True)
    loop.slow_callback_duration = 60
    event = gevent.event.Event()
    print(await asyncio.gather(asyncio.to_thread(event.wait, 20), asyncio.to_thread(event.set)))
    called = loop.create_future()
    gevent.spawn_later(0.01, loop.call_soon_threadsafe, called.set_result, "called")
    print(await called)
    greenlet = gevent.spawn_later(0.01, int)
    while not greenlet.dead:
        await asyncio.sleep(0)
    async with await asyncio.start_server(handle_echo, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"echo")
        print(await reader.read())
        writer.close()
    data = bytes(100_000)
    print(await reactorloop.hashing.digest("sha256", data) == hashlib.sha256(data).digest())
    with reactorloop.Executor(2) as executor:
        print(executor.submit(time.sleep, 0.01).result(), await executor.run(int, "7"))

run_main(main())
"""
    prelude = "from gevent import monkey; monkey.patch_all()"
    output = run_with_tool("gevent", program, prelude)
    assert output == "[True, None]\ncalled\nb'echo'\nTrue\nNone 7\n"


@pytest.mark.posix("Unix sockets")
def test_blockbuster_finds_no_blocking_call_in_a_unix_server(run_with_tool):
    program = """
import blockbuster, os, tempfile

async def main():
    with blockbuster.blockbuster_ctx():
        server = await asyncio.get_running_loop().create_unix_server(asyncio.Protocol, path)
        server.close()

with tempfile.TemporaryDirectory() as directory:
    path = os.path.join(directory, "socket")
    run_main(main())
    print(os.listdir(directory))
"""
    assert run_with_tool("blockbuster", program) == "[]\n"


@pytest.mark.parametrize("patch_time", ["before_the_run", "during_the_run"])
def test_nest_asyncio_runs_the_loop_inside_a_task(run_with_tool, patch_time):
    program = f"""
import nest_asyncio2

async def handle_echo(reader, writer):
    writer.write(asyncio.run(reader.read(9)))
    writer.close()

async def handle_request(depth):
    if depth:
        return asyncio.run(handle_request(depth - 1))
    async with await asyncio.start_server(handle_echo, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(await asyncio.sleep(0.01, await asyncio.to_thread(bytes, b"echo")))
        reply = await reader.read()
        writer.close()
        return reply

async def main():
    nest_asyncio2.apply()
    other_task = asyncio.create_task(asyncio.sleep(0, "other task"))
    reply = asyncio.run(handle_request(3))
    print(reply, other_task.result(), asyncio.get_running_loop().is_running())

loop = importlib.import_module(sys.argv[1]).new_event_loop()
if {patch_time == "before_the_run"}:
    nest_asyncio2.apply(loop)
loop.run_until_complete(main())
print(loop.is_running())
loop.close()
"""
    assert run_with_tool("nest_asyncio2", program) == "b'echo' other task True\nFalse\n"


def test_pyinstrument_attributes_await_time_to_the_awaiting_coroutine(run_with_tool):
    program = """
import pyinstrument, time

async def wait_for_timer():
    await asyncio.sleep(0.05)

async def wait_for_thread():
    await asyncio.to_thread(time.sleep, 0.05)

async def main():
    with pyinstrument.Profiler(async_mode="enabled") as profiler:
        await wait_for_timer()
        await wait_for_thread()
    awaits = [stack for stack, _ in profiler.last_session.frame_records if "[await]" in stack]
    for name in "wait_for_timer", "wait_for_thread":
        print(any(frame.startswith(name) for stack in awaits for frame in stack))

import os
os.environ["PYINSTRUMENT_IGNORE_OVERHEAD_WARNING"] = "1"
run_main(main())
"""
    assert run_with_tool("pyinstrument", program) == "True\nTrue\n"


@pytest.mark.posix("signal handlers")
def test_signal_handler_works_under_pyfakefs(run_with_tool):
    program = """
import signal
from pyfakefs.fake_filesystem_unittest import Patcher

async def main():
    received = asyncio.Event()
    with Patcher():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, received.set)
        signal.raise_signal(signal.SIGUSR1)
        print(await received.wait())

run_main(main())
"""
    assert run_with_tool("pyfakefs", program) == "True\n"


@pytest.mark.posix("cat")
def test_child_process_is_reaped_under_pyfakefs(run_with_tool):
    program = """
from pyfakefs.fake_filesystem_unittest import Patcher

async def main():
    child = await asyncio.create_subprocess_exec("cat", stdin=asyncio.subprocess.PIPE)
    with Patcher():
        child.kill()
        print(await child.wait())

run_main(main())
"""
    assert run_with_tool("pyfakefs", program) == "-9\n"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in 3.15")
@pytest.mark.parametrize("module", ["asyncio", "reactorloop"])
def test_open_objects_are_finalized_with_all_imports_lazy(module):
    program = f"""
        import asyncio, socket, {module}
        from loop_helpers import NOOP_COMMAND

        async def main():
            local, peer = socket.socketpair()
            await asyncio.to_thread(int)
            await (await asyncio.create_subprocess_exec(*NOOP_COMMAND)).wait()
            return await loop.create_connection(asyncio.Protocol, sock=local), peer

        loop = {module}.new_event_loop()
        connection = loop.run_until_complete(main())
        idle_loop = {module}.new_event_loop()
        print("exiting")
    """
    assert check_python_output(program, "-X", "lazy_imports=all") == "exiting\n"
