"""Runs a test from setup to teardown, once or many times, before any report is logged."""

import shlex
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.runner import runtestprotocol
from _pytest.subtests import failed_subtests_key

from ..exploration.schedule import DEFAULT_MAX_DELAY_SECONDS, Schedule
from ..exploration.search import RunResult, Search
from .settings import Settings

if TYPE_CHECKING:
    from .hooks import SessionHooks

# The first run sets up shared fixtures and fills caches, so the second run supplies the points.
_BASELINE_RUN_COUNT = 2
# pytest's attributes for the options that affect a test's result.
_LONG_OPTIONS = [f"reactorloop_{key}" for key in "max_block max_delay no_pending no_errors".split()]
_LONG_OPTIONS += ["asyncio_mode", "anyio_mode", "override_ini"]
_SHORT_OPTIONS = {"inifilename": "-c", "plugins": "-p"}


class _BufferingHookProxy:
    """Collects the reports that subtests would log immediately."""

    def __init__(self, hook_proxy: object, reports: list[Any]) -> None:
        self._hook_proxy = hook_proxy
        self.pytest_runtest_logreport = lambda report: reports.append(report)

    def __getattr__(self, name: str) -> object:
        return getattr(self._hook_proxy, name)


def _format_command(item: pytest.Item, seed: int) -> str:
    path, directory = item.path, item.config.invocation_params.dir
    path = path.relative_to(directory) if path.is_relative_to(directory) else path
    argv = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    argv += ["--reactorloop-explore=1", f"--reactorloop-seed={seed}"]
    for name in *_LONG_OPTIONS, *_SHORT_OPTIONS:
        setting = item.config.getoption(name, None) or []
        for value in setting if isinstance(setting, list) else [setting]:
            if name not in _SHORT_OPTIONS:
                argv.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
            elif value != "no:terminal":  # pytest-xdist adds "no:terminal" itself
                argv += [_SHORT_OPTIONS[name], str(value)]
    return shlex.join(argv)


def _append_report_text(report: Any, text: str) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("reactorloop", text)
    else:
        report.longrepr = f"{report.longrepr}\n{text}"


def run_item(hooks: SessionHooks, item: Any, nextitem: Any, schedule: Schedule | None) -> Any:
    """Run `item`, and return its reports and its subtests' reports in logging order."""
    subtest_reports: list[Any] = []
    proxies = {item.path: _BufferingHookProxy(item.ihook, subtest_reports)}
    get_proxy, session_attributes = item.session.gethookproxy, vars(item.session)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hooks.schedules, item, schedule)
        patch.setitem(session_attributes, "gethookproxy", lambda p: proxies.get(p) or get_proxy(p))
        setup_report, report, *reports = runtestprotocol(item, log=False, nextitem=nextitem)
    if report.when == "call" and (findings := "\n".join(hooks.current_run.checks.findings)):
        if report.passed:
            call = pytest.CallInfo.from_call(partial(pytest.fail, findings, pytrace=False), "call")
            details = {"duration": report.duration, "sections": report.sections}
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
            vars(report).update(details)
        elif report.failed:
            _append_report_text(report, findings)
    return [setup_report, *subtest_reports, report, *reports]


def _run_schedule(hooks: SessionHooks, item: Any, schedule: Schedule) -> RunResult:
    """Run `item` under `schedule` with new function-scoped fixtures. Wider scopes stay set up."""
    del item._report_sections[:]
    if item.cls is not None:
        vars(item).pop("_instance", None)
        item._obj = None
    if (timeout_settings := hooks.timeout_settings.get(item)) is not None:
        item.config.hook.pytest_timeout_cancel_timer(item=item)  # each run has the full timeout
        item.config.hook.pytest_timeout_set_timer(item=item, settings=timeout_settings)
    stash = item.config.stash
    initial_state = item.user_properties[:], stash[failed_subtests_key].copy()
    reports = run_item(hooks, item, item.parent, schedule)
    outcome, run = (reports, stash[failed_subtests_key]), hooks.current_run
    item.user_properties[:], stash[failed_subtests_key] = initial_state
    if run.has_used_loop and run.error is not None:
        return RunResult(run.error, bool(item.config.getoption("usepdb", False)), outcome)
    has_ended = reports[-2].skipped or any(report.failed for report in reports)  # [-2] is the call
    return RunResult(None, has_ended or not run.has_used_loop, outcome)


def explore_item(hooks: SessionHooks, item: Any, nextitem: Any, settings: Settings) -> Any:
    """Return the reports of the run that failed, or else of the last run."""
    max_delay = settings.max_delay or DEFAULT_MAX_DELAY_SECONDS
    run_schedule = partial(_run_schedule, hooks, item)
    search = Search(run_schedule, partial(_format_command, item), max_delay, _BASELINE_RUN_COUNT)
    result, explanation = search.find_failure(settings.explore, item.config.option.reactorloop_seed)
    reports, item.config.stash[failed_subtests_key] = result.value
    if explanation is not None:
        _append_report_text(next(report for report in reports if report.failed), explanation)
    is_explored, notes = search.run_number > _BASELINE_RUN_COUNT, reports[-1].reactorloop_notes
    if not (is_explored or notes):
        reason = "it failed, was skipped or is expected to fail without any perturbation"
        notes.append(f"was not explored, because {reason}")
    tear_down = partial(item.session._setupstate.teardown_exact, nextitem)
    if (call := pytest.CallInfo.from_call(tear_down, "teardown", (KeyboardInterrupt,))).excinfo:
        reports[-1] = pytest.TestReport.from_item_and_call(item, call)
    reports[-1].reactorloop_notes = notes
    reports[-1].reactorloop_runs = [search.run_number if is_explored else 0]
    return reports
