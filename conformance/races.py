"""Measures how well explore() finds and repeats known races.

python -m conformance.races [--searches N] [--repeats N] [--no-setup] [MODE ...]

The races are the dozen of tests/testing/races.py, and the three of service_races.py. Each search
has up to 100 runs, and its own first seed. The modes are:

  real      the dozen on the real clock
  padded    the same, each behind 50 unrelated thread calls
  virtual   the dozen on virtual time
  service   the three races on a real PostgreSQL and Redis
"""

import argparse
import asyncio
import contextlib
import functools
import logging
import re
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from . import services
from .environments import ROOT, set_up_environment
from .pages import format_table

MAX_RUNS = 100
UNRELATED_CALL_COUNT = 50
MIN_REAL_REPEAT_RATE = 0.95
MODES = "real", "padded", "virtual", "service"
SETUP_OPTIONS = (
    *("--name", "races", "--apt", "openssl postgresql redis-server"),
    *("--pip", "asyncpg fastapi httpx redis"),
)

type Race = Callable[[bool], Awaitable[None]]


class Failure(NamedTuple):
    run_number: int
    seed: int | None  # None if the unperturbed run failed


def find_failure(race: Race, fixed: bool, mode: str, runs: int, seed: int) -> Failure | None:
    from reactorloop.testing import explore

    async def main() -> None:
        for _ in range(UNRELATED_CALL_COUNT if mode == "padded" else 0):
            await asyncio.to_thread(int)
        await race(fixed)

    try:
        explore(main, runs=runs, seed=seed, virtual_time=mode == "virtual")
    except Exception as error:
        match = re.search(r"run (\d+) failed(?:, with seed (\d+))?", error.__notes__[-1])
        return Failure(int(match[1]), None if match[2] is None else int(match[2]))
    return None


def measure_race(race: Race, mode: str, options: argparse.Namespace) -> tuple[list[object], bool]:
    """Return the table's row for `race`, and whether it meets the targets."""
    search = functools.partial(find_failure, race, False, mode)
    failures = [search(MAX_RUNS, index * MAX_RUNS) for index in range(options.searches)]
    seeded = [failure for failure in failures if failure and failure.seed is not None]
    repeat_count = sum(
        search(1, seeded[index % len(seeded)].seed) is not None
        for index in range(options.repeats if seeded else 0)
    )
    fix_passes = find_failure(race, True, mode, options.fixed_runs, 0) is None
    max_run_number = max((failure.run_number for failure in seeded), default=0)
    row = [mode, race.__name__, f"{sum(map(bool, failures))} of {options.searches}", max_run_number]
    row += [f"{repeat_count} of {options.repeats}", "passes" if fix_passes else "FAILS"]
    min_repeats = options.repeats * (1 if mode == "virtual" else MIN_REAL_REPEAT_RATE)
    return row, all(failures) and repeat_count >= min_repeats and fix_passes


def measure_modes(options: argparse.Namespace) -> int:
    sys.path.insert(0, str(ROOT / "tests" / "testing"))
    from races import RACES

    from . import service_races

    logging.disable()
    results = []
    for mode in options.modes or MODES:
        with contextlib.ExitStack() as stack:
            if mode == "service":
                service_races.postgres_url = stack.enter_context(services.run_postgres()).url
                service_races.redis_port = stack.enter_context(services.run_redis())
            races = service_races.RACES if mode == "service" else RACES
            results += [measure_race(race, mode, options) for race in races]
    headings = ["Mode", "Race", "Found", "Max runs", "Repeated", "Fix"]
    print(format_table(headings, [row for row, _ in results]))
    return int(not all(meets_targets for _, meets_targets in results))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--searches", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--fixed-runs", type=int, default=MAX_RUNS)
    parser.add_argument("--no-setup", action="store_true", help="use the current environment")
    parser.add_argument("modes", nargs="*", choices=MODES, metavar="MODE")
    options = parser.parse_args()
    if options.no_setup:
        return measure_modes(options)
    command = [
        set_up_environment(*SETUP_OPTIONS),
        "-m",
        "conformance.races",
        "--no-setup",
        *sys.argv[1:],
    ]
    return subprocess.call(command, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
