"""Holds the points of two logs against each other, a step at a time, and keeps count of what it leaves out.

Two correct runs differ by rounding. So each statistic is held against the size of its tensor, not against itself, and
what rounding alone decides is no evidence.
"""

import functools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from ..._overview.cards import is_card
from ..._overview.observations import COUNTS, HISTOGRAM, level_of
from ..._overview.order import in_order_of_computing
from ..._overview.tags import ACTIVATION_GRADIENTS, GRADIENTS, OPTIMIZER, UPDATES, WEIGHTS, split_statistic, tensor_of
from .points import Kind, Value, is_chosen, source_of

Points = Mapping[str, Value]
_Tensors = dict[str, dict[str, float]]  # By source and statistic.

_HISTOGRAM_MEAN = "histogram's mean"
_SIZES, _EXTREMES = ("2norm", "rms", "stdev", HISTOGRAM), ("min", "max", "absmax")
_SMOOTH = ("", "mean", _HISTOGRAM_MEAN, *_SIZES, *_EXTREMES)
_LEEWAY_OF_EXTREMES = 10  # One element's rounding errors do not average out, as those in a norm do.
_LEAST_SIZE_OF_A_MEAN = 0.01  # At the default tolerance, that allows float32's rounding of elements near 1.
_LEAST_SIZE_OF_A_SCALAR = 1e-9  # The same for float64's. Any scalar may be a mean, as from `reduce_mean`.
_LOUDEST_NOISE = 1e-4  # Of the median gradient.
_PERCENTILE = re.compile(r"p[\d.]+")
_TIMING = re.compile(r"(runtime|per_sec|per_second)$")  # As the trainers name them.
_ONE_RANK = re.compile(r"^(model\d+/)?rank\d+/")

TIMINGS, NO_NUMBERS = "timings and single ranks' values, unless --tags chooses them", "images, text and the like"
NOISE = "parameters whose gradient is rounding noise in both runs"
LONE_MEANS = "means near zero, of tensors whose size is not logged"
ROUGH = "percentiles and shares, which rounding can move, unless --rtol is 0"
SCALED = "a factor that all activation gradients share, as from the number of ranks or a loss scale"


class Result(NamedTuple):
    """How one tensor or scalar compares at a step, by the statistic that differs most, or else by its size."""

    source: str
    statistic: str
    a: float
    b: float
    error: float  # Relative to the size in B.
    differs: bool


class Comparison:
    """The rules by which points differ. Its memory grows with the tags."""

    def __init__(self, kinds: Sequence[Mapping[str, Kind]], globs: Sequence[str], rtol: float, atol: float) -> None:
        self.left_out: dict[str, dict[str, None]] = {}  # By reason, the tags in the order of meeting them.
        self._kinds, self._globs, self._rtol, self._atol = kinds, globs, rtol, atol
        self._noise: set[tuple[str, str]] = set()  # Parameters, by prefix and name.
        self.takes = functools.cache(self._takes)
        self._source_of = functools.cache(source_of)

    def results(self, a: Points, b: Points, tags: Sequence[str]) -> list[Result]:
        """The results of a step for the `tags` that both have, in the order of computing. Empty if all agree."""
        if all(a[tag] == b[tag] for tag in tags):
            return []
        ours, theirs, chosen = self._tensors(a, 0), self._tensors(b, 1), self._tensors({t: a[t] for t in tags}, 0)
        self._find_noise(ours, theirs)
        self._divide_by_shared_factor(ours, theirs)
        found = {
            source: self._result(source, names, ours[source], theirs[source])
            for source in chosen
            if (names := [name for name in chosen[source] if name in theirs.get(source, ())])
        }
        for source in [source for source in found if found[source].differs and self._is_noise(source)]:
            self._leave_out(NOISE, source)
            del found[source]
        if not any(result.differs for result in found.values()):
            return []
        return [found[source] for source in in_order_of_computing(ours) if source in found]

    def _takes(self, tag: str, side: int) -> bool:
        """Whether a tag is compared at all."""
        kind = self._kinds[side][tag]
        if is_card(tag) or not is_chosen(tag, self._globs):
            return False
        owner = tag.rpartition("/")[0]
        is_of_ranks = any(f"{owner}/max_rank" in kinds for kinds in self._kinds) and (
            split_statistic(tag)[1] or tag.endswith("_rank")
        )
        if kind is Kind.OTHER:
            self._leave_out(NO_NUMBERS, tag)
        elif not self._globs and (is_of_ranks or _TIMING.search(tag) or _ONE_RANK.match(tag)):
            self._leave_out(TIMINGS, owner if is_of_ranks else tag)
        else:
            return True
        return False

    def _leave_out(self, reason: str, tag: str) -> None:
        self.left_out.setdefault(reason, {})[tag] = None

    def _tensors(self, points: Points, side: int) -> _Tensors:
        tensors: _Tensors = {}
        for tag, value in points.items():
            source, statistic = self._source_of(tag, self._kinds[side][tag])
            if isinstance(value, tuple):
                mean, size = value
                tensors.setdefault(source, {}).update({_HISTOGRAM_MEAN: mean, HISTOGRAM: size})
            elif isinstance(value, float):
                tensors.setdefault(source, {})[statistic] = value
        return tensors

    def _result(self, source: str, names: list[str], a: Mapping[str, float], b: Mapping[str, float]) -> Result:
        if self._rtol and _size({name: b[name] for name in names}):
            # A percentile or a share of the elements jumps when rounding moves one element across a border.
            rough = [name for name in names if name not in _SMOOTH and name not in COUNTS]
            names = [name for name in names if name not in rough]
            for name in [name for name in rough if a[name] != b[name]]:
                self._leave_out(ROUGH, f"{source}/{name}")
        size = _size(b)
        leeway = _LEEWAY_OF_EXTREMES if any(name in _SIZES for name in names) else 1
        results = [
            self._compared(source, name, a[name], b[name], size, leeway if name in _EXTREMES else 1) for name in names
        ]
        if differing := [result for result in results if result.differs]:
            # A histogram's sums only repeat the other statistics, so they must not win by a hair.
            return max(differing, key=lambda result: result.error / (2 if HISTOGRAM in result.statistic else 1))
        return next((result for name in _SIZES for result in results if result.statistic == name), results[0])

    def _compared(self, source: str, name: str, a: float, b: float, size: float, leeway: int) -> Result:
        if a == b or (math.isnan(a) and math.isnan(b)):
            return Result(source, name, a, b, 0.0, False)
        if not (math.isfinite(a) and math.isfinite(b)):
            return Result(source, name, a, b, math.inf, True)
        gap, scale = abs(a - b), leeway * max(abs(b), size if name and _scales(name) else 0)
        least = 0.0 if name else _LEAST_SIZE_OF_A_SCALAR
        if (name or source).endswith("mean"):
            least = _LEAST_SIZE_OF_A_MEAN
        if not size and scale < least:
            if self._atol + self._rtol * scale < gap <= self._atol + self._rtol * least:
                self._leave_out(LONE_MEANS, source)
            scale = least
        return Result(source, name, a, b, gap / scale if scale else math.inf, gap > self._atol + self._rtol * scale)

    def _find_noise(self, a: _Tensors, b: _Tensors) -> None:
        """Some gradients cancel, such as that of a bias before a softmax. Adam makes real updates of what is left."""
        sizes = {
            tensor: (_size(a[source]), _size(b[source]))
            for source in a
            if source in b and (tensor := tensor_of(source)).family == GRADIENTS
        }
        if sizes:
            limit = min(self._rtol, _LOUDEST_NOISE) * statistics.median_high(map(min, sizes.values()))
            self._noise = {(tensor.prefix, tensor.name) for tensor, pair in sizes.items() if 0 < max(pair) < limit}

    def _is_noise(self, source: str) -> bool:
        prefix, family, name = tensor_of(source)
        parameter = name.rpartition("/")[0] if family in (UPDATES, OPTIMIZER) else name
        return family in (WEIGHTS, GRADIENTS, UPDATES, OPTIMIZER) and (prefix, parameter) in self._noise

    def _divide_by_shared_factor(self, a: _Tensors, b: _Tensors) -> None:
        """Activation gradients are not averaged over the ranks, so they grow with their number."""
        sources = {source for source in a if tensor_of(source).family == ACTIVATION_GRADIENTS}
        if not sources or not self._rtol:
            return
        ordered = (source for source in in_order_of_computing(a) if source in sources and source in b)
        first = next((source for source in ordered if _size(a[source]) and _size(b[source])), None)
        if first is None:
            return
        common = a[first].keys() & b[first].keys()
        ours, theirs = (_size({name: side[first][name] for name in common}) for side in (a, b))
        if not (ours and theirs and 1e-12 < ours / theirs < 1e12):
            return
        simple = float(Fraction(max(ours / theirs, theirs / ours)).limit_denominator(4))
        factor = simple if ours > theirs else 1 / simple
        if factor != 1 and math.isclose(ours / theirs, factor, rel_tol=self._rtol):
            self._leave_out(SCALED, f"{factor:g}")
            for source in sources:
                a[source] = {name: value / factor if _scales(name) else value for name, value in a[source].items()}


def _scales(statistic: str) -> bool:
    """Whether it grows with the elements, as counts and shares do not."""
    return statistic in _SMOOTH or bool(_PERCENTILE.fullmatch(statistic))


def _size(values: Mapping[str, float]) -> float:
    """A tensor's root mean square, or the nearest thing that was logged. It is 0 if that is unknown or not finite."""
    level, basis = level_of(values, GRADIENTS)
    return level if level and basis not in ("", "number", "zero_fraction") else 0.0
