"""The platform's mixin of the loop, which handles signals and, on Windows, pipes."""

from .._cpython.system import WINDOWS

TYPE_CHECKING = False
if WINDOWS and not TYPE_CHECKING:
    from .._cpython.windows.loop import SystemMethods
else:
    from .signals import SignalMethods as SystemMethods

__all__ = ["SystemMethods"]
