"""The loop's diagnostic methods. Each imports its implementation on first use."""

from __future__ import annotations

import os

from .. import _core
from .._loop.loop import BaseLoop
from . import registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._loop.loop import Clock
    from .pending import Pending
    from .stalls import Hook, StallMonitor, Times
    from .statistics import Statistics


class ObservableLoop(BaseLoop):
    _stall_monitor: StallMonitor | None = None
    _is_inspected = False

    def __init__(self, *, clock: Clock | None = None, batch_writes: bool | None = None) -> None:
        super().__init__(clock=clock, batch_writes=batch_writes)
        registry.add_loop(self)
        if os.environ.get("REACTORLOOP_SLOW") or os.environ.get("REACTORLOOP_INSPECT"):
            from .settings import apply_environment

            apply_environment(self)

    def pending(self) -> Pending:
        """Return a snapshot of the timers, I/O and jobs that the loop is waiting for."""
        from .pending import list_pending

        return list_pending(self)

    def statistics(self) -> Statistics:
        """Return the loop's counters since its creation. Any thread may call this."""
        from .statistics import read_statistics

        return read_statistics(self)

    def add_slow_callback_hook(self, hook: Hook, threshold: float = 0.1) -> None:
        """Call `hook(report)` on the loop's thread after each stall. Debug mode is not needed.

        Args:
            hook: Receives a `SlowCallback`. Its errors go to the loop's exception handler. Adding
                the same hook again only changes its threshold.
            threshold: The minimum duration of a reported stall, in seconds.

        Raises:
            RuntimeError: The loop is closed.
            TypeError: `hook` is not callable.
            ValueError: `threshold` is not positive and finite.
        """
        self._get_stall_monitor().add_listener(hook, threshold, hook)

    def remove_slow_callback_hook(self, hook: Hook) -> None:
        """Undo `add_slow_callback_hook`. Do nothing if `hook` is not registered."""
        if self._stall_monitor is not None:
            self._stall_monitor.remove_listener(hook)

    def set_slow_callback_hook(self, hook: Hook | None, threshold: float = 0.1) -> None:
        """Replace the hook of this method's previous call. Other hooks are not affected.

        The errors are those of `add_slow_callback_hook`.

        Args:
            hook: As for `add_slow_callback_hook`. None only removes the previous hook.
            threshold: The minimum duration of a reported stall, in seconds.
        """
        if hook is not None:
            self._get_stall_monitor().add_listener("set", threshold, hook)
        elif self._stall_monitor is not None:
            self._stall_monitor.remove_listener("set")

    def close(self) -> None:
        """Discard scheduled callbacks and close the loop. Raises RuntimeError if it is running."""
        for listener in registry.before_close:
            listener(self)
        try:
            super().close()
        finally:
            if self.is_closed():
                registry.remove_loop(self)
                if self._stall_monitor is not None:
                    self._stall_monitor.close()

    def _get_stall_monitor(self) -> StallMonitor:
        from .stalls import StallMonitor

        self._check_closed()
        return self._stall_monitor or vars(self).setdefault("_stall_monitor", StallMonitor(self))

    def _report_stall(self, handle: _core.Handle | None, callback: object, times: Times) -> None:
        if self._stall_monitor is not None:
            self._stall_monitor.report_finished(self, handle, callback, times)

    def _after_fork(self) -> None:
        super()._after_fork()
        registry.add_loop(self)
        if self._stall_monitor is not None:
            self._stall_monitor.restart_after_fork()
        if self._is_inspected:
            from .inspector.server import start_inspector

            start_inspector()
