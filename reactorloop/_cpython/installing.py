"""Makes asyncio create its loops with a given factory, with or without event loop policies."""

__lazy_modules__ = ["typing"]

import asyncio
from asyncio import events
from collections.abc import Callable
from typing import Any

from . import system

Factory = Callable[[], asyncio.AbstractEventLoop]


def _get_private_alias(module: object, name: str) -> Any:
    """Return `module._name`, or None. Unlike the public `name`, it emits no DeprecationWarning."""
    return vars(module).get(f"_{name}")


def create_policy_class(factory: Factory) -> type | None:
    """Return a subclass of the standard policy that uses `factory`, or None without policies."""
    base_class = _get_private_alias(system.events, "DefaultEventLoopPolicy")
    if base_class is None:
        return None

    class EventLoopPolicy(base_class):  # type: ignore[misc, valid-type]
        """The standard event loop policy, except that it creates reactorloop's loops."""

        __module__ = "reactorloop"
        __qualname__ = "EventLoopPolicy"

        def new_event_loop(self) -> asyncio.AbstractEventLoop:
            return factory()

    return EventLoopPolicy


def install(factory: Factory, policy_class: type | None) -> Callable[[], None]:
    """Make asyncio create its loops with `factory`, and return the undo function.

    An instance of `policy_class` becomes the policy. If `policy_class` is None, `factory` replaces
    `asyncio.new_event_loop` instead.
    """
    set_policy = _get_private_alias(events, "set_event_loop_policy")
    if policy_class is not None and set_policy is not None:
        set_policy(policy_class())
        return lambda: set_policy(None)

    def set_factory(new_factory: Factory) -> None:
        asyncio.new_event_loop = events.new_event_loop = new_factory

    previous_factory = events.new_event_loop
    set_factory(factory)
    return lambda: set_factory(previous_factory)


def add_running_loop_listener(listener: Callable[[asyncio.AbstractEventLoop], None]) -> None:
    """Call `listener(loop)` whenever a loop of any class starts to run.

    A third-party loop is only seen if its module is imported after this call, because such a module
    binds `_set_running_loop` on import.
    """
    set_running_loop = events._set_running_loop

    def notify_and_set_running_loop(loop: asyncio.AbstractEventLoop | None) -> None:
        if loop is not None:
            listener(loop)
        set_running_loop(loop)

    asyncio._set_running_loop = events._set_running_loop = notify_and_set_running_loop
