"""A seeded fuzzer that re-enters the loop from every callback.

Exceptions are allowed; a crash, hang or leak fails the test. REACTORLOOP_FUZZ_SEEDS sets the number
of random programs, and `make fuzz` increases that number.
"""

import asyncio
import contextlib
import gc
import logging
import os
import random
import signal
import socket
import sys
import threading
import types

import pytest
from loop_helpers import (
    HOST,
    WINDOWS,
    count_open_descriptors,
    create_tcp_pair,
    create_udp_socket,
    run_iterations,
)

import reactorloop
from reactorloop import _core, hashing, timers

SEEDS_PER_TEST = 25
PYTHON_HANDLER_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR2
SEED_COUNT = int(os.environ.get("REACTORLOOP_FUZZ_SEEDS", 100))

pytestmark = pytest.mark.filterwarnings("ignore")


class ReentrantProtocol(asyncio.Protocol, asyncio.DatagramProtocol):
    def __init__(self, fuzzer):
        self.fuzzer = fuzzer

    def connection_made(self, transport):
        self.fuzzer.transports.append(transport)
        self.fuzzer.run_random_actions()

    def run_random_actions(self, *_):
        return self.fuzzer.run_random_actions()

    data_received = datagram_received = error_received = eof_received = run_random_actions
    pause_writing = resume_writing = connection_lost = buffer_updated = run_random_actions


class ReentrantBufferedProtocol(ReentrantProtocol, asyncio.BufferedProtocol):
    def get_buffer(self, sizehint):
        self.run_random_actions()
        return self.fuzzer.buffer


class ReentrantObject:
    """Runs random actions when it is finalized, printed, converted to float or iterated."""

    def __init__(self, fuzzer):
        self.fuzzer = fuzzer

    def __del__(self):
        with contextlib.suppress(Exception):
            self.fuzzer.run_random_actions()

    def __repr__(self):
        self.fuzzer.run_random_actions()
        return "ReentrantObject"

    def __float__(self):
        self.fuzzer.run_random_actions()
        return 1.0

    def __iter__(self):
        yield self.fuzzer.buffer
        self.fuzzer.run_random_actions()
        yield b"more"


class Fuzzer:
    """Calls randomly chosen `do_*` methods. Their alphabetical order determines each seed's run."""

    def __init__(self, loop, seed, tls):
        self.loop, self.tls, self.random = loop, tls, random.Random(seed)
        self.transports, self.sockets, self.cancellables, self.threads = [], [], [], []
        self.buffer = bytearray(4000)
        self.remaining_steps, self.depth = 0, 0
        self.actions = [name for name in dir(self) if name.startswith("do_")]

    def choose_item(self, items):
        return self.random.choice(items)

    def create_protocol(self):
        return self.choose_item([ReentrantProtocol, ReentrantBufferedProtocol])(self)

    def run_random_actions(self, *_):
        if self.remaining_steps <= 0 or self.depth > 3:
            return None
        self.depth += 1
        try:
            for _ in range(self.random.randrange(4)):
                self.remaining_steps -= 1
                with contextlib.suppress(Exception):
                    getattr(self, self.choose_item(self.actions))()
        finally:
            self.depth -= 1
        if self.random.random() < 0.03:
            raise LookupError
        return self.random.random() < 0.5

    def start_task(self, awaitable):
        self.cancellables.append(asyncio.ensure_future(awaitable, loop=self.loop))

    def create_socket_pair(self):
        sockets = create_tcp_pair()
        self.sockets += sockets
        return sockets

    def do_connect(self):
        client, server = self.create_socket_pair()
        use_tls = self.random.random() < 0.4
        options = self.tls.get_client_options() if use_tls else {}
        self.start_task(self.loop.create_connection(self.create_protocol, sock=client, **options))
        context = self.tls.create_server_context() if use_tls else None
        self.start_task(
            self.loop.connect_accepted_socket(self.create_protocol, server, ssl=context)
        )

    def do_connect_to_the_server(self):
        self.start_task(self.loop.create_connection(self.create_protocol, *self.address))

    def do_open_datagram_endpoint(self):
        self.sockets.append(sock := create_udp_socket())
        self.start_task(
            self.loop.create_datagram_endpoint(lambda: ReentrantProtocol(self), sock=sock)
        )

    def do_open_pipe(self):
        if WINDOWS:  # pipes use the standard loop's transports on Windows
            return
        reader, writer = map(open, os.pipe(), ["rb", "wb"], [0, 0], strict=True)
        self.start_task(self.loop.connect_read_pipe(lambda: ReentrantProtocol(self), reader))
        self.start_task(self.loop.connect_write_pipe(lambda: ReentrantProtocol(self), writer))

    def do_start_tls(self):
        transport, context = self.choose_item(self.transports), self.tls.create_server_context()
        self.start_task(
            self.loop.start_tls(transport, self.create_protocol(), context, server_side=True)
        )

    def do_write(self):
        data = self.choose_item([b"x", bytes(300_000), self.buffer, memoryview(self.buffer)[1:]])
        self.choose_item(self.transports).write(data)

    do_write_again = do_write_once_more = do_write

    def do_writelines(self):
        self.choose_item(self.transports).writelines(ReentrantObject(self))

    def do_sendto(self):
        transport = self.choose_item(self.transports)
        transport.sendto(self.buffer, transport.get_extra_info("sockname"))

    def do_end_transport(self):
        transport = self.choose_item(self.transports)
        getattr(transport, self.choose_item(["close", "abort", "write_eof"]))()

    def do_pause_or_resume(self):
        transport = self.choose_item(self.transports)
        getattr(transport, self.choose_item(["pause_reading", "resume_reading"]))()

    def do_swap_protocol(self):
        self.choose_item(self.transports).set_protocol(
            self.choose_item([self.create_protocol(), ReentrantObject(self)])
        )

    def do_set_limits(self):
        self.choose_item(self.transports).set_write_buffer_limits(
            self.choose_item([0, 10**6, ReentrantObject(self)])
        )

    def do_resize_buffer(self):
        self.buffer[:] = bytes(self.choose_item([0, 1, 70_000]))

    def do_inspect_state(self):
        repr(self.choose_item(self.transports).get_extra_info("socket")), repr(self.transports[-3:])
        str(self.loop.pending()), self.loop.statistics(), repr(self.cancellables[-3:])

    def do_forget_transport(self):
        self.transports.remove(self.choose_item(self.transports))

    def do_close_raw_socket(self):
        self.choose_item(self.sockets).close()

    def do_replace_descriptor(self):
        if WINDOWS:  # a socket is not a file descriptor, so dup2 would only leak
            return
        if threading.current_thread() is threading.main_thread() and not self.threads:
            sock = self.choose_item(self.sockets)
            with open(__file__) as regular_file:
                os.dup2(regular_file.fileno(), sock.fileno(), inheritable=False)

    def do_sock_call(self):
        name, argument = self.choose_item(
            [("sock_recv", 9), ("sock_recv_into", self.buffer), ("sock_sendall", self.buffer)]
        )
        self.start_task(getattr(self.loop, name)(self.choose_item(self.sockets), argument))

    def do_watch(self):
        sock = self.choose_item(self.sockets)
        add_callback = self.choose_item([self.loop.add_reader, self.loop.add_writer])
        add_callback(sock, self.run_random_actions, ReentrantObject(self))

    def do_unwatch(self):
        remove_callback = self.choose_item([self.loop.remove_reader, self.loop.remove_writer])
        remove_callback(self.choose_item(self.sockets))

    def do_schedule(self):
        schedule = self.choose_item([self.loop.call_soon, self.loop.call_soon_threadsafe])
        self.cancellables.append(
            schedule(self.run_random_actions, *[ReentrantObject(self)] * self.choose_item([1, 5]))
        )

    def do_set_timer(self):
        delay = self.choose_item([0, 9])
        timer = self.loop.call_later(delay, self.run_random_actions, ReentrantObject(self))
        self.cancellables.append(timer)
        self.cancellables.append(timers.set_interval(1e-4, self.run_random_actions).unref())

    def do_refresh(self):
        self.choose_item(self.cancellables).refresh()

    def do_cancel(self):
        self.cancellables.pop(self.random.randrange(len(self.cancellables))).cancel()

    def do_run_a_job(self):
        self.start_task(self.loop.run_in_executor(None, id, ReentrantObject(self)))
        self.start_task(hashing.digest("sha256", self.buffer))

    def do_signal(self):
        if WINDOWS and threading.current_thread() is not threading.main_thread():
            # The C runtime resets the handler during raise(), so a concurrent signal is fatal.
            return
        signal.raise_signal(
            PYTHON_HANDLER_SIGNAL
            if WINDOWS
            else self.choose_item([signal.SIGUSR1, PYTHON_HANDLER_SIGNAL])
        )

    def do_toggle_debug(self):
        self.loop.set_debug(self.random.random() < 0.2)

    def do_misuse_the_loop(self):
        if self.loop.is_running() and threading.current_thread() is threading.main_thread():
            self.choose_item([self.loop.run_forever, self.loop.close, self.loop.__init__])()

    def do_collect_garbage(self):
        gc.collect(0)

    def do_use_the_wrong_thread(self):
        def run_actions():
            for action in actions:
                with contextlib.suppress(Exception):
                    action()

        action_names = [
            "write",
            "end_transport",
            "pause_or_resume",
            "schedule",
            "unwatch",
            "inspect_state",
            "swap_protocol",
        ]
        actions = [getattr(self, f"do_{self.choose_item(action_names)}") for _ in range(4)]
        thread = threading.Thread(target=run_actions)
        self.threads.append(thread)
        thread.start()

    async def main(self):
        self.server = await self.loop.create_server(self.create_protocol, HOST, 0)
        self.address = self.server.sockets[0].getsockname()
        for _ in range(3):
            self.do_connect()
        await run_iterations(12)
        self.remaining_steps = 400
        while self.remaining_steps > 0:
            self.loop.call_soon(self.run_random_actions)
            await asyncio.sleep(0)


def run_program(seed, tls):
    def handle_signal(*_):
        with contextlib.suppress(LookupError):
            fuzzer.run_random_actions()

    loop = reactorloop.new_event_loop()
    fuzzer = Fuzzer(loop, seed, tls)
    loop.set_exception_handler(lambda _, report: errors.append(type(report.get("exception"))))
    if not WINDOWS:
        loop.add_signal_handler(signal.SIGUSR1, fuzzer.run_random_actions)
    signal.signal(PYTHON_HANDLER_SIGNAL, handle_signal)
    errors = []
    loop.run_until_complete(fuzzer.main())
    for thread in fuzzer.threads:
        # A signal handler may have raised inside start(), before or after it created the thread.
        if thread._started.wait(5):
            thread.join()
    assert loop.run_until_complete(asyncio.sleep(0.0001, "still works")) == "still works"
    assert SystemError not in errors
    loop.run_until_complete(loop.shutdown_default_executor())
    signal.signal(PYTHON_HANDLER_SIGNAL, signal.SIG_DFL)
    loop.close()


@pytest.fixture
def silenced_errors(monkeypatch):
    # pytest's hook would retain each exception, whose traceback references the sockets.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, SEEDS_PER_TEST))
def test_random_reentrant_calls_do_not_crash_or_leak(first_seed, tls, silenced_errors):
    reactorloop.run(asyncio.sleep(0))  # libuv opens a pipe once per process
    gc.collect()
    before = count_open_descriptors()
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        run_program(seed, tls)
    for _ in range(100):  # a worker may still reference a job of a closed loop
        gc.collect()
        if count_open_descriptors() <= before:
            break
        threading.Event().wait(0.01)
    assert count_open_descriptors() <= before


def iterate_methods(instance):
    for name in dir(type(instance)):
        if not name.startswith("__") and name not in ("run_forever", "_run"):
            with contextlib.suppress(Exception):
                if callable(method := getattr(instance, name)):
                    yield method


def test_methods_of_uninitialized_objects_do_not_crash(reactor, reports, silenced_errors):
    classes = [cls for cls in vars(_core).values() if isinstance(cls, type)]
    classes += [cls for base in classes for cls in base.__subclasses__()]
    classes += [reactorloop.Executor, timers.Timer]
    instances, call_count = [], 0
    for cls in classes:
        for constructor, arguments in (
            (cls.__new__, ()),
            (cls.__new__, (reactor,)),
            (object.__new__, ()),
        ):
            with contextlib.suppress(Exception):
                instances.append(constructor(cls, *arguments))
    with socket.socket() as sock:
        for instance in instances:
            for method in iterate_methods(instance):
                for arguments in (), (None,), (b"x",), (sock, 1), (reactor, None, None):
                    call_count += 1
                    try:
                        result = method(*arguments)
                    except SystemError:
                        raise
                    except Exception:
                        continue
                    if isinstance(result, types.CoroutineType):
                        result.close()
            if isinstance(instance, _core.LoopCore):
                instance._closed = True
    del instances, instance, method
    gc.collect()
    assert call_count > 1000
