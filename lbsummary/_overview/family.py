"""What the rules remember of each tensor, and of each family: the weights, activations or gradients of one model."""

import math
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .findings import MOST_FINDINGS, Finding
from .tags import ACTIVATION_GRADIENTS, GRADIENTS, TENSORS, Order, Tensor

_ROUNDING_NOISE = 4.0  # A gradient so far below the others is one that cancels, such as a bias's before a BatchNorm.
_MOST_PEAKS = 64
_NEVER = -(2**64)
_LEARNING = 2  # Records before a tensor has a past.
_SLOWEST_DRIFT, _FASTEST_DRIFT = 0.01, 0.6  # Decades a record.
_CATCHING_UP = 0.3
_ZEROS_AT_FIRST = 2  # So many are what a zero-initialised layer shows, and are no sign of one that is often idle.


class Detail(NamedTuple):
    """What else is known of a tensor at a step, beside its level."""

    rank: int | None = None  # The one that holds its NaN or Inf, or else its greatest value, if that rank stands out.
    fingerprint: Hashable = None  # It changes when the tensor does.


@dataclass(slots=True, eq=False)
class Track:
    """The past of one tensor. Its sizes are in decades: the logarithm of a level."""

    tensor: Tensor
    is_expert: bool
    step: int = _NEVER
    previous_step: int = _NEVER
    records: int = 0  # Those with a finite level above zero.
    size: float = 0.0  # The latest, less the movement that the whole family has shared.
    usual: float = 0.0  # Likewise.
    peak: float = 0.0
    scatter: float = 0.0  # The typical change from one record to the next.
    lows: int = 0  # Records in a row that were far below the usual size.
    fell_suddenly: bool = False
    has_lived: bool = False
    began_at_zero: bool = False
    idle: int = 0  # Records in a row with all zeros.
    idle_since: int = _NEVER
    longest_idle: int = 0
    first_step: int = _NEVER  # Of its first size.
    first_size: float = 0.0
    greatest: float = -math.inf
    base: float = math.inf  # The least that `greatest` has been, less the allowance for its age.
    base_record: tuple[int, float] = (0, 0.0)  # The step and size then.
    peaks: list[tuple[int, float]] = field(default_factory=list)  # Some steps, and `greatest` at each.
    detail: Detail = field(default_factory=Detail)
    unchanged_since: int = _NEVER
    present_since: int = _NEVER  # From this step on, each record of its family has had it, and not as zeros.
    last_ill: dict[str, int] = field(default_factory=dict)  # For each kind of anomaly, the number of its last record.

    @property
    def has_a_past(self) -> bool:
        return self.records >= _LEARNING

    @property
    def margin(self) -> float:
        """A restless tensor, or one with a short past, must stray farther to be an anomaly."""
        return 2 * self.scatter + max(1 / self.records, self._warm_up)

    def allowance_at(self, step: int) -> float:
        """Training may make a tensor grow in proportion to the steps so far."""
        return math.log10(max(step - self.first_step, 1))

    @property
    def _warm_up(self) -> float:
        """The growth since the record before that goes with the square of time, as in a warm-up."""
        ages = (max(step - self.first_step, 0) + 1 for step in (self.step, self.previous_step))
        return min(2 * math.log10(operator.truediv(*ages)), _FASTEST_DRIFT) if self.step > self.previous_step else 0.0

    def move_to(self, step: int, family_step: int | None, detail: Detail) -> bool:
        """`family_step` is that of the family's record before. Returns whether the tensor is known to have changed."""
        is_same = detail.fingerprint is not None and detail.fingerprint == self.detail.fingerprint
        has_changed = not is_same and None not in (detail.fingerprint, self.detail.fingerprint)
        if not is_same:
            self.unchanged_since = step
        if self.idle or self.step == _NEVER or (family_step is not None and self.step < family_step):
            self.present_since = step
        self.previous_step, self.step, self.detail = self.step, step, detail
        return has_changed

    def learn(self, size: float, shared: float, is_small: bool) -> None:
        """Follow the size, but too slowly to follow an explosion. `is_small` holds it against the neighbours."""
        records = self.records = self.records + 1
        own = size - shared
        if records <= _LEARNING:
            self.usual, self.peak = own, size if records == 1 else max(size, self.peak)
            self.has_lived = True
        else:
            drift = self._warm_up + _SLOWEST_DRIFT
            rise = drift + _CATCHING_UP if is_small else drift
            gap = own - self.usual
            self.usual += rise if gap > rise else -drift if gap < -drift else gap
            if size > self.peak:
                self.peak = min(size, self.peak + rise)
            jump = abs(own - self.size)
            self.scatter += ((jump if jump < 1 else 1) - self.scatter) / (records if records < 20 else 20)
        self.size = own
        self._learn_growth(size)

    def _learn_growth(self, size: float) -> None:
        if self.records == 1:
            self.first_step, self.first_size, self.greatest, self.base, self.peaks = self.step, size, size, math.inf, []
        self.greatest = max(size, self.greatest)
        if (base := self.greatest - self.allowance_at(self.step)) < self.base:
            self.base, self.base_record = base, (self.step, self.greatest)
        if self.tensor.family == TENSORS:
            if len(self.peaks) >= _MOST_PEAKS:  # The older half is thinned out, so a slow growth stays in sight.
                del self.peaks[1 : _MOST_PEAKS // 2 : 2]
            self.peaks.append((self.step, self.greatest))

    def rest(self) -> None:
        """The level is zero."""
        if not self.idle:
            self.idle_since = self.step
        self.idle += self.step > self.previous_step or not self.idle
        self.began_at_zero |= not self.has_lived

    def wake(self) -> None:
        if self.has_lived or self.idle > _ZEROS_AT_FIRST:
            self.longest_idle = max(self.longest_idle, self.idle)
        self.idle = 0

    def rewind(self, step: int) -> None:
        """The records from this step on are replaced."""
        if step < self.step:
            self.records = 0
        if self.idle_since >= step:
            self.idle = 0
        self.lows, self.detail = 0, Detail()
        self.peaks = [record for record in self.peaks if record[0] < step]
        self.last_ill.clear()

    def falls_ill(self, kind: str, record: int, calm: int) -> bool:
        """Notes an anomaly, and tells whether it is new: the first of its kind for `calm` records."""
        last, self.last_ill[kind] = self.last_ill.get(kind), record
        return last is None or record - last > calm


class Frame(NamedTuple):
    """One record of a family, held against its past. Sizes are in decades."""

    step: int
    live: list[tuple[Track, float]]  # Those with a finite level above zero, and their sizes.
    bad: list[Track]  # Those with NaN or Inf.
    has_inf: bool
    expected: dict[Track, float]  # For the live ones that have a past: the greatest size that is usual.
    shared: float  # How far all gradients have moved together since the run began.
    falling: float  # The same, without a rise in this record.
    is_whole: bool  # Whether it holds most of the family.


class Family:
    """The weights, activations or gradients under one prefix, or the other tensors. A step may come in parts."""

    def __init__(self, prefix: str, name: str) -> None:
        self.prefix, self.name = prefix, name
        self.tracks: dict[str, Track] = {}
        self.order = Order()
        self.findings: list[Finding] = []
        self.idle: dict[Track, None] = {}
        self.step: int | None = None
        self.stride = 0  # Between the last two steps.
        self.records = 0
        self.bad_records = 0  # In a row, with NaN or Inf.
        self.changing_records = 0  # In a row, in which some tensor has changed.
        self.shared = 0.0  # As in the latest whole Frame.
        self.typical = -math.inf  # The median of the expected sizes.
        self._breadth = 0.0  # How many tensors a whole step has lately had.

    def read(self, step: int, levels: Mapping[str, float | None], details: Mapping[str, Detail]) -> Frame:
        """Take in a record. After the rules have seen the frame, call `learn` with it."""
        is_new = self.step is None or step > self.step
        if not levels.keys() <= self.tracks.keys():
            self._admit(levels, is_new)
        live, bad, is_rewound, has_changed = [], [], False, False
        for name, level in levels.items():
            track = self.tracks[name]
            if step <= track.step:
                is_rewound = True
                self._rewind(track, step)
            has_changed |= track.move_to(step, self.step if is_new else None, details.get(name, Detail()))
            if level == 0:
                track.rest()
                self.idle[track] = None
            elif level is not None and level < math.inf:
                live.append((track, math.log10(level)))
            elif level is not None:
                bad.append(track)
        if is_new:
            self.stride, self.records = 0 if self.step is None else step - self.step, self.records + 1
            self.changing_records = self.changing_records + 1 if has_changed else 0
        if is_new or is_rewound:
            self.step = step
        self.bad_records = (self.bad_records + is_new if bad else 0) if is_new or bad else self.bad_records
        return self._frame(step, live, bad, math.inf in levels.values())

    def learn(self, frame: Frame, has_exploded: bool) -> None:
        shared, top = frame.falling if has_exploded else frame.shared, max(frame.expected.values(), default=0.0)
        if frame.is_whole:
            self.shared = shared
        for track, size in frame.live:
            track.learn(size, shared, size < (top if track.began_at_zero else self.typical))
            if track.idle:
                track.wake()
                del self.idle[track]

    def is_noise(self, track: Track) -> bool:
        return self.name == GRADIENTS and track.peak < self.typical - _ROUNDING_NOISE

    def keep(self, finding: Finding) -> None:
        if sum(found.kind == finding.kind for found in self.findings) < MOST_FINDINGS:
            self.findings.append(finding)

    def withdraw(self, finding: Finding) -> None:
        self.findings.remove(finding)
        for track in self.tracks.values():
            track.last_ill.pop(finding.kind, None)

    def _admit(self, levels: Mapping[str, float | None], is_new: bool) -> None:
        names = list(levels)[:: -1 if self.name == ACTIVATION_GRADIENTS else 1]  # Those are recorded backwards.
        self.order.extend(names, is_new and not self.tracks.keys().isdisjoint(levels))
        for name in levels.keys() - self.tracks.keys():
            self.tracks[name] = Track(Tensor(self.prefix, self.name, name), "expert" in name.lower())

    def _rewind(self, track: Track, step: int) -> None:
        track.rewind(step)
        if not track.idle:
            self.idle.pop(track, None)
        self.findings = [found for found in self.findings if found.step < step or found.tensor != track.tensor]

    def _frame(self, step: int, live: list[tuple[Track, float]], bad: list[Track], has_inf: bool) -> Frame:
        known = [(track, size) for track, size in live if track.has_a_past]
        is_whole = len(live) > self._breadth / 2
        self._breadth = max(len(live), 0.9 * self._breadth) if live else self._breadth
        shared = falling = self.shared
        if self.name == GRADIENTS and known:
            # A hard batch, convergence and a loss scale move all gradients at once. Only the rest is a layer's doing.
            changes = sorted([size - track.usual - shared for track, size in known])
            falling += min(changes[-1], 0.0)
            shared = falling + max(changes[len(changes) // 4], 0.0)
        expected = {track: min(track.peak, track.usual + shared) for track, _ in known}
        if expected and is_whole:
            self.typical = sorted(expected.values())[len(expected) // 2]
        return Frame(step, live, bad, has_inf, expected, shared, falling, is_whole)
