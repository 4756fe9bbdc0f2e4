"""Detects that a tool, such as `unittest.mock` or pyfakefs, has replaced a file function.

A `_core.Guard` cannot detect this: pyfakefs replaces the `os` global of each importing module.
"""

import builtins
import io
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

_PATH_MODULES = ("genericpath", "ntpath", "posixpath")


def is_replaced(function: object) -> bool:
    """Return whether `function`, an attribute of `os` or `os.path`, is not the standard value."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__") not in _PATH_MODULES
    return type(function) is not BuiltinFunctionType


def get_replaced_open() -> Callable[..., Any] | None:
    """Return the replacement of `builtins.open` or `io.open`, or None if both are standard."""
    if type(builtins.open) is not BuiltinFunctionType:
        return builtins.open
    return None if type(io.open) is BuiltinFunctionType else io.open
