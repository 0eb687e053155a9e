"""One rank's notes of the steps that it has logged, which give each record its lap, and rank 0 this rank's progress."""

import math
from dataclasses import dataclass, field

from .._records import Key
from .._records.base import Position, Series
from .._records.bookkeeping import Pace, Progress

BEFORE_ALL: Position = (-1, 0, 0)
# Summary's calls, SummaryWriter's and a watcher's each count their laps in their own way.
CALLS, WRITER, WATCHER = range(3)
_MOST_RUNS = 32


@dataclass(slots=True)
class _Run:
    """Evenly spaced steps. The stride of a single one is 0."""

    first: int
    last: int
    stride: int = 0

    def holds(self, step: int) -> bool:
        return self.first <= step <= self.last and (step - self.first) % max(self.stride, 1) == 0

    def extend_to(self, step: int) -> bool:
        """Returns whether the step continues this run."""
        stride = step - self.last
        if stride <= 0 or self.stride not in (0, stride):
            return False
        self.last, self.stride = step, stride
        return True

    def joined_with(self, other: "_Run") -> "_Run":
        """It may also hold some steps that neither does."""
        stride = math.gcd(self.stride, other.stride, other.first - self.first)
        return _Run(min(self.first, other.first), max(self.last, other.last), stride)


@dataclass(slots=True)
class _Trail:
    """What one rank has logged of one series."""

    counter: int
    latest: Position = BEFORE_ALL
    is_in_step: bool = False
    lap: int = 0
    step: int | None = None  # That of the last call.
    runs: list[_Run] = field(default_factory=list)  # The steps of this lap.

    def go_to(self, step: int) -> None:
        """A step that comes again after another one begins a new lap."""
        runs = self.runs
        self.step = step
        _, latest_step, _ = self.latest
        if step <= latest_step and any(run.holds(step) for run in runs):
            self.lap += 1
            runs.clear()
        if runs and runs[-1].extend_to(step):
            return
        runs.append(_Run(step, step))
        if len(runs) > _MOST_RUNS:
            oldest = runs.pop(0)
            runs[0] = oldest.joined_with(runs[0])


class Trails:
    """The trails of all series."""

    def __init__(self) -> None:
        self._trails: dict[Series, _Trail] = {}
        self._greatest = [BEFORE_ALL] * 3  # For each way to count laps.
        self._idle_rounds, self._has_news = 0, False

    @property
    def step(self) -> int:
        """How far the program has come, for a message."""
        return max(step for _, step, _ in self._greatest)

    def placed(self, key: Key, is_placed: bool) -> Key:
        """The key with its lap. A watcher's `is_placed` already, as is a SummaryWriter's."""
        call, tag, step, _, run, lap, repeat, _ = key
        if (trail := self._trails.get((call, tag, run))) is None:
            trail = self._trails[call, tag, run] = _Trail(_counter_of(key, is_placed))
        if run is None and not is_placed:
            if step != trail.step:
                trail.go_to(step)
            lap = trail.lap
            if lap > 0:
                key = key._replace(lap=lap)
        position = lap, step, repeat
        if position > trail.latest:
            trail.latest = position
        # A series that was last logged at the rank's greatest step counts in the same steps as the busiest ones, and
        # when those go on, it has skipped the step. One that lags, such as one by epoch, has steps of its own.
        trail.is_in_step = position >= self._greatest[trail.counter]
        if trail.is_in_step:
            self._greatest[trail.counter] = position
        self._has_news = True
        return key

    def progress(self) -> Progress:
        self._idle_rounds = 0 if self._has_news else self._idle_rounds + 1
        self._has_news = False
        skipped = [_just_before(position) for position in self._greatest]
        reaches = {}
        for series, trail in self._trails.items():
            # Only Summary's calls add to a point. A writer's call and a watcher's step each give their whole part.
            done = _just_before(trail.latest) if trail.counter == CALLS else trail.latest
            passed = max(done, skipped[trail.counter])
            reaches[series] = trail.latest, done, passed, trail.is_in_step, trail.counter  # A Reach, as it travels.
        pace = Pace(self._idle_rounds, tuple(self._greatest))
        return Progress(ranks=1, reaches=reaches, pace=tuple(pace), absent={})


def _counter_of(key: Key, is_placed: bool) -> int:
    if key.run is not None:
        return WRITER
    return WATCHER if is_placed else CALLS


def _just_before(position: Position) -> Position:
    lap, step, repeat = position
    return lap, step, repeat - 1
