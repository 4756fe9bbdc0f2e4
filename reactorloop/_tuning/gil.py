"""The `gil` option: an awake loop runs before threads that compute (src/loop/gil_priority.h)."""

import atexit
from collections.abc import Callable

from .. import _core
from .._cpython.system import register_at_fork


def enable() -> Callable[[], None] | None:
    """Give loops priority on the GIL. Return the undo function, or None if there is no GIL."""
    return _disable if _core.set_gil_priority(True) else None


def _disable() -> None:
    _core.set_gil_priority(False)


# A daemon thread's loop may still be running at exit. If it asked the finalizing thread to drop the
# GIL, that thread would wait forever for the daemon thread to take it.
atexit.register(_disable)
register_at_fork(after_in_child=_core.reset_gil_priority)
