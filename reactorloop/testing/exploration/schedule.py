"""A schedule is the set of perturbations for one run. This module chooses them from a seed.

The method follows probabilistic concurrency testing: a few large delays, placed anywhere in the
run. A point is chosen by call site first and by occurrence second, so that a call in a long loop is
no more likely to be delayed than a call that happens once.
"""

import enum
from collections.abc import Iterable, Mapping
from random import Random
from threading import RLock
from typing import NamedTuple

from .call_sites import CallSite

DEFAULT_MAX_DELAY_SECONDS = 0.05
EXTREME_AMOUNT = 1.0  # a split with this amount delivers single bytes, and a tie is reversed
_MAX_DELAY_COUNT, _POINTS_PER_EXTRA_DELAY = 5, 12
_SHORT_DELAY_PROBABILITY = 0.2


class Kind(enum.StrEnum):
    JOB_START = "job {} started"
    JOB_END = "job {} finished"
    THREAD_CALL = "a thread scheduled {}"
    TIMER = "the loop woke for {}"
    IO_EVENT = "the {} event arrived"
    SOCKET_CALL = "{} began"
    TIE = "the timer of {} ran before an earlier timer with the same delay"
    SPLIT = "the data for {} arrived in pieces"


class Point(NamedTuple):
    """An event that can be perturbed. It may occur many times in a run."""

    kind: Kind
    subject: str
    call_site: CallSite

    @property
    def is_delay(self) -> bool:
        return self.kind not in (Kind.TIE, Kind.SPLIT)


class Perturbation(NamedTuple):
    point: Point
    occurrence: int  # counted from 1
    amount: float  # a delay's seconds, the fraction in a split's first piece, or a tie's seed

    def __str__(self) -> str:
        text = self.point.kind.format(self.point.subject)
        text += f" {self.amount * 1e3:.1f} ms late" if self.point.is_delay else ""
        text += f" (occurrence {self.occurrence})" if self.occurrence > 1 else ""
        locations = [f"{filename}:{line}" for filename, line in self.point.call_site[:2]]
        return f"{text}, at {', from '.join(locations)}" if locations else text


class Schedule:
    """Applies the given perturbations, and counts the occurrences of every point. Thread-safe."""

    def __init__(self, perturbations: Iterable[Perturbation] = (), seed: int | None = None) -> None:
        self.perturbations, self.seed = list(perturbations), seed
        self.applied: list[Perturbation] = []
        self.counts: dict[Point, int] = {}
        self._planned = {(item.point, item.occurrence): item for item in self.perturbations}
        self._lock = RLock()

    def visit_point(self, point: Point) -> float:
        """Count an occurrence of `point`. Return the amount of its perturbation, or 0."""
        with self._lock:
            self.counts[point] = occurrence = self.counts.get(point, 0) + 1
        if (perturbation := self._planned.get((point, occurrence))) is None:
            return 0
        self.applied.append(perturbation)
        return perturbation.amount


def _create_generator(seed: int, point: Point) -> Random:
    """Return a generator that is independent of the other points and of the checkout's path."""
    site = [(path.replace("\\", "/").rpartition("/")[2], line) for path, line in point.call_site]
    return Random(ascii((seed, point.kind.name, point.subject, site)))


def choose_schedule(counts: Mapping[Point, int], seed: int, max_delay: float) -> Schedule:
    """Return the schedule for `seed`, given the `counts` of an unperturbed run."""
    generators = {point: _create_generator(seed, point) for point in list(counts)}
    ranked_points = sorted(generators, key=lambda point: generators[point].random())
    delay_points = [point for point in ranked_points if point.is_delay]
    other_points = [point for point in ranked_points if not point.is_delay]
    size_generator, perturbations = Random(seed), []
    delay_count = size_generator.randint(1, 3) + len(delay_points) // _POINTS_PER_EXTRA_DELAY
    other_count = size_generator.randint(0, 2) + len(other_points) // _POINTS_PER_EXTRA_DELAY
    for point in delay_points[: min(delay_count, _MAX_DELAY_COUNT)] + other_points[:other_count]:
        generator = generators[point]
        if not point.is_delay:
            amount = generator.choice((EXTREME_AMOUNT, generator.uniform(0.01, 0.99)))
        elif generator.random() < _SHORT_DELAY_PROBABILITY:
            amount = max_delay * 2 ** generator.uniform(-5, -0.5)
        else:
            amount = max_delay * generator.uniform(0.8, 1)
        occurrence = min(range(1, counts[point] + 1), key=lambda _: generator.random())
        perturbations.append(Perturbation(point, occurrence, amount))
    return Schedule(perturbations, seed)
