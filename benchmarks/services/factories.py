"""The loop and application factories that a server calls. SETTINGS_VARIABLE configures both."""

import asyncio
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ..implementations import MANUALLY_TUNED, get_loop_factory
from ..measurement import raise_mmap_threshold
from .meter import add_meter

SETTINGS_VARIABLE = "BENCHMARK_SERVICE"


def load_settings() -> dict:
    return json.loads(os.environ[SETTINGS_VARIABLE])


def create_loop() -> asyncio.AbstractEventLoop:
    return get_loop_factory(load_settings()["implementation"])()


def create_app() -> Callable:
    settings = load_settings()
    module_name, _, function_name = settings["application"].partition(".")
    module = importlib.import_module(f"{__package__}.{module_name}")
    app = getattr(module, function_name)(**settings["arguments"])
    raise_mmap_threshold()
    if settings["implementation"] in MANUALLY_TUNED:
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        sys.setswitchinterval(0.0001)
    Path(settings["ready_directory"], str(os.getpid())).touch()
    return add_meter(app)
