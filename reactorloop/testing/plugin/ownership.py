"""Decides whether a task, a timer or a connection belongs to a test or to a fixture."""

import gc
from asyncio import AbstractEventLoop, Future, Handle, Task, TimerHandle
from contextvars import Context, ContextVar
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ... import _core
from ..._cpython import handles
from ..._observe.pending import get_watch_owners

# The value is FIXTURE_OWNER or one test's token. Each task and callback copies it when created.
owner: ContextVar[object] = ContextVar("reactorloop.testing.owner")
FIXTURE_OWNER = "fixtures"

_MAX_OBJECT_COUNT = 200_000
# The traversal stops at these types, because every object is reachable from them.
_OPAQUE_TYPES = AbstractEventLoop, Context, type, FrameType, ModuleType


def get_owner(source: object) -> object:
    """Return the value of `owner` when `source` was created, or None if that is unknown."""
    if isinstance(source, _core.Job):
        source = source.get_status().future
    if isinstance(source, Future) and not isinstance(source, Task):
        source = handles.find_awaiting_task(source)
    return source.get_context().get(owner) if isinstance(source, Task | Handle) else None


def _list_aliases(source: Any) -> list[object]:
    """Return the objects through which a fixture can own `source`."""
    if isinstance(source, TimerHandle) or not isinstance(source, _core.Handle):
        return [source, getattr(source, "transport", source)]
    owners = [item for item in get_watch_owners(source) if item is not None]
    return owners + [item.server for item in owners if isinstance(item, _core.ListenerCore)]


def exclude_shared(work: list[tuple[Any, str]], fixtures: set[Any]) -> list[tuple[Any, str]]:
    """Return the items of `work` whose source is not reachable from the values of `fixtures`."""
    queue = [fixture.cached_result[0] for fixture in fixtures if work and fixture.cached_result]
    reachable = set(map(id, queue))
    for value in queue:  # breadth-first, because the loop appends to `queue`
        is_pytest_object = str(type(value).__module__).startswith(("_pytest", "pluggy"))
        if is_pytest_object or isinstance(value, _OPAQUE_TYPES) or len(queue) > _MAX_OBJECT_COUNT:
            continue
        is_function = isinstance(value, FunctionType)
        for referent in (value.__closure__ or ()) if is_function else gc.get_referents(value):
            if gc.is_tracked(referent) and id(referent) not in reachable:
                reachable.add(id(referent))
                queue.append(referent)
    return [item for item in work if reachable.isdisjoint(map(id, _list_aliases(item[0])))]
