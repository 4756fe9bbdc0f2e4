"""Check asyncio's calls on the loop against Loop's overrides. Runs as a script, without pytest."""

import ast
import asyncio
import contextlib
import inspect
import platform
import sys
import textwrap

import reactorloop
from reactorloop import _core
from reactorloop._cpython import patches, threads
from reactorloop._cpython.loop import StandardLoop

# The other classes that call a loop's private methods.
CALLER_CLASSES = [
    asyncio.base_events.Server,
    asyncio.base_events._SendfileFallbackProtocol,
    asyncio.base_subprocess.BaseSubprocessTransport,
    asyncio.Handle,
    asyncio.TimerHandle,
    asyncio.Runner,
]


def parse_source(code):
    return ast.parse(textwrap.dedent(inspect.getsource(code)))


def find_reachable_methods():
    """Return the standard loop's public methods, and the inherited helpers that those call."""
    names = [name for name in dir(patches.STANDARD_LOOP) if not name.startswith("_")]
    for name in names:
        for node in ast.walk(parse_source(getattr(patches.STANDARD_LOOP, name))):
            helper = getattr(patches.STANDARD_LOOP, getattr(node, "attr", ""), None)
            is_inherited = inspect.isfunction(helper) and helper is getattr(
                reactorloop.Loop, node.attr
            )
            if is_inherited and node.attr not in names:
                names.append(node.attr)
    return [getattr(patches.STANDARD_LOOP, name) for name in names]


def find_invalid_calls(code, loop_expressions, loop):
    """Yield an error message for each call in `code` that the method of `loop` would reject."""
    for node in ast.walk(parse_source(code)):
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            continue
        if ast.unparse(node.func.value) not in loop_expressions:
            continue
        method = getattr(loop, node.func.attr, None)
        if method is None:  # an optional callback, such as the task factory
            continue
        try:
            signature = inspect.signature(method)
        except ValueError:  # a C method with one positional argument
            continue
        keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
        has_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
        bind = signature.bind_partial if has_starred else signature.bind
        try:
            bind(*node.args, **keywords)
        except TypeError as error:
            yield f"{code.__qualname__}: {ast.unparse(node)}: {error}"


def collect_guards():
    guards = {name: _core.Guard(*names) for name, names in patches.GUARDED_IN_C.items()}
    for namespace in map(vars, (threads, *reactorloop.Loop.__mro__)):
        for name, value in namespace.items():
            if isinstance(value, _core.GuardedMethod):
                guards[name] = value.guard
            elif isinstance(value, _core.Guard):
                guards[name] = value
    return guards


def find_errors():
    errors = []
    with contextlib.closing(reactorloop.new_event_loop()) as loop:
        for method in find_reachable_methods():
            errors += find_invalid_calls(method, ("self", "loop"), loop)
        for caller in CALLER_CLASSES:
            errors += find_invalid_calls(caller, ("self._loop", "loop"), loop)
        optional = {"_signal_handlers"} if sys.platform == "win32" else set()
        for name in StandardLoop.__annotations__.keys() - optional:
            if not hasattr(loop, name):
                errors.append(f"the loop has no attribute {name}")
    for name, guard in collect_guards().items():
        if not guard.is_unpatched():
            errors.append(f"the guard of {name} fails without any patch")
    return errors


if __name__ == "__main__":
    errors = find_errors()
    print(f"Python {platform.python_version()}:", *errors or ["every call is valid"], sep="\n  ")
    sys.exit(bool(errors))
