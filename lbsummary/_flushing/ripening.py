"""With automatic flushing, rank 0 holds each point until it is whole.

The clock cuts through steps, so the parts of a point come in different rounds. Each rank says how far it has come with
each series that it logs. A point is written once all of those have gone on to a later step, or once none owes its part
and nothing has been added for a period.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from .._base.notices import Notices
from .._exchange.effects import Write
from .._records import Batch, merge_batches
from .._records.bookkeeping import PROGRESS, Progress, SeriesName
from .._records.ported import AS_CALLED, LEAST_POSITION, step_at

_MOST_HELD = 2**28
_MOST_REMEMBERED = 2**24  # Bytes of written points, kept in case a part of one comes later.


class ProgressKeeper:
    """On each rank: notes the steps that it has logged."""

    def __init__(self) -> None:
        self._latest: dict[SeriesName, int] = {}
        # A series that was last logged at the rank's greatest step counts in the same steps as the busiest ones, and
        # when those go on, it has skipped the step. One that lags, such as one by epoch, has steps of its own.
        self._in_step: dict[SeriesName, bool] = {}
        # SummaryWriter's positions are not comparable with steps, so each of the two has a greatest of its own.
        self._greatest = {False: -(2**63), True: LEAST_POSITION}

    def progress_after(self, batch: Batch) -> Progress:
        greatest = self._greatest
        for key in batch:
            if not key.tag:
                continue
            series, step, is_position = key[:2], key.step, key.step >= LEAST_POSITION
            greatest[is_position] = max(greatest[is_position], step)
            self._latest[series] = max(self._latest.get(series, step), step)
            self._in_step[series] = step == greatest[is_position]
        return Progress(
            {
                series: (step, max(step, greatest[step >= LEAST_POSITION] - 1), self._in_step[series])
                for series, step in self._latest.items()
            }
        )


@dataclass
class _Point:
    pieces: Batch
    added_at: float

    def __post_init__(self) -> None:
        self.size = sum(record.footprint() for record in self.pieces.values())


@dataclass
class _Series:
    first_seen: float
    held: dict[int, _Point] = field(default_factory=dict)
    written: dict[int, _Point] = field(default_factory=dict)
    last_written: float = -math.inf  # Steps.
    last_forgotten: float = -math.inf


class Ripening:
    """On rank 0: takes each round's batch, and gives back the points that are whole."""

    def __init__(self, period: float, timeout: float, ranks: int, notices: Notices) -> None:
        self._period, self._timeout, self._notices = period, timeout, notices
        self._grace = period if ranks > 1 else 0.0  # For a rank that logs a new tag too, but has not begun to.
        self._series: dict[SeriesName, _Series] = {}
        self._steps: dict[SeriesName, tuple[int, int, bool]] = {}
        self._remembered: OrderedDict[tuple[SeriesName, int], int] = OrderedDict()
        self._held_bytes = self._remembered_bytes = 0

    def ripe(self, batch: Batch, write: Write, now: float) -> Batch:
        """A batch without progress comes from ranks that have closed, or from the flush() of a single process."""
        progress = batch.get(PROGRESS)
        if write.complete:  # A rank that has left may have handed in its progress before its last records.
            self._steps = progress.steps if isinstance(progress, Progress) and not write.deserted else {}
        self._hold(batch, now)
        hasty = write.urgent or write.last or (write.complete and progress is None)
        ripe: Batch = {key: record for key, record in batch.items() if key.call == AS_CALLED}
        for name, series in self._series.items():
            if series.held and (hasty or (write.complete and now - series.first_seen >= self._grace)):
                self._pick(name, series, now, hasty, write.complete, ripe)
        # Room is made first with points that only wait for time to pass, and then with those that lack a rank.
        for crowded in (False, True) if write.complete else ():
            for name, series in self._series.items() if self._held_bytes > _MOST_HELD else ():
                self._pick(name, series, now, hasty, True, ripe, crowded)
        if write.last and (left := [name[1] for name, series in self._series.items() if series.held]):
            self._notices.warn(f"the last points of {_some(left)} are left out: not all ranks had given their parts")
        self._forget_oldest()
        return ripe

    def _hold(self, batch: Batch, now: float) -> None:
        again: list[str] = []
        too_old: list[str] = []
        for key, record in batch.items():
            if not key.tag:
                continue
            series = self._series.get(key[:2]) or self._series.setdefault(key[:2], _Series(now))
            if key.step <= series.last_written:
                # "steps" is the topic of the writer's own warning of a repeated step, which these two replace.
                first_time = self._notices.is_new(("steps", key.tag))
                if key.step in series.written or key.step > series.last_forgotten:
                    self._reopen(key[:2], series, key.step)
                    again += [key.tag] * first_time
                elif self._notices.is_new(("too old", key.tag)):
                    too_old.append(key.tag)
            earlier = series.held.get(key.step)
            pieces = {key: record} if earlier is None else merge_batches([earlier.pieces, {key: record}])
            point = series.held[key.step] = _Point(pieces, now)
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

    def _reopen(self, name: SeriesName, series: _Series, first_step: int) -> None:
        """TensorBoard forgets the points after one that is written again, so those are written again too."""
        for step in [step for step in series.written if step >= first_step]:
            point = series.held[step] = series.written.pop(step)
            self._held_bytes += point.size
            self._remembered_bytes -= self._remembered.pop((name, step))
        series.last_written = max(series.last_forgotten, max(series.written, default=-math.inf))

    def _pick(
        self,
        name: SeriesName,
        series: _Series,
        now: float,
        hasty: bool,
        known: bool,
        ripe: Batch,
        crowded: bool = False,
    ) -> None:
        """Without `known`, some rank was not heard, so a series without earlier progress may lack its parts."""
        for step in sorted(series.held):
            point = series.held[step]
            latest, passed, in_step = self._steps.get(name, (step, step if known else step - 1, True))
            settled = passed if in_step else latest
            quiet = now - point.added_at
            if step >= latest and not (step <= settled and (hasty or quiet >= self._period)):
                if step <= settled or not (quiet > self._timeout or (crowded and self._held_bytes > _MOST_HELD)):
                    return
                self._notices.warn_once(
                    "unripe",
                    f"'{name[1]}' is written for step {step_at(step)} without a rank that logs it and is far behind",
                )
            ripe |= point.pieces
            series.written[step] = series.held.pop(step)
            series.last_written = max(series.last_written, step)
            self._remembered[name, step] = point.size
            self._held_bytes -= point.size
            self._remembered_bytes += point.size

    def _forget_oldest(self) -> None:
        while self._remembered_bytes > _MOST_REMEMBERED:
            (name, step), size = self._remembered.popitem(last=False)
            series = self._series[name]
            del series.written[step]
            series.last_forgotten = max(series.last_forgotten, step)
            self._remembered_bytes -= size


def _some(tags: list[str]) -> str:
    return f"'{tags[0]}'" + (f" and {len(tags) - 1:,} more tags" if len(tags) > 1 else "")
