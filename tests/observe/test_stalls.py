import asyncio
import contextvars
import functools
import gc
import logging
import math
import os
import re
import sys
import threading
import time
import weakref

import pytest
from loop_helpers import check_python_output, run_iterations
from observe_helpers import HAS_GIL, get_gil_holding_sleep, get_next_line_number, needs_gil

import reactorloop
from reactorloop._observe import describe, settings, stall_log

request_id = contextvars.ContextVar("request_id")


def list_watchdog_threads():
    return [thread for thread in threading.enumerate() if thread.name == "reactorloop-stalls"]


def compile_library_function(source):
    """Return the function `call` from `source`, compiled as an installed package."""
    names = {"time": time}
    exec(compile(source, os.path.join("venv", "site-packages", "library.py"), "exec"), names)
    return names["call"]


async def test_report_names_the_application_line_between_a_framework_and_a_library(reactor):
    serve = compile_library_function("async def call(handler): return await handler()")
    query = compile_library_function("def call(): time.sleep(0.3)")

    async def handler():
        request_id.set(17)
        line = get_next_line_number()
        query()
        return line

    stalls = []
    reactor.set_slow_callback_hook(stalls.append, 0.15)
    task = reactor.create_task(serve(handler), name="named")
    line = await task
    (report,) = [item for item in stalls if item.task is task]
    assert (report.filename, report.line, report.thread) == (__file__, line, None)
    assert [frame.function for frame in report.stack] == ["call", handler.__qualname__, "call"]
    assert (report.context[request_id], report.duration >= 0.3) == (17, True)
    assert str(report).startswith(f"{handler.__qualname__} (task named) blocked the loop for ")


def test_stack_without_application_frames_is_named_by_its_innermost_library_frame():
    library = describe.Frame(os.path.join("venv", "site-packages", "shop.py"), 2, "checkout")
    standard = describe.Frame(threading.__file__, 1, "wait")
    assert describe.find_user_frame([standard, library, library._replace(line=3)]) == library
    assert describe.find_user_frame([standard]) is None


@pytest.fixture(params=["default", "long"])
def switch_interval(request):
    """A long interval simulates a thread that keeps the GIL after its C call despite waiters.

    That also happens when a third thread takes the GIL and releases it again.
    """
    default_interval = sys.getswitchinterval()
    sys.setswitchinterval(default_interval if request.param == "default" else 5)
    yield
    sys.setswitchinterval(default_interval)


@needs_gil
async def test_callback_that_holds_the_gil_is_reported_at_its_line(reactor, switch_interval):
    sleep, argument = get_gil_holding_sleep(0.3)
    stalls = []
    reactor.add_slow_callback_hook(stalls.append, 0.15)
    await run_iterations(1)
    line = get_next_line_number()
    sleep(argument)
    time.sleep(0.01)
    await run_iterations(1)
    assert [(item.line, item.thread) for item in stalls if item.duration >= 0.3] == [(line, None)]


@needs_gil
@pytest.mark.parametrize("loop_state", ["waiting", "in a callback"])
async def test_thread_that_holds_the_gil_is_reported_at_its_line(
    reactor, switch_interval, loop_state
):
    sleep, argument = get_gil_holding_sleep(0.5)
    lines, stalls, finished = [], [], threading.Event()

    def hold_gil():
        time.sleep(0.01)
        lines.append(get_next_line_number())
        sleep(argument)
        finished.wait()

    reactor.add_slow_callback_hook(stalls.append, 0.1)
    idle_thread = threading.Thread(target=finished.wait)
    thread = threading.Thread(target=hold_gil, name="GIL holder")
    await run_iterations(1)
    before = reactor.statistics()
    idle_thread.start()
    thread.start()
    while not lines:
        await asyncio.sleep(0.02) if loop_state == "waiting" else time.sleep(0.02)
    await asyncio.sleep(0.02)
    window = reactor.statistics() - before
    finished.set()
    thread.join()
    idle_thread.join()
    report = max(stalls, key=lambda item: item.duration)
    assert (report.thread, report.filename, report.line) == ("GIL holder", __file__, lines[0])
    assert "hold_gil (thread GIL holder, holding the GIL) blocked the loop" in str(report)
    assert window.delay_max >= report.duration


@needs_gil
@pytest.mark.parametrize("switch_interval", ["long"], indirect=True)
async def test_waiting_for_the_gil_after_a_poll_counts_as_gil_time(reactor, switch_interval):
    sleep, argument = get_gil_holding_sleep(0.5)

    def hold_gil():
        # The long switch interval rules out a thread switch between this check and sleep().
        while reactor._get_running_callback() is not None:
            time.sleep(0.001)
        sleep(argument)
        has_slept.set()
        finished.wait()

    stalls, has_slept, finished = [], threading.Event(), threading.Event()
    reactor.add_slow_callback_hook(stalls.append, 0.1)
    await run_iterations(1)
    before = reactor.statistics()
    thread = threading.Thread(target=hold_gil, name="GIL holder")
    thread.start()
    while not has_slept.is_set():
        await asyncio.sleep(0.02)
    finished.set()
    thread.join()
    window = reactor.statistics() - before
    report = max(stalls, key=lambda stall: stall.duration)
    assert (report.task, report.thread) == (None, "GIL holder")
    assert window.gil_time >= 0.9 * report.duration > 0.3


@needs_gil
async def test_thread_that_contends_for_the_gil_is_named_in_the_report(reactor):
    def spin_with_gil():
        while not stalls:
            pass

    def sleep_repeatedly():
        for _ in range(80):
            time.sleep(0.001)

    stalls = []
    reactor.add_slow_callback_hook(stalls.append, 0.2)
    (thread := threading.Thread(target=spin_with_gil, name="spinner", daemon=True)).start()
    reactor.call_soon(sleep_repeatedly)
    await run_iterations()
    stalls.append(None)
    thread.join()
    assert re.search(rf"thread spinner.* GIL.* at {re.escape(__file__)}:", str(stalls[0]))
    assert stalls[0].stack[0].function == sleep_repeatedly.__qualname__


@pytest.mark.parametrize("thread", ["the loop's", pytest.param("another", marks=needs_gil)])
async def test_gc_time_is_separate_from_callback_time_and_gil_time(reactor, thread):
    sleep, argument = get_gil_holding_sleep(0.3)

    class Garbage:
        def __del__(self):
            sleep(argument)

    def collect_garbage():
        time.sleep(0.01)
        cycle = Garbage()
        cycle.reference = cycle
        del cycle
        gc.collect(0)

    stalls = []
    reactor.add_slow_callback_hook(stalls.append, 0.15)
    await run_iterations(1)
    before = reactor.statistics()
    if thread == "another":
        job = reactor.run_in_executor(None, collect_garbage)
        while not job.done():
            await asyncio.sleep(0.002)
    else:
        collect_garbage()
    await run_iterations(1)
    window = reactor.statistics() - before
    assert 0.2 < window.gc_time <= window.busy_time
    parts = window.callback_time + window.gil_time + window.gc_time
    assert parts == pytest.approx(window.busy_time)
    assert "of it was garbage collection" in str(max(stalls, key=lambda item: item.gc_time))


async def test_each_hook_has_its_own_threshold_and_can_fail_or_be_removed(reactor, reports):
    calls = []

    def create_hook(name):
        return lambda report: report.name == "sleep" and calls.append(name)

    async def cause_stall():
        calls.clear()
        reactor.call_soon(functools.partial(time.sleep, 0.06))
        await run_iterations()
        return calls

    short_hook, long_hook = create_hook("short_hook"), create_hook("long_hook")
    reactor.add_slow_callback_hook(lambda report: 1 / 0, 0.04)
    reactor.add_slow_callback_hook(short_hook, 0.04)
    reactor.add_slow_callback_hook(long_hook, 1000)
    reactor.set_slow_callback_hook(create_hook("replaced"), 0.04)
    reactor.set_slow_callback_hook(create_hook("set"), 0.04)
    assert await cause_stall() == ["short_hook", "set"]
    assert reports[0]["message"] == "Exception in the slow-callback hook"
    reactor.set_slow_callback_hook(None)
    reactor.add_slow_callback_hook(long_hook, 0.04)
    assert await cause_stall() == ["short_hook", "long_hook"]
    reactor.remove_slow_callback_hook(short_hook)
    reactor.remove_slow_callback_hook(short_hook)
    assert (await cause_stall(), len(list_watchdog_threads())) == (["long_hook"], 1)


def test_watchdog_thread_exits_on_hook_removal_loop_close_or_loop_collection():
    reactor = reactorloop.new_event_loop()
    reactor.add_slow_callback_hook(print, 1e300)
    reactor.remove_slow_callback_hook(print)
    assert list_watchdog_threads() == []
    reactor.add_slow_callback_hook(print)
    reactor.close()
    assert list_watchdog_threads() == []
    with pytest.raises(RuntimeError, match="closed"):
        reactor.add_slow_callback_hook(print)
    dropped = reactorloop.new_event_loop()
    dropped.add_slow_callback_hook(lambda report, loop=dropped: None)
    reference = weakref.ref(dropped)
    with pytest.warns(ResourceWarning):
        del dropped
        gc.collect()
    assert (reference(), list_watchdog_threads()) == (None, [])


def test_invalid_hook_arguments_raise(reactor):
    for add in reactor.set_slow_callback_hook, reactor.add_slow_callback_hook:
        with pytest.raises(TypeError):
            add(42)
        for threshold in 0, -1, math.nan, math.inf:
            with pytest.raises(ValueError, match="threshold"):
                add(print, threshold)


class RecordingHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records, self.has_record = [], threading.Event()

    def emit(self, record):
        self.records.append((record, request_id.get(None)))
        self.has_record.set()


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setenv("REACTORLOOP_SLOW", "0.05")
    monkeypatch.setattr(stall_log, "_process_bucket", stall_log._TokenBucket(20, 1000))
    stall_log._get_line_bucket.cache_clear()
    logging.getLogger("reactorloop").addHandler(handler := RecordingHandler())
    yield handler
    logging.getLogger("reactorloop").removeHandler(handler)


def test_hang_is_logged_while_in_progress_and_again_when_it_ends(log):
    async def block_loop():
        asyncio.current_task().set_name("100%s\x1b[2J\nforged")
        request_id.set(17)
        log.has_record.clear()
        log.has_record.wait()  # Only the log record can end this stall.

    reactorloop.run(block_loop())
    (during, id_during), (after, id_after) = [item for item in log.records if item[1]]
    headline, *stack = during.getMessage().splitlines()
    task = re.escape("block_loop (task 100%s\\x1b[2J\\nforged)")
    end = rf"the loop for [\d.]+ s at {re.escape(__file__)}:\d+ \(process {os.getpid()}\)"
    assert re.search(f"{task} has been blocking {end}$", headline)
    assert [line.rpartition(".")[2] for line in stack[1:]] == ["block_loop", "wait", "wait"]
    assert re.search(f"{task} blocked {end}$", after.getMessage())
    assert (id_during, id_after, during.levelname) == (17, 17, "WARNING")
    assert 0.05 <= during.stall.duration <= after.stall.duration


def test_rate_limit_applies_to_each_source_line(log):
    def stall_often():
        time.sleep(0.06)

    def stall_once():
        time.sleep(0.06)

    loop = reactorloop.new_event_loop()
    for callback in [stall_often] * 10 + [stall_once]:
        loop.call_soon(callback)
    loop.run_until_idle()
    loop.close()
    final_records = [record for record, _ in log.records if " blocked " in record.getMessage()]
    names = [record.stall.name.rpartition(".")[2] for record in final_records]
    assert 3 <= names.count("stall_often") < 10
    assert names[-1] == "stall_once"
    suppressed_counts = re.findall(
        r"suppressed.*: (\d+)", "\n".join(r.getMessage() for r, _ in log.records)
    )
    assert sum(map(int, suppressed_counts)) + len(final_records) == 11


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("0.25", 0.25), ("100ms", 0.1), (" 2S ", 2), ("1", 1), ("True", 0.1), ("off", 0), ("0", 0)],
)
def test_threshold_accepts_units_and_booleans(caplog, text, expected_seconds):
    assert (settings._parse_threshold(text), caplog.records) == (expected_seconds, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [("REACTORLOOP_SLOW", text) for text in ("fast", "-1", "nan", "inf", "ms")]
    + [("REACTORLOOP_INSPECT", "maybe")],
)
def test_invalid_variable_logs_one_warning_and_the_loop_runs(monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    for _ in range(2):
        assert reactorloop.run(asyncio.sleep(0, "result")) == "result"
    (message,) = caplog.messages
    assert f"{name}={value!r}" in message


@pytest.mark.parametrize("holds_gil", [False, pytest.param(True, marks=needs_gil)])
def test_records_have_the_context_from_during_the_stall(log, holds_gil):
    sleep, argument = get_gil_holding_sleep(0.4) if holds_gil else (time.sleep, 0.4)

    async def handle_request():
        with request_id.set(17):
            sleep(argument)

    reactorloop.run(handle_request())
    ids = [value for record, value in log.records if record.stall.name.endswith("handle_request")]
    assert set(ids) == {17}


async def test_context_of_a_sampled_callback_is_released_when_it_returns(reactor):
    class Session:
        pass

    def handle_request():
        request_id.set(session := Session())
        references.append(weakref.ref(session))
        time.sleep(0.2)

    references = []
    reactor.add_slow_callback_hook(lambda report: None, 0.05)
    reactor.call_soon(handle_request)
    await run_iterations()
    gc.collect()
    assert references[0]() is None


def test_import_is_logged_only_after_the_loop_has_first_waited(log, tmp_path, monkeypatch):
    async def main():
        __import__("startup_module")
        await asyncio.sleep(0.05)
        __import__("request_module")

    for name in "startup_module", "request_module":
        (tmp_path / f"{name}.py").write_text("import time; time.sleep(0.4)")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        reactorloop.run(main())
    finally:
        del sys.modules["startup_module"], sys.modules["request_module"]
    text = "".join(record.getMessage() for record, _ in log.records)
    assert ("startup_module" in text, "request_module" in text) == (False, True)


@pytest.mark.skipif(HAS_GIL, reason="with a GIL, the sort itself blocks every thread")
async def test_sampling_a_long_c_call_does_not_pause_other_threads(reactor):
    def count_ticks():
        while not finished.wait(0.001):
            ticks.append(time.monotonic())

    values, ticks, finished = list(range(3_000_000)), [], threading.Event()
    values.sort(key=lambda value: value * 1_000_003 % 2_999_999)
    reactor.add_slow_callback_hook(lambda report: None, 0.01)
    (thread := threading.Thread(target=count_ticks)).start()
    await run_iterations(1)
    start = time.monotonic()
    sorted(values)
    end = time.monotonic()
    finished.set()
    thread.join()
    assert any(start + (end - start) / 2 < tick < end - (end - start) / 10 for tick in ticks)


def test_nothing_is_started_or_imported_without_the_variables():
    program = """
        import asyncio, gc, sys, threading, reactorloop
        async def main():
            modules = sorted(name.split(".")[-1] for name in sys.modules if "_observe." in name)
            print(threading.active_count(), gc.callbacks, *modules)
        reactorloop.run(main())
    """
    assert check_python_output(program) == "1 [] methods registry\n"


@pytest.mark.posix("fork")
def test_forked_child_restarts_the_watchdog():
    program = """
        import os, time, warnings, reactorloop
        warnings.simplefilter("ignore", DeprecationWarning)
        def block():
            time.sleep(0.2)
        loop = reactorloop.new_event_loop()
        loop.add_slow_callback_hook(lambda report: print(report.line, flush=True), 0.1)
        if os.fork() == 0:
            loop.call_soon(block)
            loop.run_until_idle()
        else:
            os.wait()
        loop.close()
    """
    assert check_python_output(program) == "5\n"
