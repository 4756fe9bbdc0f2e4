"""Run anyio's thread calls on reactorloop's pool for the rest of the process's life."""

import importlib
import warnings

from .._tuning.anyio import SUPPORTED_RELEASE, get_installed_version, patch

__all__ = ["install"]


def install() -> bool:
    """Run `anyio.to_thread.run_sync` on reactorloop's pool from now on, on every asyncio loop.

    Returns:
        True, or False after a `RuntimeWarning` if the release of anyio is not supported or a tool
        has replaced its thread calls. Nothing is changed in that case.

    Raises:
        ImportError: anyio is not installed.
    """
    if patch(importlib.import_module("anyio._backends._asyncio")) is not None:
        return True
    message = (
        f"reactorloop supports only an unmodified anyio {SUPPORTED_RELEASE}, "
        f"so anyio {get_installed_version()} keeps its own threads"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False
