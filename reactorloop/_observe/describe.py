"""Names, stacks and source locations of callbacks, tasks and threads, for reports."""

import asyncio
import functools
import inspect
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._cpython import handles

# The substrings match the files of a process that uses another installation.
_OWN_PATHS = os.path.dirname(os.path.dirname(__file__)) + os.sep, "-packages/reactorloop/"
_STDLIB_PATH = os.sep.join(os.__file__.split(os.sep)[-3:-1]) + os.sep
_APPLICATION, _LIBRARY, _STDLIB, _OWN = range(4)
_LOOP_FUNCTIONS = "Loop.run_forever", "Loop._run_once", "._run_until_stopped"


class Frame(NamedTuple):
    """A source location in a stack.

    Attributes:
        filename: The path of the source file.
        line: The line number.
        function: The function's qualified name.
    """

    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return append_location(self.function, self)


Stack = tuple[Frame, ...]  # innermost frame first


def call_or_default[T, D](default: D, function: Callable[..., T], *args: object) -> T | D:
    """Return `function(*args)`, or `default` if the call raises in the program's code."""
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return default


def escape_text(text: str) -> str:
    """Escape each character that a terminal would interpret or that UTF-8 cannot encode."""
    escaped = (char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if text.isprintable() else "".join(escaped)


@functools.lru_cache(maxsize=4096)
def _classify_file(filename: str) -> int:
    if any(path in filename for path in _OWN_PATHS):
        return _OWN
    if filename.startswith("<frozen"):
        return _STDLIB
    is_generated = filename.startswith("<") and not re.match("<(string|stdin|python-in)", filename)
    if is_generated or f"-packages{os.sep}" in filename:
        return _LIBRARY
    return _STDLIB if _STDLIB_PATH in filename else _APPLICATION


@functools.lru_cache(maxsize=4096)
def is_application_file(filename: str) -> bool:
    return _classify_file(filename) == _APPLICATION


def find_user_frame(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost application frame, else the innermost library frame, else None."""
    frames = (frame for frame in stack if _classify_file(frame.filename) <= _LIBRARY)
    return min(frames, key=lambda frame: _classify_file(frame.filename), default=None)


def create_stack(frames: Iterable[Sequence[Any]]) -> Stack:
    return tuple(map(Frame._make, frames))


def create_task_stack(frames: Iterable[Sequence[Any]]) -> Stack:
    """Return a stack without this package's frames, which never explain why a task waits."""
    return tuple(frame for frame in create_stack(frames) if _classify_file(frame.filename) != _OWN)


def strip_loop_frames(stack: Stack) -> Stack:
    """Return the frames of `stack` that an event loop called, or all frames if none is a loop's."""
    for index, frame in enumerate(stack):
        is_runner = frame.function == "Runner.run" and not is_application_file(frame.filename)
        if is_runner or frame.function.endswith(_LOOP_FUNCTIONS):
            return stack[:index]
    return stack


def format_stack(stack: Sequence[Frame], indent: str = "  ") -> list[str]:
    """Format `stack` as a traceback's lines, which editors and terminals turn into links."""
    frames = [frame for frame in stack[::-1] if not frame.filename.startswith("<frozen importlib")]
    return [escape_text(indent + 'File "{}", line {}, in {}'.format(*frame)) for frame in frames]


def get_thread_name(thread_id: int | None) -> str:
    names = (str(thread.name) for thread in threading.enumerate() if thread.ident == thread_id)
    return call_or_default(str(thread_id), next, names)


def get_task_name(task: asyncio.Task[Any]) -> str:
    return call_or_default("<unknown>", lambda: str(task.get_name()))


def get_coroutine(task: asyncio.Task[Any]) -> object:
    return call_or_default(None, lambda: task.get_coro())


def get_task_stack(task: asyncio.Task[Any]) -> Stack:
    """Return the chain of coroutines in which `task` is suspended. Any thread may call this."""
    return create_task_stack(_core.copy_coroutine_stacks((get_coroutine(task),))[0])


def _locate_code(code: Any) -> Frame | None:
    if not inspect.iscode(code) or _classify_file(code.co_filename) == _OWN:
        return None
    return Frame(code.co_filename, code.co_firstlineno, code.co_qualname)


def locate_task(task: asyncio.Task[Any]) -> Frame | None:
    """Return where `task` is suspended or, if it has finished, where its coroutine is defined."""
    code = call_or_default(None, getattr, get_coroutine(task), "cr_code")
    return find_user_frame(get_task_stack(task)) or _locate_code(code)


def locate_callback(callback: Any) -> Frame | None:
    if (task := handles.get_step_task(callback)) is not None:
        return locate_task(task)
    callback = inspect.unwrap(callback)
    while isinstance(callback, functools.partial):
        callback = inspect.unwrap(callback.func)
    return _locate_code(getattr(callback, "__code__", None))


def append_location(text: str, frame: Frame | None) -> str:
    return text if frame is None else f"{text} at {frame.filename}:{frame.line}"


def describe_task(task: asyncio.Task[Any]) -> str:
    name = f"{_core.get_callable_name(get_coroutine(task))} (task {get_task_name(task)})"
    return append_location(name, locate_task(task))


def describe_callback(callback: object) -> str:
    frame = call_or_default(None, locate_callback, callback)
    return append_location(_core.get_callable_name(callback), frame and find_user_frame([frame]))


def find_awaited_call(stack: Stack) -> str | None:
    """Return the innermost public library coroutine in a task's `stack`, such as "Queue.get"."""
    for frame in itertools.takewhile(lambda frame: not is_application_file(frame.filename), stack):
        if not re.search(r"(^|\.)_[^_.][^.]*$", frame.function):
            is_asyncio = f"{_STDLIB_PATH}asyncio" in frame.filename and "." not in frame.function
            return f"asyncio.{frame.function}" if is_asyncio else frame.function
    return None


def describe_awaited(task: asyncio.Task[Any]) -> str:
    """Describe what `task` is waiting for: another task, a library's coroutine or a future."""
    future = handles.get_awaited_future(task)
    if isinstance(future, asyncio.Task):
        return f"task {get_task_name(future)}"
    if future is None:
        return "the next iteration"
    names_by_future_type = {"_GatheringFuture": "asyncio.gather", "JobFuture": "a job"}
    default = names_by_future_type.get(type(future).__name__, "a future")
    return find_awaited_call(get_task_stack(task)) or default
