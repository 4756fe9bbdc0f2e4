"""The `reactorloop` command."""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from ..describe import escape_text
from ..timeline import Event, Timeline
from ..trace import get_renderer
from . import MAX_INTERVAL_SECONDS, TRACE_RETENTION_SECONDS, client, report
from .directory import InspectorError


def _parse_seconds(max_seconds: float, text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= max_seconds:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be from 0.001 to {max_seconds:g} seconds, got {text!r}")


def _parse_trace_path(text: str) -> Path:
    try:
        get_renderer(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


def _add_seconds_option(command: Any, flag: str, default: int, maximum: int, text: str) -> None:
    parse_value, text = functools.partial(_parse_seconds, maximum), f"{text} (default: {default})"
    command.add_argument(flag, type=parse_value, default=default, metavar="SECONDS", help=text)


def _create_parser() -> argparse.ArgumentParser:
    description = "Inspect running processes. To run a program, use `python -m reactorloop`."
    parser = argparse.ArgumentParser(prog="reactorloop", description=description)
    version = f"reactorloop {importlib.metadata.version('reactorloop')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: object, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=handler)
        text = "a process, with its workers (default: all with REACTORLOOP_INSPECT=1)"
        command.add_argument("pids", nargs="*", type=int, metavar="PID", help=text)
        _add_seconds_option(command, "--timeout", 3, 3600, "how long to wait for an inspector")
        return command

    dump = add_command("dump", _run_dump, "print each loop's tasks, timers, connections and jobs")
    dump.add_argument("--json", action="store_true", help="print a list with an object per process")
    top = add_command("top", _run_top, "show a live view of what uses the most time; q quits")
    top.add_argument("--once", action="store_true", help="print one screen")
    text = "the time that each screen covers"
    _add_seconds_option(top, "--interval", 2, MAX_INTERVAL_SECONDS, text)
    trace = add_command("trace", _run_trace, "save recent events, for Perfetto or as an image")
    text = "the time that the trace covers"
    _add_seconds_option(trace, "--last", 10, TRACE_RETENTION_SECONDS, text)
    text = "a .json or .svg file; each of several processes adds its PID (default: trace.json)"
    trace.add_argument("-o", "--output", type=_parse_trace_path, default="trace.json", help=text)
    return parser


def _print_error(message: str) -> int:
    print(escape_text(f"reactorloop: {message}"), file=sys.stderr)
    return 1


def _run_dump(options: argparse.Namespace) -> int:
    processes, exit_status = client.read_processes(options.pids, options.timeout), 0
    if options.json:
        print(json.dumps(processes, indent=2))
    for process in processes:
        if "error" in process:
            exit_status = _print_error(f"process {process['pid']}: {process['error']}")
        elif not options.json:
            print(*map(escape_text, report.format_snapshot(process)), sep="\n", end="\n\n")
    return exit_status


def _run_top(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("rich") is None:
        return _print_error("top needs Rich: install the extra `top`, or run `pip install rich`")
    from . import top

    arguments = options.pids, options.timeout, options.interval
    read_processes = functools.partial(client.read_processes, *arguments)
    if top.console.is_terminal and not options.once:
        top.run_live_view(read_processes)
    top.console.print(top.render_screen(processes := read_processes()))
    return int(any("error" in process for process in processes))


def _run_trace(options: argparse.Namespace) -> int:
    targets = [target for target in client.find_targets(options.pids) if target.is_required]
    exit_status, request, output = 0, f"trace {options.last:f}", options.output
    for target in targets:
        try:
            dropped_count, *batches = client.query_inspector(target, request, options.timeout)
        except InspectorError as error:
            exit_status = _print_error(f"process {target.pid}: {error}")
            continue
        events = sorted(map(Event._make, chain(*batches)), key=lambda event: event.started)
        suffix = f".{Path(target.socket_path or '').stem}" if len(targets) > 1 else ""
        path = output.with_stem(output.stem + suffix)
        timeline = Timeline(events, dropped_count, True, target.pid)
        path.write_text(get_renderer(path)(timeline), encoding="utf-8")
        print(escape_text(f"Process {target.pid}: {len(events)} events in {path}"))
    return exit_status


def main(arguments: list[str] | None = None) -> int:
    options = _create_parser().parse_args(arguments)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        exit_status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InspectorError, OSError) as error:
        return _print_error(str(error))
    return exit_status
