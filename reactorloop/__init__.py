"""A drop-in asyncio event loop in C, with a native pool for hashing and files.

Importing the package patches nothing. `__version__` is the installed release, as a string.
`EventLoopPolicy` is the standard policy, except that it creates a `Loop`; it exists wherever Python
still has event loop policies.
"""

__lazy_modules__ = ["typing"]

import importlib
from typing import Any

try:
    from . import _assembly
    from ._assembly import Loop, get_running_loop, install, new_event_loop, run
except ImportError:
    import importlib.util

    if importlib.util.find_spec("._core", __name__) is not None:
        raise
    raise ImportError(
        f"{__path__[0]} is reactorloop's source, and its C extension has not been built there for "
        "this Python. To use the copy that pip installed, start Python in another directory, or "
        "with -P. To use this one, run `pip install -e .` in the checkout.",
        name=__name__,
    ) from None

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import fs, hashing, integrations, testing, timers
    from ._observe.pending import Pending
    from ._observe.stalls import SlowCallback
    from ._observe.statistics import Statistics
    from ._observe.trace import Trace, trace
    from ._pool.executor import Executor, ExecutorStatistics
    from ._pool.pool import ExecutorFull
    from ._tuning.switch import enable_tuning

    EventLoopPolicy: Any
    __version__: str

__all__ = [
    "Executor",
    "ExecutorFull",
    "ExecutorStatistics",
    "Loop",
    "Pending",
    "SlowCallback",
    "Statistics",
    "Trace",
    "enable_tuning",
    "fs",
    "get_running_loop",
    "hashing",
    "install",
    "integrations",
    "new_event_loop",
    "run",
    "testing",
    "timers",
    "trace",
]

# Each name is imported on first use, from the module that defines it or that it names.
_MODULES_BY_NAME = {
    "Executor": "_pool.executor",
    "ExecutorFull": "_pool.pool",
    "ExecutorStatistics": "_pool.executor",
    "Pending": "_observe.pending",
    "SlowCallback": "_observe.stalls",
    "Statistics": "_observe.statistics",
    "Trace": "_observe.trace",
    "enable_tuning": "_tuning.switch",
    "fs": "fs",
    "hashing": "hashing",
    "integrations": "integrations",
    "testing": "testing",
    "timers": "timers",
    "trace": "_observe.trace",
}


def __getattr__(name: str) -> Any:
    if name == "EventLoopPolicy":
        if (policy := _assembly.get_policy_class()) is not None:
            return policy
        raise AttributeError("this Python has no event loop policies; use reactorloop.install()")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in _MODULES_BY_NAME:
        module_name = _MODULES_BY_NAME[name]
        module = importlib.import_module(f".{module_name}", __name__)
        globals()[name] = value = module if name == module_name else getattr(module, name)
        return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
