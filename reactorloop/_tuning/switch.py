"""The switch: which tuning options are requested, and when they are applied.

A requested option is applied at once, and again whenever a loop is created or starts to run. All
options are reverted when a loop stops or closes and no other loop is running.
"""

import os
import threading
from collections.abc import Iterable
from types import ModuleType

from .._assembly import Loop
from .._cpython.loop import get_running_loop_or_none
from .._cpython.system import register_at_fork
from .._loop import tuning_state
from .._loop.tuning_state import ENVIRONMENT_VARIABLE
from .._observe import registry
from .import_hook import ImportHook
from .options import LibraryOption, Option
from .writes import enable_batching

OPTION_NAMES = ("gc", "gil", "writes", "anyio", "asgiref", "hashlib")
# The module that each library option patches.
_LIBRARY_MODULES = {
    "anyio": "anyio._backends._asyncio",
    "asgiref": "asgiref.sync",
    "hashlib": "hashlib",
}


class _Switch:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # guards the fields below; an option has its own lock
        self._options: dict[str, Option] = {}  # replaced on change, so it can be read unlocked
        self._library_options: dict[str, LibraryOption] = {}  # by module name
        self._is_applied = False
        self._import_hook = ImportHook(self._library_options, self._handle_import)

    def request(self, names: Iterable[str]) -> None:
        """Add the options `names` to those requested, and apply all of them."""
        with self._lock:
            if not self._options:
                self._register_listeners()
            requested = {*self._options, *names}
            self._options = {
                name: self._options.get(name) or self._create_option(name)
                for name in OPTION_NAMES
                if name in requested
            }
        loop = get_running_loop_or_none()
        self._apply(loop if isinstance(loop, Loop) else None)

    def export_to_environment(self) -> None:
        """Set REACTORLOOP_TUNE to the requested options, for the workers that are spawned."""
        with self._lock:
            os.environ[ENVIRONMENT_VARIABLE] = ",".join(self._options)

    def _register_listeners(self) -> None:
        tuning_state.run_start_listeners.append(self._apply)
        tuning_state.run_stop_listeners.append(self._revert_unless_running)
        # These two also cover a tool such as nest_asyncio2, which replaces run_forever.
        registry.on_open.append(self._apply)
        registry.on_close.append(self._revert_unless_running)
        register_at_fork(after_in_child=self._reset_locks)

    def _create_option(self, name: str) -> Option:
        if name not in _LIBRARY_MODULES:
            return Option(name, lambda: self._is_applied)
        option = LibraryOption(name, lambda: self._is_applied, _LIBRARY_MODULES[name])
        self._library_options[option.module_name] = option
        return option

    def _apply(self, loop: object) -> None:
        with self._lock:
            self._is_applied = True
            if self._library_options:
                self._import_hook.install()
        try:
            for option in self._options.values():
                option.apply()
        finally:
            self._publish_active_options()
        if isinstance(loop, Loop) and "writes" in tuning_state.active_options:
            enable_batching(loop)

    def _revert_unless_running(self, _loop: object) -> None:
        with self._lock:
            if any(loop.is_running() for loop in registry.get_open_loops()):
                return
            self._is_applied = False
            self._import_hook.uninstall()
        try:
            for option in self._options.values():
                option.revert()
        finally:
            self._publish_active_options()

    def _handle_import(self, module: ModuleType) -> None:
        try:
            self._library_options[module.__name__].handle_import(module)
        finally:
            self._publish_active_options()

    def _publish_active_options(self) -> None:
        with self._lock:
            names = [name for name, option in self._options.items() if option.is_active]
            tuning_state.active_options[:] = names

    def _reset_locks(self) -> None:
        self._lock = threading.RLock()
        for option in self._options.values():
            option.reset_lock()


_switch = _Switch()


def _expand_names(names: Iterable[object], source: str) -> set[str]:
    """Validate `names`, which came from `source`, and replace "all" with every option."""
    expanded: set[str] = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{source}: each tuning option must be a str, got {name!r}")
        if name != "all" and name not in OPTION_NAMES:
            choices = ", ".join(OPTION_NAMES)
            raise ValueError(f"{source}: unknown tuning option {name!r}; expected all or {choices}")
        expanded.update(OPTION_NAMES if name == "all" else [name])
    return expanded


def _read_environment() -> set[str]:
    names = [name.strip() for name in os.environ.get(ENVIRONMENT_VARIABLE, "").split(",")]
    return _expand_names(filter(None, names), ENVIRONMENT_VARIABLE)


def enable_from_environment() -> None:
    """Request the options in REACTORLOOP_TUNE. Raises ValueError if an option is unknown."""
    if names := _read_environment():
        _switch.request(names)


def enable_tuning(*options: str) -> tuple[str, ...]:
    """Turn tuning options on, in this process and in the workers that it forks or spawns.

    The options are added to those of earlier calls and of REACTORLOOP_TUNE, and that variable is
    set to the total. They apply at once, are reverted when the last running loop stops, and apply
    again when a loop next runs.

    Args:
        options: Any of "gc", "gil", "writes", "anyio", "asgiref" and "hashlib". "all", or no
            argument, selects every option.

    Returns:
        Those of `options` that took effect. An option whose library is not imported yet is
        included, because it takes effect on import.

    Raises:
        TypeError: An option is not a str.
        ValueError: An argument or REACTORLOOP_TUNE names an unknown option. Nothing is changed.
    """
    names = _expand_names(options or ["all"], "enable_tuning()")
    _switch.request(names | _read_environment())
    _switch.export_to_environment()
    loop = get_running_loop_or_none()
    if isinstance(loop, Loop) and not loop._batches_writes:
        names.discard("writes")
    return tuple(name for name in tuning_state.active_options if name in names)
