"""Applies and undoes one tuning option.

Each option has its own lock, and imports its modules before it acquires that lock. A thread that
patches a library on import owns the library's import lock, so the opposite order could deadlock.
"""

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType

Undo = Callable[[], None]


class Option:
    """An option whose module has `enable()`, which returns an undo function or None."""

    def __init__(self, name: str, should_apply: Callable[[], bool]) -> None:
        self.name = name
        self._should_apply = should_apply
        self._undo_function: Undo | None = None
        self.reset_lock()

    @property
    def is_active(self) -> bool:
        return self._undo_function is not None

    def reset_lock(self) -> None:
        """Create the lock. In a forked child, the previous lock's owner may not exist."""
        self._lock = threading.RLock()

    def apply(self) -> None:
        if self._undo_function is None:
            implementation = self._implementation
            with self._lock:
                if self._undo_function is None and self._should_apply():
                    self._undo_function = implementation.enable()

    def revert(self) -> None:
        with self._lock:
            if not self._should_apply():  # another thread may have started a loop meanwhile
                self._call_undo_function()

    def _call_undo_function(self) -> None:
        undo_function, self._undo_function = self._undo_function, None
        if undo_function is not None:
            undo_function()

    @functools.cached_property
    def _implementation(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.name}")


class LibraryOption(Option):
    """An option whose module has `patch(library_module)`, with the same result as `enable()`."""

    def __init__(self, name: str, should_apply: Callable[[], bool], module_name: str) -> None:
        super().__init__(name, should_apply)
        self.module_name = module_name
        self._is_supported = True

    @property
    def is_active(self) -> bool:
        """Whether the library is patched, or will be when it is imported."""
        return self._is_supported and self._should_apply()

    def apply(self) -> None:
        if self._undo_function is None and sys.modules.get(self.module_name) is not None:
            # import_module waits for any other thread that is still executing the module.
            self._patch_module(importlib.import_module(self.module_name))

    def handle_import(self, module: ModuleType) -> None:
        """Patch `module`, which has just been executed. A reload replaces the earlier patch."""
        with self._lock:
            self._call_undo_function()
        self._patch_module(module)

    def _patch_module(self, module: ModuleType) -> None:
        if not self.is_active:
            return
        implementation = self._implementation
        with self._lock:
            if self._undo_function is not None or not self.is_active:
                return
            self._undo_function = implementation.patch(module)
            if self._undo_function is not None:
                return
            self._is_supported = False
        message = (
            f"reactorloop's tuning option {self.name!r} does not support the installed release or "
            f"configuration of {self.module_name}, and changes nothing"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
