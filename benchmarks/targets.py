"""The kinds of performance target. Each `is_met` returns None if a sample is missing."""

import dataclasses
import statistics

from .implementations import DEFAULT, REFERENCES, TUNED
from .results import BEST_PEER, Result

MAX_MEMORY_FACTOR = 1.25
MEMORY_MARGIN_BYTES = 64 << 20


def describe_comparison(baseline: str, subject: str) -> str:
    description = "the default" if baseline == DEFAULT else REFERENCES.get(baseline, baseline)
    return description if subject == DEFAULT else f"{description}, {subject}"


@dataclasses.dataclass(frozen=True)
class MinRatio:
    """The median ratio of `subject` to `baseline` is at least `factor`."""

    factor: float
    baseline: str = "uvloop"
    subject: str = DEFAULT
    metric: str | None = None

    def __str__(self) -> str:
        prefix = f"{self.metric} " if self.metric else ""
        return f"{prefix}{self.factor:g}x {describe_comparison(self.baseline, self.subject)}"

    def is_met(self, result: Result) -> bool | None:
        ratio = result.compute_median_ratio(self.baseline, self.subject, self.metric)
        return None if ratio is None else ratio >= self.factor


@dataclasses.dataclass(frozen=True)
class MinMeanRatio(MinRatio):
    """The geometric mean of the median ratios of a group's rows is at least `factor`."""

    def is_met(self, results: list[Result]) -> bool | None:
        mean = compute_mean_ratio(results, self.baseline, self.subject)
        return None if mean is None else mean >= self.factor


@dataclasses.dataclass(frozen=True)
class WithinSpread:
    """The median ratio is below 1 by no more than the interquartile range of the ratios."""

    baseline: str = BEST_PEER
    subject: str = DEFAULT

    def __str__(self) -> str:
        return f"within the spread of {describe_comparison(self.baseline, self.subject)}"

    def is_met(self, result: Result) -> bool | None:
        if (spread := result.compute_spread(self.baseline, self.subject)) is None:
            return None
        lower_quartile, upper_quartile = spread
        deficit = 1 - result.compute_median_ratio(self.baseline, self.subject)
        return deficit <= upper_quartile - lower_quartile


@dataclasses.dataclass(frozen=True)
class MaxValue:
    """The default configuration's `metric` is at most `limit` in every round."""

    metric: str
    limit: float
    description: str

    def __str__(self) -> str:
        return self.description

    def is_met(self, result: Result) -> bool | None:
        values = result.get_values(DEFAULT, self.metric)
        return max(values) <= self.limit if values else None


class MemoryBound:
    """Tuning increases peak memory by no more than a fixed factor and margin."""

    def __str__(self) -> str:
        margin = f"{MEMORY_MARGIN_BYTES >> 20} MiB"
        return f"tuned peak memory within {MAX_MEMORY_FACTOR}x the default plus {margin}"

    def is_met(self, result: Result) -> bool | None:
        default_bytes = result.summarize_metric(DEFAULT, "peak_memory")
        tuned_bytes = result.summarize_metric(TUNED, "peak_memory")
        if default_bytes is None or tuned_bytes is None:
            return None
        return tuned_bytes <= MAX_MEMORY_FACTOR * default_bytes + MEMORY_MARGIN_BYTES


type Target = MinRatio | WithinSpread | MaxValue | MemoryBound


def compute_mean_ratio(results: list[Result], baseline: str, subject: str) -> float | None:
    """Return the geometric mean of the rows' median ratios, or None if any row has no ratio."""
    ratios = [result.compute_median_ratio(baseline, subject) for result in results]
    return statistics.geometric_mean(ratios) if ratios and all(ratios) else None
