"""The loop runs in the same unusual environments as the standard loop, with no side effects."""

import importlib.util
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from loop_helpers import build_python_command, check_python_output, run_python

import reactorloop
from reactorloop.testing import plugin

both_loops = pytest.mark.parametrize("module", ["asyncio", "reactorloop"])
IS_SANITIZED = "san." in os.environ.get("LD_PRELOAD", "")

ECHO_PROGRAM = """
import asyncio, {0}
from loop_helpers import EchoProtocol, run_protocol_server

async def main():
    async with run_protocol_server(EchoProtocol) as (address, _):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"echo")
        for _ in range(3000):
            await asyncio.sleep(0)
        print(await reader.read(4), await asyncio.sleep(0.001, 1), await asyncio.to_thread(int))
        writer.close()

{0}.run(main())
"""
ECHO_OUTPUT = "b'echo' 1 0\n"


@both_loops
@pytest.mark.skipif(
    not importlib.util.find_spec("_testcapi") or IS_SANITIZED,
    reason="needs _testcapi and no sanitizer",
)
@pytest.mark.posix("standard loop that runs in a subinterpreter", module="asyncio")
def test_loop_runs_in_a_subinterpreter_with_a_shared_gil(module):
    source = ECHO_PROGRAM.format(module) + "import sys; sys.stdout.flush()"
    program = f"import _testcapi\nfor _ in range(2): _testcapi.run_in_subinterp({source!r})"
    assert check_python_output(program) == ECHO_OUTPUT * 2


@both_loops
@pytest.mark.skipif(IS_SANITIZED, reason="does not run under a sanitizer")
@pytest.mark.posix("standard loop that runs in a subinterpreter", module="asyncio")
def test_loop_runs_in_a_subinterpreter_with_its_own_gil(module):
    source = ECHO_PROGRAM.format(module) + "import sys; sys.stdout.flush()"
    program = f"""
from concurrent import interpreters
interpreter = interpreters.create()
interpreter.exec({source!r})
interpreter.close()
"""
    assert check_python_output(program) == ECHO_OUTPUT


@both_loops
@pytest.mark.posix("standard loop that runs on a _thread thread", module="asyncio")
def test_loop_runs_on_a_thread_unknown_to_threading(module):
    program = f"""
import _thread
done = _thread.allocate_lock()
done.acquire()
_thread.start_new_thread(lambda: (exec({ECHO_PROGRAM.format(module)!r}, {{}}), done.release()), ())
done.acquire()
"""
    assert check_python_output(program) == ECHO_OUTPUT


@both_loops
@pytest.mark.posix("fork")
def test_child_forked_from_a_secondary_thread_receives_signals(module):
    program = f"""
        import os, signal, threading, {module}
        def fork_and_wait():
            if child := os.fork():
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                return loop.stop()
            signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            loop.call_later(20, os._exit, 1)
        loop = {module}.new_event_loop()
        loop.call_soon(fork_and_wait)
        thread = threading.Thread(target=loop.run_forever)
        thread.start(), thread.join(), loop.close()
    """
    assert check_python_output(program, "-Wignore") == "7\n"


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the test uses x86-64 system call numbers"
)
@pytest.mark.skipif("epoll" not in reactorloop._core.BACKENDS, reason="libuv may use io_uring")
def test_loop_runs_under_a_seccomp_filter_that_forbids_recent_system_calls():
    """The filter kills the process on io_uring's three system calls and on epoll_pwait2."""
    filter_program = """
import ctypes, struct
def pack_instruction(code, value, if_true=0, if_false=0):
    return struct.pack("HBBI", code, if_true, if_false, value)
instructions = [pack_instruction(0x20, 0)]
for number in 425, 426, 427, 441:
    instructions += [pack_instruction(0x15, number, 0, 1), pack_instruction(6, 0x80000000)]
instructions.append(pack_instruction(6, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(instructions))
prctl, ulong = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, ulong(1), ulong(0), ulong(0), ulong(0)) == 0  # PR_SET_NO_NEW_PRIVS
bpf_program = struct.pack("HP", len(instructions), ctypes.addressof(code))
assert prctl(22, ulong(2), bpf_program, ulong(0), ulong(0)) == 0  # PR_SET_SECCOMP
"""
    environment = {"REACTORLOOP_BACKEND": "epoll"}
    program = filter_program + ECHO_PROGRAM.format("reactorloop")
    assert check_python_output(program, environment=environment) == ECHO_OUTPUT


@pytest.mark.skipif("epoll" not in reactorloop._core.BACKENDS, reason="libuv may use io_uring")
def test_blocking_write_after_the_run_is_not_truncated(monkeypatch):
    monkeypatch.setenv("REACTORLOOP_BACKEND", "epoll")
    program = (
        ECHO_PROGRAM.format("reactorloop")
        + "import os; os._exit(os.write(1, bytes(10**6)) != 10**6)"
    )
    with subprocess.Popen(**build_python_command("-uc", program), stdout=subprocess.PIPE) as child:
        assert os.read(child.stdout.fileno(), 1) == b"b"
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.3)
        assert (child.stdout.read().count("\0"), child.wait()) == (10**6, 0)


REMOVE_POLICIES_PROGRAM = """
import asyncio, sys, threading, warnings
warnings.simplefilter("ignore")
system = sys.modules[asyncio.SelectorEventLoop.__module__]
events, local = asyncio.events, threading.local()
asyncio.new_event_loop = events.new_event_loop = asyncio.SelectorEventLoop
asyncio.set_event_loop = events.set_event_loop = lambda loop: setattr(local, "loop", loop)
for module in asyncio, asyncio.coroutines, events, system:
    for name in list(vars(module)):
        if "policy" in name.lower() or name == "iscoroutinefunction":
            delattr(module, name)
"""
PRINT_LOOP_PROGRAM = """
import asyncio
async def main():
    print(type(asyncio.get_running_loop()).__module__)
asyncio.run(main())
"""


@pytest.mark.parametrize("entry_point", ["install", "launcher", "pytest"])
def test_each_entry_point_works_without_event_loop_policies(tmp_path, entry_point):
    (tmp_path / "test_it.py").write_text(f"def test_it():\n    exec({PRINT_LOOP_PROGRAM!r}, {{}})")
    (tmp_path / "show.py").write_text(PRINT_LOOP_PROGRAM)
    program = {
        "install": "import reactorloop; reactorloop.install(); import show",
        "launcher": "import runpy; runpy.run_module('reactorloop', run_name='__main__')",
        "pytest": "import pytest; exit(pytest.main(['-qs', '--reactorloop']))",
    }[entry_point]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": plugin.__name__}
    output = check_python_output(
        REMOVE_POLICIES_PROGRAM + program,
        arguments=["show.py"],
        cwd=tmp_path,
        environment=environment,
    )
    assert output.startswith("reactorloop\n")


def test_importing_unbuilt_source_raises_an_error_with_instructions(tmp_path):
    source = Path(reactorloop.__file__).parent
    shutil.copytree(
        source, tmp_path / "reactorloop", ignore=shutil.ignore_patterns("*.so", "*.pyd")
    )
    # -S disables the import hook of an editable install, which would find the built extension.
    last_line = run_python("-Sc", "import reactorloop", cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith(f"ImportError: {tmp_path / source.name} is reactorloop's source")
    assert "another directory" in last_line and "pip install -e ." in last_line
