"""Attributes events to the user's code."""

import os
from asyncio import AbstractEventLoop, Future, Task, current_task
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from ... import _core
from ..._cpython import handles
from ..._observe.describe import is_application_file

# The file and line of each of the user's frames, innermost first. Using the whole call path
# separates the callers of a shared helper.
type CallSite = tuple[tuple[str, int], ...]
type Stack = Iterable[tuple[str, int, str]]

_MAX_FRAMES = 12
_PLUGIN_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "plugin")


def extract_user_frames(stack: Stack) -> CallSite:
    """Return the user's frames, without those that started the loop or the test."""
    frames = []
    for filename, line, function in stack:
        if is_application_file(filename):
            frames.append((filename, line))
        elif function.endswith(".run_forever") or filename.startswith(_PLUGIN_DIRECTORY):
            break
    return tuple(frames)


def _get_raw_stack(task: Task[Any] | None) -> Stack:
    return () if task is None else _core.copy_coroutine_stacks((task.get_coro(),))[0]


class CallSiteResolver:
    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop, self._main_task = loop, current_task(loop)
        self._creation_sites: WeakKeyDictionary[object, CallSite] = WeakKeyDictionary()

    def record_task(self, task: Task[Any]) -> None:
        """Record where `task` was created, because its own stack may have no user frame."""
        if self._main_task is None or self._main_task.done():
            self._main_task = task
        else:
            self._creation_sites[task] = self.resolve_caller()

    def resolve_stack(self, stack: Stack, task: Task[Any] | None) -> CallSite:
        """Return the call site, or else the location at which the main task is suspended."""
        site = extract_user_frames(stack) + (self._creation_sites.get(task, ()) if task else ())
        return (site or extract_user_frames(_get_raw_stack(self._main_task)))[:_MAX_FRAMES]

    def resolve_caller(self) -> CallSite:
        return self.resolve_stack(_core.get_current_stack(), current_task(self._loop))

    def resolve_task(self, task: Task[Any] | None) -> CallSite:
        return self.resolve_stack(_get_raw_stack(task), task)

    def resolve_future(self, future: Future[Any] | None) -> CallSite:
        return self.resolve_task(None if future is None else handles.find_awaiting_task(future))
