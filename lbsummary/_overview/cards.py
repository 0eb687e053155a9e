"""The cards at the top of TensorBoard, and when each is drawn again."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._base.notices import Notices
from .._records import Batch, Key
from .._records.images import Picture
from .._records.ranks import MOST_BANDS
from .._records.text import Text
from .analysis import Analysis
from .findings import ANOMALIES, STRAGGLER, Anomaly, Finding, card_of
from .history import History
from .rules.spikes import Spike

FOLDER = "_overview/"
# Drawing a map takes about as long as recording and writing 130 small tensors.
_TENSORS_A_DRAWING, _TENSORS_A_MAP = 10_000, 2500
_SECONDS_TO_WAIT = 30.0
_DRAWINGS_FOR_NEWS = 3  # At once. Each regular drawing earns one back.
_MOST_MARKS = 4

_Drawing = tuple[str, int, Callable[[], Any]]  # A name, a step, and what makes the picture.


class Cards:
    """The history behind the maps, and what the log has been given so far. Pillow is loaded only to draw."""

    def __init__(self, analysis: Analysis, notices: Notices, author: str) -> None:
        self._analysis, self._notices, self._author = analysis, notices, author
        self._histories: dict[str, History] = defaultdict(History)  # By family.
        self._rank_histories: dict[str, History] = defaultdict(History)  # By tag.
        self._ranks = 1
        self._step: int | None = None
        self._seen = self._seen_when_drawn = 0  # Tensors.
        self._drawn_at = -math.inf
        self._drawn: list[Anomaly] = []
        self._spare_drawings = _DRAWINGS_FOR_NEWS
        self._drawn_spikes: dict[Finding, bool] = {}  # Whether each was complete.
        self._listed: list[Finding] | None = None
        self._listed_step, self._has_listed_any = -(2**63), False
        self._inherited: Sequence[Anomaly] = ()

    def inherit(self, anomalies: Sequence[Anomaly], step: int, was_listed: bool) -> None:
        """For a run that resumes at this step. If the log has a list, a new one must say what still stands."""
        self._inherited, self._listed_step, self._has_listed_any = anomalies, step - 1, was_listed

    def add_levels(self, prefix: str, family: str, step: int, levels: Mapping[str, float | None]) -> None:
        if any(level is not None for level in levels.values()):
            self._histories[family].add(prefix, step, levels)
            self._seen += len(levels)

    def add_ranks(self, tag: str, step: int, levels: Mapping[str, float | None], ranks: int) -> None:
        self._rank_histories[tag].add("", step, levels)
        self._seen, self._ranks = self._seen + 1, ranks

    def due(self, findings: list[Finding], step: int | None, last: bool) -> Batch:
        """The cards to be written now. `step` is the greatest of the new points, if there are any."""
        if step is not None:
            self._step = step if self._step is None else max(step, self._step)
        has_news = self._listed is not None and _headlines(findings) != _headlines(self._listed)
        if self._step is None or (step is None and not (last or has_news)):
            return {}
        drawings = [*self._spikes(findings, last)]
        if self._seen > self._seen_when_drawn and (last or self._is_time_to_draw(findings)):
            self._seen_when_drawn, self._drawn_at, self._drawn = self._seen, time.monotonic(), _anomalies(findings)
            drawings += self._maps(findings, self._step)
        cards: Batch = {}
        for name, at, draw in drawings:
            try:
                picture = draw()
            except Exception as error:  # The anomalies are still worth having.
                self._notices.failed("maps", "the overview's maps cannot be drawn, and are left out", error)
                continue
            pixels = picture.height, picture.width, 3, picture.tobytes()
            cards[Key("image", FOLDER + name, at)] = Picture(time.time(), (0, 0), pixels, "PNG")
        return cards | self._list(findings, self._step, is_due=bool(drawings) or last)

    def incidents(self, findings: list[Finding], step: int) -> Batch:
        """The list of a run to which no rules are applied. A healthy one has none."""
        return self._list(findings, step, is_due=True, is_checked=False) if findings or self._has_listed_any else {}

    def _list(self, findings: list[Finding], step: int, is_due: bool, is_checked: bool = True) -> Batch:
        """It is written for a new anomaly or rank at once, and for other changes beside the pictures."""
        listed = self._listed
        if listed is not None and (findings == listed or not (is_due or _headlines(findings) != _headlines(listed))):
            return {}
        text = b"No anomalies."
        if findings or self._has_listed_any:
            # At the earliest step that it can be, as a resumed run forgets the points from its first step on.
            step = min(max([found.step for found in findings] + [self._listed_step + 1]), max(step, self._listed_step))
            text = card_of(findings, self._inherited, self._author, is_checked)
        self._listed, self._listed_step, self._has_listed_any = findings, step, self._has_listed_any or bool(findings)
        return {Key("text", ANOMALIES, step): Text(time.time(), (0, 0), text)}

    def _is_time_to_draw(self, findings: list[Finding]) -> bool:
        new, maps = self._seen - self._seen_when_drawn, len(self._histories) + len(self._rank_histories)
        has_doubled = new >= self._seen_when_drawn and time.monotonic() - self._drawn_at >= _SECONDS_TO_WAIT
        if new >= max(_TENSORS_A_DRAWING, maps * _TENSORS_A_MAP) or has_doubled:
            self._spare_drawings = min(self._spare_drawings + 1, _DRAWINGS_FOR_NEWS)
            return True
        if self._spare_drawings and _anomalies(findings) != self._drawn:
            self._spare_drawings -= 1
            return True
        return False

    def _maps(self, findings: list[Finding], step: int) -> Iterator[_Drawing]:
        for family in self._histories:
            yield family, step, functools.partial(self._map, family, findings)
        for tag in self._rank_histories:
            yield f"ranks/{tag}", step, functools.partial(self._rank_map, tag, findings)

    def _map(self, family: str, findings: list[Finding]) -> Any:
        from .maps import SCALES, Mark, heat_map

        history = self._histories[family]
        orders = [(prefix, of[family].order) for prefix, of in self._analysis.families.items() if family in of]
        keys = [(prefix, name) for prefix, order in orders for name in order.places if (prefix, name) in history]
        marks = [
            Mark(keys.index((tensor.prefix, tensor.name)), found.step, found.kind, found.rank)
            for found in findings
            if (tensor := found.tensor) and tensor.family == family and (tensor.prefix, tensor.name) in history
        ]
        title = f"{family.capitalize().replace('_', ' ')} by step ({len(keys):,} in all)"
        names = [prefix + name.removesuffix("/max_logit") for prefix, name in keys]
        return heat_map(title, names, history.grid(keys), marks[:_MOST_MARKS], history.last_step, SCALES[family])

    def _rank_map(self, tag: str, findings: list[Finding]) -> Any:
        from .maps import OF_RANKS, Mark, heat_map

        history = self._rank_histories[tag]
        firsts = sorted(int(name) for _, name in history.keys)
        names = [
            f"rank {first}" if self._ranks <= MOST_BANDS else f"{first}-{end - 1}"
            for first, end in zip(firsts, [*firsts[1:], self._ranks], strict=True)
        ]
        marks = [
            Mark(sum(first <= found.rank for first in firsts) - 1, found.step, found.kind, found.rank)
            for found in findings
            if found.kind == STRAGGLER and found.tag == tag and found.rank is not None
        ]
        grid = history.grid([("", str(first)) for first in firsts])
        return heat_map(f"{tag} by rank and step", names, grid, marks[:_MOST_MARKS], history.last_step, OF_RANKS)

    def _spikes(self, findings: list[Finding], last: bool) -> Iterator[_Drawing]:
        """Each is drawn at once, and again with the steps after it. TensorBoard then hides the later ones."""
        spikes = [spike for rules in self._analysis.vitals.values() for spike in rules.spikes]
        steps = {found.step for found in findings}
        spikes = sorted((spike for spike in spikes if spike.finding.step in steps), key=lambda one: one.finding.step)
        states = {spike.finding: spike.is_complete or last for spike in spikes}
        first = next((n for n, one in enumerate(states) if self._drawn_spikes.get(one) != states[one]), len(spikes))
        self._drawn_spikes = states
        return (("spikes", spike.finding.step, functools.partial(_spike_card, spike)) for spike in spikes[first:])


def _spike_card(spike: Spike) -> Any:
    from .spike_card import spike_card

    return spike_card(spike)


def _anomalies(findings: Sequence[Finding]) -> list[Anomaly]:
    return [found.anomaly for found in findings]


def _headlines(findings: Sequence[Finding]) -> list[tuple[Any, ...]]:
    return [(*found.anomaly, found.rank) for found in findings]
