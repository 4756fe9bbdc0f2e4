"""The plugin's settings for one test, from the command line and from markers."""

import dataclasses
import math

import pytest


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields are the marker's keywords. None selects the default."""

    max_block: float | None = None
    no_pending: bool = False
    no_errors: bool = False
    explore: int = 0
    max_delay: float | None = None
    workers: int = 4
    idle_timeout: float | None = None
    patch_time: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.explore, int) or self.explore is True or self.explore < 0:
            raise ValueError(f"explore takes a number of runs, got {self.explore!r}")
        for name in "max_block", "max_delay", "idle_timeout":
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} takes a positive number of seconds, got {value!r}")

    @property
    def has_checks(self) -> bool:
        return self.max_block is not None or self.checks_after_teardown

    @property
    def checks_after_teardown(self) -> bool:
        return self.no_pending or self.no_errors

    def apply_markers(self, item: pytest.Item) -> Settings:
        """Return the settings for `item`. Raise ValueError if one of its markers is invalid."""
        settings = self
        for marker in reversed(list(item.iter_markers("reactorloop"))):
            if unknown := [*marker.args, *(marker.kwargs.keys() - KEYWORDS)]:
                raise ValueError(f"expected only the keywords {', '.join(KEYWORDS)}; got {unknown}")
            settings = dataclasses.replace(settings, **marker.kwargs)
        return settings


KEYWORDS = [field.name for field in dataclasses.fields(Settings)]
