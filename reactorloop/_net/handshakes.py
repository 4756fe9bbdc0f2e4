"""A time budget for TLS handshakes, so that a burst of them does not stall open connections.

A step is the work that one read from the peer triggers, which takes up to a millisecond. Steps run
at once until the iteration's budget is spent. The rest run in later iterations, in arrival order.
"""

import asyncio
import collections
import weakref
from collections.abc import Callable

MIN_BUDGET_SECONDS = 0.001


class HandshakeScheduler:
    """One loop's handshake budget, and its queue of deferred steps."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.deferred_steps = collections.deque[Callable[[], object]]()
        self._loop: asyncio.AbstractEventLoop = weakref.proxy(loop)  # the loop owns this object
        self._budget_seconds = MIN_BUDGET_SECONDS
        self._last_step_end_time = 0.0
        self._is_refill_scheduled = False

    def has_budget(self) -> bool:
        """Return whether a new step may run now. Otherwise the caller calls `defer_step`."""
        return self._budget_seconds > 0 and not self.deferred_steps

    def defer_step(self, step: Callable[[], object]) -> None:
        """Call `step` in a later iteration, after the steps that are already deferred."""
        self._schedule_refill()
        self.deferred_steps.append(step)

    def run_step(self, step: Callable[[], object]) -> None:
        """Call `step`, and charge its duration to this iteration's budget."""
        self._schedule_refill()
        # Virtual time does not advance during a step, so a virtual-time run stays deterministic.
        start_time = self._loop.time()
        step()
        self._last_step_end_time = self._loop.time()
        self._budget_seconds -= self._last_step_end_time - start_time

    def _schedule_refill(self) -> None:
        if not self._is_refill_scheduled:
            self._loop.call_soon(self._refill_budget)
            self._is_refill_scheduled = True

    def _refill_budget(self) -> None:
        self._is_refill_scheduled = False
        self._budget_seconds = MIN_BUDGET_SECONDS
        if self.deferred_steps:
            # Deferred steps get as much time as other callbacks took. With a fixed budget, a loop
            # with long iterations would starve its handshakes.
            self._budget_seconds = max(
                MIN_BUDGET_SECONDS, self._loop.time() - self._last_step_end_time
            )
        while self.deferred_steps and self._budget_seconds > 0:
            self.run_step(self.deferred_steps.popleft())
