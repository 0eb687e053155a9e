"""What is kept of a run's events: a short series for each tag, and the analysis of its layers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ..._overview import Analysis, Finding, Tensor, tensor_of
from ..._overview.levels import COUNTS, HISTOGRAM, level_of_statistics
from ..._overview.tags import group_of, split_statistic
from .series import Series
from .values import Kind, kind_of, number_in, root_mean_square


class _Tag:
    """What is done with one tag's points."""

    __slots__ = ("bad_step", "is_count", "kind", "series", "source", "statistic", "tensor")

    def __init__(self, tag: str, kind: Kind, series: Series | None) -> None:
        self.kind, self.series = kind, series
        self.source, self.statistic = split_statistic(tag)
        if kind is Kind.HISTOGRAM:  # Other writers put a histogram under the tensor's own tag.
            self.source, self.statistic = self.source if self.statistic == HISTOGRAM else tag, HISTOGRAM
        self.tensor = tensor_of(self.source) if self.statistic else None
        self.is_count = self.statistic in COUNTS
        self.bad_step: int | None = None  # The first with NaN or Inf, if no analysis takes the tag.


class Contents:
    """Its memory grows with the number of tags, and not with that of steps."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self.step: int | None = None
        self.greatest_step = -math.inf
        self.wall_time = 0.0
        self._is_wanted = is_wanted
        self._tags: dict[str, _Tag] = {}
        self._analysis = Analysis()
        self._statistics: dict[Tensor, dict[str, float]] = {}  # Of the step that is being read.
        self._bases: dict[Tensor, str] = {}  # The statistic behind each tensor's level.

    def add(self, step: int, wall_time: float, values: Iterable[Any]) -> None:
        if step != self.step:
            self.finish_step()
            self.step, self.greatest_step = step, max(step, self.greatest_step)
        self.wall_time = wall_time
        tags, tensor, statistics = self._tags, None, {}
        for value in values:
            tag = tags.get(value.tag) or self._new_tag(value)
            # Most values are told by the first test, which is the quickest that the protos offer.
            if not (number := value.simple_value) and (number := number_in(value, tag.kind)) is None:
                continue
            if tag.series is not None:
                tag.series.add(step, number)
            if tag.tensor is not None:
                if tag.tensor != tensor:
                    tensor, statistics = tag.tensor, self._statistics.setdefault(tag.tensor, {})
                statistics[tag.statistic] = root_mean_square(value) if tag.kind is Kind.HISTOGRAM else number
            elif tag.bad_step is None or step <= tag.bad_step:
                tag.bad_step = step if (number if tag.is_count else not math.isfinite(number)) else None

    def finish_step(self) -> None:
        frames: dict[tuple[str, str], dict[str, float | None]] = {}
        for tensor, statistics in self._statistics.items():
            level, basis = level_of_statistics(statistics, tensor.family)
            if basis and self._bases.setdefault(tensor, basis) != basis:  # A resumed run may log other statistics.
                self._bases[tensor] = basis
                self._analysis.forget_sizes(tensor)
            frames.setdefault(tensor[:2], {})[tensor.name] = level
        self._statistics = {}
        for (prefix, family), levels in frames.items():
            self._analysis.add(prefix, family, self.step or 0, levels)

    def findings(self) -> list[Finding]:
        nonfinite: dict[str, int] = {}
        for tag in self._tags.values():
            # The ratio of an update to a weight of zero is not finite, and no fault.
            if tag.bad_step is not None and not (group_of(tag.source) or "").endswith("updates/"):
                nonfinite[tag.source] = min(tag.bad_step, nonfinite.get(tag.source, tag.bad_step))
        return self._analysis.findings(nonfinite.items())

    def series(self) -> dict[str, Series]:
        """Of the wanted tags that hold numbers, in the order of their first points."""
        return {name: tag.series for name, tag in self._tags.items() if tag.series is not None and tag.series.points}

    def kind(self, name: str) -> Kind:
        return self._tags[name].kind

    def others(self) -> list[str]:
        """The wanted tags of images, text and the like."""
        return [name for name, tag in self._tags.items() if tag.kind is Kind.OTHER and self._is_wanted(name)]

    def _new_tag(self, value: Any) -> _Tag:
        name, kind = value.tag, kind_of(value)
        series = Series() if kind is not Kind.OTHER and self._is_wanted(name) else None
        tag = self._tags[name] = _Tag(name, kind, series)
        return tag
