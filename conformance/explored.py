"""Runs other projects' tests under --reactorloop-explore.

python -m conformance.explored [--runs N] [--seed S] [--shard I/N] [--no-setup] [PROJECT ...]

A test that passes unexplored and fails when explored must be listed in assumptions.toml, with the
delay that makes it fail on the standard loop too. Any other such test is a fault of ours. The
last column is the duration of explored runs, over that of plain runs plus the injected delays.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tomllib
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from typing import NamedTuple

from . import sources
from .environments import set_up_environment
from .pages import format_table
from .runner import PLUGIN_DIRECTORY, get_loopback_only_prefix
from .suites import LIBRARIES_SETUP_OPTIONS

PACKAGES = (
    "aiosqlite==0.22.1 asgiref==3.14.1 httpcore==1.0.9 starlette==1.11.2 "
    "h2 itsdangerous jinja2 pytest-httpbin pytest-trio python-multipart socksio"
)
COMMON_PLUGINS = "reactorloop.testing.plugin,pytest_timeout,pytest_mock,exploring_cost"
ASSUMPTIONS = tomllib.loads(Path(__file__).with_name("assumptions.toml").read_text())


class Project(NamedTuple):
    paths: str
    options: tuple[str, ...]


PROJECTS = {
    "aiosqlite": Project("aiosqlite/tests/smoke.py", ()),
    "asgiref": Project("tests", ("-ppytest_asyncio.plugin",)),
    "httpcore": Project(
        "tests/_async tests/test_cancellations.py",
        ("-panyio.pytest_plugin", "-ppytest_trio.plugin", "-ppytest_httpbin.plugin", "-knot trio"),
    ),
    "starlette": Project("tests", ("-panyio.pytest_plugin", "-knot trio")),
    "uvicorn": Project(
        "tests/middleware tests/protocols tests/test_lifespan.py tests/test_default_headers.py "
        "tests/test_ssl.py",
        ("-panyio.pytest_plugin",),
    ),
}


class Suite:
    """One shard of one project's tests."""

    def __init__(self, python: Path, name: str, shard: str) -> None:
        project = PROJECTS[name]
        self._directory = sources.fetch_sdist_tests(python, name)
        if name == "aiosqlite":  # its tests are inside the installed package
            origin = sources.evaluate_expression(
                python, "importlib.util.find_spec('aiosqlite').origin"
            )
            self._directory = Path(origin).parents[1]
        self._command = [*get_loopback_only_prefix(), python, "-m", "pytest", "-q", "-oaddopts="]
        self._command += ["--rootdir=.", "-pno:cacheprovider", "--timeout=30", *project.options]
        if name == "aiosqlite":
            self._command.append("-c/dev/null")
        index, count = map(int, shard.split("/"))
        self._prefix = sources.WORK_DIRECTORY / f"{name}-{index}-of-{count}"
        self._cost_path = Path(f"{self._prefix}-cost.json")
        listing = self._run_pytest("collection", "--collect-only", *project.paths.split())
        test_ids = [line for line in listing.splitlines() if line.startswith(("tests/", name))]
        selection = [test_id for test_id in test_ids if "::" in test_id][index - 1 :: count]
        self._selection_path = Path(f"{self._prefix}.txt")
        self._selection_path.write_text("\n".join(selection or ["no-tests-were-collected"]))

    def _run_pytest(self, label: str, *arguments: str) -> str:
        """Return pytest's output, which is also written to a log file as it arrives."""
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": COMMON_PLUGINS}
        variables |= {"PYTHONPATH": PLUGIN_DIRECTORY, "CONFORMANCE_COST_PATH": self._cost_path}
        command, environment = [*self._command, *arguments], os.environ | variables
        log_path = Path(f"{self._prefix}-{label}.log")
        with log_path.open("w") as log:
            subprocess.run(command, cwd=self._directory, env=environment, stdout=log, stderr=log)
        return log_path.read_text()

    def run_tests(self, label: str, *options: str) -> dict[str, bool]:
        """Return whether each test that was not skipped has passed."""
        results_path = Path(f"{self._prefix}-{label}.xml")
        results_path.unlink(missing_ok=True)
        arguments = f"--junitxml={results_path}", "--tb=short", f"@{self._selection_path}"
        self._run_pytest(label, *options, *arguments)
        return {
            f"{case.get('classname')}.{case.get('name')}": not {"failure", "error"} & tags
            for case in ElementTree.parse(results_path).iter("testcase")
            if "skipped" not in (tags := {child.tag for child in case})
        }

    def format_cost(self) -> str:
        seconds = json.loads(self._cost_path.read_text())
        if not seconds:
            return "-"
        ratio = seconds["explored"] / (seconds["plain"] + seconds["delays"])
        return f"{ratio:.2f} ({seconds['plain']:.1f} s plain, {seconds['delays']:.1f} s of delays)"


def is_known_assumption(project: str, test: str) -> bool:
    name = test.partition("[")[0].rpartition(".")[2]
    patterns = (pattern for entry in ASSUMPTIONS.get(project, ()) for pattern in entry["tests"])
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="run every Nth test")
    parser.add_argument("--no-setup", action="store_true", help="use the current environment")
    parser.add_argument("projects", nargs="*", choices=PROJECTS, metavar="PROJECT")
    options = parser.parse_args()
    python = (
        Path(sys.executable)
        if options.no_setup
        else set_up_environment(*LIBRARIES_SETUP_OPTIONS, "--pip", PACKAGES)
    )
    explore_options = f"--reactorloop-explore={options.runs}", f"--reactorloop-seed={options.seed}"
    rows, faults = [], []
    for project in options.projects or PROJECTS:
        suite = Suite(python, project, options.shard)
        plain = suite.run_tests("plain", "--reactorloop")
        explored = suite.run_tests("explored", *explore_options)
        passing = [test for test, passed in plain.items() if passed]
        failing = [test for test in passing if not explored.get(test)]
        unexplained = [test for test in failing if not is_known_assumption(project, test)]
        counts = len(passing), len(failing) - len(unexplained), len(unexplained)
        rows.append([project, *counts, suite.format_cost()])
        faults += [f"FAULT {project}: {test}" for test in unexplained]
        if not passing:
            faults.append(f"NO TESTS {project}")
    headings = ["Project", "Pass unexplored", "Fail by an assumption", "Faults", "Cost"]
    print(format_table(headings, rows))
    print(*faults, f"The logs are in {sources.WORK_DIRECTORY}.", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
