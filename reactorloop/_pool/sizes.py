"""Defaults and limits for the number of workers in a pool."""

import operator
import os

MAX_WORKERS = 1024


def get_default_worker_count() -> int:
    """Return the default `max_workers` of the standard `ThreadPoolExecutor`."""
    return min(32, (os.process_cpu_count() or 1) + 4)


def get_configured_worker_count() -> int | None:
    """Return the value of UV_THREADPOOL_SIZE, or None if the variable is unset or empty."""
    text = os.environ.get("UV_THREADPOOL_SIZE", "").strip()
    if not text:
        return None
    if text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= MAX_WORKERS:
        return int(text)
    raise ValueError(f"UV_THREADPOOL_SIZE must be an integer from 1 to {MAX_WORKERS}, got {text!r}")


def validate_max_workers(max_workers: int) -> int:
    """Return `max_workers` as an `int`, or raise ValueError if it is out of range."""
    max_workers = operator.index(max_workers)
    if max_workers <= 0:
        raise ValueError("max_workers must be greater than 0")  # The standard library's message.
    if max_workers > MAX_WORKERS:
        raise ValueError(f"max_workers must be at most {MAX_WORKERS}, got {max_workers}")
    return max_workers
