"""Measures reactorloop and its peers. Run it as: make bench ARGS="OPTIONS"."""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from conformance.environments import ROOT
from conformance.pages import replace_section

from . import chart, implementations, report
from .results import Result
from .rows import GROUPS, ROWS, Row
from .runner import Settings, run_row

PAGE_PATH = ROOT / "docs" / "performance.md"
SAMPLES_PATH = ROOT / "build" / "bench.json"
DOCUMENTED_GROUPS = (*report.DETAILED_GROUPS, "applications", "loop", "pool", "observing")


def create_list_parser(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse_list(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return parse_list


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parse_rows = create_list_parser([*GROUPS, *ROWS])
    parse_implementations = create_list_parser(implementations.NAMES)
    add_option = parser.add_argument
    add_option("--rows", type=parse_rows, help="comma-separated rows and groups")
    add_option("--loops", type=parse_implementations, help="comma-separated implementations")
    add_option("--repeat", type=int, help="number of rounds (default: set by each row)")
    add_option("--seconds", type=float, help="duration of a round (default: set by each row)")
    add_option("--quick", action="store_true", help="smoke test: one short round at small sizes")
    add_option("--write", action="store_true", help="write the results to docs/performance.md")
    add_option("--update", action="store_true", help="also report the previous run's other rows")
    add_option("--list", action="store_true", help="list the groups and rows")
    options = parser.parse_args()
    for name, value in (("--repeat", options.repeat), ("--seconds", options.seconds)):
        if value is not None and not value > 0:
            parser.error(f"{name} must be greater than 0, got {value}")
    return options


def select_rows(names: list[str] | None) -> list[Row]:
    return [
        row
        for group_name, group in GROUPS.items()
        for row in group.rows
        if names is None or group_name in names or row.name in names
    ]


def print_status(message: str, *, transient: bool = False) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{message}", end="" if transient else "\n", file=sys.stderr, flush=True)
    elif not transient:
        print(message, file=sys.stderr, flush=True)


def run_rows(rows: list[Row], names: list[str], settings: Settings) -> Iterator[Result]:
    for row_number, row in enumerate(rows, 1):
        if not (row_names := [name for name in row.implementations if name in names]):
            continue
        label, start_time = f"[{row_number}/{len(rows)}] {row.name}", time.monotonic()
        result = run_row(
            row,
            row_names,
            settings,
            lambda step, label=label: print_status(f"{label}: {step}", transient=True),
        )
        values = [f"{name} {report.format_metric(result, name)}" for name in result.samples]
        values += [f"{name} FAILED ({reason})" for name, reason in result.failures.items()]
        print_status(f"{label} ({time.monotonic() - start_time:.1f} s): {', '.join(values)}")
        yield result


def load_results() -> dict[str, Result]:
    saved = json.loads(SAMPLES_PATH.read_text()) if SAMPLES_PATH.exists() else {}
    return {name: Result(row, *saved[name]) for name, row in ROWS.items() if name in saved}


def save_results(results: dict[str, Result]) -> None:
    SAMPLES_PATH.parent.mkdir(exist_ok=True)
    saved = {name: [result.samples, result.failures] for name, result in results.items()}
    SAMPLES_PATH.write_text(json.dumps(saved))


def write_page(results: dict[str, Result], conditions: str) -> None:
    """Replace the headline, the conditions, the chart and each measured group's tables."""
    replace_section(PAGE_PATH, "headline", report.format_headline(results))
    replace_section(PAGE_PATH, "conditions", conditions)
    for name in DOCUMENTED_GROUPS:
        if group_results := report.select_results(name, results):
            replace_section(PAGE_PATH, name, report.format_summary(name, group_results))
    charted = report.select_results("services", results) + report.select_results("latency", results)
    PAGE_PATH.with_suffix(".svg").write_text(chart.draw_chart(charted))


def main() -> int:
    options = parse_options()
    if options.list:
        for name, group in GROUPS.items():
            print(name, *(f"  {row.name:18}{row.title}" for row in group.rows), sep="\n")
        return 0

    missing_names = [
        name for name in implementations.NAMES if not implementations.is_installed(name)
    ]
    names = [name for name in options.loops or implementations.NAMES if name not in missing_names]
    if missing_names:
        print_status(f"skipped, because not installed: {', '.join(missing_names)}")
    results = load_results() if options.update else {}
    with tempfile.TemporaryDirectory(prefix="reactorloop-bench-") as directory:
        Path(directory).chmod(0o711)  # Under root, PostgreSQL runs as another user.
        settings = Settings(options.repeat, options.seconds, options.quick, Path(directory))
        conditions = report.format_conditions(settings, missing_names)
        for result in run_rows(select_rows(options.rows), names, settings):
            results[result.row.name] = result
            save_results(results)  # --update can resume an interrupted run.
    if options.update:
        conditions += "\n- The rows were measured in more than one run"
    conditions = f"{conditions}\n{report.format_failures(results)}".strip()

    print(
        "\n# Every implementation",
        report.format_groups(results, report.format_all_implementations),
        "# Ratios",
        report.format_groups(results, report.format_summary),
        report.format_headline(results),
        conditions,
        sep="\n\n",
    )
    if options.write:
        write_page(results, conditions)
    # The command fails if reactorloop failed on a row, but not if it missed a target.
    failed_names = {name for result in results.values() for name in result.failures}
    return 1 if failed_names.intersection(implementations.CONFIGURATIONS) else 0


if __name__ == "__main__":
    # KeyboardInterrupt unwinds the stack, which stops the workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
