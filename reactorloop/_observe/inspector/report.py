"""Formats a snapshot as the lines of `reactorloop dump`, which the caller must escape."""

from collections.abc import Iterator

from ..describe import Frame, format_stack
from . import STUCK_THRESHOLD_SECONDS
from .snapshot import Data

_MAX_PRINTED_ENTRIES = 10  # limits the timer list and the connection list


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if abs(seconds) >= 1 else f"{seconds * 1e3:.1f} ms"


def get_frame(entry: Data) -> Frame | None:
    """Return the application's frame in `entry`, or else the innermost frame."""
    fields = entry.get("place") or next(iter(entry.get("stack", ())), None)
    return None if fields is None else Frame(**fields)


def _format_location(entry: Data) -> str:
    return str(get_frame(entry) or "no application code")


def _format_members(group: Data) -> str:
    return ", ".join(group["names"]) + (", ..." if group["count"] > len(group["names"]) else "")


def format_activity(loop: Data) -> str:
    if (running := loop["running"]) is None:
        return "not running" if loop["thread"] is None else "between callbacks"
    text = "running"
    if (running_seconds := running["seconds"]) is not None:
        text = "STUCK" if running_seconds >= STUCK_THRESHOLD_SECONDS else text
        text += f" for {format_duration(running_seconds)}"
    text += f" in {get_frame(running) or running['name']}"
    return text if running["task"] is None else f"{text} (task {running['task']})"


def _format_tasks(tasks: Data) -> Iterator[tuple[int, str]]:
    """Yield the number of entries that each line accounts for, and the line."""
    for group in tasks["groups"]:
        yield group["count"], f"{group['count']:6} in {_format_location(group)}, {group['state']}"
        yield 0, f"       started as {group['coroutine']}: {_format_members(group)}"


def _format_timers(timers: Data) -> Iterator[tuple[int, str]]:
    for timer in timers["soonest"][:_MAX_PRINTED_ENTRIES]:
        duration = format_duration(abs(timer["remaining"]))
        deadline = f"in {duration}" if timer["remaining"] >= 0 else f"{duration} overdue"
        yield 1, f"{deadline}: {timer['callback']}"


def _format_connections(connections: Data) -> Iterator[tuple[int, str]]:
    if connections["queued_bytes"]:
        yield 0, f"{connections['queued_bytes']} bytes queued in total"
    for entry in connections["fullest"][:_MAX_PRINTED_ENTRIES]:
        addresses = " with ".join(filter(None, (entry["address"], entry["peer"])))
        text = f"fd {entry['fd']} ({addresses})" if addresses else f"fd {entry['fd']}"
        text += f": {entry['event']}, {entry['owner']}"
        yield 1, f"{text}, {entry['queued_bytes']} bytes queued" if entry["queued_bytes"] else text


def _format_jobs(jobs: Data) -> Iterator[tuple[int, str]]:
    for group in jobs["groups"]:
        pool = "" if group["pool"] is None else f" on pool {group['pool']}"
        yield group["count"], f"{group['count']:6} {group['state']}{pool}: {group['name']}"
        for job in group["oldest"]:
            age = "age unknown" if job["age"] is None else f"{format_duration(job['age'])} old"
            task = f"task {job['task']} in {_format_location(job)}" if job["task"] else "no task"
            yield 0, f"       {age}, awaited by {task}"


def format_pool_load(pool: Data) -> str:
    backlog = pool["queued"] + pool["waiting"]
    text = f"{pool['busy']} of {pool['max_workers']} workers busy, {backlog} queued"
    return f"FULL, {text}" if backlog and pool["busy"] >= pool["max_workers"] else text


def _format_loop(loop: Data) -> Iterator[str]:
    thread = f" on {loop['thread']}" if loop["thread"] else ""
    backend = f" ({loop['backend']})" if loop["backend"] else ""
    yield f"Loop{thread}{backend}: {format_activity(loop)}"
    if loop["running"] is not None:
        yield from format_stack([Frame(**frame) for frame in loop["running"]["stack"]], "    ")
    if loop["statistics"] is not None:
        yield (
            "  Since creation, {utilization:.1%} busy: {callback_time:.3f} s in callbacks, "
            "{gil_time:.3f} s waiting for the GIL, {gc_time:.3f} s collecting; "
            "delay p99 {delay_p99:.3f} s, max {delay_max:.3f} s"
        ).format_map(loop["statistics"])
    formatters = _format_tasks, _format_timers, _format_connections, _format_jobs
    for key, formatter in zip(("tasks", "timers", "connections", "jobs"), formatters, strict=True):
        if (section := loop[key]) is not None:
            lines = list(formatter(section))
            yield f"  {key.title()}: {section['count']}"
            yield from (f"    {line}" for _, line in lines)
            if omitted_count := section["count"] - sum(count for count, _ in lines):
                yield f"    and {omitted_count} more"


def format_snapshot(process: Data) -> Iterator[str]:
    if "note" in process:
        yield f"Process {process['pid']}, read from outside: {process['note']}"
    else:
        tuning = ", ".join(process["tuning"]) or "off"
        yield "Process {pid}: {program}, Python {python}, tuning: ".format_map(process) + tuning
    for loop in process["loops"]:
        yield from _format_loop(loop)
    yield f"Other threads: {sum(group['count'] for group in process['threads'])}"
    for group in process["threads"]:
        location = _format_location(group)
        if group["place"] not in (None, group["stack"][0]):
            location += f", in {group['stack'][0]['function']}"
        yield f"    {group['count']:6} in {location}: {_format_members(group)}"
    for pool in process["pools"] or ():
        totals = "; {completed} done, {queued_time:.3f} s queued, {running_time:.3f} s running"
        totals = "" if pool["completed"] is None else totals.format_map(pool)
        yield f"Pool {pool['name']}: {format_pool_load(pool)}{totals}"
