"""Renders a trace as text, as SVG, and in Chrome's trace format."""

import html
import json
import math
import re
import string
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .describe import escape_text

_COLUMN_COUNT = 60
_MARKS = string.digits[1:] + string.ascii_letters
_MAX_LISTED_JOBS = 20

_PLOT_WIDTH_PX = 760
_ROW_HEIGHT_PX = 26
_CHAR_WIDTH_PX = 7.3
_COLOURS = {"wait": "#e4e7eb", "callback": "#1f6feb", "timer": "#bf3989", "job": "#f2b84b"}


class Event(NamedTuple):
    """A callback, timer, wait or job in a trace. Times are real seconds from the trace's start.

    Attributes:
        kind: "callback", "timer", "wait" or "job".
        name: The name of the function or coroutine.
        worker: The name of the thread.
        queued: The time at which a job was submitted, or a timer's deadline.
        started: The start time.
        finished: The end time.
    """

    kind: str
    name: str
    worker: str
    queued: float
    started: float
    finished: float


class Timeline(NamedTuple):
    events: list[Event]  # sorted by start time
    dropped: int
    keeps_newest: bool
    pid: int

    @property
    def dropped_note(self) -> str:
        position = "earlier" if self.keeps_newest else "later"
        return f"{self.dropped} {position} events were dropped: the buffer was full"

    @property
    def end_time(self) -> float:
        return max([1e-6, *(event.finished for event in self.events)])


def _get_sort_key(text: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _group_rows(events: list[Event]) -> dict[str, list[Event]]:
    """Group `events` into rows, loops before workers. Overlapping events get separate rows."""
    threads: dict[tuple[bool, str], list[list[Event]]] = defaultdict(list)
    for event in events:
        lanes = threads[event.kind == "job", event.worker]
        lane = next((lane for lane in lanes if lane[-1].finished <= event.started), [])
        if not lane:
            lanes.append(lane)
        lane.append(event)
    rows = {}
    for is_worker, thread in sorted(threads, key=lambda key: (key[0], _get_sort_key(key[1]))):
        label = escape_text(thread if is_worker else f"loop ({thread})")
        for number, lane in enumerate(threads[is_worker, thread], 1):
            rows[label if number == 1 else f"{label} lane {number}"] = lane
    return rows


def _format_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.3f} ms"


def _render_cells(row: list[Event], scale: float, marks: dict[int, str]) -> str:
    cells, busy = [" "] * _COLUMN_COUNT, [0.0] * _COLUMN_COUNT
    for event in sorted(row, key=lambda event: event.kind != "wait"):  # Draw waits first.
        left, right = max(0.0, event.started * scale), event.finished * scale
        first = min(int(left), _COLUMN_COUNT - 1)
        for column in range(first, min(max(first + 1, math.ceil(right)), _COLUMN_COUNT)):
            if event.kind in ("wait", "job"):
                cells[column] = marks.get(id(event), ".")
            else:
                busy[column] += min(right, column + 1) - max(left, column)
                cells[column] = "#" if busy[column] >= 0.5 else ":"
    return "".join(cells)


def render_text(timeline: Timeline) -> str:
    if not (events := timeline.events):
        return "empty trace"
    rows, end = _group_rows(events), timeline.end_time
    jobs = sorted((event for event in events if event.kind == "job"), key=lambda job: job.queued)
    marks = {id(job): _MARKS[number % len(_MARKS)] for number, job in enumerate(jobs)}
    width = max(map(len, rows))
    lines = [f"{'':{width}}  0{_format_ms(end):>{_COLUMN_COUNT - 1}}"]
    for label, row in rows.items():
        lines.append(f"{label:{width}} |{_render_cells(row, _COLUMN_COUNT / end, marks)}|")
    lines.append("# mostly running callbacks   : some callbacks   . waiting")
    lines += [
        f"{marks[id(job)]} {escape_text(job.name)}: queued {_format_ms(job.queued)}, "
        f"started {_format_ms(job.started)}, finished {_format_ms(job.finished)}"
        for job in jobs[:_MAX_LISTED_JOBS]
    ]
    if len(jobs) > _MAX_LISTED_JOBS:
        lines.append(f"and {len(jobs) - _MAX_LISTED_JOBS} more jobs")
    return "\n".join([*lines, timeline.dropped_note] if timeline.dropped else lines)


def _render_bars(row: list[Event], left: float, top: float, scale: float) -> Iterator[str]:
    """Yield a rectangle for each event, but at most one per kind and pixel."""
    drawn_to = dict.fromkeys(_COLOURS, -1.0)
    for event in sorted(row, key=lambda event: event.kind != "wait"):
        x = max(0.0, event.started) * scale
        width = max(1.0, event.finished * scale - x)
        if x + width < drawn_to[event.kind] + 1:
            continue
        drawn_to[event.kind] = x + width
        name = escape_text(event.name)
        outline = ' stroke="#8a6100" stroke-width="0.5"' if event.kind == "job" else ""
        yield (
            f'<rect x="{left + x:.1f}" y="{top + 3}" width="{width:.1f}" '
            f'height="{_ROW_HEIGHT_PX - 6}" fill="{_COLOURS[event.kind]}"{outline}><title>'
            f"{html.escape(name)}: {_format_ms(event.finished - event.started)}</title></rect>"
        )
        if event.kind != "wait" and (max_chars := int((width - 8) / _CHAR_WIDTH_PX)) >= 4:
            text_colour = "#1f2328" if event.kind == "job" else "#ffffff"
            name = name if len(name) <= max_chars else name.rpartition(".")[2]
            if len(name) > max_chars:
                name = name[: max_chars - 1] + "\N{HORIZONTAL ELLIPSIS}"
            yield _render_label(left + x + 4, top + 17, name, f' fill="{text_colour}"')


def _render_label(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}"{attributes}>{html.escape(content)}</text>'


def render_svg(timeline: Timeline) -> str:
    events, dropped, *_ = timeline
    rows, end = _group_rows(events), timeline.end_time
    left = 20 + _CHAR_WIDTH_PX * max(map(len, rows), default=0)
    bottom = 28 + _ROW_HEIGHT_PX * len(rows)
    width, height = round(left + _PLOT_WIDTH_PX + 45), bottom + (54 if dropped else 36)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
    ]
    power = 10 ** math.floor(math.log10(end / 7))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= end / 7)
    for tick in range(int(end / step) + 1):
        x = left + _PLOT_WIDTH_PX * tick * step / end
        parts.append(f'<path d="M{x:.1f} 22V{bottom}" stroke="#d0d7de"/>')
        parts.append(_render_label(x, 16, f"{tick * step * 1e3:g} ms", ' text-anchor="middle"'))
    for number, (label, row) in enumerate(rows.items()):
        top = 26 + _ROW_HEIGHT_PX * number
        parts.append(_render_label(8, top + 17, label))
        parts += _render_bars(row, left, top, _PLOT_WIDTH_PX / end)
    for number, (kind, colour) in enumerate(_COLOURS.items()):
        x, y = left + 100 * number, bottom + 11
        parts.append(f'<rect x="{x:.1f}" y="{y}" width="12" height="12" fill="{colour}"/>')
        parts.append(_render_label(x + 17, bottom + 21, kind))
    if dropped:
        parts.append(_render_label(left, bottom + 42, timeline.dropped_note))
    return "\n".join([*parts, "</svg>\n"])


def render_chrome_trace(timeline: Timeline) -> str:
    events, dropped, _, pid = timeline
    records: list[dict[str, object]] = []
    for number, (label, row) in enumerate(_group_rows(events).items(), 1):
        thread = {"pid": pid, "tid": number}
        records.append({"ph": "M", "name": "thread_name", "args": {"name": label}, **thread})
        for kind, name, _, queued, started, finished in row:
            times = max(0.0, started), finished - max(0.0, started), started - queued
            start_us, duration_us, wait_us = (round(seconds * 1e6, 3) for seconds in times)
            record = {"ph": "X", "cat": kind, "name": escape_text(name), "ts": start_us, **thread}
            records.append(record | {"dur": duration_us, "args": {"waited_us": wait_us}})
    return json.dumps({"traceEvents": records, "otherData": {"dropped_events": dropped}})
