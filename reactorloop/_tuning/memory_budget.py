"""Limits the resident memory that the `gc` option may add to the process's peak."""

MIB = 1 << 20

# The budget is BASE_BUDGET_BYTES plus BUDGET_FRACTION of the peak. That is half of the documented
# bound, which leaves the other half for what is allocated between two polls.
BASE_BUDGET_BYTES = 32 * MIB
BUDGET_FRACTION = 0.125
MIN_HEADROOM_BYTES = MIB


class MemoryBudget:
    """Charges to the budget every rise of peak memory that happens while collection is deferred.

    A limit that was only relative to current memory would drift upward: an allocator can keep
    freed pages, and each deferral would refill those pages and then add more.
    """

    def __init__(self) -> None:
        self._peak_bytes = 0
        self._charged_bytes = 0
        self.limit_bytes = 0

    def begin_deferral(self, resident_bytes: int | None) -> bool:
        """Set the limit for a new deferral. Return False if the headroom is too small."""
        if resident_bytes is None:
            return False
        self._peak_bytes = max(self._peak_bytes, resident_bytes)
        budget_bytes = BASE_BUDGET_BYTES + int(BUDGET_FRACTION * self._peak_bytes)
        # Growth may be live data. A deferral gets half of the balance, so that another can follow.
        peak_limit_bytes = self._peak_bytes + (budget_bytes - self._charged_bytes) // 2
        self.limit_bytes = min(peak_limit_bytes, resident_bytes + budget_bytes)
        return self.limit_bytes - resident_bytes >= MIN_HEADROOM_BYTES

    def record_usage(self, resident_bytes: int | None) -> bool:
        """Record a sample taken during a deferral. Return False if the deferral must end."""
        if resident_bytes is None:
            return False
        if resident_bytes > self._peak_bytes:
            self._charged_bytes += resident_bytes - self._peak_bytes
            self._peak_bytes = resident_bytes
        return resident_bytes <= self.limit_bytes

    def refill(self) -> None:
        """Halve the charge, after a full collection that followed a deferral within its limit.

        Without a refill, the slow growth of live data would use up the budget permanently.
        """
        self._charged_bytes //= 2
