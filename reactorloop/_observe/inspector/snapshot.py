"""Takes the snapshot of this process that `dump --json` prints. Any thread may call this module.

A snapshot has names, source locations and counts, and never an argument, a variable or a payload.
Its size is independent of the number of tasks, timers, connections and jobs.
"""

import collections
import functools
import heapq
import itertools
import os
import platform
import sys
import time
from asyncio import WriteTransport, all_tasks
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from ... import _core
from ..._cpython import handles, unwinder
from ..._loop import pending, tuning_state
from ..._loop.loop import BaseLoop
from ..._pool.future_bridge import get_bridged_job_progress
from ..._pool.load import read_pool_loads
from .. import describe, registry
from ..describe import Frame, Stack, call_or_default, get_thread_name
from ..pending import describe_io, describe_timer, format_address, get_watch_owners
from ..statistics import Statistics, read_statistics

Data = dict[str, Any]

MAX_LIST_LENGTH = 50
_MAX_GROUP_MEMBERS = 3
_MAX_NAME_LENGTH = 300
_BATCH_SIZE, _WORK_SECONDS, _SLEEP_SECONDS = 256, 0.002, 0.001
_JOB_STATES = "queued", "queued", "running", "finished", "finished"  # indexed by rl_job_phase
_OWN_THREADS = "reactorloop-inspector", "reactorloop-stalls", "reactorloop-metrics"
_STATISTICS_KEYS = "turns callbacks utilization idle_time callback_time gil_time gc_time".split()
_STATISTICS_KEYS += "delay_p50 delay_p99 delay_max".split()


class TaskEntry(NamedTuple):
    stack: Stack
    state: str
    coroutine: str
    name: str


def throttle_batches[T](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Yield `items` in batches, and sleep at intervals so that the loop gets the GIL."""
    last_sleep_time = _core.get_real_time()
    for batch in itertools.batched(items, _BATCH_SIZE, strict=False):
        yield batch
        if _core.get_real_time() - last_sleep_time > _WORK_SECONDS:
            time.sleep(_SLEEP_SECONDS)
            last_sleep_time = _core.get_real_time()


def throttle_items[T](items: Iterable[T]) -> Iterator[T]:
    return itertools.chain.from_iterable(throttle_batches(items))


def truncate_name(name: object) -> str:
    return call_or_default("<unknown>", str, name)[:_MAX_NAME_LENGTH]


def encode_frame(frame: Frame | None) -> Data | None:
    return None if frame is None else frame._asdict()


def encode_stack(stack: Stack) -> Data:
    frames = list(map(encode_frame, stack))
    return {"place": encode_frame(describe.find_user_frame(stack)), "stack": frames}


def encode_statistics(statistics: Statistics) -> Data:
    return {key: getattr(statistics, key) for key in _STATISTICS_KEYS}


def _group_members(pairs: Iterable[tuple[Hashable, Any]], encode: Callable[..., Data]) -> Data:
    """Group (key, member) pairs. `encode(key, first_members)` describes each large group."""
    sizes, members = collections.Counter[Hashable](), collections.defaultdict(list)
    for key, member in pairs:
        sizes[key] += 1
        if sizes[key] <= _MAX_GROUP_MEMBERS:
            members[key].append(member)
    largest = sizes.most_common(MAX_LIST_LENGTH)
    groups = [{"count": size, **encode(key, members[key])} for key, size in largest]
    return {"count": sizes.total(), "groups": groups}


def group_tasks(entries: Iterable[TaskEntry]) -> Data:
    def encode_group(_: object, tasks: list[TaskEntry]) -> Data:
        (stack, state, coroutine, _), names = tasks[0], [truncate_name(task.name) for task in tasks]
        fields = {"coroutine": truncate_name(coroutine), "state": state, "names": names}
        return fields | encode_stack(stack)

    return _group_members((((entry.stack, entry.state), entry) for entry in entries), encode_group)


def group_threads(pairs: Iterable[tuple[Stack, str]]) -> Any:
    return _group_members(pairs, lambda key, names: {"names": names, **encode_stack(key)})["groups"]


def read_thread_stacks() -> dict[int, Stack]:
    stacks = _core.copy_thread_stacks() or unwinder.read_own_stacks()
    return {thread_id: describe.create_stack(frames) for thread_id, frames in stacks.items()}


def describe_running(loop: BaseLoop, stacks: dict[int, Stack]) -> Data | None:
    if (running := pending.get_running_callback(loop)) is None:
        return None
    task = call_or_default(None, handles.get_step_task, running.callback)
    stack = describe.strip_loop_frames(stacks.get(loop._thread_id or 0, ()))
    frame = describe.find_user_frame(stack)
    name = frame.function if frame else _core.get_callable_name(running.callback)
    return {
        "name": truncate_name(name),
        "task": None if task is None else truncate_name(describe.get_task_name(task)),
        "seconds": max(0.0, _core.get_real_time() - running.started_ns / 1e9),
        **encode_stack(stack),
    }


def _list_tasks(loop: BaseLoop, thread_stack: Stack) -> Iterator[TaskEntry]:
    running = pending.get_running_callback(loop)
    running_task = running and call_or_default(None, handles.get_step_task, running.callback)
    states: dict[object, str] = {}  # All tasks that wait at one location share the first's state.
    create_stack = functools.cache(describe.create_task_stack)
    for tasks in throttle_batches(all_tasks(loop)):
        coroutines = tuple(map(describe.get_coroutine, tasks))
        stacks = _core.copy_coroutine_stacks(coroutines)
        for task, coroutine, frames in zip(tasks, coroutines, stacks, strict=True):
            if task is running_task:  # A running coroutine does not reference the one it awaits.
                frames, state = thread_stack or frames, "running"
            elif call_or_default(None, handles.get_awaited_future, task) is None:
                state = "ready"
            elif not (state := states.get(frames, "")):
                awaited = call_or_default("a future", describe.describe_awaited, task)
                states[frames] = state = f"waiting for {truncate_name(awaited)}"
            name = describe.get_task_name(task)
            yield TaskEntry(create_stack(frames), state, _core.get_callable_name(coroutine), name)


def _describe_timers(loop: BaseLoop) -> Data:
    timers, now, entries = pending.list_timers(loop), loop.time(), []
    for handle in heapq.nsmallest(MAX_LIST_LENGTH, throttle_items(timers), _core.TimerHandle.when):
        timer = describe_timer(handle, now)
        entries.append({"remaining": timer.remaining, "callback": truncate_name(timer.callback)})
    return {"count": len(timers), "soonest": entries}


def _get_buffer_size(handle: _core.Handle) -> int:
    writers = [item for item in get_watch_owners(handle) if isinstance(item, WriteTransport)]
    return sum(int(writer.get_write_buffer_size()) for writer in writers)


def _describe_connections(loop: BaseLoop) -> Data:
    watches, sizes, entries = {}, {}, []
    for watch in throttle_items(pending.list_watches(loop)):
        watches[watch.fd] = watch
        sizes[watch.fd] = call_or_default(0, _get_buffer_size, watch.handle)
    for fd in heapq.nlargest(MAX_LIST_LENGTH, throttle_items(sizes), key=sizes.__getitem__):
        io = describe_io(*watches[fd])
        address, peer = (format_address(end) if end else None for end in (io.address, io.peer))
        entry = {"fd": fd, "event": io.event, "owner": truncate_name(io.callback)}
        entries.append(entry | {"address": address, "peer": peer, "queued_bytes": sizes[fd]})
    return {"count": len(watches), "queued_bytes": sum(sizes.values()), "fullest": entries}


def _classify_work(work: pending.Work) -> tuple[Hashable, tuple[float | None, object]]:
    """Return (name, state, pool name) and (submission time, future), with None where unknown."""
    if isinstance(work.source, _core.Job):
        phase, submit_time, pool, future = work.source.get_status()
        return (work.name, _JOB_STATES[phase], truncate_name(pool.name)), (submit_time, future)
    progress = call_or_default(None, get_bridged_job_progress, work.source)
    state, queued_time = progress or ("running", None)
    return (work.name, state, None), (queued_time, work.source)


def _encode_jobs(key: tuple[str, str, str | None], members: list[Any]) -> Data:
    """Describe a group of jobs. With groups, a long queue does not hide the running jobs."""
    (name, state, pool), jobs = key, list[Data]()
    for submit_time, future in members:
        age = None if submit_time is None else max(0.0, _core.get_real_time() - submit_time)
        jobs.append(job := Data(age=age, task=None, place=None))
        if (task := call_or_default(None, handles.find_awaiting_task, future)) is not None:
            job["task"] = truncate_name(describe.get_task_name(task))
            job["place"] = encode_frame(describe.locate_task(task))
    return {"name": truncate_name(name), "state": state, "pool": pool, "oldest": jobs}


def _get_program_name() -> str:
    """Return the main module's name, without the arguments, which may include a password."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return str(spec.name.removesuffix(".__main__") if spec else os.path.basename(sys.argv[0]))


def take_snapshot() -> Data:
    """Return a snapshot of this process. A section is None if reading it raises an exception."""
    loops, stacks = registry.get_open_loops(), read_thread_stacks()
    # Describe the running callbacks first, so that they match `stacks`.
    entries: list[Data] = [{"running": describe_running(loop, stacks)} for loop in loops]
    for loop, entry in zip(loops, entries, strict=True):
        thread_id = loop._thread_id
        thread_stack = describe.strip_loop_frames(stacks.pop(thread_id or 0, ()))
        entry |= {"id": id(loop), "backend": loop.backend}
        entry["thread"] = truncate_name(get_thread_name(thread_id)) if thread_id else None
        entry["statistics"] = encode_statistics(read_statistics(loop))
        entry["tasks"] = call_or_default(None, group_tasks, _list_tasks(loop, thread_stack))
        entry["timers"] = call_or_default(None, _describe_timers, loop)
        entry["connections"] = call_or_default(None, _describe_connections, loop)
        jobs = map(_classify_work, throttle_items(pending.list_work(loop)))
        entry["jobs"] = call_or_default(None, _group_members, jobs, _encode_jobs)
    threads = [(stack, truncate_name(get_thread_name(ident))) for ident, stack in stacks.items()]
    loads = [load for load in read_pool_loads(loops) if load["max_workers"] or load["workers"]]
    return {
        "pid": os.getpid(),
        "program": truncate_name(call_or_default("<unknown>", _get_program_name)),
        "python": platform.python_version(),
        "tuning": list(tuning_state.active_options),
        "loops": entries,
        "threads": group_threads(item for item in threads if not item[1].startswith(_OWN_THREADS)),
        "pools": sorted(loads, key=lambda load: (-load["busy"] - load["queued"], load["name"])),
    }
