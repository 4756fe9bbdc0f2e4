"""A pytest plugin that runs another project's tests on a selected loop, and records the outcomes.

CONFORMANCE_LOOP names the loop's module. Every standard way to create a loop then creates that
loop, and asyncio's own loop goes through the same substitution. The plugin appends one JSON line
per report to the file that CONFORMANCE_REPORT names. This file has its own directory, because that
directory goes on the path of suites that have their own `tests` package.
"""

import asyncio
import importlib
import json
import os
import sys
import warnings
import weakref

import pytest

LOOP = os.environ["CONFORMANCE_LOOP"]

STANDARD_CLASSES = ["SelectorEventLoop"]
if sys.platform == "win32":
    STANDARD_CLASSES.append("ProactorEventLoop")

original_run_forever = asyncio.BaseEventLoop.run_forever
substitutes = weakref.WeakSet()
# The events of the current test: "created a substitute", "ran another loop", both or neither.
loop_events: set[str] = set()


def create_substitute_factory(standard):
    factory = standard if LOOP == "asyncio" else importlib.import_module(LOOP).new_event_loop

    def create_substitute(selector=None):
        loop = factory()
        substitutes.add(loop)
        loop_events.add("created a substitute")
        return loop

    return create_substitute


def record_and_run_forever(loop):
    if loop not in substitutes:
        loop_events.add("ran another loop")
    return original_run_forever(loop)


def install_substitutes() -> None:
    for name in STANDARD_CLASSES:  # The last class is the platform's default.
        create_substitute = create_substitute_factory(getattr(asyncio, name))
        setattr(asyncio, name, create_substitute)
    asyncio.BaseEventLoop.run_forever = record_and_run_forever
    asyncio.EventLoop = create_substitute
    # The factory is set on the class, because suites reset the policy between modules.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        asyncio.DefaultEventLoopPolicy._loop_factory = staticmethod(create_substitute)


install_substitutes()
if LOOP == "reactorloop" and os.environ.get("CONFORMANCE_ANYIO_THREADS"):
    assert importlib.import_module("reactorloop.integrations.anyio").install()


def close_loop(loop) -> None:
    if not loop.is_closed():
        loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


def pytest_collection_finish() -> None:
    # The teardown that all of CPython's tests share reads the standard loop's _default_executor.
    if utilities := sys.modules.get("test.test_asyncio.utils"):
        utilities.TestCase.close_loop = staticmethod(close_loop)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--matching", default="", help="run only tests whose names contain this")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if config.getoption("matching") in item.nodeid]
    if only := os.environ.get("CONFORMANCE_ONLY"):
        with open(only) as file:
            names = set(json.load(file))
        items[:] = [item for item in items if item.nodeid in names]


def pytest_runtest_logfinish() -> None:
    loop_events.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.on_loop = loop_events == {"created a substitute"}
    return report


def record_report(report) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # Only the controller sees worker crashes.
        entry = [report.nodeid, report.outcome, getattr(report, "on_loop", False)]
        with open(os.environ["CONFORMANCE_REPORT"], "a") as file:
            print(json.dumps([*entry, report.longreprtext if report.failed else ""]), file=file)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    record_report(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        record_report(report)
