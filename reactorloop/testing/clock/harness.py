"""The test runner's own threads and alarm, which may stop a loop under test but never wake it.

Examples are the thread that receives a pytest-xdist worker's commands, and pytest-timeout's alarm.
"""

from threading import get_ident, main_thread
from typing import Any

from ..._cpython.for_tests import native_signal

initial_thread_ids: set[int] = set()  # the threads that existed before any test code was imported
# These threads, or this signal handler, implement the current test's timeout.
timeout_thread_ids: set[int | None] = set()
timeout_handler: object = None


def get_alarm_handler() -> Any:
    """Return the SIGALRM handler, or None if there is none that this thread can replace."""
    can_replace = get_ident() == main_thread().ident and hasattr(native_signal, "SIGALRM")
    return native_signal.getsignal(native_signal.SIGALRM) if can_replace else None


class AlarmInterceptor:
    """Wraps the SIGALRM handler, so that its exception can stop a virtual loop.

    Such a loop is rarely idle, and asyncio only logs an exception from inside a callback or a task.
    """

    original: Any
    exception: BaseException | None = None  # re-raised by the clock between callbacks

    def set_active(self, is_active: bool) -> None:
        handler, self.exception = get_alarm_handler(), None
        if is_active and callable(handler) and handler is not self:
            self.original = handler
            native_signal.signal(native_signal.SIGALRM, self)
        elif not is_active and handler is self:
            native_signal.signal(native_signal.SIGALRM, self.original)

    def __call__(self, *args: object) -> None:
        __tracebackhide__ = True
        try:
            self.original(*args)
        except BaseException as error:
            if not isinstance(error, Exception):  # the program expects to catch an ordinary one
                self.exception = error
            raise
