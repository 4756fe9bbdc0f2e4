"""The result of `loop.pending()`: descriptions of timers, I/O and jobs."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._cpython import handles
from .._loop import pending
from .._net.tls import CiphertextProtocol
from .describe import call_or_default, describe_callback, describe_task, escape_text

_MAX_PRINTED_ENTRIES = 50  # of each kind


@dataclass(frozen=True, slots=True)
class PendingTimer:
    """A scheduled timer, in `Pending.timers`.

    Attributes:
        callback: The callback's name or, for a sleep or a timeout, the task and its line.
        deadline: The time at which the timer is due, on the loop's clock.
        remaining: The seconds until `deadline`. It is negative if the timer is overdue.
        referenced: Whether the timer keeps `run_until_idle()` from returning.
    """

    callback: str
    deadline: float
    remaining: float
    referenced: bool
    _source: object = field(repr=False, compare=False)

    def __str__(self) -> str:
        note = "" if self.referenced else " (unref)"
        return escape_text(f"timer in {self.remaining:.3f} s{note}: {self.callback}")


@dataclass(frozen=True, slots=True)
class PendingIO:
    """A watched descriptor or a running child process, in `Pending.io`.

    Attributes:
        fd: The descriptor, or None for a child process.
        event: "accept", "read", "write", or "exit" for a child process.
        callback: A description of the server, protocol, callback or child process.
        address: The local address of a socket, or None.
        peer: The remote address of a connected socket, or None.
    """

    fd: int | None
    event: str
    callback: str
    address: Any
    peer: Any
    _source: object = field(repr=False, compare=False)

    def __str__(self) -> str:
        ends = " with ".join(format_address(end) for end in (self.address, self.peer) if end)
        text = self.event if self.fd is None else f"{self.event} on fd {self.fd}"
        text += f" ({ends})" if ends else ""
        return escape_text(f"{text}: {self.callback}")


@dataclass(frozen=True, slots=True)
class PendingJob:
    """An unfinished job on a pool, in `Pending.jobs`.

    Attributes:
        name: The name of the job's function.
    """

    name: str
    _source: object = field(repr=False, compare=False)

    def __str__(self) -> str:
        return escape_text(f"job: {self.name}")


@dataclass(frozen=True, slots=True)
class Pending:
    """The result of `Loop.pending`. Its length and its iterator cover all three lists.

    `str()` gives a report with up to 50 entries of each list.

    Attributes:
        timers: The scheduled timers, sorted by deadline.
        io: The watched descriptors and the child processes.
        jobs: The unfinished jobs.
    """

    timers: list[PendingTimer]
    io: list[PendingIO]
    jobs: list[PendingJob]

    def __iter__(self) -> Iterator[PendingTimer | PendingIO | PendingJob]:
        return itertools.chain(self.timers, self.io, self.jobs)

    def __len__(self) -> int:
        return len(self.timers) + len(self.io) + len(self.jobs)

    def __str__(self) -> str:
        if not self:
            return "nothing pending"
        lines = [f"pending: timers {len(self.timers)}, I/O {len(self.io)}, jobs {len(self.jobs)}"]
        for kind in self.timers, self.io, self.jobs:
            lines += [f"  {entry}" for entry in kind[:_MAX_PRINTED_ENTRIES]]
            if len(kind) > _MAX_PRINTED_ENTRIES:
                lines.append(f"  and {len(kind) - _MAX_PRINTED_ENTRIES} more")
        return "\n".join(lines)


def format_address(address: object) -> str:
    if not isinstance(address, tuple):
        return repr(address)
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def describe_timer(handle: _core.TimerHandle, now: float) -> PendingTimer:
    callback, args = handles.unpack_handle(handle)
    task = call_or_default(None, handles.find_timer_task, callback, args)
    name = describe_callback(callback) if task is None else describe_task(task)
    is_referenced = not getattr(handle, "_background", False)  # asyncio's own handles lack it
    return PendingTimer(name, handle.when(), handle.when() - now, is_referenced, handle)


def get_watch_owners(handle: _core.Handle) -> list[object]:
    """Return the object that `handle`'s callback is bound to, then the TLS transports above it."""
    owners = [getattr(handles.unpack_handle(handle)[0], "__self__", None)]
    while isinstance(owners[-1], asyncio.BaseTransport):
        if not isinstance(protocol := owners[-1].get_protocol(), CiphertextProtocol):
            break
        owners.append(protocol._tls)
    return owners


def describe_io(fd: int, event: str, handle: _core.Handle) -> PendingIO:
    owner = call_or_default([None], get_watch_owners, handle)[-1]
    if isinstance(owner, _core.ListenerCore):
        event, name = "accept", "server"
    elif isinstance(owner, asyncio.BaseTransport):
        name = type(call_or_default(owner, owner.get_protocol)).__qualname__
    else:
        name = describe_callback(handles.unpack_handle(handle)[0])
    return PendingIO(fd, event, name, *_core.get_socket_addresses(fd), handle)


def list_pending(loop: _core.LoopCore) -> Pending:
    now = loop.time()
    timers = [describe_timer(handle, now) for handle in pending.list_timers(loop)]
    io = [describe_io(*watch) for watch in pending.list_watches(loop)]
    work = pending.list_work(loop)
    children = [item for item in work if item.kind == "child"]
    io += [PendingIO(None, "exit", item.name, None, None, item.source) for item in children]
    jobs = [PendingJob(item.name, item.source) for item in work if item.kind == "job"]
    return Pending(sorted(timers, key=lambda timer: timer.deadline), io, jobs)
