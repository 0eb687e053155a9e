"""The points that rank 0 holds back until they are whole.

The clock cuts through steps, so the parts of a point come in different rounds. A point is written once all ranks have
flushed it or gone past it, or once nothing has been added to it for long. It is not known who logs a new series, so its
first point also waits for the ranks that have not logged it to go past.

Written points are remembered for a while. If a part of one comes after all, the whole point is written again.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base.notices import Notices
from .._records import Batch, Key, Record, merge_records
from .._records.base import Position, Series
from .._records.bookkeeping import Pace, Progress, Reach
from .._records.tensors import Shards
from .trails import BEFORE_ALL, CALLS, WRITER

LONGEST_QUIET = 30.0
_MOST_HELD = 2**28
_MOST_REMEMBERED = 2**24  # Bytes of written points, apart from each series' latest.
_MOST_REWRITTEN = 256  # Later points, for the sake of a new one that TensorBoard would hide them for.
_LATE = "late/"
_NOT_FLUSHED = 2**62


@dataclass(slots=True)
class _Point:
    """The records of one series and position."""

    pieces: Batch
    size: int
    added_at: float
    flushes: int  # The fewest that any rank had made before its part.

    @property
    def lacks_shards(self) -> bool:
        """Whether it holds only some parts of a distributed array."""
        return any(isinstance(record, Shards) and record.remainder for record in self.pieces.values())


@dataclass(eq=False, slots=True)
class _History:
    """The points of one series that are held, and those that were written lately."""

    series: Series
    first_seen: float
    first_round: int
    held: dict[Position, _Point] = field(default_factory=dict)
    written: dict[Position, _Point] = field(default_factory=dict)
    last_written: Position = BEFORE_ALL
    last_forgotten: Position = BEFORE_ALL
    is_new: bool = True
    is_pinned: bool = False  # Whether its last written point is remembered only for being that.

    @property
    def is_a_writers(self) -> bool:
        """Whether the series is a SummaryWriter's."""
        _call, _tag, run = self.series
        return run is not None


class HeldPoints:
    """Rank 0's store of unfinished points. It takes each round's records, and gives back the points that are due."""

    def __init__(self, quiet: float, ranks: int, notices: Notices) -> None:
        """A point that every rank has a part in is written after `quiet` seconds without a further one."""
        self._quiet, self._ranks, self._notices = quiet, ranks, notices
        self._histories: dict[Series, _History] = {}
        self._holding: dict[Series, _History] = {}  # Those with held points.
        self._progress: Progress | None = None  # That of all open ranks, if this round has brought it.
        self._remembered: deque[tuple[_History, Position, _Point]] = deque()  # The oldest first.
        self._held_bytes = self._remembered_bytes = self._round = 0

    def __bool__(self) -> bool:
        return bool(self._holding)

    def note(self, progress: Record | None, ranks: int) -> None:
        """Once for each round, with the number of open ranks. Progress that lacks any says nothing."""
        if isinstance(progress, Progress) and progress.ranks == ranks:
            self._progress = progress
            self._round += 1
        else:
            self._progress = None

    def hold(self, batch: Batch, flushes: int, now: float) -> None:
        """`flushes` is how many its ranks had made before."""
        for key, record in batch.items():
            self._hold(key, record, flushes, now)

    def take_flushed(self, flushed: int) -> Batch:
        """The points that have a part from before that many flushes, and those before them in their series."""

        def last_due(history: _History) -> Position | None:
            return max((position for position, point in history.held.items() if point.flushes < flushed), default=None)

        return self._take_each(last_due)

    def take_all(self) -> Batch:
        return self._take_each(lambda history: max(history.held))

    def take_due(self, now: float, awaited: int) -> Batch:
        """A point waits for a flush that a program waits for, which is the `awaited` one, however long that takes."""
        whole = self._take_each(lambda history: self._last_due(history, now, awaited))
        if self._held_bytes > _MOST_HELD:  # Room is made first with points that only wait for time to pass.
            whole |= self._take_each(self._last_unowed)
        if self._held_bytes > _MOST_HELD:
            self._notices.warn_once("far behind", "points are written without ranks that are far behind, for now")
            whole |= self.take_all()
        return whole

    def _hold(self, key: Key, record: Record, flushes: int, now: float) -> None:
        call, tag, step, _, run, lap, repeat, _ = key
        series, position = (call, tag, run), (lap, step, repeat)
        if (history := self._histories.get(series)) is None:
            history = self._histories[series] = _History(series, now, self._round)
        if position <= history.last_written:
            if position <= history.last_forgotten and self._ranks > 1 and not tag.startswith(_LATE):
                self._notices.warn_once(
                    "too old",
                    f"a part of '{tag}' came too late to be added to step {step}, so it is under '{_LATE}{tag}'",
                )
                self._hold(key._replace(tag=_LATE + tag), record, flushes, now)
                return
            self._reopen(history, position)
        self._holding[series] = history
        if (point := history.held.get(position)) is None:
            point = history.held[position] = _Point({}, 0, now, flushes)
        if (earlier := point.pieces.get(key)) is None:
            growth = record.footprint()
        else:
            record = merge_records([earlier, record])
            growth = record.footprint() - earlier.footprint()
        point.pieces[key] = record
        point.added_at = now
        point.flushes = min(flushes, point.flushes)
        point.size += growth
        self._held_bytes += growth

    def _reopen(self, history: _History, first: Position) -> None:
        """TensorBoard forgets the points after one that is written again, so those are written again too."""
        later = [position for position in history.written if position >= first]
        is_worth_it = first in history.written or (len(later) <= _MOST_REWRITTEN and first > history.last_forgotten)
        for position in later:
            point = history.written.pop(position)
            if is_worth_it:
                flushes = _NOT_FLUSHED if position == first else point.flushes
                # A copy, as the written point is still among the remembered ones.
                history.held[position] = _Point(dict(point.pieces), point.size, point.added_at, flushes)
                self._held_bytes += point.size
        if first <= history.last_forgotten:
            history.last_forgotten = BEFORE_ALL
        history.last_written = max([history.last_forgotten, *history.written])
        history.is_pinned = False

    def _last_due(self, history: _History, now: float, awaited: int) -> Position | None:
        reach = self._reach_of(history)
        last = None
        for position in sorted(history.held):
            point = history.held[position]
            quiet = self._quiet_needed(history, reach, position, now)
            if quiet is not None and (now - point.added_at < quiet or point.flushes < awaited):
                break
            last = position
        return last

    def _quiet_needed(self, history: _History, reach: Reach | None, position: Position, now: float) -> float | None:
        """For how long nothing must be added to a point before it is written. None if it is known to be whole."""
        if reach is None or history.held[position].lacks_shards:
            return LONGEST_QUIET
        if history.is_new and self._may_gain_a_rank(history, reach, position, now):
            return LONGEST_QUIET
        last_whole = reach.passed if reach.is_in_step else reach.done
        if position <= last_whole:
            return None
        if position > reach.latest:  # A rank still owes its part.
            return LONGEST_QUIET
        return self._quiet

    def _last_unowed(self, history: _History) -> Position | None:
        reach = self._reach_of(history)
        if reach is None:
            return None
        return max((position for position in history.held if position <= reach.latest), default=None)

    def _reach_of(self, history: _History) -> Reach | None:
        """None if it is not known. A series that no open rank logs is that of ranks that have closed."""
        if self._progress is None:
            return None
        if (fields := self._progress.reaches.get(history.series)) is not None:
            return Reach(*fields)
        last = max(history.held)
        counter = WRITER if history.is_a_writers else CALLS
        return Reach(latest=last, done=last, passed=last, is_in_step=False, counter=counter)

    def _may_gain_a_rank(self, history: _History, reach: Reach, position: Position, now: float) -> bool:
        """Whether a rank that has not logged the series may be about to."""
        progress = self._progress
        assert progress is not None
        fields = progress.absent.get(history.series) if history.series in progress.reaches else progress.pace
        if fields is None:
            return False
        pace = Pace(*fields)
        if pace.greatest[reach.counter] <= position:
            return True
        # A greater step says nothing of a series with steps of its own, unless the rank has recorded since.
        is_idle = pace.idle_rounds >= self._round - history.first_round
        return not reach.is_in_step and is_idle and now - history.first_seen < min(4 * self._quiet, LONGEST_QUIET)

    def _take_each(self, last_due: Callable[[_History], Position | None]) -> Batch:
        whole: Batch = {}
        for history in list(self._holding.values()):
            if (last := last_due(history)) is not None:
                self._take(history, last, whole)
        while self._remembered_bytes > _MOST_REMEMBERED:
            self._forget_oldest()
        return whole

    def _take(self, history: _History, last: Position, whole: Batch) -> None:
        if history.is_pinned:
            self._forget(history, history.last_written)
        held = history.held
        due = [last] if len(held) == 1 else sorted(position for position in held if position <= last)
        for position in due:
            point = history.written[position] = held.pop(position)
            lap, step, repeat = position
            is_replaced = (lap, step, repeat + 1) in held and not history.is_a_writers  # A watcher wrote the step anew.
            if not is_replaced:
                whole |= point.pieces
            self._remembered.append((history, position, point))
            self._held_bytes -= point.size
            self._remembered_bytes += point.size
        history.last_written, history.is_new = last, False
        if not held:
            del self._holding[history.series]

    def _forget_oldest(self) -> None:
        history, position, point = self._remembered.popleft()
        self._remembered_bytes -= point.size
        if history.written.get(position) is not point:  # It has been reopened.
            return
        if position == history.last_written:  # Any rank may still be at that step.
            history.is_pinned = True
        else:
            self._forget(history, position)

    def _forget(self, history: _History, position: Position) -> None:
        del history.written[position]
        history.last_forgotten, history.is_pinned = max(history.last_forgotten, position), False
