"""The plugin's checks: that a test does not block a loop, leave work pending or lose an error."""

import gc
import traceback
from asyncio import Future, Task, all_tasks
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..._assembly import Loop
from ..._cpython.for_tests import call_before_runners_close, has_unretrieved_exception
from ..._cpython.loop import get_running_loop_or_none
from ..._observe import describe, pending, registry
from ..._observe.stalls import SlowCallback
from .ownership import FIXTURE_OWNER, exclude_shared, get_owner, owner
from .settings import Settings

# In this many iterations, a closed connection's peer reads EOF and a cancelled task unwinds.
_DRAIN_ITERATIONS = 20

type Work = dict[int, tuple[object, str]]  # each source and its description, by the source's id()


def _list_pending_work(loop: Loop) -> Work:
    entries = [item for item in pending.list_pending(loop) if getattr(item, "referenced", True)]
    work: Work = {id(task): (task, describe.describe_task(task)) for task in all_tasks(loop)}
    return work | {id(entry._source): (entry._source, str(entry)) for entry in entries}


def _find_failed_futures(loops: Collection[Loop]) -> list[Future[Any]]:
    """Search the heap, because asyncio reports an unretrieved exception only at collection."""
    # isinstance() would evaluate lazy proxies.
    futures = [item for item in gc.get_objects() if issubclass(type(item), Future)] if loops else []
    return [item for item in filter(has_unretrieved_exception, futures) if item.get_loop() in loops]


class Checks:
    """Checks every loop that is open in one run's body. Closing `cleanup` runs the last checks."""

    def __init__(self, settings: Settings, shared_fixtures: set[Any], cleanup: ExitStack) -> None:
        self._settings, self._shared_fixtures = settings, shared_fixtures
        self.findings: list[str] = []
        self._test_token, self._is_in_body = object(), False
        self._loops: dict[Loop, bool] = {}  # whether each has yet to be checked for pending work
        self._preexisting: dict[int, object] = {}  # references each object, so no id() is reused
        self._pending_after_body: Work = {}
        if settings.checks_after_teardown:
            cleanup.callback(owner.reset, owner.set(FIXTURE_OWNER))
            cleanup.callback(self._finish_checks)
        if settings.no_pending:
            cleanup.callback(call_before_runners_close(self._check_pending_work))
            registry.before_close.append(self._check_pending_work)
            cleanup.callback(registry.before_close.remove, self._check_pending_work)

    def begin_body(self, open_loops: list[Loop], body_cleanup: ExitStack) -> None:
        if self._settings.checks_after_teardown:
            new_loops = [loop for loop in open_loops if loop not in self._loops]
            for loop in new_loops:
                self._preexisting |= _list_pending_work(loop)
            used_loops = [loop for loop in new_loops if loop._iteration_count > 1]
            futures = _find_failed_futures(used_loops if self._settings.no_errors else ())
            self._preexisting |= {id(future): future for future in futures}
            self._is_in_body = True
            body_cleanup.callback(self._end_body, owner.set(self._test_token))

    def _end_body(self, reset_token: Any) -> None:
        for loop in [loop for loop, is_unchecked in self._loops.items() if is_unchecked]:
            self._pending_after_body |= _list_pending_work(loop)
        self._is_in_body = False
        if owner.get(None) is self._test_token:  # A timeout abandons the body in another context.
            owner.reset(reset_token)

    def watch_loop(self, loop: Loop, body_cleanup: ExitStack) -> None:
        if self._settings.max_block is not None:
            hook = partial(self._record_blocking_call, loop, loop._iteration_count)
            loop.add_slow_callback_hook(hook, self._settings.max_block)
            body_cleanup.callback(loop.remove_slow_callback_hook, hook)
        if self._settings.no_errors:  # An error that the program's own handler gets is not lost.
            vars(loop)["default_exception_handler"] = partial(self._record_error, loop)
        if self._settings.checks_after_teardown:
            self._loops.setdefault(loop, self._settings.no_pending)

    def _record_blocking_call(self, loop: Loop, first_iteration: int, report: SlowCallback) -> None:
        is_callback = report.context is not None and report.thread is None
        # A step of the first iteration belongs to a fixture, or has set up the checks.
        is_in_body = loop._iteration_count > first_iteration
        # A garbage collection's duration depends on the whole session's heap.
        non_gc_seconds = report.duration - report.gc_time
        if is_callback and is_in_body and non_gc_seconds >= (self._settings.max_block or 0):
            self.findings.append(str(report))

    def _check_pending_work(self, loop: Any) -> None:
        """Check `loop` for pending work once, before a runner or close() discards that work."""
        is_unchecked = self._loops.get(loop) and not loop.is_closed()
        if not is_unchecked or (loop.is_running() and self._is_in_body):
            return
        self._loops[loop] = False
        if self._list_test_work(loop) and not (loop.is_running() or get_running_loop_or_none()):
            if loop._perturber is not None:
                loop._perturber.detach()
            for _ in range(_DRAIN_ITERATIONS):
                loop.call_soon(loop.stop)
                loop.run_forever()
        for _, description in exclude_shared(self._list_test_work(loop), self._shared_fixtures):
            self.findings.append(describe.escape_text(f"left pending: {description}"))

    def _list_test_work(self, loop: Loop) -> list[tuple[object, str]]:
        work = []
        for key, (source, description) in _list_pending_work(loop).items():
            is_from_body = self._is_in_body or key in self._pending_after_body
            owners = (self._test_token, None) if is_from_body else [self._test_token]
            if get_owner(source) in owners and key not in self._preexisting:
                work.append((source, description))
        return work

    def _record_error(self, loop: Loop, context: dict[str, Any]) -> None:
        source = context.get("future") or context.get("task") or context.get("handle")
        # During the body, the test may have made a fixture's server fail.
        owners = (self._test_token, FIXTURE_OWNER, None) if self._is_in_body else [self._test_token]
        if get_owner(source) in owners and id(source) not in self._preexisting:
            self._add_lost_error(context.get("message"), context.get("exception"))
        type(loop).default_exception_handler(loop, context)

    def _finish_checks(self) -> None:
        for loop in list(self._loops):
            self._check_pending_work(loop)
        failures = [
            (task, f"nobody awaited {describe.describe_task(task)}")
            for task in _find_failed_futures(self._loops if self._settings.no_errors else ())
            if isinstance(task, Task) and id(task) not in self._preexisting
            if get_owner(task) in (self._test_token, None)
        ]
        for task, message in exclude_shared(failures, self._shared_fixtures):
            self._add_lost_error(message, task.exception())
        while self._settings.no_errors and self._loops:
            vars(self._loops.popitem()[0]).pop("default_exception_handler", None)

    def _add_lost_error(self, message: object, error: object) -> None:
        if isinstance(error, BaseException):
            lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
            lines.insert(0, f"lost an exception: {message}")
            self.findings.append("\n".join(map(describe.escape_text, lines)))
