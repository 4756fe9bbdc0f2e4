"""The loop's methods that send blocking work to threads.

The pool's other modules are imported when first used, which keeps the package's import fast.
"""

__lazy_modules__ = ["typing"]

import asyncio
import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

from .. import _core
from .._cpython.loop import StandardLoop


@functools.cache
def _import_future_bridge() -> Callable[..., asyncio.Future[Any]]:
    from .future_bridge import submit_to_other_executor

    return submit_to_other_executor


class OffloadMethods(StandardLoop):
    def run_in_executor[T](  # type: ignore[override]
        self, executor: concurrent.futures.Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        """Call `func(*args)` on `executor`, or on the default executor, and return a future.

        Cancelling the future removes a queued call. A running call continues.
        """
        if self.is_closed():
            self._check_closed()
        if self.get_debug():
            self._check_call(func, "run_in_executor", True)
        selected_executor = self._get_default_executor() if executor is None else executor
        get_target = getattr(type(selected_executor), "_get_submit_target", None)
        target = selected_executor if get_target is None else get_target(selected_executor)
        if isinstance(target, _core.Pool):
            return target.call_for_loop(self, func, args)
        return _import_future_bridge()(
            self, executor if target is selected_executor else target, target, func, args
        )

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """Shut the default executor down, and wait up to `timeout` seconds for its workers."""
        # The standard method waits for a thread that it starts, which counts as pending work.
        work_key = object()
        self._external_work[work_key] = "job", "shutdown_default_executor"
        try:
            await super().shutdown_default_executor(timeout)
        finally:
            self._external_work.pop(work_key, None)

    def _get_default_executor(self) -> concurrent.futures.Executor:
        if self._executor_shutdown_called:
            self._check_default_executor()
        if self._default_executor is None:
            from .defaults import create_default_executor

            self._default_executor = create_default_executor()
        return self._default_executor
