import asyncio
import contextlib
import functools
import gc
import json
import math
import os
import pickle
import sys
import threading
import time
from xml.etree import ElementTree

import pytest
from loop_helpers import run_iterations

import reactorloop
from reactorloop import hashing, timers
from reactorloop._observe import timeline
from reactorloop._observe.trace import convert_events


def do_nothing(*_):
    pass


async def sleep_briefly():
    await asyncio.sleep(0.005)


async def test_each_kind_of_event_is_recorded_by_name(reactor):
    with reactorloop.Executor(1) as executor, reactorloop.trace() as trace:
        await run_iterations(1)
        reactor.call_soon(functools.partial(do_nothing, 1))
        timers.set_timeout(0.001, do_nothing)
        await reactor.create_task(sleep_briefly())
        await asyncio.gather(
            hashing.pbkdf2_hmac("sha256", b"a", b"b", 10_000, executor=executor),
            executor.run(lambda: None),
        )
        assert len(trace.jobs) == 2
    reactor.call_soon(do_nothing)
    await run_iterations()
    names = [event.name for event in trace.callbacks]
    assert (names.count("do_nothing"), names.count("sleep_briefly")) == (1, 2)
    assert [timer.name for timer in trace.timers] == ["do_nothing", "_set_result_unless_cancelled"]
    first, second = trace.jobs
    assert (first.name, first.worker) == ("pbkdf2_hmac", second.worker)
    assert 0 <= first.queued <= first.started <= first.finished <= second.started
    assert trace.timers[0].queued <= trace.timers[0].started
    assert {wait.worker for wait in trace.waits} == {threading.current_thread().name}
    assert trace.dropped == 0


def test_full_buffer_reports_the_dropped_count(reactor, tmp_path):
    with reactorloop.trace(max_events=1500) as trace:
        for _ in range(2):
            for _ in range(1000):
                reactor.call_soon(do_nothing)
            reactor.run_until_idle()
            assert trace.events
    assert (len(trace.events), trace.dropped) == (1500, 500)
    trace.save(tmp_path / "trace.svg")
    trace.save(str(tmp_path / "trace.json"))
    for text in str(trace), (tmp_path / "trace.svg").read_text():
        assert "500 later events were dropped" in text
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"] == {"dropped_events": 500}


def test_threads_read_a_live_trace_and_several_record_at_once(reactor):
    done, counts = threading.Event(), []

    def read_trace():
        while not done.is_set():
            counts.append(len(first.callbacks) + first.dropped)

    with reactorloop.trace() as first, reactorloop.trace(max_events=700) as second:
        readers = [threading.Thread(target=read_trace) for _ in range(2)]
        for reader in readers:
            reader.start()
        for _ in range(20):
            for _ in range(100):
                reactor.call_soon(do_nothing)
            reactor.run_until_idle()
        done.set()
        for reader in readers:
            reader.join()
    assert (len(first.events), first.dropped, max(counts) <= 2000) == (2000, 0, True)
    for item in second, pickle.loads(pickle.dumps(second)):
        assert (len(item.events), item.dropped) == (700, 1300)


def test_last_keeps_the_newest_events_and_counts_only_unexpired_drops(reactor):
    def run_callbacks(callback, callback_count):
        for _ in range(callback_count):
            reactor.call_soon(callback)
        reactor.run_until_idle()

    with reactorloop.trace(last=1000, max_events=1500) as full:
        run_callbacks(do_nothing, 2000)
        run_callbacks(int, 1000)
    assert [event.name for event in full.events] == ["do_nothing"] * 500 + ["int"] * 1000
    assert (full.dropped, full.events[0].started) == (1500, 0)
    assert "1500 earlier events were dropped" in str(full)
    with reactorloop.trace(last=0.3, max_events=1500) as expiring:
        run_callbacks(do_nothing, 2000)
        time.sleep(0.35)
        assert (expiring.events, expiring.dropped) == ([], 0)
        run_callbacks(int, 10)
    time.sleep(0.35)
    assert ([event.name for event in expiring.events], expiring.dropped) == (["int"] * 10, 0)
    assert 0 < expiring.events[-1].finished <= 0.3


def test_buffer_that_grows_after_wrapping_keeps_its_order():
    recorder, loop = reactorloop._core.Recorder(5000, 0.5), reactorloop.new_event_loop()
    with contextlib.closing(loop):
        for callback, callback_count, delay_seconds in (int, 600, 0.6), (do_nothing, 3000, 0):
            for _ in range(callback_count):
                loop.call_soon(callback)
            loop.run_until_idle()
            time.sleep(delay_seconds)
    recorder.stop()
    events = list(convert_events(recorder.snapshot(), 0))
    assert [event.name for event in events] == ["do_nothing"] * 3000
    assert events == sorted(events, key=lambda event: event.started)


def test_job_whose_loop_closes_first_counts_as_dropped():
    reactor = reactorloop.new_event_loop()
    with reactorloop.trace() as trace:
        with reactorloop.Executor(1) as executor:
            reactor.run_in_executor(executor, int)
        reactor.close()
        gc.collect()
    assert (trace.events, trace.dropped) == ([], 1)


async def test_names_are_escaped_and_arguments_are_not_recorded(reactor, tmp_path):
    def unsafe_function(_):
        threading.Event().wait(0.02)

    unsafe_function.__qualname__ = '</title><script>"&\x1b[2J\n\0\udc80'
    escaped_name = '</title><script>"&\\x1b[2J\\n\\x00\\udc80'
    with reactorloop.trace() as trace:
        await asyncio.to_thread(unsafe_function, "hunter2")
        await reactor.run_in_executor(None, functools.partial(unsafe_function, "hunter2"))
        reactor.call_soon(unsafe_function, "hunter2")
        await run_iterations()
    trace.save(tmp_path / "trace.svg")
    trace.save(tmp_path / "trace.json")
    image = ElementTree.parse(tmp_path / "trace.svg")
    tags = {element.tag.rpartition("}")[2] for element in image.iter()}
    assert tags == {"svg", "rect", "path", "text", "title"}
    assert any(element.text.startswith(escaped_name) for element in image.iter() if element.text)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events if event["name"] == escaped_name} == {
        "callback",
        "job",
    }
    assert f"1 {escaped_name}: queued" in str(trace)
    assert "hunter2" not in str(trace) + "".join(file.read_text() for file in tmp_path.iterdir())


async def test_timeline_has_a_row_for_each_worker(reactor):
    barrier = threading.Barrier(3)
    with reactorloop.Executor(3) as executor, reactorloop.trace() as trace:
        await asyncio.gather(*(executor.run(barrier.wait) for _ in range(24)))
    rows = [line.split(" |")[0].strip() for line in str(trace).splitlines() if line.endswith("|")]
    assert rows == ["loop (MainThread)", *sorted({job.worker for job in trace.jobs})]
    assert (len(rows), str(trace).splitlines()[-1]) == (4, "and 4 more jobs")


def test_invalid_arguments_and_reuse_raise(tmp_path):
    for error, size in (ValueError, 0), (ValueError, 10**7 + 1), (TypeError, 1.5):
        with pytest.raises(error, match="max_events"):
            reactorloop.trace(max_events=size)
    for seconds in 0, -1, math.nan, math.inf:
        with pytest.raises(ValueError, match="last"):
            reactorloop.trace(last=seconds)
    with contextlib.ExitStack() as stack:
        trace, *_ = [stack.enter_context(reactorloop.trace()) for _ in range(8)]
        with pytest.raises(RuntimeError, match="8 traces are already"):
            reactorloop.trace().__enter__()
    with pytest.raises(RuntimeError, match="only once"):
        trace.__enter__()
    with pytest.raises(ValueError, match=r"\.json or \.svg"):
        trace.save(tmp_path / "trace.png")
    trace.save(tmp_path / "empty.svg")
    assert (str(trace), [file.name for file in tmp_path.iterdir()]) == (
        "empty trace",
        ["empty.svg"],
    )


def test_text_timeline_distinguishes_busy_columns_from_idle_ones():
    def create_event(kind, start_time, finish_time):
        return timeline.Event(kind, "name", "thread", start_time, start_time, finish_time)

    events = [
        create_event("callback", 0, 20),
        create_event("wait", 20, 30),
        create_event("timer", 30, 30.1),
    ]
    events.append(create_event("wait", 30.1, 60))
    row = timeline.render_text(timeline.Timeline(events, 0, False, 1)).splitlines()[1]
    assert row == f"loop (thread) |{'#' * 20}{'.' * 10}:{'.' * 29}|"


def create_server_coroutine():
    """Return a coroutine function from an installed package, like uvicorn's run_asgi."""
    namespace = {}
    source = "async def run_asgi(endpoint): await endpoint()"
    exec(compile(source, os.path.join("venv", "site-packages", "server.py"), "exec"), namespace)
    return namespace["run_asgi"]


async def list_items():
    pass


async def block_between_helpers():
    await list_items()
    time.sleep(0.2)
    await list_items()


async def block_after_helper():
    await list_items()
    time.sleep(0.2)


@pytest.mark.parametrize(
    ("endpoint", "step_count"),
    [(list_items, 1), (sleep_briefly, 2), (block_between_helpers, 1), (block_after_helper, 1)],
)
def test_step_is_named_after_the_endpoint_and_not_the_server(reactor, endpoint, step_count):
    with reactorloop.trace() as trace:
        reactor.run_until_complete(create_server_coroutine()(endpoint))
    names = [event.name for event in trace.callbacks]
    assert (names.count(endpoint.__name__), names.count("run_asgi")) == (step_count, 0)


def test_trace_uses_a_monitoring_tool_id_only_while_recording_and_only_if_free(reactor):
    def list_tools():
        return [sys.monitoring.get_tool(tool_id) for tool_id in (3, 4)]

    with reactorloop.trace(), reactorloop.trace():
        assert list_tools() == [None, "reactorloop"]
    assert list_tools() == [None, None]
    with contextlib.ExitStack() as stack:
        for tool_id in 3, 4:
            sys.monitoring.use_tool_id(tool_id, "other")
            stack.callback(sys.monitoring.free_tool_id, tool_id)
        with reactorloop.trace() as trace:
            reactor.run_until_complete(create_server_coroutine()(list_items))
        assert (list_tools(), trace.callbacks[0].name) == (["other"] * 2, "run_asgi")


def test_notebook_representation_is_the_saved_svg(reactor, tmp_path):
    with reactorloop.trace() as trace:
        reactor.run_until_complete(sleep_briefly())
    trace.save(tmp_path / "trace.svg")
    assert "sleep_briefly" in trace._repr_svg_() == (tmp_path / "trace.svg").read_text("utf-8")
