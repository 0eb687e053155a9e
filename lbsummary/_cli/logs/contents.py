"""What `show` keeps of a run: a short series for each tag, and the analysis of its layers."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._overview import Analysis, Anomaly, Tensor, tensor_of
from ..._overview.family import Detail
from ..._overview.findings import ANOMALIES, NONFINITE
from ..._overview.levels import COUNTS, fingerprint_of_statistics, level_of_statistics
from ..._overview.story import Story
from ..._overview.tags import GRADIENT_NORM, LOSS, TENSORS, WEIGHTS, group_of, is_a_loss
from .points import Kind, Value, is_card, is_chosen, source_of

_MOST_BINS = 64


class Series:
    """A tag's latest point, and its past in bins of equally many points. When all are used, neighbours are joined."""

    __slots__ = ("_bin_size", "_sums", "points", "step", "value")

    def __init__(self) -> None:
        self.step, self.value, self.points = 0, 0.0, 0
        self._sums, self._bin_size = array("d"), 1

    def add(self, step: int, value: float) -> None:
        if self.points % self._bin_size:
            self._sums[-1] += value
        else:
            if len(self._sums) == _MOST_BINS:
                self._sums = array("d", map(float.__add__, self._sums[::2], self._sums[1::2]))
                self._bin_size *= 2
            self._sums.append(value)
        self.step, self.value, self.points = step, value, self.points + 1

    def outline(self, most: int) -> list[float]:
        """The means of at most so many stretches, in order."""
        bins, cells = len(self._sums), min(most, len(self._sums))
        stretches = [(cell * bins // cells, (cell + 1) * bins // cells) for cell in range(cells)]
        return [
            sum(self._sums[start:end]) / (min(end * self._bin_size, self.points) - start * self._bin_size)
            for start, end in stretches
        ]


class _Tag(NamedTuple):
    """What is done with one tag's points."""

    kind: Kind
    source: str
    statistic: str
    tensor: Tensor | None  # None unless the analysis takes the tag.
    series: Series | None  # None unless it is listed.
    is_loss: bool


class Checked(NamedTuple):
    """How much of a run the rules have seen."""

    scalars: int
    steps: int
    losses: int
    tensors: int


class Contents:
    """The digest of a run's steps, which must come in order. Its memory grows with the tags, and not with the steps."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.step: int | None = None  # That of the latest point, other than the overview's cards.
        self.wall_time = 0.0
        self.story = Story()
        self._steps = 0
        self._numeric_tags: set[str] = set()
        self._globs = globs
        self._tags: dict[str, _Tag] = {}
        self._analysis = Analysis()
        self._bases: dict[Tensor, str] = {}  # The statistic behind each tensor's level.
        self._nonfinite: dict[str, int] = {}  # The first such step of each source that the analysis does not take.
        self._checked_since = math.inf  # The first step that an overview is known to have checked and stored.
        self._listed_since = math.inf
        self._prefixes: list[str] = []  # Those of watchers, which may end in the middle of a word.

    def add(self, step: int, points: Mapping[str, Value], kinds: Mapping[str, Kind]) -> None:
        if not all(map(is_card, points)):
            self.step, self._steps = step, self._steps + 1
        statistics: dict[Tensor, dict[str, float]] = {}
        for name, value in points.items():
            _, source, statistic, tensor, series, is_loss = self._tags.get(name) or self._new_tag(name, kinds[name])
            if name == ANOMALIES:
                self._listed_since = min(self._listed_since, step)
            if value is None:
                continue
            self._numeric_tags.add(name)
            if name.endswith((LOSS, GRADIENT_NORM)):
                self._checked_since = min(self._checked_since, step)
            shown, analysed = value if isinstance(value, tuple) else (value, value)
            if series is not None:
                series.add(step, shown)
            if tensor is not None:
                statistics.setdefault(tensor, {})[statistic] = analysed
            elif not math.isfinite(shown) or (shown and statistic in COUNTS):
                self._nonfinite.setdefault(source, step)
            elif is_loss:
                self._analysis.add_loss(name, step, [(shown, -1)])
        self._analyse(step, statistics)

    def anomalies(self) -> list[Anomaly]:
        """Those that the overview has stored. The rules are applied to the rest of the run."""
        # The ratio of an update to a weight of zero is not finite, and no fault.
        faults = [
            (*item, None) for item in self._nonfinite.items() if not (group_of(item[0]) or "").endswith("updates/")
        ]
        listed, since = self.story.anomalies, math.inf
        if not self.story.damage and self.story.is_checked:
            since = min([self._checked_since, self._listed_since, *(anomaly.step for anomaly in listed)])
        elif not self.story.damage and ANOMALIES in self._tags:
            since = self._checked_since
        stored = listed[:]
        first_nan = min((anomaly.step for anomaly in listed if anomaly.kind == NONFINITE), default=math.inf)
        for found in self._analysis.findings(faults):
            is_unchecked = found.kind == NONFINITE and not found.is_of_a_model and "gradients/" not in found.tag
            # A number beyond float32's range is written as Inf, so a stored explosion may show here as one.
            is_known = any(anomaly.name == found.tag and anomaly.step <= found.step for anomaly in stored)
            if not is_known and (found.step < since or (is_unchecked and found.step < first_nan)):
                listed.append(found.anomaly)
        return sorted(listed, key=lambda anomaly: anomaly.step)

    def checked(self) -> Checked:
        tags = [self._tags[name] for name in self._numeric_tags]
        scalars, losses = [tag for tag in tags if tag.kind is Kind.SCALAR], [tag for tag in tags if tag.is_loss]
        return Checked(len(scalars), self._steps, len(losses), len(self._bases))

    def series(self) -> dict[str, Series]:
        """The series of the chosen tags that hold numbers, in the order of their first steps."""
        return {name: tag.series for name, tag in self._tags.items() if tag.series is not None and tag.series.points}

    def kind(self, name: str) -> Kind:
        return self._tags[name].kind

    def others(self) -> list[str]:
        """The chosen tags of images, text and the like."""
        return [name for name, tag in self._tags.items() if tag.kind is Kind.OTHER and tag.series is not None]

    def _new_tag(self, name: str, kind: Kind) -> _Tag:
        series = Series() if is_chosen(name, self._globs) else None
        if (prefix := name.removesuffix("gradients/total_2norm")) not in (name, ""):
            self._prefixes.append(prefix)
            self._tags |= {other: self._classified(other, tag.kind, tag.series) for other, tag in self._tags.items()}
        self._tags[name] = self._classified(name, kind, series)
        return self._tags[name]

    def _classified(self, name: str, kind: Kind, series: Series | None) -> _Tag:
        source, statistic = source_of(name, kind)
        tensor = tensor_of(source, max(filter(source.startswith, self._prefixes), key=len, default=""))
        if tensor is None and group_of(source) is None:
            tensor = Tensor("", TENSORS, source)
        is_loss = kind is Kind.SCALAR and not statistic and is_a_loss(name)
        return _Tag(kind, source, statistic, tensor if statistic else None, series, is_loss)

    def _analyse(self, step: int, statistics: Mapping[Tensor, Mapping[str, float]]) -> None:
        frames: dict[tuple[str, str], dict[str, float | None]] = {}
        details: dict[str, dict[str, Detail]] = {}
        for tensor, values in statistics.items():
            level, basis = level_of_statistics(values, tensor.family)
            if basis and self._bases.setdefault(tensor, basis) != basis:  # A resumed run may log other statistics.
                self._bases[tensor] = basis
                self._analysis.forget_sizes(tensor)
            frames.setdefault((tensor.prefix, tensor.family), {})[tensor.name] = level
            if tensor.family == WEIGHTS:
                details.setdefault(tensor.prefix, {})[tensor.name] = Detail(None, fingerprint_of_statistics(values))
        for (prefix, family), levels in frames.items():
            self._analysis.add(prefix, family, step, levels, details.get(prefix) if family == WEIGHTS else None)
