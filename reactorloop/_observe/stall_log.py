"""Logs stalls to the `reactorloop` logger, both while they last and when they end."""

import contextvars
import functools
import logging
import os

from .. import _core
from .stalls import SlowCallback

logger = logging.getLogger("reactorloop")

_FIRST_REMINDER_SECONDS = 10.0
_REMINDER_BACKOFF_FACTOR = 6


class _TokenBucket:
    """A rate limiter, stored as the time at which it will be full again."""

    def __init__(self, capacity: int, refill_seconds: float) -> None:
        self._capacity, self._refill_seconds, self._full_time = capacity, refill_seconds, 0.0

    def has_token(self, now: float) -> bool:
        return self._full_time - now <= (self._capacity - 1) * self._refill_seconds

    def take_token(self, now: float) -> None:
        self._full_time = max(self._full_time, now) + self._refill_seconds


# All loops share the buckets without a lock. A race adds or omits at most one message.
_process_bucket = _TokenBucket(20, 1.0)
# Each source line has a bucket too, so that a line that stalls often cannot hide the others.
_get_line_bucket = functools.lru_cache(1024)(lambda *location: _TokenBucket(3, 10.0))


def _take_log_token(report: SlowCallback) -> bool:
    now = _core.get_real_time()
    line_bucket = _get_line_bucket(report.name, report.filename, report.line)
    if _is_exempt(report) or not (_process_bucket.has_token(now) and line_bucket.has_token(now)):
        return False
    _process_bucket.take_token(now)
    line_bucket.take_token(now)
    return True


def _is_exempt(report: SlowCallback) -> bool:
    """Return whether `report` is an import at start-up that is too short to be a hang."""
    return report._is_startup_import and report.duration < _FIRST_REMINDER_SECONDS


class StallLog:
    def __init__(self) -> None:
        self._logged_start_ns = 0  # identifies the last stall that log_ongoing() logged
        self._reminder_seconds = 0.0
        self._suppressed_count = 0

    def log_ongoing(self, report: SlowCallback) -> None:
        if report._started_ns == self._logged_start_ns:
            is_due = report.duration >= self._reminder_seconds
        else:
            is_due = _take_log_token(report)
        if is_due:
            self._logged_start_ns = report._started_ns
            backoff_seconds = report.duration * _REMINDER_BACKOFF_FACTOR
            self._reminder_seconds = max(_FIRST_REMINDER_SECONDS, backoff_seconds)
            self._log_report(report, "has been blocking", report._format_stacks())

    def log_finished(self, report: SlowCallback) -> None:
        if report._started_ns == self._logged_start_ns:
            # Repeat the stacks only for a GIL holder, which the first record may not have named.
            self._log_report(report, "blocked", report._format_stacks() if report.thread else [])
        elif _take_log_token(report):
            self._log_report(report, "blocked", report._format_stacks())
        elif not _is_exempt(report):
            self._suppressed_count += 1

    def _log_report(self, report: SlowCallback, verb: str, stacks: list[str]) -> None:
        suppressed_count, self._suppressed_count = self._suppressed_count, 0
        lines = [f"{report._format_summary(verb)} (process {os.getpid()})", *stacks]
        if suppressed_count:
            lines.append(f"Stalls suppressed since the last message: {suppressed_count}")
        # Log in the task's context, where filters find the request ID or the current span.
        context = contextvars.Context() if report.context is None else report.context.copy()
        context.run(logger.warning, "%s", "\n".join(lines), extra={"stall": report})
