"""Runs a test under a sequence of schedules, and explains the first failure that repeats."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from ..._core import get_real_time
from ..._observe.describe import Frame, escape_text, find_user_frame
from .schedule import Perturbation, Schedule, choose_schedule

# A failure is confirmed by this many repetitions, because a marginal delay repeats only sometimes.
_CONFIRMATION_COUNT = 3
_RERUN_TIMEOUT_SECONDS = 20.0
_MAX_RANDOM_SEED = 2**24
_UNREPEATABLE_NOTE = (
    "The seed did not repeat it, so it also depends on something else, such as another process, "
    "random numbers or an earlier run. "
)


class RunResult(NamedTuple):
    error: BaseException | None
    is_final: bool = False  # the test must not run again
    value: Any = None  # passed through to the caller of find_failure()


def _get_failure_signature(error: BaseException | None) -> object:
    """Return a value that is equal for two occurrences of the same failure."""
    if isinstance(error, BaseExceptionGroup):
        return _get_failure_signature(error.exceptions[0])
    frames = traceback.walk_tb(None if error is None else error.__traceback__)
    stack = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    return type(error), find_user_frame(stack[::-1])


@dataclass
class Search:
    run_test: Callable[[Schedule], RunResult]
    format_command: Callable[[int], str]  # returns the command that repeats a seed
    max_delay: float
    baseline_count: int  # the number of unperturbed runs, the last of which supplies the points
    run_number: int = 0

    def find_failure(self, run_count: int, seed: int | None) -> tuple[RunResult, str | None]:
        """Return the first failure that repeats, else the first failure, else the last run."""
        __tracebackhide__ = True
        first_seed = Random().randrange(_MAX_RANDOM_SEED) if seed is None else seed
        first_failure, baseline = None, Schedule()
        for index in range(-self.baseline_count, max(run_count - self.baseline_count, 1)):
            if index < 0:
                schedule = baseline = Schedule()
            else:
                schedule = choose_schedule(baseline.counts, first_seed + index, self.max_delay)
            self.run_number += 1
            deadline = get_real_time() + _RERUN_TIMEOUT_SECONDS
            try:
                result = self.run_test(schedule)
            except BaseException as abort:  # Ctrl-C or a timeout ends the search without a rerun.
                abort.add_note(self._format_report(schedule))
                raise
            if result.error is None:
                if result.is_final:
                    break
            elif result.is_final or index < 0 or get_real_time() > deadline:
                return result, self._format_report(schedule)
            elif report := self._explain_failure(schedule, result.error, deadline):
                return result, report
            elif first_failure is None:
                first_failure = result, self._format_report(schedule, _UNREPEATABLE_NOTE)
        return first_failure or (result, None)

    def _explain_failure(self, schedule: Schedule, error: BaseException, deadline: float) -> str:
        """Return a report of the perturbations that `error` needs, or "" if it does not repeat."""

        def reproduces_failure(perturbations: list[Perturbation]) -> bool:
            actual_error = self.run_test(Schedule(perturbations)).error
            return _get_failure_signature(actual_error) == _get_failure_signature(error)

        for _ in range(_CONFIRMATION_COUNT):
            if get_real_time() < deadline and not reproduces_failure(schedule.perturbations):
                return ""
        required = applied = list(schedule.applied)
        for candidate in applied:
            remaining = [item for item in required if item is not candidate]
            if get_real_time() < deadline and reproduces_failure(remaining):
                required = remaining
        summary = f"It needs {len(required)} of that run's {len(applied)} perturbations:"
        if not required:
            summary = "It also fails without any perturbation, perhaps because of an earlier run."
        return self._format_report(schedule, summary, required)

    def _format_report(
        self, schedule: Schedule, summary: str = "", required: list[Perturbation] | None = None
    ) -> str:
        heading = f"reactorloop: run {self.run_number} failed"
        if schedule.seed is None:
            return f"{heading} without any perturbation."
        if required is None:
            summary, required = f"{summary}The perturbations were:", schedule.applied
        lines = [f"{heading}, with seed {schedule.seed}. To repeat it:"]
        lines += [f"  {self.format_command(schedule.seed)}", summary]
        return "\n".join(map(escape_text, lines + [f"  {item}" for item in required]))
