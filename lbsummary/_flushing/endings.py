"""How a job ends: each rank says where it stands or how it has failed, and rank 0 names a crash or a hang."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._base.places import Place, describe, place_of, place_of_error
from .._base.ranges import Ranges, count_of, joined, name_ranges, ranges_of
from .._exchange import limits
from .._exchange.effects import Write
from .._records import Record
from .._records.bookkeeping import ELSEWHERE, Groups

CRASH, HANG = "crash", "hang"
_PAUSES_TO_A_HANG = 10
_MOST_GROUPS_NAMED = 4
_MOST_CRASHES = 8


class Incident(NamedTuple):
    """A crash or a hang."""

    step: int
    kind: str
    rank: int | None
    evidence: str

    def __str__(self) -> str:
        on_rank = "" if self.rank is None else f"on rank {self.rank}: "
        return f"step {self.step}  {self.kind}  {on_rank}{self.evidence}"


class Lookout:
    """Follows where the thread stands that has opened the Summary."""

    def __init__(self, rank: int) -> None:
        self._ranks, self._thread = ranges_of([rank]), threading.get_ident()
        self._place, self._since = Place("", "", False), math.inf

    def look(self, step: int, now: float) -> Groups:
        place = self.place()
        if place != self._place:
            self._place, self._since = place, now
        return Groups({tuple(place): self._ranks}, {}, step, max(now - self._since, 0.0))

    def place(self) -> Place:
        frames = sys._current_frames()
        return place_of(frames.get(self._thread) or frames.get(threading.main_thread().ident or 0))


class Failure(NamedTuple):
    """An exception, as far as it may be told. It holds none of the program's objects."""

    kind: str
    place: str
    description: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        return cls(type(error).__name__, place_of_error(error).own, describe(error))

    def record(self, rank: int, step: int) -> Groups:
        label = self.kind, self.place
        return Groups({label: ranges_of([rank])}, {label: self.description}, step)


class Endings:
    """Rank 0's account of the job's crashes and hangs. Only the thread that writes may change it."""

    def __init__(self, size: int, timeout: float) -> None:
        self.incidents: list[Incident] = []  # Replaced, not changed, as other threads read it.
        self.is_expected: Callable[[str], bool] = lambda _kind: False  # Then an incident is not printed.
        self._size, self._least_wait = size, min(limits.WARN_AFTER, timeout)
        self._news_at: float | None = None
        self._has_recorded = False
        self._longest_pause = 0.0
        self._step = self._flushed = 0
        self._hang: Incident | None = None  # One that the job may yet get over.
        self._said: set[frozenset[str]] = set()
        self._silent_since = math.inf
        self._crashed: Ranges = ()

    def note_round(
        self, write: Write, places: Record | None, crashes: Record | None, step: int | None, now: float
    ) -> bool:
        """`step` is the greatest of the round's records, if it has any. Returns whether an incident is new."""
        before = self.incidents
        self._step = self._step if step is None else step
        self._silent_since = min(self._silent_since, now - limits.SILENCE) if write.silent else math.inf
        has_failed = bool(write.blame) or crashes is not None
        has_news = step is not None or write.flushed > self._flushed or write.last
        if self._news_at is None or (has_news and not has_failed):
            self._note_news(now, is_record=step is not None)
        elif isinstance(places, Groups) and self._hang is None and write.ranks and not has_failed:
            self._look_for_hang(write, places, now - self._news_at, now)
        self._flushed = write.flushed
        if isinstance(crashes, Groups):
            self._note_crashes(crashes)
        if has_failed:
            self._note_lost(write.blame)
        return any(incident not in before for incident in self.incidents)

    def _note_news(self, now: float, is_record: bool) -> None:
        # The time that a program takes to start is no pause, nor is the time that a round has waited for silent ranks.
        if self._has_recorded and self._news_at is not None and self._silent_since == math.inf:
            self._longest_pause = max(self._longest_pause, now - self._news_at)
        self._news_at, self._has_recorded = now, self._has_recorded or is_record
        if self._hang is not None:
            self.incidents, self._hang = [one for one in self.incidents if one is not self._hang], None

    def _look_for_hang(self, write: Write, places: Groups, idle: float, now: float) -> None:
        least = max(self._least_wait, _PAUSES_TO_A_HANG * self._longest_pause)
        # A rank is first seen at its place a round after its last record.
        has_stood = max(places.seconds, now - self._silent_since) >= least - min(least / 2, 2 * limits.SILENCE / 3)
        if idle < least or not has_stood:
            return
        groups = _by_place(places.ranks)
        silent = ranges_of(write.silent)
        parts = [f"{name_ranges(silent)} {'does' if count_of(silent) == 1 else 'do'} not answer"] if silent else []
        parts += [_where(place, ranks) for place, ranks in list(groups.items())[:_MOST_GROUPS_NAMED]]
        if len(groups) > _MOST_GROUPS_NAMED:
            parts.append(_where("", joined(list(groups.values())[_MOST_GROUPS_NAMED:])))
        listed = "; ".join(parts)
        evidence = f"no rank has recorded for {least:.3g} s. {listed[:1].upper()}{listed[1:]}"
        self._hang = Incident(max(places.step, self._step), HANG, _apart(silent, groups, places.ranks), evidence)
        self.incidents = [*self.incidents, self._hang]
        if (where := frozenset(groups)) not in self._said and not self.is_expected(HANG):
            self._said.add(where)
            say(self._hang)

    def _note_crashes(self, crashes: Groups) -> None:
        self._crashed = joined([self._crashed, *crashes.ranks.values()])
        for label, ranks in crashes.ranks.items():
            if sum(incident.kind == CRASH for incident in self.incidents) >= _MOST_CRASHES or label == ELSEWHERE:
                continue
            _, place = label
            evidence = crashes.details[label] + (f", at {place}" if place else "")
            is_one = count_of(ranks) == 1
            rank = _only_rank(ranks) if self._size > 1 else None
            crash = Incident(crashes.step, CRASH, rank, evidence if is_one else f"{evidence}, on {name_ranges(ranks)}")
            self.incidents = [*self.incidents, crash]
            if self._size > 1 and not self.is_expected(CRASH):  # A single process's traceback says it all.
                say(crash)

    def _note_lost(self, blame: Mapping[int, str]) -> None:
        """A hang that has cost the job a rank stands. So does the loss of one, if nothing else explains it."""
        self._hang = None
        if blame and not self.incidents:
            ranks, cause = ranges_of(blame), blame[min(blame)]
            rank = min(blame) if len(blame) == 1 else None
            self.incidents = [Incident(self._step, HANG, rank, f"{name_ranges(ranks)} {cause}")]


def say(incident: Incident) -> None:
    print(f"lbsummary: {incident}", file=sys.stderr, flush=True)


def _by_place(ranks: Mapping[tuple[Any, ...], Ranges]) -> dict[str, Ranges]:
    """The smallest group first. Under a trainer all ranks are at one line of the user's, so its own lines are added."""
    is_one_line = len({label[0] for label in ranks}) == 1 < len(ranks)
    groups: dict[str, Ranges] = {}
    for label, its in ranks.items():
        place = f"{label[0]}, inside {label[1]}" if is_one_line and label[1] != label[0] else label[0]
        groups[place] = joined([groups.get(place, ()), its])
    return dict(sorted(groups.items(), key=lambda item: (count_of(item[1]), item[1])))


def _where(place: str, ranks: Ranges) -> str:
    verb = "is" if count_of(ranks) == 1 else "are"
    return f"{name_ranges(ranks)} {verb} {f'at {place}' if place else 'elsewhere'}"


def _apart(silent: Ranges, groups: Mapping[str, Ranges], labels: Mapping[tuple[Any, ...], Ranges]) -> int | None:
    """The one rank that does not answer, that alone does not wait for the others, or that alone has its place."""
    busy = joined(ranks for label, ranks in labels.items() if label == ELSEWHERE or not Place(*label).seems_to_wait)
    alone = joined(ranks for ranks in groups.values() if count_of(ranks) == 1)
    if silent:
        return _only_rank(silent)
    if len(groups) == 1:
        return None
    return _only_rank(busy if count_of(busy) == 1 else alone)


def _only_rank(ranks: Ranges) -> int | None:
    if count_of(ranks) != 1:
        return None
    ((first, _),) = ranks
    return first
