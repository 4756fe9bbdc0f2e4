"""The loop's hooks for `reactorloop.testing`: they forward to a virtual clock and a perturber."""

from __future__ import annotations

__lazy_modules__ = ["typing"]

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from .. import _core
from .._cpython.loop import StandardLoop

TYPE_CHECKING = False
if TYPE_CHECKING:

    class Clock(Protocol):
        """The interface that a loop requires of `testing.VirtualClock`."""

        autojump: bool
        _scanner: Any  # finds the wake sources

        def advance(self, seconds: float) -> None: ...

        def _is_attached(self) -> bool: ...

        def _attach_loop(self, loop: Any) -> None: ...

        def _get_loop_time(self) -> float: ...

        def _set_running(self, running: bool) -> None: ...

        def _count_iterations(self, loop: Any) -> None: ...

        def _jump_or_wait(self, loop: Any, next_deadline: float, callback_count: int) -> float: ...

    class Perturber(Protocol):
        """The interface that a loop requires of the object that perturbs its schedule."""

        paused_thread_ids: set[int]

        def get_next_deadline(self) -> float: ...

        def limit_wait(self, timeout: float, callback_count: int) -> float: ...

        def detach(self) -> None: ...

        def begin_iteration(self) -> None: ...

        def perturb_ready(self, handles: list[Any]) -> None: ...

        def defer_completion(self, job: _core.Job) -> bool: ...

        def get_read_limit(self, fd: int) -> int: ...


class TestingHookMethods(StandardLoop):
    """Any thread can remove the clock or the perturber at any time, so each hook accepts None."""

    _clock: Clock | None = None
    _perturber: Perturber | None = None
    _send_records: dict[int, _core.SendRecord]  # the last send on each descriptor

    def _set_clock(self, clock: Clock | None) -> None:
        self._send_records = _core.set_test_hooks(self, bool(clock), bool(self._perturber))
        self._clock = clock

    def _set_perturber(self, perturber: Perturber | None) -> None:
        self._send_records = _core.set_test_hooks(self, bool(self._clock), bool(perturber))
        self._perturber = perturber

    def _post_callback(self, callback: Callable[..., object], *args: object) -> None:
        """Schedule `callback` from any thread, bypassing the perturber and the test's mocks."""
        with contextlib.suppress(RuntimeError):  # the loop has just closed
            type(self).call_soon_threadsafe(self, callback, *args)

    def _report_running(self, running: bool) -> None:
        if (clock := self._clock) is not None:
            clock._set_running(running)

    def _report_iterations(self) -> None:
        if (clock := self._clock) is not None:
            clock._count_iterations(self)

    def _get_wait_timeout(self, next_deadline: float, callback_count: int) -> float:
        if (perturber := self._perturber) is not None:
            next_deadline = min(next_deadline, perturber.get_next_deadline())
        clock = self._clock
        return 0 if clock is None else clock._jump_or_wait(self, next_deadline, callback_count)

    def _limit_wait(self, timeout: float, callback_count: int) -> float:
        perturber = self._perturber
        return timeout if perturber is None else perturber.limit_wait(timeout, callback_count)

    def _begin_perturbed_iteration(self) -> None:
        if (perturber := self._perturber) is not None:
            perturber.begin_iteration()

    def _perturb_ready(self, handles: list[Any]) -> None:
        if (perturber := self._perturber) is not None:
            perturber.perturb_ready(handles)

    def _defer_completion(self, job: _core.Job) -> bool:
        perturber = self._perturber
        return perturber is not None and perturber.defer_completion(job)

    def _get_read_limit(self, fd: int) -> int:
        """Return the maximum size of the read that is about to happen, or 0 for no limit."""
        if (clock := self._clock) is not None:
            clock._scanner.record_read(self, fd)
        perturber = self._perturber
        return 0 if perturber is None else perturber.get_read_limit(fd)
