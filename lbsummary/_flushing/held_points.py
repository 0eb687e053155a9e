"""The points that rank 0 holds back until they are whole, with automatic flushing.

The clock cuts through steps, so the parts of a point come in different rounds. Each rank says how far it has come with
each series that it logs. A point is written once all of those have gone on to a later step, or once none owes its part
and nothing has been added for a period. It is not known who logs a new series, so its first point also waits, for a
limited time, for each other rank to record something more and to go beyond that step.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from .._base.notices import Notices
from .._exchange.effects import Write
from .._records import Batch, merge_batches
from .._records.base import Position, Series
from .._records.bookkeeping import PROGRESS, Pace, Progress

_MOST_HELD = 2**28
_MOST_REMEMBERED = 2**24  # Bytes of written points, kept in case a part of one comes later.
_LONGEST_WAIT_FOR_A_NEW_SERIES = 30.0
_BEFORE_ALL: Position = (-1, 0, 0)


class ProgressKeeper:
    """One rank's notes of the steps that it has logged."""

    def __init__(self) -> None:
        self._latest: dict[Series, Position] = {}
        # A series that was last logged at the rank's greatest step counts in the same steps as the busiest ones, and
        # when those go on, it has skipped the step. One that lags, such as one by epoch, has steps of its own.
        self._in_step: dict[Series, bool] = {}
        self._greatest = [_BEFORE_ALL, _BEFORE_ALL]  # Of Summary's calls, and of SummaryWriter's, which have laps.
        self._idle_rounds = 0

    def progress_after(self, batch: Batch) -> Progress:
        greatest = self._greatest
        self._idle_rounds = 0 if batch else self._idle_rounds + 1
        for key in batch:
            if key.call and not key.serial:
                series, position, has_laps = key.series, key.position, key.run is not None
                greatest[has_laps] = max(greatest[has_laps], position)
                self._latest[series] = max(self._latest.get(series, position), position)
                self._in_step[series] = position == greatest[has_laps]
        steps = {
            series: (latest, max(latest, _just_before(greatest[_has_laps(series)])), self._in_step[series])
            for series, latest in self._latest.items()
        }
        return Progress(steps, (self._idle_rounds, greatest[False], greatest[True]), {})


@dataclass
class _Point:
    """The records of one series and position."""

    pieces: Batch
    added_at: float

    def __post_init__(self) -> None:
        self.size = sum(record.footprint() for record in self.pieces.values())


@dataclass
class _History:
    """The points of one series that are held, and those that were written lately."""

    first_seen: float
    first_round: int
    held: dict[Position, _Point] = field(default_factory=dict)
    written: dict[Position, _Point] = field(default_factory=dict)
    last_written: Position = _BEFORE_ALL
    last_forgotten: Position = _BEFORE_ALL


class HeldPoints:
    """Rank 0's store of unfinished points. It takes each round's batch, and gives back the points that are whole."""

    def __init__(self, period: float, timeout: float, ranks: int, notices: Notices) -> None:
        self._period, self._timeout, self._notices = period, timeout, notices
        self._grace = period if ranks > 1 else 0.0  # The least wait of a new series.
        self._histories: dict[Series, _History] = {}
        self._steps: dict[Series, tuple[Position, Position, bool]] = {}
        self._absent: dict[Series, Pace] = {}
        self._pace: Pace | None = None  # Of all ranks that are still open.
        self._remembered: OrderedDict[tuple[Series, Position], int] = OrderedDict()
        self._held_bytes = self._remembered_bytes = self._round = 0

    def whole(self, batch: Batch, write: Write, now: float) -> Batch:
        """A batch without progress comes from ranks that have closed, or from the flush() of a single process."""
        progress = batch.get(PROGRESS)
        self._round += 1
        if write.complete:  # A rank that has left may have handed in its progress before its last records.
            known = progress if isinstance(progress, Progress) and not write.deserted else None
            self._steps, self._absent, self._pace = (known.steps, known.absent, known.pace) if known else ({}, {}, None)
        whole = batch.copy()  # Unlike building a dict, this hashes no key again.
        others = {key: whole.pop(key) for key in batch if not key.serial}
        self._hold({key: record for key, record in others.items() if key.call}, now)
        hasty = write.urgent or write.last or (write.complete and progress is None)
        for series, history in self._histories.items():
            if history.held and (hasty or (write.complete and not self._may_gain_a_rank(series, now))):
                whole |= self._take(series, now, hasty, write.complete)
        # Room is made first with points that only wait for time to pass, and then with those that lack a rank.
        for crowded in (False, True) if write.complete else ():
            for series in self._histories if self._held_bytes > _MOST_HELD else ():
                whole |= self._take(series, now, hasty, True, crowded)
        if write.last and (left := [tag for (_, tag, _), history in self._histories.items() if history.held]):
            self._notices.warn(f"the last points of {_some(left)} are left out: not all ranks had given their parts")
        self._forget_oldest()
        return whole

    def _may_gain_a_rank(self, series: Series, now: float) -> bool:
        """Whether the series is new, and a rank that has not logged it may be about to."""
        history = self._histories[series]
        age = now - history.first_seen
        if age < self._grace:
            return True
        pace = self._absent.get(series) if series in self._steps else self._pace  # Else its ranks have closed.
        if pace is None or history.written or age >= min(_LONGEST_WAIT_FOR_A_NEW_SERIES, self._timeout):
            return False
        idle_rounds, *greatest = pace
        return idle_rounds >= self._round - history.first_round or greatest[_has_laps(series)] <= min(history.held)

    def _hold(self, batch: Batch, now: float) -> None:
        again: list[str] = []
        too_old: list[str] = []
        for key, record in batch.items():
            series, position = key.series, key.position
            history = self._histories.get(series) or self._histories.setdefault(series, _History(now, self._round))
            if position <= history.last_written:
                # "steps" is the topic of the writer's own warning of a repeated step, which these two replace.
                first_time = self._notices.is_new(("steps", key.tag))
                if position in history.written or position > history.last_forgotten:
                    self._reopen(series, position)
                    again += [key.tag] * first_time
                elif self._notices.is_new(("too old", key.tag)):
                    too_old.append(key.tag)
            earlier = history.held.get(position)
            pieces = {key: record} if earlier is None else merge_batches([earlier.pieces, {key: record}])
            point = history.held[position] = _Point(pieces, now)
            self._held_bytes += point.size - (0 if earlier is None else earlier.size)
        if again:
            self._notices.warn(
                f"a part of {_some(again)} came after its point or a later one was written, so the whole point is "
                "written again. A larger flush_secs= gives slow ranks more time. If your steps go back, note that "
                "all calls with one tag and step are parts of one point"
            )
        if too_old:
            self._notices.warn(
                f"a part of {_some(too_old)} came when its point was too old to be added to, so its values may "
                "be partial, and TensorBoard may hide later points. A larger flush_secs= gives slow ranks more time"
            )

    def _reopen(self, series: Series, first: Position) -> None:
        """TensorBoard forgets the points after one that is written again, so those are written again too."""
        history = self._histories[series]
        for position in [position for position in history.written if position >= first]:
            point = history.held[position] = history.written.pop(position)
            self._held_bytes += point.size
            self._remembered_bytes -= self._remembered.pop((series, position))
        history.last_written = max([history.last_forgotten, *history.written])

    def _take(self, series: Series, now: float, hasty: bool, known: bool, crowded: bool = False) -> Batch:
        """Without `known`, some rank was not heard, so a series without earlier progress may lack its parts."""
        history, whole = self._histories[series], Batch()
        for position in sorted(history.held):
            point = history.held[position]
            assumed = position, position if known else _just_before(position), True
            latest, passed, in_step = self._steps.get(series, assumed)
            is_owed, quiet = position > (passed if in_step else latest), now - point.added_at
            if position >= latest and (is_owed or not (hasty or quiet >= self._period)):
                if not is_owed or not (quiet > self._timeout or (crowded and self._held_bytes > _MOST_HELD)):
                    break
                self._notices.warn_once(
                    "far behind",
                    f"'{series[1]}' is written for step {position[1]} without a rank that logs it and is far behind",
                )
            whole |= point.pieces
            history.written[position] = history.held.pop(position)
            history.last_written = max(history.last_written, position)
            self._remembered[series, position] = point.size
            self._held_bytes -= point.size
            self._remembered_bytes += point.size
        return whole

    def _forget_oldest(self) -> None:
        while self._remembered_bytes > _MOST_REMEMBERED:
            (series, position), size = self._remembered.popitem(last=False)
            history = self._histories[series]
            del history.written[position]
            history.last_forgotten = max(history.last_forgotten, position)
            self._remembered_bytes -= size


def _has_laps(series: Series) -> bool:
    return series[2] is not None


def _just_before(position: Position) -> Position:
    lap, step, repeat = position
    return lap, step, repeat - 1


def _some(tags: list[str]) -> str:
    return f"'{tags[0]}'" + (f" and {len(tags) - 1:,} more tags" if len(tags) > 1 else "")
