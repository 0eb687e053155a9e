"""One rank's notes of the steps that it has logged, which give each record its lap, and rank 0 this rank's progress."""

import math

from .._records import Key
from .._records.base import Position, Series
from .._records.bookkeeping import Progress

BEFORE_ALL: Position = (-1, 0, 0)
# Summary's calls, SummaryWriter's and a watcher's each count their laps in their own way.
CALLS, WRITER, WATCHER = range(3)
_MOST_RUNS = 32


class _Trail:
    """What one rank has logged of one series."""

    __slots__ = ("counter", "is_in_step", "lap", "latest", "runs", "step")

    def __init__(self, counter: int) -> None:
        self.counter, self.latest, self.is_in_step = counter, BEFORE_ALL, False
        self.lap, self.step = 0, math.nan
        self.runs: list[list[int]] = []  # The steps of this lap, each run as its first, its last and its stride.

    def go_to(self, step: int) -> None:
        """A step that comes again after another one begins a new lap."""
        runs = self.runs
        self.step = step
        if step <= self.latest[1] and any(_holds(run, step) for run in runs):
            self.lap += 1
            runs.clear()
        if runs and step > runs[-1][1] and runs[-1][2] in (0, step - runs[-1][1]):
            runs[-1][1:] = step, step - runs[-1][1]
            return
        runs.append([step, step, 0])
        if len(runs) > _MOST_RUNS:  # The oldest are joined, and then also hold some steps that were not logged.
            one, other = runs[:2]
            stride = math.gcd(one[2], other[2], other[0] - one[0])
            runs[:2] = [[min(one[0], other[0]), max(one[1], other[1]), stride]]


class Trails:
    """The trails of all series."""

    def __init__(self) -> None:
        self._trails: dict[Series, _Trail] = {}
        self._greatest = [BEFORE_ALL] * 3
        self._idle_rounds, self._has_news = 0, False

    @property
    def step(self) -> int:
        """How far the program has come, for a message."""
        return max(step for _, step, _ in self._greatest)

    def placed(self, key: Key, is_placed: bool) -> Key:
        """The key with its lap. A watcher's `is_placed` already, as is a SummaryWriter's."""
        call, tag, step, _, run, lap, repeat, _ = key
        if (trail := self._trails.get((call, tag, run))) is None:
            counter = WRITER if run is not None else WATCHER if is_placed else CALLS
            trail = self._trails[call, tag, run] = _Trail(counter)
        if run is None and not is_placed:
            if step != trail.step:
                trail.go_to(step)
            if lap := trail.lap:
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
            reaches[series] = trail.latest, done, max(done, skipped[trail.counter]), trail.is_in_step, trail.counter
        return Progress(1, reaches, (self._idle_rounds, tuple(self._greatest)), {})


def _holds(run: list[int], step: int) -> bool:
    first, last, stride = run
    return first <= step <= last and (step - first) % (stride or 1) == 0


def _just_before(position: Position) -> Position:
    lap, step, repeat = position
    return lap, step, repeat - 1
