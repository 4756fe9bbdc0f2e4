"""A row's samples, and the ratios between implementations."""

import dataclasses
import math
import statistics
import typing

from .implementations import DEFAULT, MANUALLY_TUNED, PEERS, TUNED, WRITE_BATCHING_PEERS
from .measurement import Sample

if typing.TYPE_CHECKING:
    from .rows import Row

# These baselines are resolved to an implementation separately for each row.
BEST_PEER = "the best peer"
BEST_MANUAL = "manual tuning"


@dataclasses.dataclass
class Result:
    """The samples of each implementation in round order, and the reason for each failure.

    A ratio is the baseline's value divided by the subject's, so above 1 the subject is better.
    Where `metric` is None, a method uses the row's primary metric.
    """

    row: Row
    samples: dict[str, list[Sample]]
    failures: dict[str, str]

    def get_values(self, name: str | None, metric: str | None = None) -> list[float]:
        metric = metric or self.row.metric
        return [sample[metric] for sample in self.samples.get(name, []) if metric in sample]

    def summarize_metric(self, name: str | None, metric: str | None = None) -> float | None:
        """Return the median over the rounds, or the maximum for "peak_memory"."""
        if not (values := self.get_values(name, metric)):
            return None
        return max(values) if metric == "peak_memory" else statistics.median(values)

    def resolve_baseline(self, baseline: str, subject: str = DEFAULT) -> str | None:
        """Return the implementation that `baseline` selects, or None if it has no samples.

        Among several candidates, the best is the one with the lowest median ratio. On a row that
        includes TUNED, the default configuration is not compared with loops that batch writes.
        """
        if baseline == BEST_MANUAL:
            candidates = list(MANUALLY_TUNED)
        elif baseline != BEST_PEER:
            return baseline if baseline in self.samples else None
        elif subject == DEFAULT and TUNED in self.row.implementations:
            candidates = [name for name in PEERS if name not in WRITE_BATCHING_PEERS]
        else:
            candidates = list(PEERS)
        ratios = {name: self.compute_median_ratio(name, subject) for name in candidates}
        return min((name for name in ratios if ratios[name]), key=ratios.get, default=None)

    def compute_ratios(
        self, baseline: str, subject: str = DEFAULT, metric: str | None = None
    ) -> list[float]:
        """Return the ratio within each round."""
        baseline_values = self.get_values(self.resolve_baseline(baseline, subject), metric)
        pairs = zip(baseline_values, self.get_values(subject, metric), strict=False)
        return [dividend / divisor if divisor > 0 else math.inf for dividend, divisor in pairs]

    def compute_median_ratio(
        self, baseline: str, subject: str = DEFAULT, metric: str | None = None
    ) -> float | None:
        ratios = self.compute_ratios(baseline, subject, metric)
        return statistics.median(ratios) if ratios else None

    def compute_spread(
        self, baseline: str, subject: str = DEFAULT, metric: str | None = None
    ) -> tuple[float, float] | None:
        """Return the first and third quartiles of the ratios, or None if there is one round."""
        ratios = self.compute_ratios(baseline, subject, metric)
        if len(ratios) < 2:
            return None
        lower_quartile, _, upper_quartile = statistics.quantiles(ratios, method="inclusive")
        return lower_quartile, upper_quartile
