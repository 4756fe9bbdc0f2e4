"""The plugin's hooks, and its state for one session."""

import threading
from collections.abc import Generator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import pytest

from ..._assembly import Loop
from ..._cpython.for_tests import LoopSettings
from ..._loop.running import install_factory
from ..._observe.describe import escape_text
from .. import runner
from ..clock import harness
from ..exploration.schedule import Schedule
from .item_run import ItemRun
from .protocol import explore_item, run_item
from .settings import Settings

type HookWrapper = Generator[None, Any, Any]


class SessionHooks:
    """One session's hooks. `is_enabled` means that an option runs every test on reactorloop."""

    def __init__(self, config: pytest.Config, settings: Settings, is_enabled: bool) -> None:
        self._settings, self._is_enabled = settings, is_enabled
        self._shared_fixtures: set[Any] = set()  # fixtures with a scope wider than "function"
        self.current_run: Any = None  # the latest ItemRun
        self.timeout_settings: dict[pytest.Item, object] = {}  # pytest-timeout's, for one test
        self.schedules: dict[pytest.Item, Schedule | None] = {}  # set during run_item()
        config.add_cleanup(lambda: self.current_run and self.current_run.cleanup.close())
        config.add_cleanup((patch := pytest.MonkeyPatch()).undo)
        patch.setattr(runner, "default_seed", config.option.reactorloop_seed)
        if is_enabled:  # pytest-asyncio, anyio and unittest all get their loops from asyncio.
            config.add_cleanup(install_factory(self._create_loop))
            self._loop_settings = LoopSettings()

    def _create_loop(self) -> Loop:
        return self.current_run.create_loop() if self.current_run else Loop()

    def _get_settings(self, item: pytest.Item) -> Settings:
        try:
            return self._settings.apply_markers(item)
        except ValueError:  # The call phase reports it.
            return Settings()

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: Any) -> bool | None:
        settings = self._get_settings(item)
        needs_protocol = settings.explore or settings.checks_after_teardown
        if not (needs_protocol and isinstance(item, pytest.Function)):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if settings.explore:
            reports = explore_item(self, item, nextitem, settings)
        else:
            reports = run_item(self, item, nextitem, None)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> HookWrapper:
        """Register the thread or the signal handler that implements the timeout."""
        if not settings.func_only:
            self.timeout_settings = {item: settings}
        earlier_threads = set(threading.enumerate())
        result = yield
        new_threads = set(threading.enumerate()) - earlier_threads
        harness.timeout_thread_ids = {thread.native_id for thread in new_threads}
        harness.timeout_handler = None if new_threads else harness.get_alarm_handler()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> HookWrapper:
        if self.current_run:
            self.current_run.cleanup.close()
        if self._is_enabled:
            self._loop_settings.restore(Loop)
        settings, schedule = self._get_settings(item), self.schedules.get(item)
        self.current_run = ItemRun(item, settings, schedule, self._shared_fixtures)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> HookWrapper:
        if fixturedef.scope != "function":
            self._shared_fixtures.add(fixturedef)
        with self.current_run.track_fixture(fixturedef) if self.current_run else nullcontext():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        try:
            settings = self._settings.apply_markers(item)
        except ValueError as error:
            raise pytest.fail.Exception(f"invalid reactorloop marker: {error}", False) from None
        is_requested = settings.has_checks or settings.explore or self.current_run.clock
        if isinstance(item, pytest.Function) and (self._is_enabled or is_requested):
            self.current_run.wrap_body()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> HookWrapper:
        with self.current_run.cleanup:
            self.current_run.begin_teardown()
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> HookWrapper:
        """Add the notes and check failures to the report. pytest calls this for subtests too."""
        report, run = (yield), self.current_run
        if run and report.failed and run.error is None and call.excinfo is not None:
            run.error = call.excinfo.value
        if run and call.when == "teardown":
            report.reactorloop_notes = run.list_notes()  # A report reaches xdist's controller.
            # If another plugin runs the test, it has already logged the call phase.
            is_late = run.settings.checks_after_teardown and item not in self.schedules
            if is_late and report.passed and run.checks.findings:
                report.outcome, report.longrepr = "failed", "\n".join(run.checks.findings)
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines, run_counts = [], list[int]()
        for report in chain.from_iterable(terminalreporter.stats.values()):
            notes = getattr(report, "reactorloop_notes", ())
            lines += [f"{report.nodeid} {note}" for note in notes]
            run_counts += getattr(report, "reactorloop_runs", ())
        if run_counts:
            count = len(run_counts) - run_counts.count(0)
            lines.append(f"explored {count} of {len(run_counts)} tests, in {sum(run_counts)} runs")
        for line in lines:
            terminalreporter.write_line(f"reactorloop: {escape_text(line)}")
