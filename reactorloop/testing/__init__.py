"""Virtual time and race detection, for tests that would otherwise be slow or flaky."""

# This package binds the standard functions that it calls at import time, or calls them from C, so
# that a test's mocks do not affect it.

from .clock.deadlock import Deadlock
from .clock.virtual_clock import VirtualClock
from .runner import explore

__all__ = ["Deadlock", "VirtualClock", "explore"]
