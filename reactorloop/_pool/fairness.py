"""Prevents consecutive calls that complete without a worker from starving the loop."""

import threading

_MAX_CALLS_PER_YIELD = 16


class _CallBudget(threading.local):
    remaining_calls = _MAX_CALLS_PER_YIELD


_budget = _CallBudget()


def should_yield() -> bool:
    """Count a call that may complete without suspending, and return whether it must yield.

    The caller yields before it does its work, so that a cancellation at that point loses no data.
    """
    remaining_calls = _budget.remaining_calls
    _budget.remaining_calls = remaining_calls - 1 if remaining_calls else _MAX_CALLS_PER_YIELD
    return remaining_calls == 0
