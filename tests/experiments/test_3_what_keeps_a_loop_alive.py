"""A timer, a listening socket and a job each keep run_until_idle() from returning."""

import asyncio
import contextlib
import threading

import reactorloop
from reactorloop import timers


def test_what_keeps_a_loop_alive(show_result):
    snapshots, release_event = [], threading.Event()

    def record_snapshot():
        snapshots.append(loop.pending())

    async def create_pending_work():
        server = await loop.create_server(asyncio.Protocol, "127.0.0.1", 0)
        loop.run_in_executor(None, release_event.wait)
        timers.set_timeout(3600, print, "never printed").unref()
        timers.set_timeout(0.02, close_server_and_release_job, server)
        record_snapshot()

    def close_server_and_release_job(server):
        record_snapshot()
        server.close()
        record_snapshot()
        release_event.set()

    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        setup_task = loop.create_task(create_pending_work())
        loop.run_until_idle()  # returns without a call to stop()
        setup_task.result()
        record_snapshot()

    show_result("3. What keeps a loop alive", "\n".join(map(str, snapshots)))
    counts = [(len(pending.timers), len(pending.io), len(pending.jobs)) for pending in snapshots]
    assert counts == [(2, 1, 1), (1, 1, 1), (1, 0, 1), (1, 0, 0)]
