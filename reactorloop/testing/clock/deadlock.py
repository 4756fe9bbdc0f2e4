"""Proves that tasks are waiting and that nothing can wake them."""

import math
from asyncio import all_tasks
from collections.abc import Callable

from ..._core import get_real_time
from ..._loop.loop import BaseLoop
from ..._observe import describe
from .wake_sources import WakeSourceScanner

_SCAN_INTERVAL_SECONDS = 0.02

# Each handler receives every Deadlock. If one returns True, the loop does not raise it.
deadlock_handlers: list[Callable[[BaseLoop, Deadlock], bool]] = []


class Deadlock(Exception):
    """Raised from a virtual or explored loop when its tasks wait and nothing can wake them."""

    __module__ = "reactorloop.testing"


def _format_report(loop: BaseLoop) -> str:
    tasks = sorted(all_tasks(loop), key=lambda task: (len(task.get_name()), task.get_name()))
    subject = "1 task waits" if len(tasks) == 1 else f"{len(tasks)} tasks wait"
    lines = [f"{subject}, and nothing can wake one"]
    for task in tasks:
        title = f"{describe.describe_task(task)} waits for {describe.describe_awaited(task)}"
        lines += ["", describe.escape_text(title)]
        lines += describe.format_stack(describe.get_task_stack(task))
    return "\n".join(lines)


class DeadlockDetector:
    def __init__(self) -> None:
        self._scanner = WakeSourceScanner(idle_timeout=math.inf)
        self._callback_count = -1
        self._next_scan_time = 0.0  # 0 during the last poll, after a scan has found nothing

    def check(self, loop: BaseLoop, callback_count: int) -> float:
        """Return the real seconds that an idle loop without timers may wait, or raise Deadlock."""
        __tracebackhide__ = True
        now = get_real_time()
        if callback_count != self._callback_count:  # Most waits end before their first scan.
            self._callback_count = callback_count
            self._next_scan_time = now + _SCAN_INTERVAL_SECONDS
        elif not self._next_scan_time:
            self._callback_count, deadlock = -1, Deadlock(_format_report(loop))
            if not any(handler(loop, deadlock) for handler in deadlock_handlers):
                raise deadlock
        elif now >= self._next_scan_time:
            can_wake = self._scanner.find_source(loop) or not all_tasks(loop)
            self._next_scan_time = now + _SCAN_INTERVAL_SECONDS if can_wake else 0
        return max(self._next_scan_time - now, 0)
