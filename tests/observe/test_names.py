"""The names of callbacks in traces and reports."""

import asyncio
import collections

from reactorloop import _core


def test_c_method_name_equals_qualname_regardless_of_the_cache():
    class Registry(set):
        pass

    owners = [set(), frozenset(), Registry(), [], {}, collections.defaultdict(), b"", ""]
    methods = [getattr(owner, name) for owner in owners for name in dir(owner) if name[0] != "_"]
    methods = [item for item in methods if callable(item)] + [len, dict.fromkeys]
    methods += [collections.defaultdict.fromkeys, {}.get, collections.defaultdict().get]
    for method in methods * 2:
        assert (
            _core.get_callable_name(method)
            == _core.get_callable_name(method)
            == method.__qualname__
        )
    Registry.__qualname__ = "Renamed"
    assert _core.get_callable_name(Registry().discard) == "Renamed.discard"


def test_c_method_name_is_cached():
    assert _core.get_callable_name(set().discard) is _core.get_callable_name(set().discard)


async def test_task_method_is_named_after_the_tasks_coroutine(reactor):
    tasks = [asyncio.create_task(asyncio.sleep(0)), asyncio.create_task(asyncio.Lock().acquire())]
    assert [_core.get_callable_name(task.cancel) for task in tasks] == ["sleep", "Lock.acquire"]
    await asyncio.gather(*tasks)
