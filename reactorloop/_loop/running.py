"""Running a program on the loops that a factory creates."""

__lazy_modules__ = ["reactorloop._cpython.installing", "typing"]

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from .._cpython.installing import Factory, create_policy_class, install
from .._cpython.loop import get_running_loop_or_none


def run_with_loop_factory[T](
    factory: Factory, main: Coroutine[Any, Any, T], debug: bool | None
) -> T:
    """Run `main` as `asyncio.run` does, on a loop from `factory`, and return its result."""
    if get_running_loop_or_none() is not None:
        raise RuntimeError("reactorloop.run() cannot be called from a running event loop")
    runner = asyncio.Runner(debug=debug, loop_factory=factory)
    try:
        with runner:
            asyncio.set_event_loop(runner.get_loop())
            return runner.run(main)
    finally:
        asyncio.set_event_loop(None)


def install_factory(factory: Factory) -> Callable[[], None]:
    """Make asyncio create its loops with `factory`, and return the function that undoes that."""
    return install(factory, create_policy_class(factory))
