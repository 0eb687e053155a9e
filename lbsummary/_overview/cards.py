"""The cards at the top of TensorBoard, and when each is drawn again."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._base.display import counted
from .._base.notices import Notices
from .._records import Batch, Key
from .._records.images import Picture
from .._records.ranks import MOST_BANDS, band_of
from .._records.text import Text
from .analysis import Analysis
from .findings import STRAGGLER, Anomaly, Finding
from .history import History
from .listing import ANOMALIES, card_of
from .observations import NUMBER, Leader
from .rules.base import Seen
from .signs import Spike
from .tags import TENSORS, Meaning, meaning_of

FOLDER = "_overview/"
VERDICT = "!verdict"  # TensorBoard sorts tags by their characters' codes, and this is below digits and capitals.
# Drawing a map takes about as long as recording and writing 130 small tensors.
_TENSORS_A_DRAWING, _TENSORS_A_MAP = 10_000, 2500
_SECONDS_TO_WAIT = 30.0
_DRAWINGS_FOR_NEWS = 3  # At once. Each regular drawing earns one back.
_MOST_MARKS = 4


class _Drawing(NamedTuple):
    tag: str
    step: int
    draw: Callable[[], Any]


class Cards:
    """The history behind the maps, and what the log has been given so far. Pillow is loaded only to draw."""

    def __init__(self, analysis: Analysis, notices: Notices, author: str, ranks: int) -> None:
        self.inherited: Sequence[Anomaly] = ()
        self._analysis, self._notices, self._author, self._ranks = analysis, notices, author, ranks
        self._histories: dict[str, History] = defaultdict(History)  # By family.
        self._rank_histories: dict[str, History] = defaultdict(History)  # By tag.
        self._numbers: set[str] = set()
        self._seen = self._seen_when_drawn = 0  # Tensors.
        self._drawn_at = self._judged_at = -math.inf
        self._drawn: list[Finding] = []
        self._spare_drawings = _DRAWINGS_FOR_NEWS
        self._drawn_spikes: dict[Finding, bool] = {}  # Whether each was complete.
        self._listed: list[Finding] | None = None
        self._compared: list[Finding] | None = None  # The latest list that was held against that one.
        self._listed_step, self._has_listed_any = -(2**63), False

    def inherit(self, anomalies: Sequence[Anomaly], step: int, was_listed: bool) -> None:
        """For a run that resumes at this step. If the log has a list, a new one must say what still stands."""
        self.inherited, self._listed_step, self._has_listed_any = anomalies, step - 1, was_listed

    def add(self, step: int, points: Sequence[Seen]) -> None:
        levels: dict[tuple[str, str], dict[str, float | None]] = {}
        for observation, (tensor, level, *_), _, _ in points:
            if observation.is_of_each_rank:
                self._rank_histories[observation.tag].add("", step, self._rank_levels(observation.leaders))
                self._seen += 1
            is_number = NUMBER in observation.statistics and not tensor.is_of_a_layer
            if is_number and (len(observation.statistics) == 1 or meaning_of(observation.tag) is Meaning.LOSS):
                self._numbers.add(observation.tag)
            elif level is not None:
                levels.setdefault((tensor.prefix, tensor.family), {})[tensor.name] = level
        for (prefix, family), its_levels in levels.items():
            self._histories[family].add(prefix, step, its_levels)
            self._seen += len(its_levels)

    def due(self, findings: list[Finding], step: int, has_points: bool, last: bool) -> Batch:
        """The cards to be written now, for a run that the overview checks. `step` is the greatest so far."""
        has_news = self._has_news(findings)
        if not (has_points or last or has_news):
            return {}
        drawings = list(self._spikes(findings, last))
        if self._seen > self._seen_when_drawn and (last or self._is_time_to_draw(findings)):
            self._seen_when_drawn, self._drawn_at, self._drawn = self._seen, time.monotonic(), findings
            drawings += self._maps(findings, step)
        is_due = bool(drawings) or last
        if is_due or has_news or time.monotonic() - self._judged_at >= _SECONDS_TO_WAIT:
            drawings.append(self._verdict(findings, step, last))
        cards = self._pictures(drawings)
        if has_news or (is_due and _anomalies(findings) != _anomalies(self._listed or [])):
            cards |= self._list(findings, step, is_checked=True)
        return cards

    def due_if_ill(self, findings: list[Finding], step: int, last: bool) -> Batch:
        """The same for any other run. A healthy one has none."""
        if not (findings or self._has_listed_any):
            return {}
        if not (self._has_news(findings) or (last and _anomalies(findings) != _anomalies(self._listed or []))):
            return {}
        return self._pictures([self._verdict(findings, step, last)]) | self._list(findings, step, is_checked=False)

    def _has_news(self, findings: list[Finding]) -> bool:
        """Whether an anomaly or its rank is new or gone. More evidence waits for the next pictures."""
        if findings is self._compared:
            return False
        self._compared = findings
        return self._listed is None or _headlines(findings) != _headlines(self._listed)

    def _list(self, findings: list[Finding], step: int, is_checked: bool) -> Batch:
        text = b"No anomalies."
        if findings or self._has_listed_any:
            # At the earliest step that it can be, as a resumed run forgets the points from its first step on.
            wanted = max([found.step for found in findings] + [self._listed_step + 1])
            step = min(wanted, max(step, self._listed_step))
            text = card_of(findings, self.inherited, self._author, is_checked)
        self._listed, self._listed_step = findings, step
        self._has_listed_any |= bool(findings)
        return {Key("text", ANOMALIES, step): Text(time.time(), (0, 0), text)}

    def _pictures(self, drawings: Sequence[_Drawing]) -> Batch:
        cards: Batch = {}
        for tag, step, draw in drawings:
            try:
                picture = draw()
            except Exception as error:  # The anomalies are still worth having.
                self._notices.failed("maps", "the overview's maps cannot be drawn, and are left out", error)
                continue
            pixels = picture.height, picture.width, 3, picture.tobytes()
            cards[Key("image", tag, step)] = Picture(time.time(), (0, 0), pixels, "PNG")
        return cards

    def _is_time_to_draw(self, findings: list[Finding]) -> bool:
        new, maps = self._seen - self._seen_when_drawn, len(self._histories) + len(self._rank_histories)
        has_doubled = new >= self._seen_when_drawn and time.monotonic() - self._drawn_at >= _SECONDS_TO_WAIT
        if new >= max(_TENSORS_A_DRAWING, maps * _TENSORS_A_MAP) or has_doubled:
            self._spare_drawings = min(self._spare_drawings + 1, _DRAWINGS_FOR_NEWS)
            return True
        if self._spare_drawings and findings is not self._drawn and _headlines(findings) != _headlines(self._drawn):
            self._spare_drawings -= 1
            return True
        return False

    def _verdict(self, findings: list[Finding], step: int, last: bool) -> _Drawing:
        def draw() -> Any:
            from .verdict_card import verdict_card

            return verdict_card([*self.inherited, *_anomalies(findings)], step, last, self._what_is_checked())

        self._judged_at = time.monotonic()
        return _Drawing(VERDICT, step, draw)

    def _what_is_checked(self) -> list[str]:
        checked = []
        if any(not history.own_tag for history in self._analysis.histories):
            checked.append("each step for spikes, NaN and mistakes in the loop")
        if tensors := sum(len(history.keys) for history in self._histories.values()):
            checked.append(f"the size of {counted(tensors, 'tensor')}")
        if self._numbers:
            checked.append(f"{counted(len(self._numbers), 'scalar')}, and the losses among them for spikes")
        return [*checked, "all numbers for NaN and Inf; copies, timers, crashes and hangs"]

    def _rank_levels(self, leaders: Sequence[Leader]) -> dict[str, float | None]:
        """Each is drawn as a multiple of the step's median, or else by its distance from that."""
        finite = [value for value, _ in leaders if value < math.inf] or [1.0]
        middle = statistics.median(finite)
        span = max(abs(value - middle) for value in finite) or 1.0
        levels: dict[str, float | None] = {}
        for value, rank in leaders:
            is_plain = min(finite) > 0 or value == math.inf
            level = value / (abs(middle) or 1.0) if is_plain else 4 ** ((value - middle) / span)
            levels[str(band_of(rank, self._ranks))] = level
        return levels

    def _maps(self, findings: list[Finding], step: int) -> Iterator[_Drawing]:
        for family in self._histories:
            yield _Drawing(FOLDER + family, step, functools.partial(self._map, family, findings))
        for tag in self._rank_histories:
            yield _Drawing(f"{FOLDER}ranks/{tag}", step, functools.partial(self._rank_map, tag, findings))

    def _map(self, family: str, findings: list[Finding]) -> Any:
        from .maps import SCALES, Mark, heat_map

        history, order = self._histories[family], self._analysis.run.order
        keys = [(prefix, name) for prefix in order.prefixes for name in order.places(prefix, family)]
        keys = [key for key in keys if key in history]
        marks = [
            Mark(keys.index((tensor.prefix, tensor.name)), found.step, found.kind, found.rank)
            for found in findings
            if (tensor := found.tensor).family == family and (tensor.prefix, tensor.name) in history
        ]
        title = f"{family.capitalize().replace('_', ' ')} by step ({len(keys):,} in all)"
        names = [prefix + name.removesuffix("/max_logit") for prefix, name in keys]
        scale = SCALES.get(family, SCALES[TENSORS])
        return heat_map(title, names, history.grid(keys), marks[:_MOST_MARKS], history.last_step, scale)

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
        spikes = [spike for one in self._analysis.histories if not one.own_tag for spike in one.spikes]
        states = {spike.finding: spike.is_complete or last for spike in spikes}
        if states == self._drawn_spikes:
            return
        steps = {found.step for found in findings}
        spikes = sorted((spike for spike in spikes if spike.finding.step in steps), key=lambda one: one.finding.step)
        is_drawn = True
        for spike in spikes:
            is_drawn &= self._drawn_spikes.get(spike.finding) == states[spike.finding]
            if not is_drawn:
                yield _Drawing(FOLDER + "spikes", spike.finding.step, functools.partial(_spike_card, spike))
        self._drawn_spikes = states


def is_card(tag: str) -> bool:
    """Whether it is one of the overview's, and not the program's."""
    return tag.startswith(FOLDER) or f"/{FOLDER}" in tag or tag.rpartition("/")[2] == VERDICT


def _spike_card(spike: Spike) -> Any:
    from .spike_card import spike_card

    return spike_card(spike)


def _anomalies(findings: Sequence[Finding]) -> list[Anomaly]:
    return [found.anomaly for found in findings]


def _headlines(findings: Sequence[Finding]) -> list[tuple[Any, ...]]:
    return [(found.step, found.tag, found.kind, found.rank, bool(found.unlisted)) for found in findings]
