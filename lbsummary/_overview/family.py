"""The rules that hold a tensor against its own past and its neighbours: the others of its family and prefix."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .findings import DEAD, EXPLODING, NONFINITE, VANISHING, Finding
from .tags import ACTIVATIONS, GRADIENTS, WEIGHTS, Order, Tensor
from .track import Track

# In decades. A tensor's margin widens the first three.
_EXPLOSION = 1.3
_COLLAPSE = 2.0
_SUSPICION = 1.0
_ABOVE_NEIGHBOURS = 0.5
_BELOW_NEIGHBOURS = 1.0
_ROUNDING_NOISE = 4.0  # A gradient so far below the others is one that cancels, such as a bias's before a BatchNorm.

_CALM = 20  # Records after which a tensor can fall ill anew.
_LONG_DEAD = 10  # Records after which an activation that comes back is still reported.
_MOST_FINDINGS = 100  # Of each kind.


class _Outlier(NamedTuple):
    track: Track
    decades: float
    sudden: bool
    certain: bool  # Otherwise it only counts as the origin of what is certain.


class Family:
    """The weights, activations or gradients under one prefix. A step's tensors may come in several parts."""

    def __init__(self, prefix: str, name: str, position: Callable[[Tensor], tuple[int, ...]]) -> None:
        """Of two tensors that fall ill together, the one with the lesser `position` is the origin."""
        self.prefix, self.name, self._position = prefix, name, position
        self.tracks: dict[str, Track] = {}
        self.order = Order()
        self.findings: list[Finding] = []
        self.idle: dict[Track, None] = {}
        self.step: int | None = None
        self.stride = 0  # Between the last two steps.
        self.bad_records = 0  # In a row, with NaN or Inf.
        self._records = 0
        self._breadth = 0.0  # How many tensors a whole step has lately had.
        self._shared = 0.0  # How far all gradients have moved together, in decades.
        self._typical = -math.inf

    def add(self, step: int, levels: Mapping[str, float | None]) -> None:
        is_new = self.step is None or step > self.step
        if not levels.keys() <= self.tracks.keys():
            self._admit(levels, is_new)
        if is_new:
            self.stride = 0 if self.step is None else step - self.step
            self._records += 1
        live, bad, rewound = [], [], False
        for name, level in levels.items():
            track = self.tracks[name]
            if step <= track.step:
                rewound = True
                self._rewind(track, step)
            track.previous_step, track.step = track.step, step
            if level is None:
                continue
            if 0 < level < math.inf:
                live.append((track, math.log10(level)))
                if track.idle:
                    self._wake(track)
            elif level == 0:
                track.rest()
                self.idle[track] = None
            else:
                bad.append(_Outlier(track, 0.0, not self.bad_records, True))
        if is_new or rewound:
            self.step = step
        if bad:
            self._note(NONFINITE, step, bad, has_inf=math.inf in levels.values())
        self.bad_records = (self.bad_records + is_new if bad else 0) if is_new or bad else self.bad_records
        if live and self.name != WEIGHTS:
            self._weigh(step, live)

    def is_noise(self, track: Track) -> bool:
        return self.name == GRADIENTS and track.peak < self._typical - _ROUNDING_NOISE

    def withdraw(self, finding: Finding) -> None:
        self.findings.remove(finding)
        for track in self.tracks.values():
            track.last_ill.pop(finding.kind, None)

    def _admit(self, levels: Mapping[str, float | None], is_new: bool) -> None:
        self.order.extend(levels, is_new and not self.tracks.keys().isdisjoint(levels))
        for name in levels.keys() - self.tracks.keys():
            self.tracks[name] = Track(Tensor(self.prefix, self.name, name), "expert" in name.lower())

    def _rewind(self, track: Track, step: int) -> None:
        track.rewind(step)
        if not track.idle:
            self.idle.pop(track, None)
        self.findings = [found for found in self.findings if found.step < step or found.tensor != track.tensor]

    def _wake(self, track: Track) -> None:
        was_steady = track.has_a_past and not track.longest_idle and not track.is_expert
        if self.name == ACTIVATIONS and track.idle >= _LONG_DEAD and was_steady:
            self._keep(Finding(track.idle_since, DEAD, track.tensor.tag, track.tensor))
        track.wake()
        del self.idle[track]

    def _weigh(self, step: int, live: Sequence[tuple[Track, float]]) -> None:
        known = [(track, size) for track, size in live if track.has_a_past]
        is_whole = len(live) > self._breadth / 2
        self._breadth = max(len(live), 0.9 * self._breadth)
        shared = falling = self._shared
        if self.name == GRADIENTS and known:
            # A hard batch, convergence and a loss scale move all gradients at once. Only the rest is a layer's doing.
            changes = sorted([size - track.usual - shared for track, size in known])
            falling += min(changes[-1], 0.0)
            shared = falling + max(changes[len(changes) // 4], 0.0)
        expected = [min(track.peak, track.usual + shared) for track, _ in known]
        if expected and is_whole:
            self._typical = sorted(expected)[len(expected) // 2]
        top, all_rise = max(expected, default=0.0), shared - falling > _ABOVE_NEIGHBOURS
        highs, lows = [], []
        for (track, size), ceiling in zip(known, expected, strict=True):
            margin = track.margin
            if size - ceiling > _SUSPICION + margin:
                sudden = size - self._shared - track.size > _SUSPICION
                # What began at zero, or leaves a plateau slowly or with the rest, may grow as large as any other.
                neighbours = top if track.began_at_zero or all_rise or not sudden else self._typical
                certain = size - ceiling > _EXPLOSION + margin and size > neighbours + _ABOVE_NEIGHBOURS
                highs.append(_Outlier(track, size - ceiling, sudden, certain))
            if (fall := min(track.peak, track.usual + falling) - size) > _SUSPICION + margin:
                lows.append(self._low(track, size, fall, falling))
            else:
                track.lows = 0
        if highs and self._note(EXPLODING, step, highs):
            shared = falling
        if lows:
            self._note(VANISHING, min([low.track.previous_step for low in lows if low.certain], default=step), lows)
        if is_whole:
            self._shared = shared
        for track, size in live:
            track.learn(size, shared, size < (top if track.began_at_zero else self._typical))

    def _low(self, track: Track, size: float, fall: float, shared: float) -> _Outlier:
        # An expert may get few tokens, and the model's output may have zero for its target.
        excused = self.is_noise(track) or track.is_expert if self.name == GRADIENTS else self._is_output(track)
        if not track.lows:
            track.fell_suddenly = track.size + shared - size > _SUSPICION
        excused |= track.began_at_zero and not track.fell_suddenly  # It swings widely while it finds its size.
        is_low = fall > _COLLAPSE + track.margin and size < self._typical - _BELOW_NEIGHBOURS and not excused
        track.lows = track.lows + 1 if is_low else 0
        return _Outlier(track, 0.0 if excused else fall, track.fell_suddenly, track.lows >= 2)

    def _is_output(self, track: Track) -> bool:
        return self.order.places[track.tensor.name] == len(self.tracks) - 1

    def _note(self, kind: str, step: int, outliers: Sequence[_Outlier], has_inf: bool = False) -> bool:
        """Keeps the origin of those that are newly ill. Returns whether any is ill."""
        ill = [outlier for outlier in outliers if outlier.certain]
        if new := [outlier for outlier in ill if outlier.track.falls_ill(kind, self._records, _CALM)]:
            half = max(outlier.decades for outlier in new) / 2
            suspects = [o for o in outliers if not o.certain and o.decades > half and kind not in o.track.last_ill]
            track, decades, sudden, _ = min(new + suspects, key=lambda outlier: self._position(outlier.track.tensor))
            others = sum(outlier.track is not track for outlier in new)
            self._keep(Finding(step, kind, track.tensor.tag, track.tensor, decades, others, sudden, has_inf))
        return bool(ill)

    def _keep(self, finding: Finding) -> None:
        if sum(found.kind == finding.kind for found in self.findings) < _MOST_FINDINGS:
            self.findings.append(finding)
