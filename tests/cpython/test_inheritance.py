"""The loop is a real subclass of asyncio's selector loop."""

import asyncio
import contextlib
from pathlib import Path

import inherited_calls
import pytest
from loop_helpers import check_python_output, run_python

import reactorloop


def test_loop_is_a_selector_event_loop(reactor):
    assert isinstance(reactor, asyncio.SelectorEventLoop)


def test_overrides_accept_every_call_that_inherited_code_makes():
    result = run_python(Path(inherited_calls.__file__))
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


def test_call_check_detects_a_keyword_that_a_new_release_adds():
    def future_release(self):
        self._make_socket_transport(None, None, new_keyword=True)

    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        (error,) = inherited_calls.find_invalid_calls(future_release, ["self"], loop)
    assert "unexpected keyword argument 'new_keyword'" in error


async def test_stacked_patches_can_each_store_the_original_on_the_class(loop, monkeypatch):
    base = asyncio.BaseEventLoop
    for name in "_first_tool_time", "_second_tool_time":
        monkeypatch.setattr(base, name, base.time, raising=False)
        before = loop.time()
        monkeypatch.setattr(base, "time", lambda self, name=name: getattr(self, name)() + 1000)
        assert 1000 <= loop.time() - before < 1500


async def test_unbound_standard_methods_accept_the_loop(loop):
    called = loop.create_future()
    asyncio.BaseEventLoop.call_at(loop, loop.time(), called.set_result, "called")
    assert await called == "called"


@pytest.mark.parametrize("name", ["_run_once", "_run_forever_setup", "_run_forever_cleanup"])
def test_run_forever_calls_private_methods_that_a_subclass_overrides(name):
    def count_calls(base):
        def override(self):
            calls.append(name)
            getattr(base, name)(self)

        calls = []
        with contextlib.closing(type("Subclass", (base,), {name: override})()) as loop:
            loop.run_until_complete(asyncio.sleep(0))
        return len(calls)

    assert count_calls(reactorloop.Loop) == count_calls(asyncio.SelectorEventLoop) > 0


def test_run_once_runs_exactly_one_iteration(loop):
    calls = []
    loop.call_soon(lambda: (calls.append(1), loop.call_soon(calls.append, 2)))
    loop._run_once()
    assert (calls, loop.is_running()) == ([1], False)
    loop._run_once()
    assert calls == [1, 2]


async def test_another_thread_cannot_run_an_iteration_of_a_running_loop(reactor):
    with pytest.raises(RuntimeError, match="already running"):
        await asyncio.to_thread(reactor._run_once)


async def test_callback_cannot_mark_its_loop_stopped_or_closed(reactor):
    reactor._thread_id = None
    with pytest.raises(RuntimeError, match="running"):
        reactor._closed = True
    assert reactor.is_running()


def test_callback_may_run_a_nested_iteration(reactor):
    calls = []
    reactor.call_soon(lambda: (reactor._run_once(), calls.append("outer")))
    reactor.call_soon(calls.append, "inner")
    reactor._run_once()
    assert calls == ["inner", "outer"]


@pytest.mark.parametrize("module", ["asyncio", "reactorloop"])
def test_async_exception_ends_the_run_of_a_waiting_loop(module):
    program = f"""
        import ctypes, threading, time, {module}

        class TimeLimitExceeded(BaseException): pass

        def interrupt():
            polling_frames = ("select", "_poll", "run_forever", "_run_until_stopped")
            while sys._current_frames()[thread_id].f_code.co_name not in polling_frames:
                time.sleep(0.01)
            time.sleep(0.05)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread_id), ctypes.py_object(TimeLimitExceeded))
            loop.call_soon_threadsafe(lambda: None)
            loop.call_soon_threadsafe(loop.stop)

        import sys
        loop, thread_id = {module}.new_event_loop(), threading.get_ident()
        loop.run_until_complete(loop.run_in_executor(None, int))
        thread = threading.Thread(target=interrupt)
        thread.start()
        try:
            loop.run_forever()
        except TimeLimitExceeded:
            print("propagated")
        thread.join()
        loop.close()
    """
    assert check_python_output(program) == "propagated\n"
