"""`lbsummary diff` of saved tensors: where two runs part, and by how much."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.display import number, position_text, printable, table
from .._kernels import Array
from .sources import Entry, Source, name_unread
from .terminal import COULD_NOT_RUN, FINE, FOUND, InputError, Progress

_BLOCK = 2**18
_MOST_ROWS = 40


class _Layer(NamedTuple):
    """A tensor that is looked for in both runs."""

    name: str
    visit: int  # Counts the tensors of this name, from 1.

    @property
    def label(self) -> str:
        name = self.name or "the array"
        return f"{name} (visit {self.visit})" if self.visit > 1 else name


class _Waiting(NamedTuple):
    """A layer that the other run has not shown yet."""

    position: int  # In its own run.
    load: Callable[[], Array]


_Unmatched = dict[_Layer, _Waiting]


class _Difference(NamedTuple):
    """A layer that differs, or that only one run has. They sort in the order in which they are shown."""

    position: int  # In its run.
    side: int  # 0 for A, and 1 for B.
    layer: _Layer
    text: str


def diff(a: str, b: str, rtol: float, atol: float, common: bool) -> int:
    sources = Source(a), Source(b)
    try:
        return _diff(sources, rtol, atol, common)
    finally:
        name_unread(sources)


def _diff(sources: tuple[Source, Source], rtol: float, atol: float, common: bool) -> int:
    differences: list[_Difference] = []
    compared = 0
    only_in_a: _Unmatched = {}
    only_in_b: _Unmatched = {}
    with Progress() as progress:
        for position, layer, one, other in _matches(*sources, only_in_a, only_in_b):
            compared += 1
            if text := _compare(one, other, rtol, atol, f"layer {compared}, {layer.label}", progress):
                differences.append(_Difference(position, 0, layer, text))
    if any(source.failures for source in sources):
        # A killed run's trace ends in a cut-off line. What was read still tells, but not which layers a side lacks.
        if differences:
            _show(min(differences), differences)
        if compared:
            print(f"{len(differences)} of the {_count(compared)} that could be compared differ.")
        return COULD_NOT_RUN
    if common:
        if not compared:
            raise InputError(f"{sources[0].path} and {sources[1].path} have no layer in common")
        only_in_a, only_in_b = {}, {}
    if not (differences or only_in_a or only_in_b):
        print(f"No difference in {_count(compared)} (rtol {rtol:g}, atol {atol:g}).")
        return FINE
    first = min(differences, default=None)
    summary = f"{len(differences)} of {_count(compared)} in both runs differ (rtol {rtol:g}, atol {atol:g})"
    for side, (source, lone) in enumerate(zip(sources, (only_in_a, only_in_b), strict=True)):
        text = f"only in {source.path}"
        differences += [_Difference(waiting.position, side, layer, text) for layer, waiting in lone.items()]
        if lone:
            summary += f"; {len(lone)} {text}"
    _show(first or min(differences), differences)
    print(printable(summary + "."))
    return FOUND


def _show(first: _Difference, differences: list[_Difference]) -> None:
    print(printable(f"First difference: {first.layer.label}: {first.text}"), end="\n\n")
    if len(differences) > 1:
        rows = [(difference.layer.label, difference.text) for difference in sorted(differences)[:_MOST_ROWS]]
        print(table(("layer", "difference"), rows, "<<"))
        print(f"and {len(differences) - _MOST_ROWS} more\n" if len(differences) > _MOST_ROWS else "")


def _matches(
    a: Source, b: Source, only_in_a: _Unmatched, only_in_b: _Unmatched
) -> Iterator[tuple[int, _Layer, Array, Array]]:
    """The layers of both runs, with their positions in A. They are read in step, so only those out of order wait."""
    for position, pair in enumerate(itertools.zip_longest(_layers(a), _layers(b))):
        for found, unmatched in zip(pair, (only_in_a, only_in_b), strict=True):
            if found is None:
                continue
            layer, entry = found
            unmatched[layer] = _Waiting(position, entry.set_aside())
            if layer in only_in_a and layer in only_in_b:
                one, other = only_in_a.pop(layer), only_in_b.pop(layer)
                yield one.position, layer, one.load(), other.load()


def _layers(source: Source) -> Iterator[tuple[_Layer, Entry]]:
    visits: Counter[str] = Counter()
    for entry in source:
        visits[entry.name] += 1
        yield _Layer(entry.name, visits[entry.name]), entry


def _count(layers: int) -> str:
    return "1 layer" if layers == 1 else f"{layers} layers"


def _compare(a: Array, b: Array, rtol: float, atol: float, label: str, progress: Progress) -> str:
    """What differs, or nothing."""
    if a.shape != b.shape:
        return f"shapes differ: {a.shape} against {b.shape}"
    done = count = 0
    largest, place, values = -1.0, 0, ""
    blocks: Any = np.nditer(
        [a.data, b.data], ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_BLOCK
    )
    for one, other in blocks:
        progress.show(f"{label}: {done / a.data.size:.0%}")
        errors = _errors(one, other, rtol, atol)
        count += int(np.count_nonzero(errors))
        worst = int(errors.argmax())
        if errors[worst] > largest:
            largest, place, values = float(errors[worst]), done + worst, f"{one[worst]} against {other[worst]}"
        done += len(one)
    if not count:
        return ""
    position = position_text([*map(int, np.unravel_index(place, a.shape))])
    return f"largest error {number(largest)} at {position} ({values}); {count} of {done} values differ"


def _errors(one: NDArray[Any], other: NDArray[Any], rtol: float, atol: float) -> NDArray[np.float64]:
    """Zero where the values agree. NaN equals NaN; a NaN or Inf on one side is an infinite error."""
    with np.errstate(all="ignore"):
        x, y = one.astype(np.float64), other.astype(np.float64)
        errors: NDArray[np.float64] = np.abs(x - y)
        if "f" not in (one.dtype.kind, other.dtype.kind):  # Float64 rounds large integers; their difference is exact.
            exact = np.abs((one.astype(np.uint64) - other.astype(np.uint64)).view(np.int64).astype(np.float64))
            errors = np.where(errors < 2.0**62, exact, errors)
        finite = np.isfinite(x) & np.isfinite(y)
        errors[finite & (errors <= atol + rtol * np.abs(y))] = 0
        is_same = (x == y) | (np.isnan(x) & np.isnan(y))
        errors[~finite] = np.where(is_same[~finite], 0, np.inf)
    return errors
