"""One run of one test: its virtual clock, its checks, its perturbations and its body's wrapper."""

import functools
from asyncio import CancelledError, Task, current_task, sleep
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import isasyncgenfunction, iscoroutinefunction
from threading import get_ident
from typing import Any, Literal

import pytest

from ..._assembly import Loop
from ..._cpython.loop import get_running_loop_or_none
from ..._observe import registry
from ..clock.deadlock import Deadlock, deadlock_handlers
from ..clock.virtual_clock import DEFAULT_IDLE_TIMEOUT_SECONDS, VirtualClock
from ..exploration.schedule import DEFAULT_MAX_DELAY_SECONDS, Schedule
from ..runner import perturb_loops, visit_loops
from .checks import Checks
from .settings import Settings

_RUNNER_FIXTURE = "_function_scoped_runner"  # pytest-asyncio creates its loop in this fixture
_SETUP_REASON = "was skipped, or its setup failed"
_NO_LOOP_HINT = "make the test async, use reactor_loop, or pass --reactorloop for asyncio.run"
_FOREIGN_LOOP_HINT = "pass --reactorloop, and set no other loop factory or policy"


def _locate_body(item: Any) -> tuple[Any, str]:
    """Return the object and the attribute name that store the test function."""
    hypothesis = getattr(item.obj, "hypothesis", None)
    return (hypothesis, "inner_test") if hasattr(hypothesis, "inner_test") else (item, "obj")


def _is_async(function: object) -> bool:
    return iscoroutinefunction(function) or isasyncgenfunction(function)


class ItemRun:
    def __init__(
        self, item: Any, settings: Settings, schedule: Schedule | None, shared_fixtures: set[Any]
    ) -> None:
        self._item, self.settings, self._schedule = item, settings, schedule
        self._is_function, self._thread_id = isinstance(item, pytest.Function), get_ident()
        self._is_async_test = self._is_function and _is_async(getattr(*_locate_body(item)))
        self.cleanup, self._body_cleanup = ExitStack(), ExitStack()  # for the run, and the body
        self.clock: VirtualClock | None = None
        if self._is_function and "virtual_clock" in item.fixturenames:
            idle_timeout = settings.idle_timeout or DEFAULT_IDLE_TIMEOUT_SECONDS
            self.clock = VirtualClock(idle_timeout=idle_timeout, patch_time=settings.patch_time)
            self.clock._logs_slow_runs = False  # list_notes() reports slow runs instead
            self.cleanup.callback(self.clock._detach_loop)
        self._clock_owner: Literal["fixture", "test", None] = None
        self.checks = Checks(settings, shared_fixtures, self.cleanup)
        self.cleanup.callback(self.begin_teardown)
        self._fixtures: list[tuple[Any, bool]] = []  # those in setup, and whether each is async
        self._phase: Literal["setup", "call", "body", "teardown"] = "setup"
        self._body_task: Task[Any] | None = None  # reset to None when the body ends
        self.has_used_loop, self._unused_reason = False, _SETUP_REASON
        self.error: BaseException | None = None  # from the first phase or subtest that failed

    def list_notes(self) -> list[str]:
        """Return this test's notes for the terminal summary."""
        report = self.clock and self.clock._describe_slow_run()
        notes = [f"was slow: {report}"] if report else []
        action = "explored" if self.settings.explore else self.settings.has_checks and "checked"
        was_async_call = self._is_async_test and self._unused_reason != _SETUP_REASON
        if not self.has_used_loop and (action or was_async_call):
            status = f"not {action}" if action else "left unchanged"
            reason = self._unused_reason if self._is_function else "is not a function"
            notes.append(f"was {status}, because it {reason}")
        elif self.settings.explore and self._schedule is None:
            notes.append("was not explored, because another plugin ran it")
        return notes

    @contextmanager
    def track_fixture(self, fixturedef: Any) -> Iterator[None]:
        # anyio replaces an async `func` with a synchronous wrapper during the setup.
        self._fixtures.append((fixturedef, _is_async(fixturedef.func)))
        try:
            yield
        finally:
            self._fixtures.pop()

    def create_loop(self) -> Loop:
        """Return a new loop, which has the virtual clock if it may be the test's own loop."""
        loop = Loop()
        if self.clock is not None and self._may_be_test_loop():
            if self._clock_owner == "fixture" and self._phase == "body":
                self.clock._detach_loop()
            if not self.clock._is_attached():
                self.clock._attach_loop(loop)
                self._clock_owner = "fixture" if self._fixtures else "test"
        return loop

    def _may_be_test_loop(self) -> bool:
        fixture, is_async = self._fixtures[-1] if self._fixtures else (None, False)
        if self._phase == "teardown" or (fixture and fixture.scope != "function"):
            return False
        name = fixture and fixture.argname
        if self._is_async_test:
            is_runner = name == _RUNNER_FIXTURE or is_async or self._phase == "call"
            return is_runner and get_ident() == self._thread_id
        return name == "reactor_loop" or "reactor_loop" not in self._item.fixturenames

    def wrap_body(self) -> None:
        self._phase, self._unused_reason = "call", "ran no reactorloop loop"
        test = getattr(*(location := _locate_body(self._item)))
        # pytest-trio has replaced an async test with a synchronous function by now.
        wrap = self._wrap_async_test if iscoroutinefunction(test) else self._wrap_sync_test
        wrapper, patch = functools.wraps(test)(wrap(test)), pytest.MonkeyPatch()
        self._item.addfinalizer(patch.undo)
        patch.setattr(*location, wrapper)
        if iscoroutinefunction(test) and hasattr(self._item.instance, "_testMethodName"):
            patch.setitem(vars(self._item.instance), self._item.name, wrapper)  # for unittest

    def _wrap_sync_test(self, test: Callable[..., Any]) -> Callable[..., Any]:
        def run_sync_test(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with self._run_body():
                result = test(*args, **kwargs)
            self.has_used_loop |= "reactor_loop" in self._item.fixturenames
            # A test that itself asks for a check or a clock must run a loop that uses it.
            markers = [marker for marker in self._item.own_markers if marker.name == "reactorloop"]
            requests = [Settings(**marker.kwargs) for marker in markers]
            if not self.has_used_loop and any(item.has_checks or item.explore for item in requests):
                pytest.fail(f"nothing to check or explore: {_NO_LOOP_HINT}", pytrace=False)
            if self.clock and not self._clock_owner and "virtual_clock" in kwargs:
                pytest.fail(f"no loop used the virtual clock: {_NO_LOOP_HINT}", pytrace=False)
            return result

        return run_sync_test

    def _wrap_async_test(self, test: Callable[..., Any]) -> Callable[..., Any]:
        async def run_async_test(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if not isinstance(loop := get_running_loop_or_none(), Loop):
                name = f"{type(loop).__module__}.{type(loop).__qualname__}" if loop else "trio"
                self._unused_reason = f"ran on {name}, not on reactorloop"
                if self.clock or (loop and (self.settings.has_checks or self._schedule)):
                    pytest.fail(f"this test {self._unused_reason}: {_FOREIGN_LOOP_HINT}", False)
                return await test(*args, **kwargs)
            if self.clock and loop._clock is not self.clock:  # Tests share this loop.
                if loop._clock is not None:
                    pytest.fail("this test's loop already has another virtual clock", False)
                self._body_cleanup.callback(self.clock._detach_loop)
                self.clock._attach_loop(loop)
            self.has_used_loop, self._body_task, result = True, current_task(), None
            with self._run_body():
                # A step is timed only if it begins and ends while the check is active.
                if self.settings.max_block is not None:
                    await sleep(0)
                result = await test(*args, **kwargs)
                if self.settings.max_block is not None:
                    await sleep(0)
            return result

        return run_async_test

    @contextmanager
    def _run_body(self) -> Iterator[None]:
        __tracebackhide__ = True
        loops = [loop for loop in registry.get_open_loops() if isinstance(loop, Loop)]
        with self._catch_deadlock(), self._body_cleanup as cleanup:
            self.checks.begin_body(loops, cleanup)
            self._phase = "body"
            cleanup.callback(setattr, self, "_phase", "teardown")
            cleanup.enter_context(visit_loops(self._watch_loop, loops))
            if self._schedule is not None:
                max_delay = self.settings.max_delay or DEFAULT_MAX_DELAY_SECONDS
                cleanup.enter_context(perturb_loops(self._schedule, max_delay, loops))
            yield
        is_reported_later = self.settings.checks_after_teardown or self._schedule is not None
        if self.checks.findings and not is_reported_later:
            pytest.fail("\n".join(self.checks.findings), pytrace=False)

    def _watch_loop(self, loop: Any) -> None:
        def record_use(initial_count: int) -> None:
            self.has_used_loop |= loop._iteration_count > initial_count

        if isinstance(loop, Loop):
            self._body_cleanup.callback(record_use, loop._iteration_count)
            self.checks.watch_loop(loop, self._body_cleanup)

    @contextmanager
    def _catch_deadlock(self) -> Iterator[None]:
        """Raise a Deadlock in the test's task, so that its runner and fixtures keep working."""
        __tracebackhide__ = True
        task, own_errors, other_errors = self._body_task, list[Deadlock](), list[Deadlock]()

        def handle_deadlock(loop: object, error: Deadlock) -> bool:
            is_own = bool(task and task.get_loop() is loop and not own_errors and task.cancel())
            (own_errors if is_own else other_errors).append(error)
            return is_own

        deadlock_handlers.append(handle_deadlock)
        self._body_cleanup.callback(deadlock_handlers.remove, handle_deadlock)
        try:
            yield
        except BaseException as error:
            # A loop on another thread, such as TestClient's, fails the test with another error.
            if other_errors and error not in other_errors:
                error.add_note(f"A loop of this test raised Deadlock: {other_errors[0]}")
            was_cancelled_here = own_errors or self._body_task is not task
            if not (task and was_cancelled_here and isinstance(error, CancelledError)):
                raise
            task.uncancel()
        finally:
            self._body_task = None
            if own_errors:
                raise own_errors[0] from None

    def begin_teardown(self) -> None:
        """Cancel a body that a timeout has abandoned, because it would block anyio's fixtures."""
        self._phase, task, self._body_task = "teardown", self._body_task, None
        self._body_cleanup.close()
        if task is not None and not task.get_loop().is_closed():
            task.cancel()
