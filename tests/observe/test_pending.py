import asyncio
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from loop_helpers import (
    HOST,
    WINDOWS,
    CollectingProtocol,
    build_sleep_command,
    get_server_address,
    open_protocol_connection,
    run_iterations,
)

from reactorloop import timers


def do_nothing():
    pass


async def sleep_long():
    await asyncio.sleep(20)


async def test_timers_are_listed_by_deadline_with_their_callbacks_or_tasks(virtual):
    assert (str(virtual.pending()), bool(virtual.pending())) == ("nothing pending", False)
    timers.set_timeout(30, do_nothing).unref()
    virtual.call_later(10, do_nothing)
    virtual.call_later(5, do_nothing).cancel()
    virtual.create_task(sleep_long(), name="sleeper\x1b[0m")
    await run_iterations()
    actual = virtual.pending().timers
    assert [(t.deadline, t.referenced) for t in actual] == [(10, True), (20, True), (30, False)]
    line = do_nothing.__code__.co_firstlineno
    assert str(virtual.pending()).splitlines() == [
        "pending: timers 3, I/O 0, jobs 0",
        f"  timer in 10.000 s: do_nothing at {__file__}:{line}",
        f"  timer in 20.000 s: sleep_long (task sleeper\\x1b[0m) at {__file__}:{line + 5}",
        f"  timer in 30.000 s (unref): do_nothing at {__file__}:{line}",
    ]


def test_long_list_is_truncated_when_printed(reactor):
    for _ in range(60):
        reactor.call_later(1, do_nothing)
    assert (len(reactor.pending()), str(reactor.pending()).splitlines()[-1]) == (
        60,
        "  and 10 more",
    )


async def test_io_is_listed_with_its_addresses(reactor):
    async with (
        await reactor.create_server(CollectingProtocol, HOST, 0) as server,
        open_protocol_connection() as (_, server_socket),
    ):
        receiving = reactor.create_task(reactor.sock_recv(server_socket, 1))
        await run_iterations()
        actual = {(io.event, io.callback, io.address, io.peer) for io in reactor.pending().io}
        assert actual == {
            ("accept", "server", get_server_address(server), None),
            (
                "read",
                "CollectingProtocol",
                server_socket.getpeername(),
                server_socket.getsockname(),
            ),
            ("read", "SocketCall", server_socket.getsockname(), server_socket.getpeername()),
        }
        assert f"({HOST}:{get_server_address(server)[1]}): server" in str(reactor.pending())
        receiving.cancel()


async def test_jobs_are_listed_by_name(reactor):
    release = threading.Event()
    with ThreadPoolExecutor() as standard_executor:
        jobs = [
            reactor.run_in_executor(executor, release.wait)
            for executor in (None, standard_executor)
        ]
        actual = [str(job) for job in reactor.pending()]
        release.set()
        await asyncio.gather(*jobs)
    assert (actual, len(reactor.pending())) == (["job: Event.wait"] * 2, 0)


def test_idle_loop_returns_at_once_and_can_run_again(reactor):
    calls = []
    if not WINDOWS:
        reactor.add_signal_handler(signal.SIGUSR1, print)
    for number in range(2):
        reactor.call_soon(reactor.call_soon, calls.append, number)
        reactor.run_until_idle()
    assert calls == [0, 1]


def test_unref_timer_runs_only_while_something_else_is_pending(virtual):
    def start_timers():
        timers.set_interval(1, lambda: calls.append(virtual.time())).unref()
        timers.set_timeout(3.5, do_nothing).unref().unref().ref()

    calls = []
    virtual.call_soon(start_timers)
    virtual.run_until_idle()
    assert (calls, virtual.time()) == ([1, 2, 3], 3.5)


@pytest.mark.parametrize("kind", ["job", "standard job", "child", "socket"])
def test_work_of_each_kind_keeps_the_loop_running(reactor, kind):
    async def main():
        if kind == "child":
            await (await asyncio.create_subprocess_exec(*build_sleep_command(0.02))).wait()
        elif kind == "socket":
            client, server_socket = socket.socketpair()
            with client, server_socket:
                client.setblocking(False)
                threading.Timer(0.02, server_socket.shutdown, [socket.SHUT_WR]).start()
                await reactor.sock_recv(client, 1)
        else:
            await reactor.run_in_executor(
                standard_executor if kind != "job" else None, time.sleep, 0.02
            )

    with ThreadPoolExecutor() as standard_executor:
        task = reactor.create_task(main())
        reactor.run_until_idle()
        assert task.result() is None


def test_stop_ends_run_until_idle(reactor):
    reactor.call_later(3600, do_nothing)
    reactor.call_soon(reactor.stop)
    reactor.run_until_idle()
    assert len(reactor.pending()) == 1


async def test_timeout_is_listed_with_its_task(reactor):
    asyncio.current_task().set_name("request")
    async with asyncio.timeout(60):
        (timer,) = reactor.pending().timers
    assert "(task request)" in timer.callback
