"""The `writes` option: batches writes on each loop that was created without `batch_writes`."""

import os
from collections.abc import Callable

from .._assembly import Loop
from .._loop.loop import _register_flush_before_fork

_ENVIRONMENT_VARIABLE = "REACTORLOOP_BATCH_WRITES"


def enable() -> Callable[[], None] | None:
    """Return an undo function, or None if REACTORLOOP_BATCH_WRITES turns batching off.

    Batching is a property of each loop, so there is no process-wide change to undo.
    """
    if os.environ.get(_ENVIRONMENT_VARIABLE) == "0":
        return None
    _register_flush_before_fork()
    return lambda: None


def enable_batching(loop: Loop) -> None:
    """Batch `loop`'s writes from its next iteration, unless it was given `batch_writes`."""
    if loop._batch_writes_argument is None:
        loop._batches_writes = True
