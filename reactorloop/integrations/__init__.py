"""Optional integrations with other libraries. Each submodule is imported on first access."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import anyio, asgi, opentelemetry, prometheus

__all__ = ["anyio", "asgi", "opentelemetry", "prometheus"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
