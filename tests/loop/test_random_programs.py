"""Random programs log the same events in the same iterations on both loops."""

import asyncio
import contextlib
import logging
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reactorloop

SIMPLE_ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["cancel", "cancel_task"]), st.integers(0, 9)),
    st.tuples(st.just("raise"), st.none()),
    st.tuples(st.sampled_from(["write", "writelines", "send"]), st.sampled_from([1, 700, 30_000])),
    st.tuples(st.just("limit"), st.sampled_from([0, 1000, 100_000])),
    st.tuples(
        st.sampled_from(["pause_reading", "resume_reading", "write_eof", "close", "abort"]),
        st.none(),
    ),
    st.tuples(st.sampled_from(["drain", "hang_up"]), st.none()),
)
NESTING_ACTIONS = ["soon", "threadsafe", "timer", "task", "future", "on_data", "on_eof", "on_lost"]
PROGRAMS = st.recursive(
    st.lists(SIMPLE_ACTIONS, max_size=3),
    lambda inner: st.lists(
        SIMPLE_ACTIONS | st.tuples(st.sampled_from(NESTING_ACTIONS), inner), max_size=5
    ),
    max_leaves=15,
)


class Interpreter(asyncio.Protocol):
    """Interprets a list of (action, argument) pairs on a transport, and logs each event."""

    def __init__(self, loop, peer):
        self.loop, self.peer = loop, peer
        self.log, self.handles, self.tasks = [], [], []
        self.triggers = {"on_data": [], "on_eof": [], "on_lost": []}
        self.iteration = self.step_count = 0

    def log_event(self, *details):
        self.log.append((self.iteration, *details))

    def connection_made(self, transport):
        self.transport = transport

    def fire_trigger(self, trigger, *details):
        self.log_event(trigger, *details)
        programs, self.triggers[trigger] = self.triggers[trigger], []
        for program in programs:
            self.run_program(program)

    def data_received(self, data):
        self.fire_trigger("on_data", len(data))

    def eof_received(self):
        self.fire_trigger("on_eof")

    def connection_lost(self, exc):
        self.fire_trigger("on_lost", type(exc))

    def pause_writing(self):
        self.log_event("pause_writing")

    def resume_writing(self):
        self.log_event("resume_writing")

    async def run_in_task(self, program):
        try:
            await asyncio.sleep(0)
            self.run_program(program)
        except (asyncio.CancelledError, Exception) as error:
            self.log_event("task ended", type(error))

    def run_program(self, program):
        for action, argument in program:
            self.step_count += 1
            self.log_event(
                action, self.transport.is_closing(), self.transport.get_write_buffer_size()
            )
            self.run_action(action, argument)

    def run_action(self, action, argument):
        loop, transport = self.loop, self.transport
        match action:
            case "soon":
                self.handles.append(loop.call_soon(self.run_program, argument))
            case "threadsafe":
                self.handles.append(loop.call_soon_threadsafe(self.run_program, argument))
            case "timer":  # the deadlines are overdue, distinct and unordered
                self.handles.append(
                    loop.call_at(self.step_count * 37 % 1009 / 1e4, self.run_program, argument)
                )
            case "task":
                self.tasks.append(loop.create_task(self.run_in_task(argument)))
            case "future":
                future = loop.create_future()
                future.add_done_callback(lambda _: self.run_program(argument))
                loop.call_soon(future.set_result, None)
            case "on_data" | "on_eof" | "on_lost":
                self.triggers[action].append(argument)
            case "cancel" | "cancel_task":
                targets = self.handles if action == "cancel" else self.tasks
                if argument < len(targets):
                    targets[argument].cancel()
            case "raise":
                raise LookupError
            case "write":
                transport.write(bytes(argument))
            # The standard writelines() mishandles a closing transport, and retries a full socket.
            case "writelines" if not (transport.is_closing() or transport.get_write_buffer_size()):
                transport.writelines([b"head", bytes(argument)])
            case "limit":
                transport.set_write_buffer_limits(argument)
            case "send" | "drain" | "hang_up":
                self.run_peer_action(action, argument)
            # The standard transport raises an error if abort() follows a completed close().
            case "abort" if not transport.is_closing():
                transport.abort()
            case "pause_reading" | "resume_reading" | "write_eof" | "close":
                getattr(transport, action)()

    def run_peer_action(self, action, size):
        with contextlib.suppress(OSError):
            if action == "send":
                self.peer.send(bytes(size))
            elif action == "drain":
                self.log_event("peer read", len(self.peer.recv(1 << 20)))
            else:
                self.peer.shutdown(socket.SHUT_WR)


def record_log(factory, program):
    async def main():
        await loop.create_connection(lambda: interpreter, sock=local)
        interpreter.handles.append(loop.call_soon(interpreter.run_program, program))
        for interpreter.iteration in range(40):
            await asyncio.sleep(0)
            if interpreter.iteration > 20:
                interpreter.run_peer_action("drain", None)
        log = list(interpreter.log)
        interpreter.triggers = {trigger: [] for trigger in interpreter.triggers}
        interpreter.run_action("abort", None)
        await asyncio.sleep(0)
        return log

    local, peer = socket.socketpair()
    local.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    peer.setblocking(False)
    with local, peer, asyncio.Runner(loop_factory=factory) as runner:
        loop = runner.get_loop()
        interpreter = Interpreter(loop, peer)
        loop.set_exception_handler(
            lambda _, report: interpreter.log_event(
                report["message"][:20], type(report["exception"])
            )
        )
        return runner.run(main())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(PROGRAMS)
@pytest.mark.posix("synchronous readiness polling")
def test_both_loops_produce_the_same_log(program):
    logging.disable(logging.WARNING)
    try:
        actual = record_log(reactorloop.new_event_loop, program)
        expected = record_log(asyncio.SelectorEventLoop, program)
        assert actual == expected
    finally:
        logging.disable(logging.NOTSET)
