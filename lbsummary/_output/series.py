"""Which series each call writes, and under which tags."""

from collections.abc import Callable
from dataclasses import dataclass

from .._moments import Moments
from .._notices import Notices

STATISTICS: dict[str, Callable[[Moments], float | None]] = {
    "mean": Moments.mean,
    "stdev": Moments.stdev,
    "min": Moments.minimum,
    "max": Moments.maximum,
    "2norm": Moments.norm,
    "2norm_squared": Moments.squared_norm,
    "nan_count": lambda moments: moments.nans,
    "inf_count": lambda moments: moments.infs,
    "zero_fraction": Moments.zero_fraction,
}
_STATS = ("mean", "stdev", "min", "max", "2norm", "nan_count", "inf_count", "zero_fraction", "histogram")


@dataclass
class Series:
    """All that one call writes for one tag."""

    tags: dict[str, str]  # What is shown, and its tag in the file.
    last_step: int | None = None


class Catalogue(dict[tuple[str, str], Series]):
    """By call and tag. A tag in the file belongs to whoever asks first: two kinds under one tag break TensorBoard."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._owners: dict[str, str] = {}

    def __missing__(self, key: tuple[str, str]) -> Series:
        call, tag = key
        wanted = {name: f"{tag}/{name}" for name in _STATS} if call == "stats" else {call: tag}
        series = self[key] = Series({name: self._claim(call, full_tag) for name, full_tag in wanted.items()})
        return series

    def _claim(self, call: str, wanted: str) -> str:
        tag = wanted
        while tag in self._owners:
            tag += "/" + call
        self._owners[tag] = call
        if tag != wanted:
            self._notices.warn(
                f"tag '{wanted}' is used by two calls ({self._owners[wanted]} and {call}); "
                f"the second is written as '{tag}'"
            )
        return tag
