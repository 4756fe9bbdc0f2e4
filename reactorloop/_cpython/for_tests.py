"""The private parts of Python that `reactorloop.testing` uses."""

# mypy: disable-error-code="attr-defined"

import _signal  # type: ignore[import-not-found]
import asyncio
import contextlib
import threading
import weakref
from asyncio import events, mixins
from collections.abc import Callable, Iterator
from typing import Any

# The C module behind `signal`, which a test's mocks of that module do not affect.
native_signal: Any = _signal


def get_thread_target(thread: threading.Thread | None) -> object:
    return getattr(thread, "_target", None)


def is_interrupt_handler(handler: object) -> bool:
    """Return whether `handler` is Python's or asyncio.Runner's, which only abort on Ctrl-C."""
    owner = getattr(getattr(handler, "func", None), "__self__", None)
    return handler is _signal.default_int_handler or isinstance(owner, asyncio.Runner)


def get_stream_reader(protocol: object) -> asyncio.StreamReader | None:
    return protocol._stream_reader if isinstance(protocol, asyncio.StreamReaderProtocol) else None


def get_read_waiter(reader: asyncio.StreamReader) -> asyncio.Future[None] | None:
    """Return the future on which a task waits for data from `reader`, or None."""
    waiter: asyncio.Future[None] | None = reader._waiter
    return waiter


def has_unretrieved_exception(future: asyncio.Future[Any]) -> bool:
    return getattr(future, "_log_traceback", False)


def call_before_runners_close(callback: Callable[[Any], None]) -> Callable[[], None]:
    """Call `callback(loop)` before a Runner cancels its tasks. Return the undo function."""
    original_close = asyncio.Runner.close

    def close(runner: asyncio.Runner) -> None:
        try:
            callback(runner._loop)
        finally:
            original_close(runner)

    asyncio.Runner.close = close  # type: ignore[method-assign, assignment]
    return lambda: setattr(asyncio.Runner, "close", original_close)


@contextlib.contextmanager
def unbind_primitives_on_exit() -> Iterator[None]:
    """Let each lock or queue that binds itself to a loop in the block use another loop later."""
    mixin: Any = mixins._LoopBoundMixin
    original_get_loop = mixin._get_loop
    primitives: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def get_loop(primitive: Any) -> Any:
        if primitive._loop is None:
            primitives[id(primitive)] = primitive
        return original_get_loop(primitive)

    mixin._get_loop = get_loop
    try:
        yield
    finally:
        mixin._get_loop = original_get_loop
        for primitive in primitives.copy().values():
            primitive._loop = None


class LoopSettings:
    """A snapshot of the process-wide settings that decide which class of loop asyncio creates."""

    def __init__(self) -> None:
        attributes = [
            (events, "_event_loop_policy"),
            (events, "new_event_loop"),
            (asyncio, "new_event_loop"),
        ]
        self._values = [
            (module, name, vars(module)[name])
            for module, name in attributes
            if name in vars(module)
        ]

    def restore(self, loop_class: type) -> None:
        """Restore the settings, and unset this thread's loop unless it is a `loop_class`."""
        for module, name, value in self._values:
            if vars(module)[name] is not value:
                setattr(module, name, value)
        thread_local = getattr(vars(events).get("_event_loop_policy", events), "_local", None)
        current_loop = getattr(thread_local, "_loop", None)
        if (
            thread_local is not None
            and current_loop is not None
            and not isinstance(current_loop, loop_class)
        ):
            thread_local._loop, thread_local._set_called = None, False
