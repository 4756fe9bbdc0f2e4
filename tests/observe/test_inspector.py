import contextlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import time
from xml.etree import ElementTree

import pytest
from loop_helpers import WINDOWS, build_python_command, run_python
from observe_helpers import find_line_number, needs_ptrace, wait_until

import reactorloop

if not WINDOWS:
    import pty
    import termios

pytestmark = pytest.mark.daemon
posix = pytest.mark.posix("Unix sockets")

UNSAFE_NAME = "[red]\x1b[2J\n\udc80"
BUSY_SERVER = f"""
    import asyncio, concurrent.futures, socket, sys, threading, time, reactorloop

    never_set = threading.Event()
    async def consume(queue, secret):
        await queue.get()
    async def generate_lines(queue):
        yield await queue.get()  # in a generator
    async def read_lines(queue):
        async for _ in generate_lines(queue): pass
    def run_job(secret):
        never_set.wait()
    async def use_reactorloop_pool(pool):
        await asyncio.gather(pool.run(run_job, "hunter2"))
    async def use_standard_pool(pool):
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(pool, run_job, "hunter2"))
    def on_timer(secret): pass
    class ClientProtocol(asyncio.Protocol): pass
    def block_loop(secret):
        print("stuck")
        sys.stdin.readline()

    async def main():
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()
        executor = reactorloop.Executor(1, thread_name_prefix="logins")
        standard = concurrent.futures.ThreadPoolExecutor(1)
        tasks = [asyncio.create_task(consume(queue, "hunter2")) for _ in range(300)]
        tasks.append(asyncio.create_task(read_lines(queue), name={UNSAFE_NAME!a}))
        for name in "first", "second":
            tasks.append(asyncio.create_task(use_reactorloop_pool(executor), name=name))
            tasks.append(asyncio.create_task(use_standard_pool(standard), name=name))
        loop.call_later(1000, on_timer, "hunter2")
        client, server_socket = socket.socketpair()
        transport, _ = await loop.create_connection(ClientProtocol, sock=client)
        transport.write(b"hunter2" * 1_000_000)
        while executor.statistics().busy == 0 or len(threading.enumerate()) < 4:
            await asyncio.sleep(0.01)
        print(transport.get_write_buffer_size())
        await asyncio.sleep(0.05)
        asyncio.current_task().set_name("main")
        block_loop("hunter2")
    reactorloop.run(main())
"""
IDLE_PROGRAM = """
    import asyncio, sys, reactorloop
    async def main():
        print("ready")
        await asyncio.to_thread(sys.stdin.readline)
    reactorloop.run(main())
"""


@contextlib.contextmanager
def start_stuck_server(sandbox):
    with sandbox.start_program(BUSY_SERVER) as process:
        assert process.stdout.readline() == "stuck\n"
        time.sleep(0.1)
        yield process


def connect_to_inspector(sandbox, pid):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(20)
    client.connect(str(next(sandbox.directory.glob(f"reactorloop-*/{pid}.sock"))))
    return client


@posix
def test_dump_describes_a_blocked_loop(sandbox):
    with start_stuck_server(sandbox) as process:
        (dump,), text = sandbox.get_dump(), sandbox.get_output("dump", process.pid)
    (loop,) = dump["loops"]
    assert (dump["pid"], dump["program"], loop["thread"]) == (
        process.pid,
        "program.py",
        "MainThread",
    )
    running = loop["running"]
    assert (running["task"], running["seconds"] >= 0.1) == ("main", True)
    assert running["place"]["line"] == find_line_number("stdin.readline", BUSY_SERVER)
    assert [frame["function"] for frame in running["stack"]] == ["block_loop", "main"]

    groups = {group["coroutine"]: group for group in loop["tasks"]["groups"]}
    largest = loop["tasks"]["groups"][0]
    assert (largest["count"], largest["state"]) == (300, "waiting for Queue.get")
    assert largest["place"]["function"] == "consume"
    assert groups["read_lines"]["place"]["line"] == find_line_number("in a generator", BUSY_SERVER)
    assert (groups["read_lines"]["names"], groups["main"]["state"]) == ([UNSAFE_NAME], "running")
    assert running["name"] == groups["main"]["place"]["function"] == "block_loop"

    (timer,) = loop["timers"]["soonest"]
    assert (timer["callback"].split()[0], 900 < timer["remaining"] < 1000) == ("on_timer", True)
    (connection,) = loop["connections"]["fullest"]
    assert (connection["owner"], 0 < connection["queued_bytes"] < 7_000_000) == (
        "ClientProtocol",
        True,
    )

    jobs = {
        (group["pool"], group["state"], group["name"], job["task"], job["age"] > 0.1)
        for group in loop["jobs"]["groups"]
        for job in group["oldest"]
    }
    assert {job[:3] + job[4:] for job in jobs} == {
        (pool, state, "run_job", True)
        for pool in ("logins", None)
        for state in ("running", "queued")
    }
    assert {
        (None, "running", "run_job", "first", True),
        (None, "queued", "run_job", "second", True),
    } < jobs
    assert {group["place"]["function"] for group in dump["threads"]} == {"run_job"}
    (pool,) = dump["pools"]
    assert (pool["name"], pool["busy"], pool["queued"]) == ("logins", 1, 1)

    assert text.splitlines()[0].endswith("tuning: off")
    assert "STUCK for" in text.splitlines()[1]
    for part in "300 in consume at", "logins: FULL", "[red]\\x1b[2J\\n\\udc80", "bytes queued":
        assert part in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert "hunter2" not in text + json.dumps(dump)
    assert sandbox.read_log() == ""


@needs_ptrace
def test_top_and_trace_include_the_callback_in_progress(sandbox):
    with start_stuck_server(sandbox) as process:
        screen = sandbox.get_output("top", "--interval", "0.1")
        sandbox.get_output("trace", "--last", "30")
        sandbox.get_output("trace", process.pid, "-o", "recent.svg", "--last", "0.05")
    location = f"block_loop (program.py:{find_line_number('stdin.readline', BUSY_SERVER)})"
    alert, _, loop_row, _, time_row, *_ = screen.splitlines()
    assert "STUCK for" in alert
    assert (loop_row.split()[1], time_row.split()[1]) == ("100%", "100.0%")
    assert location in time_row
    events = json.loads((sandbox.directory / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("consume") == 300
    assert {event["pid"] for event in events} == {process.pid}
    titles = ElementTree.parse(sandbox.directory / "recent.svg").iterfind(".//{*}title")
    assert [title.text.partition(":")[0] for title in titles] == ["block_loop"]


@posix
@pytest.mark.parametrize("key", ["q", "Ctrl-C"])
def test_top_redraws_until_quit_and_restores_the_terminal(sandbox, key):
    program = f"""
    import threading
    threading.Thread(None, threading.Event().wait, {UNSAFE_NAME!a}, daemon=True).start()
    {IDLE_PROGRAM}"""
    primary, secondary = pty.openpty()
    original_mode = termios.tcgetattr(primary)
    with sandbox.start_program(program):
        command = build_python_command("-m", "reactorloop", "top", "--interval", "0.05")
        command["env"] |= sandbox.environment | {"TERM": "xterm"}
        with subprocess.Popen(**command, stdin=secondary, stdout=secondary) as top:
            os.close(secondary)
            output = b""
            while output.count(b"First thread") < 3:
                output += os.read(primary, 65536)
            if key == "q":
                os.write(primary, b"q")
            else:
                top.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):
                while os.read(primary, 65536):
                    pass
    assert termios.tcgetattr(primary) == original_mode
    os.close(primary)
    assert (top.returncode, rb"[red]\x1b[2J\n\udc80" in output) == (0, True)


@posix
def test_top_fits_80_columns_by_24_lines(sandbox):
    sandbox.environment |= {"COLUMNS": "80", "LINES": "24"}
    with start_stuck_server(sandbox):
        lines = sandbox.get_output("top", "--interval", "1").splitlines()
    assert (len(lines) < 24, max(map(len, lines)) <= 80) == (True, True)
    for text in (
        "STUCK for",
        "Delay p99",
        "Mostly in",
        "FULL, 1 of 1",
        "300 consume",
        "First thread",
    ):
        assert text in "\n".join(lines)


@posix
def test_top_counts_omitted_rows_and_omits_none_without_a_height(sandbox):
    sandbox.environment.pop("LINES", None)
    with start_stuck_server(sandbox):
        complete_screen = sandbox.get_output("top", "--interval", "0.1")
        sandbox.environment["LINES"] = "13"
        short_screen = sandbox.get_output("top", "--interval", "0.1")
    assert ("generate_lines" in short_screen, "State (+4 rows)" in short_screen) == (False, True)
    assert ("generate_lines" in complete_screen, " rows)" in complete_screen) == (True, False)


@posix
def test_dump_lists_the_active_tuning_options(sandbox):
    program = f"""
    from reactorloop._loop import tuning_state
    tuning_state.active_options[:] = ["gc", "gil"]{IDLE_PROGRAM}"""
    with sandbox.start_program(program, REACTORLOOP_INSPECT="true"):
        assert sandbox.get_dump()[0]["tuning"] == ["gc", "gil"]
        assert "tuning: gc, gil\n" in sandbox.get_output("dump")


@posix
def test_objects_that_raise_do_not_make_a_dump_fail(sandbox):
    program = """
        import asyncio, socket, sys, threading, reactorloop
        def fail(*_): raise SystemExit("must not escape")
        class Proxy:
            __getattr__ = __str__ = __repr__ = fail
            def __call__(self): pass
        class BadTask(asyncio.Task):
            get_name = get_coro = fail
        class BadThread(threading.Thread):
            name = property(fail)
        def wrap_itself(): pass
        wrap_itself.__wrapped__ = wrap_itself
        async def main():
            loop, event = asyncio.get_running_loop(), asyncio.Event()
            tasks = BadTask(asyncio.sleep(1000)), asyncio.create_task(event.wait())
            loop.call_later(1000, Proxy())
            loop.call_later(1000, wrap_itself)
            sockets = socket.socketpair()
            loop.add_reader(sockets[0], Proxy())
            thread = threading.Thread(target=threading.Event().wait, daemon=True)
            thread.start()
            thread.__class__ = BadThread
            del sys.argv
            await asyncio.sleep(0)
            print("ready")
            await event.wait()
        reactorloop.run(main())
    """
    with sandbox.start_program(program):
        (dump,) = sandbox.get_dump()
        assert "Timers: 3" in sandbox.get_output("dump")
    (loop,) = dump["loops"]
    assert [loop[key]["count"] for key in ("tasks", "timers", "connections")] == [3, 3, 1]
    assert (len(dump["threads"]), sandbox.read_log()) == (1, "")


@posix
@pytest.mark.parametrize("uses_reactorloop_pool", [False, True])
def test_dump_reports_anyios_limiter_and_no_internal_frames(sandbox, uses_reactorloop_pool):
    program = f"""
        import asyncio, threading, anyio.to_thread, reactorloop
        if {uses_reactorloop_pool}:
            reactorloop.integrations.anyio.install()
        async def main():
            limiter = anyio.to_thread.current_default_thread_limiter()
            limiter.total_tokens = 3
            wait = threading.Event().wait
            calls = asyncio.gather(*[anyio.to_thread.run_sync(wait) for _ in range(10)])
            while limiter.statistics().tasks_waiting < 7:
                await asyncio.sleep(0.01)
            print("ready")
            await calls
        reactorloop.run(main())
    """
    expected = "Pool AnyIO worker thread: FULL, 3 of 3 workers busy, 7 queued"
    with sandbox.start_program(program):
        wait_until(lambda: expected in sandbox.get_output("dump"))
        tasks = json.dumps(sandbox.get_dump()[0]["loops"][0]["tasks"])
    assert os.path.dirname(reactorloop.__file__) not in tasks


@posix
def test_diagnostic_threads_do_not_receive_a_blocked_signal(sandbox):
    program = """
        import os, signal, time, reactorloop
        async def main():
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)
            print(signal.sigwait({signal.SIGTERM}))
        reactorloop.integrations.prometheus.install()
        reactorloop.run(main())
    """
    variables = {"REACTORLOOP_SLOW": "100", "PROMETHEUS_MULTIPROC_DIR": str(sandbox.directory)}
    with sandbox.start_program(program, **variables) as process:
        assert process.wait(20) == 0


@posix
def test_subinterpreter_has_its_own_stall_log_and_inspector(sandbox):
    program = """
        import reactorloop
        from concurrent import interpreters
        main_loop = reactorloop.new_event_loop()
        interpreter = interpreters.create()
        interpreter.exec('''if True:
            import os, reactorloop
            async def block_subinterpreter():
                print("ready", flush=True)
                os.read(0, 1)
            unclosed_loop = reactorloop.new_event_loop()
            reactorloop.run(block_subinterpreter())
        ''')
        interpreter.close()
        main_loop.close()
    """
    with sandbox.start_program(program, REACTORLOOP_SLOW="0.05") as process:
        wait_until(lambda: "has been blocking" in sandbox.read_log())
        assert [len(dump["loops"]) for dump in sandbox.get_dump(process.pid)] == [2, 1]
        assert "block_subinterpreter" in sandbox.get_output("dump")
        process.communicate("\n", timeout=20)
    assert (process.returncode, sandbox.list_socket_pids()) == (0, [])


def test_version_matches_the_package_metadata(sandbox):
    expected = importlib.metadata.version("reactorloop")
    assert sandbox.run_command("--version").stdout == f"reactorloop {expected}\n"
    assert reactorloop.__version__ == expected


@posix
def test_slow_oversized_and_invalid_requests_are_rejected(sandbox):
    with sandbox.start_program(IDLE_PROGRAM) as process, contextlib.ExitStack() as stack:
        for request in (
            b"__import__('os')._exit(1)\n",
            b"top -1\n",
            b"\xff\n",
            b"dump " * 12 + b"dump",
        ):
            with connect_to_inspector(sandbox, process.pid) as client, client.makefile() as lines:
                client.sendall(request)
                assert "invalid request" in lines.readlines()[1]
        with connect_to_inspector(sandbox, process.pid) as client, pytest.raises(ConnectionError):
            for _ in range(1000):
                client.sendall(bytes(65536))
        with connect_to_inspector(sandbox, process.pid) as client:
            client.sendall(b"dump\n")  # The client closes without reading.
        silent_clients = [
            stack.enter_context(connect_to_inspector(sandbox, process.pid)) for _ in range(12)
        ]
        responses = [client.recv(999) for client in silent_clients]
        assert b"" in responses
        assert any(b"limit of 4 clients" in response for response in responses)
        assert len(sandbox.get_dump()) == 1
        stack.enter_context(connect_to_inspector(sandbox, process.pid)).sendall(b"top 10\n")
        process.communicate("\n", timeout=8)
    assert (process.returncode, sandbox.read_log(), sandbox.list_socket_pids()) == (0, "", [])


@posix
def test_directory_is_private_and_stale_sockets_are_removed(sandbox):
    with sandbox.start_program(IDLE_PROGRAM) as process:
        (directory,) = sandbox.directory.glob("reactorloop-*")
        assert (directory.stat().st_mode & 0o777, sandbox.list_socket_pids()) == (
            0o700,
            [process.pid],
        )
        process.kill()
    result = sandbox.run_command("dump")
    assert (result.returncode, sandbox.list_socket_pids()) == (1, [])
    assert "found no inspector" in result.stderr
    assert "no inspector" in sandbox.run_command("trace", process.pid).stderr


@posix
@pytest.mark.parametrize(
    "problem", ["is accessible to other users", "is not a directory", "is owned by another user"]
)
def test_server_and_command_reject_a_directory_that_is_not_private(sandbox, problem):
    directory = sandbox.directory / f"reactorloop-{os.geteuid()}"
    if problem == "is not a directory":
        directory.symlink_to(sandbox.directory)
    else:
        directory.mkdir(0o700)
    if problem == "is accessible to other users":
        directory.chmod(0o710)
    elif problem == "is owned by another user":
        if os.geteuid() != 0:
            pytest.skip("chown needs root")
        os.chown(directory, 12345, -1)
    with sandbox.start_program(IDLE_PROGRAM) as process:
        result = sandbox.run_command("dump")
        assert list(directory.glob("*.sock")) == []
        process.communicate("\n")
    assert (process.returncode, result.returncode) == (0, 1)
    assert (problem in sandbox.read_log(), problem in result.stderr) == (True, True)


@posix
def test_forked_child_has_its_own_socket_and_keeps_the_parents(sandbox):
    program = """
        import multiprocessing, os, sys, warnings, reactorloop
        warnings.simplefilter("ignore", DeprecationWarning)
        loop = reactorloop.new_event_loop()
        if os.fork() == 0:
            loop.close()
            sys.exit()
        os.wait()
        context = multiprocessing.get_context("fork")
        ready, finished = context.Barrier(3), context.Event()
        def run_child(factory):
            child_loop = factory()
            child_loop.call_soon(lambda: (ready.wait(), finished.wait()))
            child_loop.run_until_idle()
            child_loop.close()
        factories = lambda: loop, reactorloop.new_event_loop
        children = [context.Process(target=run_child, args=[factory]) for factory in factories]
        for child in children:
            child.start()
        ready.wait()
        print("ready")
        sys.stdin.readline()
        finished.set()
        for child in children:
            child.join()
        print("ended")
        sys.stdin.readline()
        loop.close()
    """
    with sandbox.start_program(program) as process:
        states = [[loop["thread"] for loop in item["loops"]] for item in sandbox.get_dump()]
        assert sorted(states, key=str) == [["MainThread"], ["MainThread"], [None]]
        sandbox.get_output("trace")
        assert len(list(sandbox.directory.glob("trace.*.json"))) == 3
        print(file=process.stdin, flush=True)
        assert (process.stdout.readline(), sandbox.list_socket_pids()) == ("ended\n", [process.pid])
        process.communicate("\n")
    assert (process.returncode, sandbox.read_log(), sandbox.list_socket_pids()) == (0, "", [])


@posix
def test_dump_is_complete_while_tasks_start_and_finish(sandbox):
    program = """
        import asyncio, reactorloop
        async def recurse(depth):
            await (recurse(depth - 1) if depth else asyncio.sleep(0))
        async def main():
            never = asyncio.Event()
            idle_tasks = [asyncio.create_task(never.wait()) for _ in range(20_000)]
            await asyncio.sleep(0)
            print("ready")
            while True:
                await asyncio.gather(asyncio.to_thread(int), *map(recurse, range(50)))
        reactorloop.run(main())
    """
    with sandbox.start_program(program):
        for _ in range(2):
            assert sandbox.get_dump()[0]["loops"][0]["tasks"]["groups"][0]["count"] == 20_000
    assert sandbox.read_log() == ""


@pytest.mark.parametrize(
    "arguments", [["dump", "x"], ["top", "--interval", "nan"], ["trace", "-o", "out.png"]]
)
def test_invalid_arguments_exit_with_status_2(sandbox, arguments):
    result = sandbox.run_command(*arguments)
    assert (result.returncode, repr(arguments[-1]) in result.stderr) == (2, True)


def test_server_and_command_report_missing_unix_sockets():
    program = """if 1:
        import asyncio, reactorloop
        from reactorloop._observe.inspector import command, directory
        directory.WINDOWS = True
        print(reactorloop.run(asyncio.sleep(0, "ran")), command.main(["dump"]))
    """
    result = run_python("-c", program, environment={"REACTORLOOP_INSPECT": "1"})
    assert (result.stdout, result.stderr.count("needs Unix sockets")) == ("ran 1\n", 2)
