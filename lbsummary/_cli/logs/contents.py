"""What `show` keeps of a run: a short series for each tag, and the analysis of its layers."""

import dataclasses
import itertools
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._overview import Analysis, Anomaly, Observation
from ..._overview.cards import is_card
from ..._overview.findings import EXPLODING, NONFINITE, Finding
from ..._overview.listing import ANOMALIES
from ..._overview.observations import NUMBER
from ..._overview.story import Story
from ..._overview.tags import GRADIENT_NORM, GRADIENTS, LOSS, TOTAL_NORM, Meaning, meaning_of
from .points import Kind, Value, is_chosen, source_of

_FINGERPRINT = ("mean", "stdev", "min", "max")  # In float32, fewer statistics could all hide a small change.
_RANKS = "/max_rank"  # Only `reduce_ranks` and `timer` write this.
_TOO_LARGE = "grew beyond what float32 can hold, so the log has Inf for it"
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
    series: Series | None  # None unless it is listed.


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
        self._of_ranks: set[str] = set()  # The sources that hold one number for each rank.
        self._checked_since = math.inf  # The first step that an overview is known to have checked and stored.
        self._listed_since = math.inf

    def add(self, step: int, points: Mapping[str, Value], kinds: Mapping[str, Kind]) -> None:
        if not all(map(is_card, points)):
            self.step, self._steps = step, self._steps + 1
        numbers: list[Observation] = []
        tensors: dict[str, dict[str, float]] = {}
        for name, value in points.items():
            _, source, statistic, series = self._tags.get(name) or self._new_tag(name, kinds[name], step)
            if value is None:
                continue
            self._numeric_tags.add(name)
            shown, analysed = value if isinstance(value, tuple) else (value, value)
            if series is not None:
                series.add(step, shown)
            if statistic:
                tensors.setdefault(source, {})[statistic] = analysed
            else:
                numbers.append(Observation(source, {NUMBER: analysed}))
        self._analysis.add(step, [*itertools.starmap(self._observation_of, tensors.items()), *numbers])

    def anomalies(self) -> list[Anomaly]:
        """Those that the log has stored. The rules are applied to the rest of the run."""
        stored, since = self.story.anomalies, self._checked_from()
        first_nan = min((anomaly.step for anomaly in stored if anomaly.kind == NONFINITE), default=math.inf)
        own = []
        for found in self._own_findings():
            if any(anomaly.name == found.tag and anomaly.step <= found.step for anomaly in stored):
                continue
            if found.kind != NONFINITE:
                is_news = found.step < since
            else:  # A watcher knew of its scaler. But that of an earlier release did not look at the program's tags.
                is_a_watchers = found.is_of_a_model or f"{GRADIENTS}/" in found.tag
                is_news = found.step < first_nan and (found.step < since or not is_a_watchers)
            if is_news:
                own.append(found.anomaly)
        return sorted([*stored, *own], key=lambda anomaly: anomaly.step)

    def checked(self) -> Checked:
        tags = [self._tags[name] for name in self._numeric_tags]
        scalars = [tag for tag in tags if tag.kind is Kind.SCALAR]
        losses = [tag for tag in scalars if not tag.statistic and meaning_of(tag.source) is Meaning.LOSS]
        tensors = {tag.source for tag in tags if tag.statistic} - self._of_ranks
        return Checked(len(scalars), self._steps, len(losses), len(tensors))

    def series(self) -> dict[str, Series]:
        """The series of the chosen tags that hold numbers, in the order of their first steps."""
        return {name: tag.series for name, tag in self._tags.items() if tag.series is not None and tag.series.points}

    def kind(self, name: str) -> Kind:
        return self._tags[name].kind

    def others(self) -> list[str]:
        """The chosen tags of images, text and the like."""
        return [name for name, tag in self._tags.items() if tag.kind is Kind.OTHER and tag.series is not None]

    def _new_tag(self, name: str, kind: Kind, step: int) -> _Tag:
        if name == ANOMALIES:
            self._listed_since = step
        elif name.endswith((LOSS, GRADIENT_NORM)):
            self._checked_since = min(self._checked_since, step)
        elif name.endswith(_RANKS):
            self._of_ranks.add(name.removesuffix(_RANKS))
        elif name.endswith(TOTAL_NORM):  # A watcher's prefix may end in the middle of a word.
            self._analysis.claim(name.removesuffix(TOTAL_NORM), is_checked=True)
        tag = self._tags[name] = _Tag(kind, *source_of(name, kind), Series() if is_chosen(name, self._globs) else None)
        return tag

    def _observation_of(self, source: str, statistics: dict[str, float]) -> Observation:
        if source in self._of_ranks:  # A log does not say whether these are a timer's, which has no size to judge.
            is_time = meaning_of(source) is not Meaning.LOSS and statistics.get("min", 0.0) >= 0
            number = statistics.get("max", 0.0)
            return Observation(source, {NUMBER: number}, is_time=is_time and math.isfinite(number))
        fingerprint = tuple(map(statistics.get, _FINGERPRINT))
        return Observation(source, statistics, None if None in fingerprint else fingerprint)

    def _checked_from(self) -> float:
        """The step from which on the overview has applied its rules, and has stored what they found."""
        if self.story.damage:
            return math.inf
        if self.story.is_checked:
            return min([self._checked_since, self._listed_since, *(anomaly.step for anomaly in self.story.anomalies)])
        return self._checked_since if ANOMALIES in self._tags else math.inf

    def _own_findings(self) -> Iterator[Finding]:
        story = self.story
        for found in self._analysis.findings():
            if found.kind == NONFINITE and found.has_inf and found.tag in story.too_large:
                if found.is_provisional:  # It has been that large from its first point on.
                    continue
                found = dataclasses.replace(found, kind=EXPLODING, text=_TOO_LARGE)
            if not any(expected.covers(found.kind, found.tensor) for expected in story.expected):
                yield found
