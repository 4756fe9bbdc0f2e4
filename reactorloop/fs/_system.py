"""Selects the platform's implementation of the file calls that differ between systems."""

from typing import TYPE_CHECKING

from .._cpython.system import WINDOWS

if WINDOWS and not TYPE_CHECKING:
    from .._cpython.windows import files as system
else:
    from . import _posix as system

__all__ = ["WINDOWS", "system"]
