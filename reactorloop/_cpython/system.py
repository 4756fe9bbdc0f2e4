"""Platform detection for the whole package. Windows-specific code is in `windows/`."""

__lazy_modules__ = ["typing"]

import asyncio
import os
import sys
from collections.abc import Callable
from typing import Any

WINDOWS = sys.platform == "win32"

# The asyncio module that defines this platform's event loops.
events: Any = vars(asyncio)["windows_events" if WINDOWS else "unix_events"]


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork` with `hooks`, except on Windows, which has no fork."""
    if not WINDOWS:
        os.register_at_fork(**hooks)


def get_temporary_directory() -> str:
    """Return the absolute path of the temporary directory.

    `tempfile.gettempdir` is unsuitable: it caches its result before the program can configure the
    directory, and it fails on a read-only file system.
    """
    return os.path.abspath(os.environ.get("TEMP" if WINDOWS else "TMPDIR") or "/tmp")
