"""`dump` and `top` on a process that has no inspector, or whose inspector cannot run."""

import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
from loop_helpers import build_sleep_command, run_python
from observe_helpers import find_line_number, needs_gil, needs_ptrace, wait_until

from reactorloop._cpython.unwinder import Unwinder

pytestmark = [pytest.mark.daemon, needs_ptrace]

GIL_HOLDING_PROGRAM = """
    import asyncio, ctypes, {module}
    async def consume(queue):
        await queue.get()
    def hold_gil():
        library = ctypes.PyDLL(None)
        library.write(1, b"holding\\n", 8), library.pause()
    async def main():
        queue = asyncio.Queue()
        tasks = [asyncio.create_task(consume(queue)) for _ in range(300)]
        await asyncio.sleep(0)
        hold_gil()
    {module}.run(main())
"""


@pytest.mark.parametrize(
    ("module", "inspect", "reason"),
    [
        ("reactorloop", "", "no inspector"),
        ("asyncio", "", "no inspector"),
        pytest.param("reactorloop", "1", "the GIL is held", marks=needs_gil),
    ],
)
def test_dump_reads_stacks_and_tasks_while_the_gil_is_held(sandbox, module, inspect, reason):
    program = GIL_HOLDING_PROGRAM.format(module=module)
    with sandbox.start_program(program, REACTORLOOP_INSPECT=inspect) as process:
        (dump,) = sandbox.get_dump(process.pid, "--timeout", "0.3")
        text = sandbox.get_output("dump", process.pid, "--timeout", "0.3")
    (loop,) = dump["loops"]
    assert loop["running"]["place"]["line"] == find_line_number("pause()", program)
    assert (loop["running"]["task"], loop["tasks"]["count"], loop["timers"]) == (
        "Task-1",
        301,
        None,
    )
    assert re.search(r"300 in consume at \S+, waiting for Queue.get", text)
    assert (reason in text, "Only the inspector adds" in text) == (True, True)
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("inspect", ["", "1"])
def test_top_is_not_biased_towards_calls_that_release_the_gil(sandbox, inspect):
    program = """
        import asyncio, os, time, reactorloop
        def create_request_id():
            return os.urandom(16)  # This takes microseconds, and releases the GIL.
        def compute_prices():
            deadline = time.perf_counter() + 0.001
            while time.perf_counter() < deadline: pass
        async def handle_request():
            create_request_id()
            compute_prices()
        async def main():
            print("ready")
            while True:
                await asyncio.gather(*[handle_request() for _ in range(16)])
        reactorloop.run(main())
    """
    with sandbox.start_program(program, REACTORLOOP_INSPECT=inspect) as process:
        screen = sandbox.get_output("top", process.pid, "--interval", "1")
    first_row = screen.partition("Mostly in")[2].splitlines()[1]
    assert re.search(r"handle_request.* compute_prices \(program.py", first_row), screen


@needs_gil
@pytest.mark.skipif(sys.version_info < (3, 15), reason="the unwinder reports no thread status")
def test_top_names_another_thread_that_holds_the_gil(sandbox):
    program = """
        import asyncio, reactorloop
        def render_report():
            print("ready")
            while True: pass
        reactorloop.run(asyncio.to_thread(render_report))
    """
    with sandbox.start_program(program, REACTORLOOP_INSPECT="") as process:
        assert "render_report (thread)" in sandbox.get_output(
            "top", process.pid, "--interval", "0.3"
        )


def test_errors_distinguish_a_missing_process_from_one_that_is_not_python(sandbox):
    with subprocess.Popen(build_sleep_command(60)) as process:
        try:
            wait_until(
                lambda: "same Python version" in sandbox.run_command("dump", process.pid).stderr
            )
        finally:
            process.kill()
    result = sandbox.run_command("dump", "--json", process.pid)
    assert (result.returncode, "no such process" in result.stderr) == (1, True)
    assert [sorted(entry) for entry in json.loads(result.stdout)] == [["error", "pid"]]


def test_error_names_the_missing_permission(sandbox):
    if os.geteuid() != 0:
        pytest.skip("changing the user needs root")
    client = """if True:
        import os, sys
        from reactorloop._observe.inspector import client
        client.read_processes([int(sys.argv[1])], 1)  # This imports everything while it can.
        os.setuid(65534)
        print(client.read_processes([int(sys.argv[1])], 1)[0]["error"])
    """
    with sandbox.start_program("print('ready'); input()") as process:
        result = run_python("-c", client, process.pid, environment=sandbox.environment)
    assert "CAP_SYS_PTRACE" in result.stdout, result.stderr


@pytest.mark.parametrize("error_type", [RuntimeError, SystemError])
def test_read_that_races_with_the_process_is_retried(error_type):
    unwinder = Unwinder(os.getpid())
    stack_trace = unwinder._unwinder.get_stack_trace()
    unwinder._unwinder = mock.Mock(**{"get_stack_trace.side_effect": [error_type(), stack_trace]})
    assert __file__ in {frame[0] for thread in unwinder.read_threads() for frame in thread.stack}
