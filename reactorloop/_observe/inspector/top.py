"""The screen of `reactorloop top`, rendered by Rich."""

import collections
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..._cpython.terminal import exit_after_session, open_key_reader
from ..describe import escape_text, is_application_file
from .report import format_activity, format_duration, format_pool_load, get_frame
from .snapshot import Data

console = Console()
_HEADINGS = {  # Numeric columns start with ">". Every table also has a PID column.
    "loops": ">Code,>GIL,>GC,>Delay p99,>Tasks,>Timers,>Conns,>Jobs",
    "time": ">Time,>Runs/s,>Longest,Coroutine or callback,Mostly in",
    "pools": "Pool,Load",
    "tasks": ">Tasks,In,State",
    "threads": ">Threads,In,First thread",
}


def _format_source_line(entry: Data) -> str:
    if (frame := get_frame(entry)) is None:
        return ""
    # Keep only the innermost named function, so that the line number fits a narrow terminal.
    names = [name for name in frame.function.split(".") if not name.startswith("<")]
    return f"{(names or [frame.function])[-1]} ({os.path.basename(frame.filename)}:{frame.line})"


def _list_rows(process: Data) -> Iterator[tuple[str, float, list[object]]]:
    """Yield the table name, the sort weight and the cells of each row."""
    for loop in process["loops"]:
        cells: list[object] = ["-"] * 4
        if totals := process["activity"]["loops"].get(str(loop["id"]), loop["statistics"]):
            times = [totals[f"{state}_time"] for state in ("callback", "gil", "gc", "idle")]
            cells = [f"{time / (sum(times) or 1):.0%}" for time in times[:3]]
            cells.append(format_duration(totals["delay_p99"]))
        sections = (loop[key] for key in ("tasks", "timers", "connections", "jobs"))
        cells += [section["count"] if section else "-" for section in sections]
        yield "loops", totals["utilization"] if totals else 0, cells
        for group in loop["tasks"]["groups"] if loop["tasks"] else ():
            # Of two groups with the same count, the application's is first.
            is_application = group["place"] and is_application_file(group["place"]["filename"])
            cells = [group["count"], _format_source_line(group), group["state"]]
            yield "tasks", group["count"] + (0.5 if is_application else 0), cells
    for name, row in process["activity"]["busiest"].items():
        cells = [round(row["rate"]), format_duration(row["longest"])] if row["rate"] else ["-", "-"]
        yield "time", row["share"], [f"{row['share']:.1%}", *cells, name, _format_source_line(row)]
    for pool in process["pools"] or ():
        weight = pool["busy"] + pool["queued"] + pool["waiting"]
        yield "pools", weight, [pool["name"], format_pool_load(pool)]
    for group in process["threads"]:
        cells = [group["count"], _format_source_line(group), group["names"][0]]
        yield "threads", group["count"], cells


def _create_table(name: str, rows: list[tuple[float, list[object]]], max_row_count: int) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold cyan")
    suffix = f" (+{len(rows) - max_row_count} rows)" if len(rows) > max_row_count else ""
    for heading in f">PID,{_HEADINGS[name]}{suffix}".split(","):
        justify: Any = "right" if heading.startswith(">") else "left"
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=justify == "right")
    if name == "time":  # Rich shrinks the other columns first, which preserves the line number.
        table.columns[-1].no_wrap, table.columns[-1].max_width = True, console.width * 2 // 5
    for _, row in rows[:max_row_count]:
        # Text keeps Rich from parsing the square brackets in a name as markup.
        cells = [Text(escape_text(str(cell)), no_wrap=True, overflow="ellipsis") for cell in row]
        table.add_row(*cells, style="bold red" if cells[-1].plain.startswith("FULL,") else "")
    return table


def render_screen(processes: list[Data]) -> Group:
    """Return the messages, then the largest rows of each table that fit the console's height."""
    messages, weighted_rows = collections.defaultdict(list), collections.defaultdict(list)
    for process in processes:
        activities = map(format_activity, process.get("loops", ()))
        stuck_messages = (text for text in activities if text.startswith("STUCK"))
        for message in filter(None, [*stuck_messages, process.get("error") or process.get("note")]):
            messages[message].append(str(process["pid"]))
        for name, weight, cells in () if "error" in process else _list_rows(process):
            weighted_rows[name].append((weight, [process["pid"], *cells]))
    lines = [
        Text(escape_text(f"{', '.join(pids)}: {text}"), "red" if "STUCK" in text else "yellow")
        for text, pids in messages.items()
    ]
    header = [line for text in lines for line in text.wrap(console, console.width)]
    # A pipe or a file has no height.
    height = console.height if console.is_terminal or "LINES" in os.environ else sys.maxsize
    del header[height // 3 :]
    rows = {name: sorted(weighted_rows[name], key=lambda row: -row[0]) for name in _HEADINGS}
    # Select rows from the tables round-robin. The "time" table has priority: two rows per round.
    indexes = [(index, name) for name in rows for index in range(len(rows[name]))]
    ranks = sorted((index / 2 if name == "time" else index, name) for index, name in indexes)
    free_line_count = height - 1 - len(header) - sum(map(bool, rows.values()))
    counts = collections.Counter(name for _, name in ranks[: max(0, free_line_count)])
    tables = [_create_table(name, rows[name], counts[name]) for name in rows if counts[name]]
    return Group(*header, *tables)


def run_live_view(read_processes: Callable[[], list[Data]]) -> None:
    """Redraw the screen until the user presses q or Ctrl-C, and then exit the process."""
    executor = ThreadPoolExecutor(1)
    live = Live("Sampling. Press q to quit.", console=console, screen=True, auto_refresh=False)
    with exit_after_session(), open_key_reader() as read_key, live:
        live.refresh()
        future = executor.submit(read_processes)
        while read_key(0.05) != "q":
            if future.done():
                live.update(render_screen(future.result()), refresh=True)
                future = executor.submit(read_processes)
