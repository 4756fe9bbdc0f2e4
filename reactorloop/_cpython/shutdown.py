"""Runs code at the last point of interpreter shutdown at which every module is still intact."""

import atexit
import threading
from collections.abc import Callable


def has_main_thread_exited() -> bool:
    """Return whether shutdown has begun. Thread pools refuse new jobs from then on."""
    return not threading.main_thread().is_alive()


class _ExitHook:
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __del__(self) -> None:
        # `multiprocessing` also clears the handlers, in a child that has only just started.
        if has_main_thread_exited():
            self._function()


def call_after_atexit_handlers(function: Callable[[], object]) -> None:
    """Call `function` after all `atexit` handlers, including those that were registered earlier.

    CPython releases the handlers' arguments only after the last handler has returned.
    """
    atexit.register(id, _ExitHook(function))
