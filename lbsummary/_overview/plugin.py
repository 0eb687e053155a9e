"""The plug-in on rank 0 that feeds the merged records to the rules, and adds the cards to the log."""

from __future__ import annotations

import math
import statistics

import numpy as np

from .._base.notices import Notices
from .._flushing import Answer, Plugin, Publisher
from .._records import Batch, Key, Record
from .._records.base import Position, Series
from .._records.ranks import Ranks, Times
from .._records.scalars import Scalar, Total
from .._records.tensors import STATS, Copy, Shards, with_pieces_joined
from .._records.vitals import ABSENT, INF, NAN, VITALS, Layout, Vitals
from .._stats import Need
from .analysis import Analysis
from .cards import FOLDER, Cards
from .family import Detail
from .findings import Anomaly, Finding
from .levels import level_of_moments
from .rules.spikes import Signs
from .story import Story
from .tags import ACTIVATIONS, ATTENTION, GRADIENT_NORM, TENSORS, WEIGHTS, Tensor, group_of, is_a_loss, tensor_of

_STANDS_OUT = 3.0  # Times the greatest magnitude on any other rank.
_MOST_LAYOUTS = 256

_Frame = tuple[dict[str, float | None], dict[str, Detail]]


class Overview(Plugin[Record]):
    """All watchers of a Summary share one, so that the stages of a pipeline are on one map.

    It runs on the writing thread. Other threads only call `claim`, `note_scaler` and `anomalies`.
    """

    name = "overview"

    def __init__(self, notices: Notices, ranks: int, publisher: Publisher) -> None:
        self._publisher = publisher
        self.takes_everything = False  # Or else only the tags of layers, and the vital signs.
        self._analysis, self._ranks = Analysis(), ranks
        self._cards = Cards(self._analysis, notices, publisher.author)
        self._claims: dict[str, bool] = {}  # Replaced, not changed, as the writing thread reads it.
        self._tensors: dict[Series, Tensor | None] = {}
        self._layouts: dict[Layout, tuple[str, ...]] = {}
        self._nonfinite: dict[str, tuple[str, int, int | None]] = {}  # The first such point of each other tag.
        self._findings: list[Finding] = []
        self._found_by_rules: list[Finding] = []
        self._step, self._has_steps = 0, False

    def inherit(self, story: Story, step: int) -> None:
        """Before any points come, for a run that resumes at this step."""
        was_listed = bool(story.anomalies)
        story.resume(step)
        self._cards.inherit(story.anomalies, step, was_listed)
        self._step = step

    def claim(self, prefix: str, is_shown: bool) -> None:
        """The layers' tags with this prefix are one watcher's own."""
        self._claims = self._claims | {prefix: is_shown}

    def note_scaler(self, prefix: str) -> None:
        self._analysis.scaled.add(prefix)

    def anomalies(self, prefix: str | None = None) -> list[Anomaly]:
        """All, or one watcher's. Those of other ranks' watchers are every watcher's."""
        if prefix is None:
            return [found.anomaly for found in self._findings]
        watched = [found for found in self._findings if found.is_of_a_model and self._claims[prefix]]
        return [found.anomaly for found in watched if self._owner(found.tag) in (prefix, None)]

    def process(self, own: Batch, points: Batch, last: bool) -> Answer:
        incidents = [
            Finding(one.step, one.kind, "", one.evidence, rank=one.rank) for one in self._publisher.endings.incidents
        ]
        steps = self._apply_rules(points) if self.takes_everything or any(self._claims.values()) else []
        self._findings = [*self._found_by_rules, *incidents]
        self._step = max([self._step, *steps[-1:], *(found.step for found in incidents)])
        self._has_steps |= bool(steps)
        if self._has_steps:
            return Answer(self._cards.due(self._findings, steps[-1] if steps else None, last))
        return Answer(self._cards.incidents(self._findings, self._step) if self._publisher.keeps_notes else {})

    def _apply_rules(self, points: Batch) -> list[int]:
        """Returns the steps of the points that they take, in order."""
        frames: dict[tuple[Position, str, str], _Frame] = {}
        steps = []
        for key, record in sorted(with_pieces_joined(points).items(), key=lambda item: item[0].position):
            if key.call and key.run is None and not key.tag.startswith(FOLDER) and self._take(key, record, frames):
                steps.append(key.step)
        for ((_, step, _), prefix, family), (levels, details) in frames.items():
            self._analysis.add(prefix, family, step, levels, details)
            self._cards.add_levels(prefix, family, step, levels)
        if steps:
            self._found_by_rules = self._analysis.findings(self._nonfinite.values())
        return steps

    def _take(self, key: Key, record: Record, frames: dict[tuple[Position, str, str], _Frame]) -> bool:
        """Returns whether the point is one for the overview."""
        if isinstance(record, Vitals):
            self._take_vitals(key, record)
            return True
        if isinstance(record, Times):
            record = record.compared()
        if isinstance(record, Copy) and record.is_left_out:
            return False
        if isinstance(record, Copy) and record.hidden_nonfinite and self._is_the_programs(key.tag):
            self._nonfinite.setdefault(key.tag, (key.tag, key.step, _only(record.hidden_nonfinite)))
        shards = record.shards if isinstance(record, Copy) else record
        is_whole = isinstance(shards, Shards) and shards.measurement.moments.size and not shards.remainder
        if isinstance(shards, Shards) and is_whole and (tensor := self._tensor_of(key, shards)):
            levels, details = frames.setdefault((key.position, tensor.prefix, tensor.family), ({}, {}))
            need = shards.selection.need if key.call == STATS else Need.RANGE
            levels[tensor.name] = level_of_moments(shards.measurement.moments, tensor.family, need)
            details[tensor.name] = self._detail_of(shards, tensor, is_copy=shards is not record)
            return True
        return self._is_the_programs(key.tag) and self._take_number(key, shards, frames)

    def _tensor_of(self, key: Key, shards: Shards) -> Tensor | None:
        if key.series not in self._tensors:
            owner = self._owner(key.tag)
            tensor = tensor_of(key.tag, owner or "")
            is_shown = owner is None or self._claims[owner]
            is_logit = tensor is not None and tensor.family == ATTENTION
            is_number = key.call == "mean" and (shards.measurement.moments.size <= self._ranks or is_a_loss(key.tag))
            if tensor is None and self._is_the_programs(key.tag) and not is_number:
                tensor = Tensor("", TENSORS, key.tag)
            elif not (is_shown and (key.call == STATS or self.takes_everything or is_logit)):
                tensor = None
            self._tensors[key.series] = tensor
        return self._tensors[key.series]

    def _is_the_programs(self, tag: str) -> bool:
        """Whether a tag that is no layer's is analysed. A watcher's updates, states and total norm are not."""
        is_watched = group_of(tag) is not None or tag.endswith("gradients/total_2norm")
        return self.takes_everything and not (is_watched and self._claims)

    def _detail_of(self, shards: Shards, tensor: Tensor, is_copy: bool) -> Detail:
        """Of a watched model's weights and gradients, the rank that holds a shard says nothing of the cause."""
        moments = shards.measurement.moments
        fingerprint = moments if tensor.family == WEIGHTS and moments.size > 1 and not moments.nonfinite else None
        if is_copy or self._ranks == 1 or (tensor.family not in (ATTENTION, ACTIVATIONS, TENSORS) and self._claims):
            return Detail(None, fingerprint)
        if moments.nonfinite:
            return Detail(_only(shards.nonfinite_ranks))
        magnitude, rank, runner_up = shards.peak
        return Detail(rank if rank >= 0 and magnitude > _STANDS_OUT * runner_up else None, fingerprint)

    def _take_number(self, key: Key, record: Record, frames: dict[tuple[Position, str, str], _Frame]) -> bool:
        leaders, holder = list[tuple[float, int]](), None
        if isinstance(record, Ranks):
            self._take_ranks(key, record)
            number, holders = record.measurement.moments.mean(), record.nonfinite_ranks
            leaders = sorted(record.bands.values(), reverse=True)[:2]
            if not (record.is_time or is_a_loss(key.tag) or holders):
                levels, details = frames.setdefault((key.position, "", TENSORS), ({}, {}))
                levels[key.tag] = level = level_of_moments(record.measurement.moments, TENSORS, Need.RANGE)
                stands_out = len(leaders) > 1 and level == leaders[0][0] > _STANDS_OUT * abs(leaders[1][0])
                details[key.tag] = Detail(leaders[0][1] if stands_out else None)
        elif isinstance(record, Scalar):
            number, holders = record.number, ()
        elif isinstance(record, Total):
            number, holders = record.number, record.nonfinite_ranks
        elif isinstance(record, Shards):
            moments, (magnitude, rank, runner_up) = record.measurement.moments, record.peak
            number, holders = moments.mean(), record.nonfinite_ranks
            if moments.size == self._ranks and moments.least > 0 and runner_up > 0:  # One number a rank.
                leaders = [(magnitude, rank), (runner_up, -1)]
            elif magnitude > _STANDS_OUT**2 * runner_up > 0:
                holder = rank
        else:
            return False
        if number is not None and not math.isfinite(number):
            self._nonfinite.setdefault(key.tag, (key.tag, key.step, _only(holders) if self._ranks > 1 else None))
        elif number is not None and is_a_loss(key.tag):
            self._analysis.add_loss(key.tag, key.step, leaders or [(number, -1)], holder)
        return True

    def _take_ranks(self, key: Key, record: Ranks) -> None:
        bands = dict(sorted(record.bands.items()))
        if record.is_time:
            self._analysis.add_times(key.tag, key.step, list(bands.values()))
        # Each is drawn as a multiple of the step's median, or else by its distance from that.
        finite = [number for number, _ in bands.values() if number < math.inf] or [1.0]
        middle, levels = statistics.median(finite), dict[str, float | None]()
        span = max(abs(number - middle) for number in finite) or 1.0
        for first, (number, _) in bands.items():
            is_plain = min(finite) > 0 or number == math.inf
            levels[str(first)] = number / (abs(middle) or 1.0) if is_plain else 4 ** ((number - middle) / span)
        self._cards.add_ranks(key.tag, key.step, levels, self._ranks)

    def _take_vitals(self, key: Key, vitals: Vitals) -> None:
        prefix = key.tag.removesuffix(VITALS)
        used = [*vitals.signs, *(layout for _, layout, _ in vitals.norms)]
        self._layouts |= vitals.names
        self._layouts |= {layout: self._layouts.pop(layout) for layout in used if layout in self._layouts}
        while len(self._layouts) > max(_MOST_LAYOUTS, 2 * len(used)):  # The least lately used is forgotten.
            del self._layouts[next(iter(self._layouts))]
        if vitals.is_scaled:
            self.note_scaler(prefix)
        if (signs := self._signs_of(key.step, vitals)) is not None:
            self._analysis.add_vitals(prefix, signs)

    def _signs_of(self, step: int, vitals: Vitals) -> Signs | None:
        """None for a step without a backward pass, such as an evaluation's."""
        known = [
            (self._layouts[layout], leaders) for layout, leaders in vitals.signs.items() if layout in self._layouts
        ]
        # Ranks with other layers than most have are other stages of a pipeline, and have no sign in common with them.
        names, (values, ranks) = max(known, key=lambda pair: len(pair[1].values), default=((), (np.empty((1, 0)),) * 2))
        if not vitals.norms and not any(
            "gradients/" in n and v > ABSENT for n, v in zip(names, values[0], strict=True)
        ):
            return None
        signs = Signs(step, names, values, ranks.astype(np.int64), is_scaled=vitals.is_scaled)
        if (total := vitals.gradient_norm) is None:
            return signs
        norms: dict[str, float] = {}
        for layout, place, norm in vitals.chosen_norms() or ():
            if layout in self._layouts:
                name = self._layouts[layout][place]
                norms[name] = math.hypot(norms[name], norm) if name in norms else norm
        column = np.full((len(values), 1), ABSENT)
        column[0] = NAN if math.isnan(total) else min(total, INF)
        return signs._replace(
            names=(*names, GRADIENT_NORM),
            values=np.hstack([values, column]),
            ranks=np.hstack([signs.ranks, np.full(column.shape, -1)]),
            parameters=tuple(norms),
            norms=np.array(list(norms.values())),
        )

    def _owner(self, tag: str) -> str | None:
        return max((prefix for prefix in self._claims if tag.startswith(prefix)), key=len, default=None)


def _only(ranks: tuple[int, ...]) -> int | None:
    return ranks[0] if len(ranks) == 1 else None
