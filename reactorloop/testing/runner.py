"""Combines exploration with deadlock detection and, on request, with virtual time."""

import asyncio
import functools
import math
import operator
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._assembly import Loop
from .._cpython.for_tests import unbind_primitives_on_exit
from .._cpython.loop import get_running_loop_or_none
from .._loop.loop import BaseLoop
from .._loop.running import run_with_loop_factory
from .._observe import registry
from .clock.deadlock import DeadlockDetector
from .clock.virtual_clock import VirtualClock
from .exploration.perturber import Perturber
from .exploration.schedule import DEFAULT_MAX_DELAY_SECONDS, Schedule
from .exploration.search import RunResult, Search

default_seed: int | None = None  # the value of --reactorloop-seed


@contextmanager
def visit_loops(visitor: Callable[[Any], None], loops: Iterable[Any]) -> Iterator[None]:
    """Call `visitor` with each of `loops`, and with every loop that is created in the block."""
    for loop in loops:
        visitor(loop)
    registry.on_open.append(visitor)
    try:
        yield
    finally:
        registry.on_open.remove(visitor)


@contextmanager
def perturb_loops(schedule: Schedule, max_delay: float, loops: Iterable[Any]) -> Iterator[None]:
    def attach_perturber(loop: BaseLoop) -> None:
        if loop._perturber is not None:  # A nested explore() call takes the loops that it creates.
            loop._perturber.detach()
        cleanup.callback(Perturber(loop, schedule, max_delay, DeadlockDetector().check).detach)

    # A global lock would otherwise fail in the next run, which has a new loop.
    with ExitStack() as cleanup, unbind_primitives_on_exit(), visit_loops(attach_perturber, loops):
        yield


def explore(
    main: Callable[[], Coroutine[Any, Any, object]],
    *,
    runs: int = 100,
    seed: int | None = None,
    max_delay: float = DEFAULT_MAX_DELAY_SECONDS,
    virtual_time: bool = False,
) -> None:
    """Run `main()` under many schedules, each on a new loop, and raise the first failure.

    The exception gets a note with its seed and the perturbations that it needs.

    Args:
        main: An async function without parameters.
        runs: The number of runs. The first is unperturbed, and at least one perturbed run follows.
        seed: The seed of the first perturbed run; later runs count up. None selects the value of
            `--reactorloop-seed`, or else a random seed.
        max_delay: The longest delay to inject, in seconds.
        virtual_time: Whether each loop gets a `VirtualClock`.

    Raises:
        Deadlock: In one of the runs, tasks wait and nothing can wake them.
        TypeError: `main` is not an async function.
        ValueError: `runs`, `seed` or `max_delay` is out of range.
        RuntimeError: A loop is running on this thread.
    """
    __tracebackhide__ = True
    if asyncio.iscoroutine(main):
        main.close()
        raise TypeError("explore() calls its function for each run: pass main, not main()")
    if operator.index(runs) < 1:
        raise ValueError(f"runs must be 1 or more, got {runs!r}")
    if seed is not None and operator.index(seed) < 0:
        raise ValueError(f"seed must be 0 or more, got {seed!r}")
    if not 0 < max_delay < math.inf:
        raise ValueError(f"max_delay must be a positive number of seconds, got {max_delay!r}")
    if get_running_loop_or_none() is not None:
        raise RuntimeError("explore() cannot be called from a running event loop")

    async def run_perturbed(schedule: Schedule, coroutine: Coroutine[Any, Any, object]) -> None:
        __tracebackhide__ = True
        with perturb_loops(schedule, max_delay, [get_running_loop_or_none()]):
            await coroutine

    def run_schedule(schedule: Schedule) -> RunResult:
        __tracebackhide__ = True
        if not asyncio.iscoroutine(coroutine := main()):
            raise TypeError(f"explore() takes an async function, but main() returned {coroutine!r}")
        loop_factory = functools.partial(Loop, clock=VirtualClock() if virtual_time else None)
        try:
            run_with_loop_factory(loop_factory, run_perturbed(schedule, coroutine), None)
        except Exception as error:
            return RunResult(error)
        return RunResult(None)

    prefix = f"explore({getattr(main, '__name__', 'main')}, runs=1"
    options = "" if max_delay == DEFAULT_MAX_DELAY_SECONDS else f", max_delay={max_delay!r}"
    options += ", virtual_time=True" if virtual_time else ""
    search = Search(run_schedule, lambda seed: f"{prefix}, seed={seed}{options})", max_delay, 1)
    result, report = search.find_failure(runs, default_seed if seed is None else seed)
    if result.error is not None and report is not None:
        result.error.add_note(report)
        raise result.error
