"""Threads, exit hooks and process checks for diagnostics that run in the background."""

import _thread
import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable

from .system import WINDOWS
from .threads import call_before_threads_are_joined


class BackgroundThread(threading.Thread):
    """A diagnostic thread. It never wakes a loop, so a virtual clock ignores it."""


_stop_functions: weakref.WeakKeyDictionary[threading.Thread, Callable[[], object]] = (
    weakref.WeakKeyDictionary()
)


def _stop_threads() -> None:
    for stop_function in list(_stop_functions.values()):
        stop_function()


# An isolated subinterpreter forbids daemon threads, and joins every thread before `atexit` runs.
_ALLOWS_DAEMON_THREADS = _thread.daemon_threads_allowed()
if not _ALLOWS_DAEMON_THREADS:
    call_before_threads_are_joined(_stop_threads)


def start_background_thread(
    name: str, target: Callable[[], object], stop: Callable[[], object] | None = None
) -> threading.Thread:
    """Start a thread that receives no signal and does not keep the interpreter alive.

    `stop` must make `target` return, unless `target` returns soon anyway. Raises RuntimeError if
    the thread cannot be started.
    """
    thread = BackgroundThread(target=target, name=name, daemon=_ALLOWS_DAEMON_THREADS)
    if stop is not None and not _ALLOWS_DAEMON_THREADS:
        _stop_functions[thread] = stop
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    # The thread inherits this mask. Setting the mask on the new thread would race with signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return thread


def call_at_exit(function: Callable[[], object]) -> None:
    """Call `function` once when this process exits, and not when a forked child exits."""
    owner_pid: int | None = os.getpid()

    def call_function_once() -> None:
        nonlocal owner_pid
        if owner_pid == os.getpid():
            owner_pid = None
            function()

    atexit.register(call_function_once)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, call_function_once, exitpriority=-1)  # A forked worker may skip `atexit`.


def has_process_exited(pid: int) -> bool:
    """Return whether no process has `pid`. Always False on Windows, where signal 0 is Ctrl-C."""
    try:
        if not WINDOWS:
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def get_interpreter_id() -> int:
    """Return the ID of the current interpreter, which is 0 for the main interpreter."""
    if _thread._is_main_interpreter():  # type: ignore[attr-defined]
        return 0
    from concurrent import interpreters

    return interpreters.get_current().id
