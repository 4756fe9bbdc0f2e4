"""Stacks and tasks read from a process's memory, by the unwinder behind `profiling.sampling`.

The unwinder neither pauses the process nor needs its GIL, so a read can race with the process and
fail. Python 3.14's unwinder ends a stack at the first call from C, and reports no thread status.
"""

import contextlib
import glob
import importlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

_remote_debugging: Any = None
with contextlib.suppress(ImportError):  # The module is optional in a build of Python.
    _remote_debugging = importlib.import_module("_remote_debugging")

# Free-threaded 3.14 can fail a racing read without setting an exception, which is a SystemError.
_READ_ERRORS = RuntimeError, OSError, ValueError, MemoryError, OverflowError, SystemError
_MAX_READ_ATTEMPTS = 10
_HAS_GIL_FLAG = getattr(_remote_debugging, "THREAD_STATUS_HAS_GIL", 0)
_PERMISSION_MESSAGE = (
    "reading the process's memory needs ptrace permission: run as root or with CAP_SYS_PTRACE "
    "(docker --cap-add SYS_PTRACE), or as the process's user with kernel.yama.ptrace_scope=0"
)

type RawStack = tuple[tuple[str, int, str], ...]  # (filename, line, function), innermost first


class UnwindError(Exception):
    """The process cannot be read. The message gives the reason."""


class RemoteThread(NamedTuple):
    native_id: int
    stack: RawStack
    has_gil: bool


class RemoteTask(NamedTuple):
    native_thread_id: int  # 0 if the thread that created the task has exited
    name: str
    stack: RawStack
    is_running: bool


def _convert_frames(frames: Iterable[Any]) -> RawStack:
    # Python 3.15 moved `lineno` into `location`, which can be None.
    return tuple(
        (frame.filename, getattr(getattr(frame, "location", frame), "lineno", 0), frame.funcname)
        for frame in frames
    )


def _explain_failure(pid: int, error: Exception) -> str:
    """Return why `pid` cannot be read. The unwinder raises the same error for several causes."""
    if os.path.exists("/proc/self/mem"):
        try:
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except OSError as open_error:
            error = open_error
    if isinstance(error, FileNotFoundError | ProcessLookupError):
        return "there is no such process"
    if isinstance(error, PermissionError):
        return _PERMISSION_MESSAGE
    return f"the process must run the same Python version as this command ({error})"


class Unwinder:
    """Reads one process. The constructor and each method raise UnwindError on failure."""

    def __init__(self, pid: int) -> None:
        if _remote_debugging is None:
            raise UnwindError("this Python was built without the _remote_debugging module")
        try:
            self._unwinder = _remote_debugging.RemoteUnwinder(pid, all_threads=True)
        except _READ_ERRORS as error:
            raise UnwindError(_explain_failure(pid, error)) from error

    def _read_with_retries(self, read_function: Callable[[], list[Any]]) -> list[Any]:
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                return read_function()
            except _READ_ERRORS as error:
                message = str(error)
        raise UnwindError(f"{_MAX_READ_ATTEMPTS} attempts to read process memory failed: {message}")

    def read_threads(self) -> list[RemoteThread]:
        """Return each thread that is running Python code."""
        threads = []
        for entry in self._read_with_retries(self._unwinder.get_stack_trace):
            for thread in getattr(entry, "threads", [entry]):  # 3.15 nests the threads.
                has_gil = bool(getattr(thread, "status", 0) & _HAS_GIL_FLAG)
                if stack := _convert_frames(thread.frame_info):
                    threads.append(RemoteThread(thread.thread_id, stack, has_gil))
        return threads

    def read_tasks(self) -> list[RemoteTask]:
        """Return each unfinished task. Raise UnwindError if the process never imported asyncio."""
        running_task_ids: set[int] = set()
        with contextlib.suppress(UnwindError):  # Python 3.14 fails if no task is running.
            for _, tasks in self._read_with_retries(self._unwinder.get_async_stack_trace):
                running_task_ids.update(task.task_id for task in tasks[:1])
        return [
            RemoteTask(
                thread_id,
                task.task_name,
                _convert_frames(
                    frame for entry in task.coroutine_stack for frame in entry.call_stack
                ),
                task.task_id in running_task_ids,
            )
            for thread_id, tasks in self._read_with_retries(self._unwinder.get_all_awaited_by)
            for task in tasks
        ]


def read_own_stacks() -> dict[int, RawStack]:
    """Return this process's stacks by thread identifier, or an empty dict if the read fails."""
    identifiers = {thread.native_id: thread.ident or 0 for thread in threading.enumerate()}
    try:
        threads = Unwinder(os.getpid()).read_threads()
    except UnwindError:
        return {}
    return {
        identifiers.get(remote_thread.native_id, remote_thread.native_id): remote_thread.stack
        for remote_thread in threads
    }


def find_descendants(pid: int) -> list[int]:
    """Return the PIDs of all descendants of `pid`. On Python 3.14 this needs Linux's /proc."""
    if hasattr(_remote_debugging, "get_child_pids"):
        try:
            return sorted(_remote_debugging.get_child_pids(pid))
        except _READ_ERRORS:
            return []
    children = []
    for path in glob.glob("/proc/[0-9]*/status"):
        with contextlib.suppress(OSError), open(path, "rb") as status_file:
            if b"\nPPid:\t%d\n" % pid in status_file.read():
                children.append(int(path.split("/")[2]))
    return sorted(
        children + [descendant for child in children for descendant in find_descendants(child)]
    )
