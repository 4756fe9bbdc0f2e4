"""Snapshots and profiles that are read from another process's memory, without its cooperation."""

import collections
import contextlib
import random
import time

from ..._cpython.unwinder import RemoteTask, Unwinder, UnwindError
from .. import describe
from ..describe import Frame, Stack, create_stack, find_user_frame, is_application_file
from .snapshot import Data, TaskEntry, encode_frame, encode_stack, group_tasks, group_threads

LIMITATIONS_NOTE = "Only the inspector adds statistics, timers, connections, jobs and pools."
_MEAN_SAMPLE_PERIOD_SECONDS = 0.005

Profile = dict[tuple[bool, Stack], float]  # the fraction of samples, by (is_loop_thread, stack)


def _read_tasks(unwinder: Unwinder) -> dict[int, list[RemoteTask]]:
    """Return the tasks by native thread ID. The dict is empty if the read fails."""
    tasks = collections.defaultdict(list)
    with contextlib.suppress(UnwindError):
        for task in unwinder.read_tasks():
            tasks[task.native_thread_id].append(task)
    return tasks


def _create_task_entry(task: RemoteTask) -> TaskEntry:
    stack = describe.create_task_stack(task.stack)
    awaited_call = describe.find_awaited_call(stack)
    state = f"waiting for {awaited_call}" if awaited_call else "suspended"
    coroutine = Frame(*task.stack[-1]).function if task.stack else "<unknown>"
    return TaskEntry(stack, "running" if task.is_running else state, coroutine, task.name)


def read_snapshot(pid: int) -> Data:
    """Return the keys of snapshot.take_snapshot(), with None for the inspector-only values."""
    unwinder = Unwinder(pid)
    tasks_by_thread, loops, other_threads = _read_tasks(unwinder), [], []
    for thread in unwinder.read_threads():
        name, stack = f"thread {thread.native_id}", create_stack(thread.stack)
        tasks, callback_stack = tasks_by_thread[thread.native_id], describe.strip_loop_frames(stack)
        if not tasks and callback_stack == stack:
            other_threads.append((stack, name + " (holding the GIL)" if thread.has_gil else name))
            continue
        loop: Data = dict.fromkeys("id backend running statistics timers connections jobs".split())
        if frame := find_user_frame(callback_stack):
            task_name = next((task.name for task in tasks if task.is_running), None)
            loop["running"] = {"name": frame.function, "task": task_name, "seconds": None}
            loop["running"] |= encode_stack(callback_stack)
        groups = group_tasks(map(_create_task_entry, tasks)) if tasks else None
        loops.append(loop | {"thread": name, "tasks": groups})
    unknown_fields = dict.fromkeys(["program", "python", "tuning", "pools"])
    return {"pid": pid, **unknown_fields, "loops": loops, "threads": group_threads(other_threads)}


def sample_stacks(pid: int, duration_seconds: float) -> Profile | UnwindError:
    """Sample the loop threads of `pid`, and any other thread while it holds the GIL."""
    stack_counts: collections.Counter[tuple[bool, Stack]] = collections.Counter()
    sample_count, deadline = 0, time.monotonic() + duration_seconds
    try:
        unwinder = Unwinder(pid)
        loop_ids = set(_read_tasks(unwinder))
    except UnwindError as error:
        time.sleep(duration_seconds)
        return error
    while time.monotonic() < deadline:
        with contextlib.suppress(UnwindError):
            for thread in unwinder.read_threads():
                stack = describe.strip_loop_frames(create_stack(thread.stack))
                is_loop_thread = thread.native_id in loop_ids or len(stack) < len(thread.stack)
                if is_loop_thread or thread.has_gil:
                    stack_counts[is_loop_thread, stack] += 1
            sample_count += 1
        # A random period cannot synchronize with periodic work.
        time.sleep(random.uniform(0, 2 * _MEAN_SAMPLE_PERIOD_SECONDS))
    return {key: count / sample_count for key, count in stack_counts.items()}


def add_profile(process: Data, profile: Profile | UnwindError) -> Data:
    """Give each row of `top` its most sampled line, and add rows for untimed code."""
    rows = process.setdefault("activity", {"loops": {}, "busiest": {}})["busiest"]
    if isinstance(profile, UnwindError):
        return {"note": f"no samples, because {profile}"} | process
    timed_names = set(rows)
    fractions: dict[str, dict[Frame, float]] = collections.defaultdict(dict)  # by row and line
    for (is_loop_thread, stack), fraction in profile.items():
        if (frame := find_user_frame(stack)) is None:
            continue
        if is_loop_thread and timed_names:
            name = next((item.function for item in stack if item.function in timed_names), "")
        else:
            callers = [item.function for item in stack if is_application_file(item.filename)]
            callers = [name for name in callers if not name.endswith(">")]  # skips "<genexpr>"
            name = " > ".join(reversed(callers[:2])) or frame.function
            name = name if is_loop_thread else f"{name} (thread)"
            row = rows.setdefault(name, {"share": 0.0, "rate": None, "longest": None})
            row["share"] += fraction
        fractions[name][frame] = fractions[name].get(frame, 0) + fraction
    for name, row in rows.items():
        lines = fractions[name]
        row["place"] = encode_frame(max(lines, key=lines.__getitem__, default=None))
    return process
