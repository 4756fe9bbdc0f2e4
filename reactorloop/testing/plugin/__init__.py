"""The pytest plugin's options and fixtures. It does nothing until a test or an option asks.

Every pytest run imports this module once the package is installed, so it must load on any release
of pytest. The hooks need pytest 9, and are registered only there.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import pytest

from ..._assembly import Loop
from ..._observe.trace import Trace, trace
from ..._pool.executor import Executor
from ..clock import harness
from ..clock.virtual_clock import VirtualClock
from .settings import KEYWORDS, Settings

_HOOKS_NAME = "reactorloop-hooks"
_UNSUPPORTED_MESSAGE = f"reactorloop's plugin needs pytest 9 or later, got {pytest.__version__}"
_OPTIONS = {
    "no-pending": (None, None, "fail a test that leaves tasks, timers, I/O or jobs pending"),
    "no-errors": (None, None, "fail a test that loses an exception in a callback or a task"),
    "max-block": (float, "SECONDS", "fail a test if a callback blocks the loop this long"),
    "explore": (int, "N", "run each test that uses a loop under N schedules"),
    "seed": (int, "S", "explore, starting from this seed"),
    "max-delay": (float, "SECONDS", "the longest delay that exploring injects"),
}

with suppress(OSError):
    _thread_ids = os.listdir("/proc/self/task") if sys.platform == "linux" else []
    harness.initial_thread_ids = set(map(int, _thread_ids)) - {threading.get_native_id()}


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("reactorloop").addoption
    add_option("--reactorloop", action="store_true", help="run asyncio tests on reactorloop")
    for name, (value_type, metavar, help_text) in _OPTIONS.items():
        kind = {"type": value_type, "metavar": metavar} if metavar else {"action": "store_true"}
        add_option(f"--reactorloop-{name}", help=help_text, **kind)
    help_text = "whether time.monotonic, time.time and datetime.now follow a virtual clock"
    parser.addini("reactorloop_patch_time", help_text, type="bool", default=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"reactorloop({', '.join(KEYWORDS)}): this test's settings")
    values = {key: config.getoption(f"reactorloop_{key}", None) for key in ("seed", *KEYWORDS)}
    values = {key: value for key, value in values.items() if value is not None}
    try:
        for key, minimum in ("seed", 0), ("explore", 1):
            if values.get(key, minimum) < minimum:
                raise ValueError(f"{key} takes a number, {minimum} or more; got {values[key]}")
        if values.pop("seed", None) is not None:
            values.setdefault("explore", 1)
        settings = Settings(**values, patch_time=config.getini("reactorloop_patch_time"))
    except ValueError as error:
        raise pytest.UsageError(f"--reactorloop-{str(error).replace('_', '-', 1)}") from None
    is_enabled = bool(config.option.reactorloop or settings.has_checks or settings.explore)
    if hasattr(pytest, "Subtests"):  # new in pytest 9
        from .hooks import SessionHooks

        config.pluginmanager.register(SessionHooks(config, settings, is_enabled), _HOOKS_NAME)
    elif is_enabled:
        raise pytest.UsageError(_UNSUPPORTED_MESSAGE)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(item.iter_markers("reactorloop")):
        _get_current_run(item.config)


def _get_current_run(config: pytest.Config) -> Any:
    hooks = config.pluginmanager.get_plugin(_HOOKS_NAME)
    return pytest.fail(_UNSUPPORTED_MESSAGE, pytrace=False) if hooks is None else hooks.current_run


@pytest.fixture
def virtual_clock(pytestconfig: pytest.Config) -> VirtualClock:
    """The virtual clock of this test's own loop."""
    clock: VirtualClock | None = _get_current_run(pytestconfig).clock
    return clock or pytest.fail("request virtual_clock as a parameter, not by getfixturevalue()")


@pytest.fixture
def reactor_loop(pytestconfig: pytest.Config) -> Iterator[Loop]:
    """A new loop for a synchronous test to run, on virtual time if the test uses virtual_clock."""
    with closing(_get_current_run(pytestconfig).create_loop()) as loop:
        yield loop


@pytest.fixture
def reactor_executor(pytestconfig: pytest.Config) -> Iterator[Executor]:
    """An Executor with the marker's `workers`, or with 4."""
    yield (executor := Executor(_get_current_run(pytestconfig).settings.workers))
    executor.shutdown(cancel_futures=True)


@pytest.fixture
def reactor_trace() -> Iterator[Trace]:
    """A trace that records throughout the test."""
    with trace() as recording:
        yield recording
