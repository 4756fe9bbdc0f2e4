"""Calls a function as soon as a module has been imported, without importing the module."""

import sys
from collections.abc import Callable, Container, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Listener = Callable[[ModuleType], None]


class ImportHook:
    """A meta path finder that calls `listener` after executing any module in `module_names`."""

    def __init__(self, module_names: Container[str], listener: Listener) -> None:
        self._module_names = module_names
        self._listener = listener

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec that the later finders give, with its loader wrapped."""
        if name not in self._module_names:
            return None
        finders = list(sys.meta_path)
        if self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec, self._listener)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    """Wraps a spec's loader for one import. The module keeps the original loader."""

    def __init__(self, spec: ModuleSpec, listener: Listener) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._listener = listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._listener(module)
