"""The plug-in on rank 0 that feeds the merged records to the rules, and adds the cards to the log."""

from __future__ import annotations

from collections.abc import Iterable

from .._base.notices import Notices
from .._flushing import Answer, Plugin, Publisher
from .._flushing.endings import Incident
from .._records import Batch, Key, Record
from .._records.mistakes import Mistake
from .._records.notes import IGNORED, Note
from .._records.ranks import Times
from .._records.tensors import Copy, with_pieces_joined
from .._records.vitals import VITALS, Vitals
from .analysis import Analysis
from .cards import Cards, is_card
from .console import Console
from .findings import Anomaly, Expected, Finding
from .observations import Observation
from .records import SignReader, observation_of
from .story import Story
from .tags import TENSORS, Tensor

_ALWAYS_READ = (Copy, Times, Vitals, Mistake)
_NO_TENSOR = Tensor("", TENSORS, "")


class Overview(Plugin[Record]):
    """All watchers of a Summary share one, so that the stages of a pipeline are on one map.

    It runs on the writing thread. Other threads only call the methods above `process`.
    """

    name = "overview"

    def __init__(self, notices: Notices, ranks: int, publisher: Publisher) -> None:
        self.folder = ""  # The log's, for the last line on the console.
        self._publisher, self._ranks = publisher, ranks
        self._analysis = Analysis(checks_everything=False)
        self._cards = Cards(self._analysis, notices, publisher.author, ranks)
        self._signs, self._console = SignReader(), Console()
        self._findings: list[Finding] = []
        self._sources: tuple[list[Finding], list[Incident]] = [], []
        self._step, self._is_checked = 0, False
        publisher.endings.is_expected = lambda kind: self._analysis.run.ledger.is_expected(kind, _NO_TENSOR)

    def inherit(self, story: Story, step: int) -> None:
        """Before any points come, for a run that resumes at this step."""
        was_listed = bool(story.anomalies)
        story.resume(step)
        self._cards.inherit(story.anomalies, step, was_listed)
        self._step = step

    def check_everything(self) -> None:
        """And not only the tags of layers and the vital signs."""
        self._analysis.checks_everything = True

    def claim(self, prefix: str, is_checked: bool) -> None:
        """The layers' tags with this prefix are one watcher's own."""
        self._analysis.claim(prefix, is_checked)

    def ignore(self, prefix: str, globs: Iterable[str]) -> None:
        for glob in globs:
            self._analysis.run.ledger.expected += (Expected(prefix, glob),)
            self._publisher.notes.append(Note(self._publisher.author, IGNORED, f"{prefix}\n{glob}"))

    def note_scaler(self, prefix: str) -> None:
        self._analysis.run.scaled |= {prefix}

    def anomalies(self, prefix: str | None = None) -> list[Anomaly]:
        """All, or one watcher's. Those of other ranks' watchers are every watcher's."""
        if prefix is None:
            return [found.anomaly for found in self._findings]
        watched = [found for found in self._findings if found.is_of_a_model]
        return [found.anomaly for found in watched if self._analysis.owner_of(found.tag) in (prefix, None)]

    def process(self, own: Batch, points: Batch, last: bool) -> Answer:
        checked_steps = self._apply_rules(points)
        self._gather_findings()
        found_by_rules = self._sources[0]
        self._console.tell(found_by_rules, last)
        if last and found_by_rules:
            self._console.sum_up([*self._cards.inherited, *self.anomalies()], self.folder)
        self._is_checked |= bool(checked_steps)
        if self._is_checked:
            return Answer(self._cards.due(self._findings, self._step, bool(checked_steps), last))
        return Answer(self._cards.due_if_ill(self._findings, self._step, last) if self._publisher.keeps_notes else {})

    def _gather_findings(self) -> None:
        """The list is replaced only when it changes, so that a flush without news costs nothing."""
        found, incidents = self._analysis.findings(), self._publisher.endings.incidents
        if found is self._sources[0] and incidents is self._sources[1]:
            return
        self._sources = found, incidents
        endings = [
            Finding(one.step, one.kind, _NO_TENSOR, one.evidence, one.rank)
            for one in incidents
            if not self._publisher.endings.is_expected(one.kind)
        ]
        self._findings = [*found, *endings]
        self._step = max([self._step, *(finding.step for finding in self._findings)])

    def _apply_rules(self, points: Batch) -> list[int]:
        """Returns the steps of the points that all rules have seen."""
        passed_over = self._analysis.passed_over
        due = [
            (key, record)
            for key, record in with_pieces_joined(points).items()
            if key.tag not in passed_over or _may_be_news(record)
        ]
        by_place: dict[tuple[int, int, int], list[Observation]] = {}
        steps = []
        for key, record in sorted(due, key=lambda point: (point[0].serial, point[0].position)):
            lap = key.lap + key.serial  # A call that waits for no rank replaces no other.
            if isinstance(record, Vitals):
                steps.append(key.step)
                if (signs := self._signs.signs_of(key.step, record)) is not None:
                    self._analysis.add_signs(key.tag.removesuffix(VITALS), signs, lap)
            elif isinstance(record, Mistake):
                rank = record.ranks[0] if len(record.ranks) == 1 < self._ranks else None
                self._analysis.add_mistake(key.tag.removesuffix(record.kind), record, rank)
            elif (observation := self._observe(key, record)) is not None:
                by_place.setdefault((lap, key.step, key.repeat), []).append(observation)
        for (lap, step, _), observations in by_place.items():
            if checked := [point for point in self._analysis.add(step, observations, lap) if point.is_checked]:
                self._cards.add(step, checked)
                steps.append(step)
        self._step = max([self._step, *steps])
        return steps

    def _observe(self, key: Key, record: Record) -> Observation | None:
        if not key.call or is_card(key.tag):
            return None
        return observation_of(key, record.compared() if isinstance(record, Times) else record, self._ranks)


def _may_be_news(record: Record) -> bool:
    """For the rules that every Summary has."""
    return isinstance(record, _ALWAYS_READ) or bool(getattr(record, "nonfinite_ranks", ()))
