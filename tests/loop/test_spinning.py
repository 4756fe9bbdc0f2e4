"""Spinning before a sleep. Each spin that times out adds an iteration, which the tests count."""

import asyncio
import os
import socket
import threading

import pytest
from loop_helpers import WINDOWS, check_python_output

from reactorloop import _core

WAIT_COUNT = 400
COUNT_SPINS_PROGRAM = f"""
    import asyncio, os, sys, reactorloop
    if sys.argv[1] == "one_core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    async def main():
        loop = reactorloop.get_running_loop()
        before = loop.statistics().turns
        for _ in range({WAIT_COUNT}):
            await asyncio.sleep(0.002)
        print(loop.statistics().turns - before - 2 * {WAIT_COUNT})
    reactorloop.run(main())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs os.sched_setaffinity")
def test_loop_never_spins_on_one_core():
    assert check_python_output(COUNT_SPINS_PROGRAM, arguments=["one_core"]) == "0\n"


@pytest.mark.skipif(WINDOWS or _core.usable_cores() < 2, reason="the loop does not spin here")
def test_loop_spins_and_backs_off_exponentially_after_timeouts():
    # The spins are followed by 2, 8, 32, 128 and 256 sleeps. A preempted spin can outlast its
    # timer, and then adds no iteration.
    assert 1 <= int(check_python_output(COUNT_SPINS_PROGRAM, arguments=["all_cores"])) <= 6


@pytest.mark.readiness
async def test_fast_replies_from_a_socket_and_from_a_thread_all_arrive(loop):
    def serve_requests():
        while request := server.recv(1):
            if request == b"s":
                server.send(request)
            else:
                loop.call_soon_threadsafe(replies.put_nowait, request)

    client, server = socket.socketpair()
    replies, thread = asyncio.Queue(), threading.Thread(target=serve_requests)
    with client, server:
        if WINDOWS:  # socketpair() is a TCP connection on Windows
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.add_reader(client, lambda: replies.put_nowait(client.recv(1)))
        thread.start()
        for request in [b"s"] * 1000 + [b"t"] * 1000 + [b"s", b"t"] * 500:
            client.send(request)
            assert await replies.get() == request
        loop.remove_reader(client)
        client.shutdown(socket.SHUT_WR)
        thread.join()
