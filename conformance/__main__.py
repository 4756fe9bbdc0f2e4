"""Runs other projects on reactorloop. Run it as: make conformance ARGS="OPTIONS"."""

import argparse
import signal
import sys
from pathlib import Path

from .comparison import ASYNCIO, REACTORLOOP, Comparison, compare_suite
from .environments import ROOT
from .pages import format_table, replace_section
from .sources import WORK_DIRECTORY, UnavailableError
from .suites import SUITES, Suite, create_cpython_suite

COMPATIBILITY_PAGE = ROOT / "docs" / "compatibility.md"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make conformance", description=__doc__)
    add = parser.add_argument
    add("--suites", default=",".join(SUITES), help="comma-separated (default: %(default)s)")
    add("--match", metavar="TEXT", help="run only tests whose names contain TEXT")
    add(
        "--cpython",
        type=Path,
        action="append",
        help="an interpreter for CPython's suite; repeatable",
    )
    add("--uvloop", action="store_true", help="count uvloop's passes too")
    add("--write", action="store_true", help="write the counts to docs/compatibility.md")
    options = parser.parse_args()
    options.suites = options.suites.split(",")
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"--suites must be among {', '.join(SUITES)}; got {unknown.pop()!r}")
    return options


def select_suites(options: argparse.Namespace) -> list[Suite]:
    suites = []
    for name in options.suites:
        if name == "cpython" and options.cpython:
            suites += map(create_cpython_suite, options.cpython)
        else:
            suites.append(SUITES[name]())
    return suites


def format_counts(results: list[Comparison], peers: list[str]) -> str:
    loops = [ASYNCIO, REACTORLOOP, *peers]
    return format_table(
        ["Suite", "Tests", *loops, "Passed on retry", "Private", "Faults"],
        [
            [
                result.label,
                result.total,
                *(result.passed.get(loop, "") for loop in loops),
                len(result.passed_on_retry),
                len(result.private),
                len(result.faults),
            ]
            for result in results
        ],
    )


def format_private_tests(results: list[Comparison]) -> str:
    names_by_reason: dict[tuple[str, str], set[str]] = {}
    for result in results:
        for test, reason in result.private.items():
            names = names_by_reason.setdefault((result.label.split()[0], reason), set())
            names.add(f"`{test.partition('[')[0].rpartition('::')[2]}`")
    return format_table(
        ["Suite", "Tests", "Reason"],
        [
            [suite, ", ".join(sorted(names)), reason]
            for (suite, reason), names in names_by_reason.items()
        ],
    )


def main() -> int:
    options = parse_options()
    peers = ["uvloop"] if options.uvloop else []
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    results, problems = [], []
    for suite in select_suites(options):
        try:
            results.append(compare_suite(suite, peers, options.match))
        except (UnavailableError, RuntimeError) as error:
            problems.append(f"NOT RUN {suite.name}: {error}")

    print(f"\n{format_counts(results, peers)}\n")
    for result in results:
        for test in result.passed_on_retry:
            print(f"passed on retry, {result.label}: {test}")
        problems += [f"FAULT {result.label}: {test}" for test in result.faults]
    print(*problems, f"Logs and tracebacks are in {WORK_DIRECTORY.relative_to(ROOT)}/.", sep="\n")
    if options.write:
        replace_section(COMPATIBILITY_PAGE, "counts", format_counts(results, peers))
        replace_section(COMPATIBILITY_PAGE, "private", format_private_tests(results))
    return int(bool(problems))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up child processes.
    sys.exit(main())
