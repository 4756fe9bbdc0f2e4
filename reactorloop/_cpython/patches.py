"""The names that standard code looks up each time it runs, and that tools therefore replace.

A fast path first checks a `_core.Guard` over some of these names, and falls back to the standard
code if any has been replaced. Each guard is a list of (class or module, name) pairs.
"""

# mypy: disable-error-code="attr-defined"

__lazy_modules__ = ["typing"]

import os
import selectors
import socket
import ssl
import time
import types
from asyncio import Handle, TimerHandle, base_events, events, futures, tasks
from typing import Any

from . import system

type Names = tuple[tuple[Any, str], ...]

# The selector loop is the base class on every platform, including Windows.
STANDARD_LOOP: type = system.events.SelectorEventLoop

_STANDARD_PACKAGES = {"asyncio", "concurrent", "selectors", "socket", "ssl", "subprocess"}
# These modules define the pure-Python Task and Future, which are not the default classes.
_PURE_PYTHON_MODULES = {"asyncio.futures", "asyncio.tasks"}
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def is_standard(name: str, value: object) -> bool:
    """Return whether `value` is the standard library's own `name`, and not a tool's patch."""
    if type(value) is types.FunctionType:
        package = str(value.__globals__.get("__name__")).partition(".")[0]
        # A tool that rewrites a function in place sets an attribute on the function.
        return package in _STANDARD_PACKAGES and value.__code__.co_name == name and not vars(value)
    if isinstance(value, type):
        module = value.__module__
        if module.lstrip("_").partition(".")[0] not in _STANDARD_PACKAGES:
            return False
        return module == "selectors" or (
            value.__name__ == name and module not in _PURE_PYTHON_MODULES
        )
    return type(value) in (*_BUILTINS, types.ModuleType) and value.__name__ == name


def pair_names(owner: object, names: str) -> Names:
    """Return an (owner, name) pair for each word of `names`."""
    return tuple((owner, name) for name in names.split())


def _find_original_socket_class() -> type[socket.socket]:
    candidates: tuple[Any, ...] = (socket.socket, *socket.SocketType.__subclasses__())
    return next(
        (candidate for candidate in candidates if is_standard("socket", candidate)), socket.socket
    )


SOCKET = _find_original_socket_class()

_CLOCK: Names = (STANDARD_LOOP, "time"), (base_events, "time"), (time, "monotonic")
if system.WINDOWS:  # freezegun patches the class of the default loop, which is not the base class.
    _CLOCK += ((system.events.ProactorEventLoop, "time"),)
_TIMER = (events, "TimerHandle"), *pair_names(TimerHandle, "__init__ cancel")
_HANDLE = (events, "Handle"), *pair_names(Handle, "__init__ cancel")
_SELECTOR = (selectors, "DefaultSelector"), (selectors.DefaultSelector, "select")

# Every override is guarded by the name of its standard method. These also need the listed names.
GUARDED_METHODS: dict[str, Names] = {
    "call_at": _TIMER,
    "call_later": ((STANDARD_LOOP, "call_at"), *_CLOCK, *_TIMER),
    "call_soon": ((STANDARD_LOOP, "_call_soon"), *_HANDLE),
    "call_soon_threadsafe": ((STANDARD_LOOP, "_call_soon"), *_HANDLE),
    "create_future": ((futures, "Future"),),
    "create_task": ((tasks, "Task"),),
    "time": _CLOCK[1:],
}

GUARDED_IN_C: dict[str, Names] = {
    "clock": _CLOCK,
    "handle": ((Handle, "_run"),),
    "pipe": pair_names(os, "read write"),
    "selector": () if system.WINDOWS else _SELECTOR,
    "socket": (
        (socket, "socket"),
        *pair_names(SOCKET, "__init__ accept close fileno getpeername getsockname getsockopt"),
        *pair_names(SOCKET, "recv recv_into recvfrom send sendto setsockopt shutdown"),
        *pair_names(SOCKET, "" if system.WINDOWS else "sendmsg"),
    ),
    "tls": pair_names(ssl.SSLObject, "read write"),
    "iteration": ((STANDARD_LOOP, "_run_once"),),
}
