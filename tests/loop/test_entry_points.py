"""The entry points: run(), install(), the policy and `python -m reactorloop`."""

import asyncio
import json
import sys
import sysconfig

import pytest
from loop_helpers import STANDARD_LOOP, check_python_output, run_python

import reactorloop

PROGRAM = """
import asyncio, os, sys
async def main():
    await asyncio.to_thread(len, "")
    print(type(asyncio.get_running_loop()).__module__.split(".")[0], __name__, sys.argv[1:])
asyncio.run(main())
os.chdir("/")
sys.exit(3)
"""


async def return_running_loop():
    return asyncio.get_running_loop()


def test_run_uses_a_new_loop_and_closes_it():
    loop = reactorloop.run(return_running_loop(), debug=True)
    assert (type(loop), loop.is_closed(), loop.get_debug()) == (reactorloop.Loop, True, True)


async def test_run_rejects_the_same_calls_as_asyncio_run(reactor):
    with pytest.raises(RuntimeError, match="running event loop"):
        reactorloop.run(None)
    with pytest.raises((ValueError, TypeError)):
        await asyncio.to_thread(reactorloop.run, 42)


def test_import_patches_nothing_and_install_does_not_warn():
    program = """
        import asyncio
        before = dict(vars(asyncio)), dict(vars(asyncio.BaseEventLoop))
        import reactorloop
        from reactorloop import *
        assert before == (dict(vars(asyncio)), dict(vars(asyncio.BaseEventLoop)))
        async def get_loop_name():
            return type(asyncio.get_running_loop()).__name__
        print(asyncio.run(get_loop_name()))
        reactorloop.install()
        print(asyncio.run(get_loop_name()))
    """
    assert check_python_output(program, "-W", "error") == f"{STANDARD_LOOP.__name__}\nLoop\n"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in 3.15")
def test_running_a_loop_does_not_import_typing():
    program = """
        import asyncio, sys
        sys.modules.pop("typing", None)  # A .pth file may have imported it.
        import reactorloop
        reactorloop.run(asyncio.sleep(0))
        print("typing" in sys.modules)
    """
    assert check_python_output(program) == "False\n"


def test_policy_can_be_set_explicitly():
    program = """
        import asyncio, reactorloop
        asyncio.set_event_loop_policy(reactorloop.EventLoopPolicy())
        loop = asyncio.new_event_loop()
        print(type(loop).__name__)
        loop.close()
    """
    assert check_python_output(program, "-W", "ignore::DeprecationWarning") == "Loop\n"


def test_package_works_without_event_loop_policies():
    program = """
        import asyncio, sys
        module = sys.modules[asyncio.SelectorEventLoop.__module__]
        asyncio.set_event_loop(None)  # needs the policy, which is deleted next
        for name in [name for name in vars(module) if "Policy" in name]:
            delattr(module, name)
        import asyncio, reactorloop
        print(reactorloop.run(asyncio.sleep(0, "ran")), hasattr(reactorloop, "EventLoopPolicy"))
    """
    assert check_python_output(program) == "ran False\n"


@pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded build"
)
def test_import_keeps_the_gil_disabled():
    assert check_python_output("import reactorloop, sys; print(sys._is_gil_enabled())") == "False\n"


@pytest.mark.parametrize("target_arguments", [["program.py"], ["-m", "program"]])
def test_command_runs_an_unmodified_program(tmp_path, target_arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--trace", "out.json", *target_arguments, "-m", "--trace"]
    result = run_python("-m", "reactorloop", *options, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (3, "")
    assert result.stdout == "reactorloop __main__ ['-m', '--trace']\n"
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert {("job", "len"), ("callback", "main")} <= {
        (event.get("cat"), event["name"]) for event in events
    }


def test_script_can_import_sibling_modules(tmp_path):
    (tmp_path / "sibling.py").write_text("print('found')")
    (tmp_path / "program.py").write_text("import sibling")
    assert run_python("-m", "reactorloop", tmp_path / "program.py").stdout == "found\n"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([], "expected a script"),
        (["missing.py"], "no such file"),
        (["-m", "missing"], "no such module"),
        (["--trace", "out.txt", "-m", "this"], ".json or .svg"),
        (["--trace", "missing/out.svg", "-m", "this"], "No such file"),
    ],
)
def test_command_rejects_invalid_arguments_before_running(tmp_path, arguments, expected_error):
    result = run_python("-m", "reactorloop", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_error in result.stderr


@pytest.mark.posix("prctl")
@pytest.mark.not_macos("prctl")
def test_asyncio_ps_lists_the_tasks():
    program = """
        import asyncio, ctypes, os, subprocess, sys, reactorloop
        async def main():
            ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # PR_SET_PTRACER_ANY
            task = asyncio.create_task(asyncio.sleep(9), name="sleeper")
            await asyncio.sleep(0)
            command = [sys.executable, "-m", "asyncio", "ps", str(os.getpid())]
            subprocess.run(command, stderr=subprocess.STDOUT)
        with asyncio.Runner(loop_factory={}) as runner:
            runner.run(main())
    """
    if "sleeper" not in check_python_output(program.format("None")):
        pytest.skip("`python -m asyncio ps` cannot attach to a process on this system")
    assert "sleeper" in check_python_output(program.format("reactorloop.new_event_loop"))


async def test_get_running_loop_rejects_other_loop_types(loop):
    if isinstance(loop, reactorloop.Loop):
        assert reactorloop.get_running_loop() is loop
    else:
        with pytest.raises(RuntimeError, match=r"must be a reactorloop\.Loop"):
            reactorloop.get_running_loop()
    with pytest.raises(RuntimeError, match="no running event loop"):
        await asyncio.to_thread(reactorloop.get_running_loop)
