"""The state of tuning that lower layers can use without importing `_tuning`."""

__lazy_modules__ = ["typing"]

from collections.abc import Callable
from typing import Any

ENVIRONMENT_VARIABLE = "REACTORLOOP_TUNE"

# The names of the options that are applied now. The list is updated in place.
active_options: list[str] = []

# Each listener is called with the loop, on the loop's thread. The lists are empty until tuning is
# enabled.
run_start_listeners: list[Callable[[Any], None]] = []
run_stop_listeners: list[Callable[[Any], None]] = []
