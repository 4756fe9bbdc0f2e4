"""The public loop class, and the functions that run a program on it."""

from __future__ import annotations

__lazy_modules__ = ["reactorloop._cpython.installing", "typing"]

import asyncio
import functools
import importlib
import os
from collections.abc import Coroutine
from typing import Any

from ._cpython.installing import create_policy_class
from ._cpython.installing import install as install_policy
from ._loop import tuning_state
from ._loop.running import run_with_loop_factory
from ._observe.methods import ObservableLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._loop.loop import Clock


@functools.cache
def _enable_tuning_from_environment() -> None:
    """Read REACTORLOOP_TUNE once. An error is not cached, so each new loop raises it again."""
    if os.environ.get(tuning_state.ENVIRONMENT_VARIABLE):
        # _tuning is a higher layer, and an untuned process does not import it.
        importlib.import_module("._tuning.switch", __package__).enable_from_environment()


class Loop(ObservableLoop):
    """An `asyncio.SelectorEventLoop` that is implemented in C. It can be subclassed and patched.

    It has all of asyncio's methods, with the same behaviour, and adds those below. On Windows it
    also has the Proactor loop's `create_pipe_connection` and `start_serving_pipe`.

    Args:
        clock: As for `new_event_loop`.
        batch_writes: As for `new_event_loop`.

    Raises:
        TypeError: As for `new_event_loop`.
        ValueError: As for `new_event_loop`.
    """

    __module__ = "reactorloop"

    def __init__(self, *, clock: Clock | None = None, batch_writes: bool | None = None) -> None:
        _enable_tuning_from_environment()
        self._batch_writes_argument = batch_writes
        super().__init__(clock=clock, batch_writes=batch_writes)

    def _run_forever_setup(self) -> None:
        # The loop counts as running first, so that another thread's loop cannot revert tuning.
        super()._run_forever_setup()
        try:
            for listener in tuning_state.run_start_listeners:
                listener(self)
        except BaseException:
            self._run_forever_cleanup()
            raise

    def _run_forever_cleanup(self) -> None:
        super()._run_forever_cleanup()
        for listener in tuning_state.run_stop_listeners:
            listener(self)


def new_event_loop(*, clock: Clock | None = None, batch_writes: bool | None = None) -> Loop:
    """Return a new loop. This function can be passed as asyncio's `loop_factory`.

    Args:
        clock: A `testing.VirtualClock`. None selects real time.
        batch_writes: Whether each connection's writes are sent together at the end of the
            iteration. None defers to REACTORLOOP_BATCH_WRITES, and then to the `writes` option.

    Raises:
        TypeError: `clock` is not a `VirtualClock`.
        ValueError: `clock` belongs to another open loop, or REACTORLOOP_BACKEND,
            REACTORLOOP_BATCH_WRITES or REACTORLOOP_TUNE has an invalid value.
    """
    return Loop(clock=clock, batch_writes=batch_writes)


def get_running_loop() -> Loop:
    """Return the current thread's running loop, typed as a `Loop`.

    Raises:
        RuntimeError: No loop is running, or the running loop is not a `Loop`.
    """
    loop = asyncio.get_running_loop()
    if not isinstance(loop, Loop):
        raise RuntimeError(f"the running loop must be a reactorloop.Loop, got {loop!r}")
    return loop


def run[T](
    main: Coroutine[Any, Any, T], *, debug: bool | None = None, batch_writes: bool | None = None
) -> T:
    """Run a coroutine on a new loop and return its result, as `asyncio.run` does.

    Ctrl-C cancels `main`. Tasks that remain when `main` ends are cancelled, and the loop is closed.

    Args:
        main: The coroutine to run.
        debug: Whether the loop is in debug mode. None keeps asyncio's default.
        batch_writes: As for `new_event_loop`.

    Raises:
        RuntimeError: A loop is already running on this thread.
        ValueError: As for `new_event_loop`.
    """
    return run_with_loop_factory(
        functools.partial(new_event_loop, batch_writes=batch_writes), main, debug
    )


@functools.cache
def get_policy_class() -> type | None:
    """Return `EventLoopPolicy`, or None if this Python has no event loop policies."""
    return create_policy_class(new_event_loop)


def install() -> None:
    """Make `asyncio.run` and `asyncio.new_event_loop` create a `Loop` from now on.

    This sets `EventLoopPolicy`, without a deprecation warning. On a Python that has no policies, it
    replaces `asyncio.new_event_loop`.
    """
    install_policy(new_event_loop, get_policy_class())
