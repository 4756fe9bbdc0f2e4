"""The sys.monitoring tool that names traced callbacks. See src/trace/steps.h."""

import contextlib
import sys
import threading
from collections.abc import Callable

from .. import _core
from .system import register_at_fork

_UNASSIGNED_TOOL_IDS = 4, 3  # The others are reserved for debuggers, coverage and profilers.
_ENTRY_EVENTS = sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME
_EXIT_EVENTS = sys.monitoring.events.PY_RETURN, sys.monitoring.events.PY_YIELD


class StepMonitor:
    """Occupies a tool ID while it has users. If no ID is free, steps keep their tasks' names."""

    def __init__(self, is_application_file: Callable[[str], bool]) -> None:
        self._callbacks = _core.create_step_callbacks(is_application_file, sys.monitoring.DISABLE)
        self._user_count = 0
        self._tool_id: int | None = None
        self._create_lock()
        register_at_fork(after_in_child=self._create_lock)

    def _create_lock(self) -> None:
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._user_count += 1
            for tool_id in _UNASSIGNED_TOOL_IDS:
                if self._tool_id is None:
                    with contextlib.suppress(ValueError):  # Another tool has this ID.
                        self._enable_events(tool_id)

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0 and self._tool_id is not None:
                sys.monitoring.free_tool_id(self._tool_id)
                self._tool_id = None

    def _enable_events(self, tool_id: int) -> None:
        sys.monitoring.use_tool_id(tool_id, "reactorloop")
        self._tool_id = tool_id
        on_entry, on_exit = self._callbacks
        for event in _ENTRY_EVENTS:
            sys.monitoring.register_callback(tool_id, event, on_entry)
        for event in _EXIT_EVENTS:
            sys.monitoring.register_callback(tool_id, event, on_exit)
        sys.monitoring.set_events(tool_id, sum(_ENTRY_EVENTS + _EXIT_EVENTS))
