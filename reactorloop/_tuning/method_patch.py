"""Replaces methods of another library's classes, and restores the original methods."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


class MethodPatch:
    """Replacements for methods that `module` defines, keyed by class and method name.

    The patch may be applied more than once, and lasts until every application has been undone.
    """

    def __init__(self, module: ModuleType, replacements: dict[tuple[type, str], Any]) -> None:
        self._module = module
        self._replacements = replacements
        self._originals = {(cls, name): vars(cls)[name] for cls, name in replacements}
        self._applications: set[object] = set()

    def apply(self) -> Callable[[], None] | None:
        """Replace the methods, and return a function that undoes this application.

        Return None and change nothing if a tool had wrapped a method, since a replacement would
        bypass that tool's wrapper.
        """
        if not all(map(self._is_defined_in_module, self._originals.values())):
            return None
        application = object()
        self._applications.add(application)
        _swap_methods(self._originals, self._replacements)

        def undo_patch() -> None:
            self._applications.discard(application)
            if not self._applications:
                _swap_methods(self._replacements, self._originals)

        return undo_patch

    def _is_defined_in_module(self, method: Any) -> bool:
        function = method.__func__ if type(method) is classmethod else method
        return type(function) is FunctionType and function.__globals__ is vars(self._module)


def _swap_methods(
    old_methods: dict[tuple[type, str], Any], new_methods: dict[tuple[type, str], Any]
) -> None:
    """Replace each of `old_methods` from `new_methods`, except those that a tool has wrapped."""
    for (cls, name), method in old_methods.items():
        if vars(cls)[name] is method:
            setattr(cls, name, new_methods[cls, name])
