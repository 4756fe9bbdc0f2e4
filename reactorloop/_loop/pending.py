"""Lists what a loop is running and waiting for. Any thread may call these functions.

This module has no state. The C core tracks timers, watches and pool jobs, and code that starts any
other work records it in the loop's `_external_work`.
"""

import asyncio
from typing import Literal, NamedTuple

from .. import _core


class PendingCounts(NamedTuple):
    timers: int
    watches: int
    work: int  # jobs and child processes


class RunningCallback(NamedTuple):
    handle: asyncio.Handle
    callback: object
    started_ns: int


class Watch(NamedTuple):
    fd: int
    event: Literal["read", "write"]
    handle: _core.Handle


class Work(NamedTuple):
    """A job in another thread, or a child process, that the loop is waiting for."""

    source: object
    kind: Literal["job", "child"]
    name: str


def count_pending(loop: _core.LoopCore) -> PendingCounts:
    """Count the timers, watches and work that keep run_until_idle() running, in constant time."""
    return PendingCounts(*loop._count_pending())


def get_running_callback(loop: _core.LoopCore) -> RunningCallback | None:
    """Return the callback in progress. Only debug mode, a trace or a stall hook records it."""
    fields = loop._get_running_callback()
    return None if fields is None else RunningCallback(*fields)


def list_timers(loop: _core.LoopCore) -> list[_core.TimerHandle]:
    """Return the scheduled timers, in no particular order."""
    return loop._list_timers()


def list_watches(loop: _core.LoopCore) -> list[Watch]:
    """Return the watched descriptors, except the loop's internal ones."""
    return [
        watch for watch in map(Watch._make, loop._list_watches()) if not watch.handle._background
    ]


def list_work(loop: _core.LoopCore) -> list[Work]:
    """Return the unfinished jobs and child processes. Each kind is in order of submission."""
    jobs = [Work(job, "job", job.name) for job in loop._list_jobs()]
    return jobs + [Work(source, *fields) for source, fields in loop._external_work.copy().items()]
