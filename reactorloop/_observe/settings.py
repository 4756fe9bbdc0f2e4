"""Applies REACTORLOOP_SLOW and REACTORLOOP_INSPECT. A failure only logs a warning."""

import contextlib
import functools
import math
import os
import re

from .methods import ObservableLoop
from .stall_log import StallLog, logger

_BOOLEANS = dict.fromkeys(["1", "true", "yes", "on"], True)
_BOOLEANS |= dict.fromkeys(["", "0", "false", "no", "off"], False)


@functools.cache  # Each invalid value is logged once.
def _parse_threshold(text: str) -> float:
    value = text.strip().lower()
    with contextlib.suppress(ValueError):
        seconds = float(re.sub("ms$", "e-3", value).removesuffix("s"))
        if 0 <= seconds < math.inf:
            return seconds
    if value not in _BOOLEANS:
        logger.warning("Ignoring REACTORLOOP_SLOW=%r: expected a duration like 0.1 or 100ms", text)
    return 0.1 if _BOOLEANS.get(value) else 0.0


@functools.cache
def _parse_inspect_flag(text: str) -> bool:
    if (is_enabled := _BOOLEANS.get(text.strip().lower())) is None:
        logger.warning("Ignoring REACTORLOOP_INSPECT=%r: expected 1, 0, true or false", text)
    return bool(is_enabled)


def apply_environment(loop: ObservableLoop) -> None:
    if threshold_seconds := _parse_threshold(os.environ.get("REACTORLOOP_SLOW", "")):
        log, monitor = StallLog(), loop._get_stall_monitor()
        try:
            monitor.add_listener(log, threshold_seconds, log.log_finished, log.log_ongoing)
        except RuntimeError as error:
            logger.warning("Stalls are logged only when they end, without a stack: %s", error)
    if _parse_inspect_flag(os.environ.get("REACTORLOOP_INSPECT", "")):
        from .inspector.server import start_inspector

        loop._is_inspected = True
        start_inspector()
