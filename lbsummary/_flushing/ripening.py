"""With automatic flushing, rank 0 holds each point until it is whole.

The clock cuts through steps, so the parts of a point come in different rounds. Each rank says how far it has come with
each series that it logs. A point is written once all of those have gone on to a later step, or once none owes its part
and nothing has been added for a period.
"""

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
                series: (step, max(step, greatest[step >= LEAST_POSITION] - 1) if self._in_step[series] else step)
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


class Ripening:
    """On rank 0: takes each round's batch, and gives back the points that are whole."""

    def __init__(self, period: float, timeout: float, ranks: int, notices: Notices) -> None:
        self._period, self._timeout, self._notices = period, timeout, notices
        self._grace = period if ranks > 1 else 0.0  # For a rank that logs a new tag too, but has not begun to.
        self._series: dict[SeriesName, _Series] = {}
        self._steps: dict[SeriesName, tuple[int, int]] = {}
        self._remembered: OrderedDict[tuple[SeriesName, int], int] = OrderedDict()
        self._held_bytes = self._remembered_bytes = 0

    def ripe(self, batch: Batch, write: Write, now: float) -> Batch:
        """A batch without progress comes from ranks that have closed, or from the flush() of a single process."""
        progress = batch.get(PROGRESS)
        if write.complete:
            self._steps = progress.steps if isinstance(progress, Progress) else {}
        self._hold(batch, now)
        hasty = write.urgent or write.last or (write.complete and progress is None)
        ripe: Batch = {key: record for key, record in batch.items() if key.call == AS_CALLED}
        for name, series in self._series.items():
            if series.held and (hasty or (write.complete and now - series.first_seen >= self._grace)):
                self._pick(name, series, now, hasty, write.complete, ripe)
        if write.last and (left := [name[1] for name, series in self._series.items() if series.held]):
            self._notices.warn(f"the last points of {_some(left)} are left out: not all ranks had given their parts")
        self._forget_oldest()
        return ripe

    def _hold(self, batch: Batch, now: float) -> None:
        again: list[str] = []
        for key, record in batch.items():
            if not key.tag:
                continue
            series = self._series.get(key[:2]) or self._series.setdefault(key[:2], _Series(now))
            if key.step in series.written:
                self._reopen(key[:2], series, key.step)
                if self._notices.is_new(("steps", key.tag)):  # The writer's own warning of a repeated step.
                    again.append(key.tag)
            earlier = series.held.get(key.step)
            pieces = {key: record} if earlier is None else merge_batches([earlier.pieces, {key: record}])
            point = series.held[key.step] = _Point(pieces, now)
            self._held_bytes += point.size - (0 if earlier is None else earlier.size)
        if again:
            self._notices.warn(
                f"a part of {_some(again)} came after its point was written, so the whole point is written again. "
                "A larger flush_secs= gives slow ranks more time"
            )

    def _reopen(self, name: SeriesName, series: _Series, first_step: int) -> None:
        """TensorBoard forgets the points after one that is written again, so those are written again too."""
        for step in [step for step in series.written if step >= first_step]:
            point = series.held[step] = series.written.pop(step)
            self._held_bytes += point.size
            self._remembered_bytes -= self._remembered.pop((name, step))

    def _pick(self, name: SeriesName, series: _Series, now: float, hasty: bool, known: bool, ripe: Batch) -> None:
        """Without `known`, some rank was not heard, so a series without earlier progress may lack its parts."""
        for step in sorted(series.held):
            point = series.held[step]
            latest, settled = self._steps.get(name, (step, step if known else step - 1))
            quiet = now - point.added_at
            if step >= latest and not (step <= settled and (hasty or quiet >= self._period)):
                if step <= settled or (quiet <= self._timeout and self._held_bytes <= _MOST_HELD):
                    return
                self._notices.warn_once(
                    "unripe",
                    f"'{name[1]}' is written for step {step_at(step)} without a rank that logs it and is far behind",
                )
            ripe |= point.pieces
            series.written[step] = series.held.pop(step)
            self._remembered[name, step] = point.size
            self._held_bytes -= point.size
            self._remembered_bytes += point.size

    def _forget_oldest(self) -> None:
        while self._remembered_bytes > _MOST_REMEMBERED:
            (name, step), size = self._remembered.popitem(last=False)
            del self._series[name].written[step]
            self._remembered_bytes -= size


def _some(tags: list[str]) -> str:
    return f"'{tags[0]}'" + (f" and {len(tags) - 1:,} more tags" if len(tags) > 1 else "")
