"""Compares a suite's outcomes on each loop with its outcomes on the standard loop."""

import dataclasses
import os
import sys
import time
import tomllib
from pathlib import Path

from . import sources
from .environments import set_up_environment
from .runner import Outcome, Runner
from .suites import Suite

REACTORLOOP, ASYNCIO = "reactorloop", "asyncio"
PRIVATE_TESTS = tomllib.loads(Path(__file__).with_name("private.toml").read_text())


@dataclasses.dataclass
class Comparison:
    label: str
    total: int  # Tests that pass on the standard loop, or all tests if there is no baseline.
    passed: dict[str, int] = dataclasses.field(default_factory=dict)  # First attempts, by loop.
    private: dict[str, str] = dataclasses.field(default_factory=dict)  # The reason, by test.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)  # The failure, by test.
    passed_on_retry: list[str] = dataclasses.field(default_factory=list)


def get_private_reason(suite: Suite, test: str) -> str | None:
    """Return why private.toml excludes `test`, or None. An entry covers all parametrisations."""
    name = test.partition("[")[0]
    groups = PRIVATE_TESTS.get(suite.name, [])
    tuning_options = os.environ.get("REACTORLOOP_TUNE", "").replace(",", " ").split()
    if suite.name == "anyio" and {"all", "anyio"} & set(tuning_options):
        groups = groups + PRIVATE_TESTS.get(
            "anyio_threads", []
        )  # Tuning replaces anyio's workers too.
    return next((group["reason"] for group in groups if name in group["tests"]), None)


def filter_not_passed(tests: list[str], outcomes: dict[str, Outcome]) -> list[str]:
    return [test for test in tests if not outcomes.get(test, Outcome()).passed]


def describe_failure(outcome: Outcome | None) -> str:
    if outcome is None:
        return "did not run"
    if outcome.failure:
        return outcome.failure
    return "skipped" if outcome.skipped else "ran on another loop"


def run_and_report(runner: Runner, loop: str, *arguments, **options) -> dict[str, Outcome]:
    print(f"{runner.label} on {loop}: ", end="", file=sys.stderr, flush=True)
    started = time.monotonic()
    outcomes = runner.run(loop, *arguments, **options)
    passed = sum(outcome.passed for outcome in outcomes.values())
    failed = sum(bool(outcome.failure) for outcome in outcomes.values())
    print(
        f"{passed} passed, {failed} failed, {len(outcomes) - passed - failed} skipped or did not "
        f"use that loop ({time.monotonic() - started:.0f} s)",
        file=sys.stderr,
    )
    return outcomes


def run_with_retry(runner: Runner, loop: str, tests: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the failure of each test that did not pass, and the tests that passed on retry."""
    outcomes = run_and_report(runner, loop, tests)
    failing = initially_failing = filter_not_passed(tests, outcomes)
    # External tests can fail under parallel load, or from state that an earlier failure leaked.
    if failing and runner.suite.external:
        outcomes = run_and_report(runner, loop, failing, serial=True)
        failing = filter_not_passed(failing, outcomes)
    reasons = {test: describe_failure(outcomes.get(test)) for test in sorted(failing)}
    return reasons, sorted(set(initially_failing) - set(failing))


def create_runner(suite: Suite, peers: list[str], match: str | None) -> Runner:
    python = set_up_environment(*suite.setup_options, "--pip", " ".join(peers), python=suite.python)
    directory = suite.get_directory(python)
    version = sources.evaluate_expression(python, suite.version, directory) if suite.version else ""
    if match:
        suite = dataclasses.replace(suite, options=(*suite.options, f"--matching={match}"))
    return Runner(suite, python, directory, f"{suite.name} {version}".strip())


def run_baseline(runner: Runner) -> list[str]:
    outcomes = run_and_report(runner, ASYNCIO)
    if failed := [name for name, outcome in outcomes.items() if outcome.failure]:
        if not runner.suite.external:
            raise RuntimeError(
                f"{len(failed)} tests failed on asyncio: see {runner.get_log_path(ASYNCIO)}"
            )
        outcomes |= run_and_report(runner, ASYNCIO, failed, serial=True)
    if tests := [name for name, outcome in outcomes.items() if outcome.passed]:
        return tests
    raise RuntimeError(f"no test passed on the standard loop: see {runner.get_log_path(ASYNCIO)}")


def compare_suite(suite: Suite, peers: list[str], match: str | None) -> Comparison:
    return compare_loops(create_runner(suite, peers, match), peers)


def compare_loops(runner: Runner, peers: list[str]) -> Comparison:
    suite = runner.suite
    if suite.compared:
        tests = run_baseline(runner)
        result = Comparison(runner.label, len(tests), {ASYNCIO: len(tests)})
        result.private = {
            test: reason for test in tests if (reason := get_private_reason(suite, test))
        }
        if public_tests := [test for test in tests if test not in result.private]:
            result.faults, result.passed_on_retry = run_with_retry(
                runner, REACTORLOOP, public_tests
            )
        for peer in peers:  # A peer may implement the private attributes, so it runs every test.
            failures, retried = run_with_retry(runner, peer, tests)
            result.passed[peer] = len(tests) - len(failures) - len(retried)
    else:
        outcomes = run_and_report(runner, REACTORLOOP)
        result = Comparison(runner.label, len(outcomes))
        result.faults = {
            name: describe_failure(outcome)
            for name, outcome in outcomes.items()
            if not outcome.passed
        }
    result.passed[REACTORLOOP] = result.total - len(result.private) - len(result.faults)
    result.passed[REACTORLOOP] -= len(result.passed_on_retry)
    runner.get_log_path("faults").write_text(
        "".join(f"=== {test}\n{reason}\n" for test, reason in result.faults.items())
    )
    return result
