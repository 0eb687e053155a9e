"""The record of a 2-D field that is split over the ranks.

All ranks lay one grid of cells over the whole field, and keep a count, a sum and the range for each cell.
The parts of a cell that a block's edge cuts through then combine, so the picture does not depend on the decomposition.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.display import printable
from .._kernels import Array
from .._stats import Histogram
from .base import OVERHEAD, Canvas, Key

MEAN, EXTREME = "mean", "extreme"
MOST_CELLS = 1024  # A side.
_FEWEST_CELLS = 64  # The short side of a thin field keeps this many, or all its elements.
_TILE = 1024  # A block is converted to float64 in squares of this side.
_NO_RANGE = (math.inf, -math.inf)
_BLUR = 1024  # In steps of float64: far more than the order of a cell's sum can change its mean.

Pair = tuple[int, int]
Grid = tuple[Pair, str]  # The field's shape, and how a cell combines its elements.


class Peak(NamedTuple):
    """A field's most notable element: a NaN, or else one of the greatest magnitude. Of several, it is the first."""

    value: float
    row: int
    column: int

    @classmethod
    def of(cls, values: NDArray[np.float64], mask: NDArray[np.bool_] | None, offset: Pair) -> Peak | None:
        magnitudes = np.abs(values) if mask is None else np.where(mask, -1.0, np.abs(values))
        row, column = np.unravel_index(magnitudes.argmax(), values.shape)  # It stops at the first NaN.
        if magnitudes[row, column] < 0:
            return None
        return cls(float(values[row, column]), offset[0] + int(row), offset[1] + int(column))

    def precedence(self) -> tuple[float, ...]:
        if math.isnan(self.value):
            return math.inf, 1, -self.row, -self.column
        return abs(self.value), 0, -self.row, -self.column, self.value

    def __str__(self) -> str:
        place = f"at row {self.row}, column {self.column}"
        if math.isnan(self.value):
            return f"NaN {place}"
        if math.isinf(self.value):
            return f"{'Inf' if self.value > 0 else '-Inf'} {place}"
        return f"peak {self.value + 0.0:.6g} {place}"


class Cells(NamedTuple):
    """What is known of the elements in each cell of a rectangle. Masked ones count only in `covered`."""

    sums: NDArray[np.float64]  # Times `_weight`, so that they cannot overflow.
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    counts: NDArray[Any]
    covered: NDArray[Any]

    @classmethod
    def empty(cls, size: Pair) -> Cells:
        counts, covered = np.zeros(size, np.uint64), np.zeros(size, np.uint64)
        return cls(np.zeros(size), np.full(size, np.inf), np.full(size, -np.inf), counts, covered)

    def add(self, part: Cells, corner: Pair) -> None:
        height, width = part.sums.shape
        place = slice(corner[0], corner[0] + height), slice(corner[1], corner[1] + width)
        with np.errstate(all="ignore"):
            self.sums[place] += part.sums
            self.lows[place] = np.minimum(self.lows[place], part.lows)
            self.highs[place] = np.maximum(self.highs[place], part.highs)
        self.counts[place] += part.counts
        self.covered[place] += part.covered

    def narrowed(self) -> Cells:
        return self._replace(counts=_narrow(self.counts), covered=_narrow(self.covered))


class Field(NamedTuple):
    """A rectangle of the grid's cells."""

    wall_time: float
    grids: tuple[Grid, ...]  # That of the whole field, or two on which the ranks disagree.
    asked_range: tuple[float, float]
    corner: Pair = (0, 0)
    peak: Peak | None = None
    cells: Cells = Cells.empty((0, 0))

    @classmethod
    def of_block(
        cls,
        wall_time: float,
        block: Array,
        offset: Pair,
        shape: Pair,
        value_range: tuple[float, float] | None,
        combine: str,
    ) -> Field:
        """The record of one block, which must lie within the field."""
        blank = cls(wall_time, ((shape, combine),), value_range or _NO_RANGE)
        return cls.merge([blank, *(blank._holding(*tile) for tile in _tiles(block, offset))])

    @classmethod
    def merge(cls, parts: Sequence[Field]) -> Field:
        grids = tuple(sorted({grid for part in parts for grid in part.grids})[:2])
        blank = cls(parts[0].wall_time, grids, _hull([part.asked_range for part in parts]))
        filled = [part for part in parts if part.cells.sums.size]
        if len(grids) > 1 or not filled:
            return blank
        if len(filled) == 1:
            return filled[0]._replace(wall_time=blank.wall_time, asked_range=blank.asked_range)
        top, left = np.min([part.corner for part in filled], 0).tolist()
        bottom, right = np.max([np.add(part.corner, part.cells.sums.shape) for part in filled], 0).tolist()
        cells = Cells.empty((bottom - top, right - left))
        for part in filled:
            cells.add(part.cells, (part.corner[0] - top, part.corner[1] - left))
        peak = max((part.peak for part in filled if part.peak is not None), key=Peak.precedence, default=None)
        return blank._replace(corner=(top, left), peak=peak, cells=cells.narrowed())

    def footprint(self) -> int:
        return 2 * OVERHEAD + sum(array.nbytes for array in self.cells)

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        arrays = [(array.shape, array.dtype.str, array.tobytes()) for array in self.cells]
        return (self.wall_time, self.grids, self.asked_range, self.corner, tuple(self.peak or ()), arrays), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Field:
        wall_time, grids, asked_range, corner, peak, arrays = fields
        cells = Cells._make(np.frombuffer(data, kind).reshape(size) for size, kind, data in arrays)
        return cls(wall_time, grids, asked_range, corner, Peak(*peak) if peak else None, cells)

    def render(self, key: Key, canvas: Canvas) -> None:
        from .field_picture import draw_field  # Only rank 0 needs Pillow.

        place = f"'{printable(key.tag)}' at step {key.step}"
        (shape, combine), (other_shape, _) = self.grids[0], self.grids[-1]
        if len(self.grids) > 1:
            given = f"the shapes {shape} and {other_shape}" if shape != other_shape else "both values of combine="
            canvas.warn("shape", f"{place} is left out: it is given {given}")
            return
        cell = _cell_of(shape)
        areas = np.outer(*(_cuts(0, length, side)[1] for length, side in zip(shape, cell, strict=True)))
        cells = Cells.empty((areas.shape[0], areas.shape[1]))
        cells.add(self.cells, self.corner)
        if (cells.covered > areas).any():
            effect = "are averaged" if combine == MEAN else "may hide a missing part"
            canvas.warn("overlap", f"blocks of {place} overlap, and {effect}: leave their halos out")
        missing = (cells.covered < areas) | (cells.counts == 0)
        with np.errstate(all="ignore"):
            means = cells.sums / cells.counts / _weight(cell)
            values = means if combine == MEAN else np.where(cells.highs >= -cells.lows, cells.highs, cells.lows)
        values[cells.counts == 0] = 0.0
        shown = ~missing & np.isfinite(values)
        ends = self._span(values[shown], cells, is_exact=combine == EXTREME or cell == (1, 1))
        rough = shown & self._hides_swings(cells, ends) if combine == MEAN and ends else np.zeros_like(shown)
        canvas.picture("", [draw_field(values, missing, rough, ends, str(self.peak or ""))], "PNG")

    def _span(self, drawn: NDArray[np.float64], cells: Cells, is_exact: bool) -> tuple[float, float] | None:
        """The ends of the colour bar. Those of means are rounded, or a flat field would show its rounding errors."""
        if self.asked_range != _NO_RANGE:
            return self.asked_range
        if (ends := _finite_range(drawn)) == _NO_RANGE:
            return None
        least, greatest = _finite_range(np.stack([cells.lows, cells.highs]))
        unit = _BLUR * math.ulp(max(-least, greatest))
        low, high = ends if is_exact else (min(max(round(end / unit) * unit, least), greatest) for end in ends)
        return low, high

    def _hides_swings(self, cells: Cells, ends: tuple[float, float]) -> NDArray[np.bool_]:
        """Where a cell's elements lie over half the colour bar apart. Beyond a given range, all look alike anyway."""
        lows, highs = cells.lows, cells.highs
        if self.asked_range != _NO_RANGE:
            lows, highs = lows.clip(*ends), highs.clip(*ends)
        with np.errstate(all="ignore"):
            swings = highs / 2 - lows / 2  # Halves cannot overflow.
            is_rough: NDArray[np.bool_] = swings > ends[1] / 4 - ends[0] / 4
            return is_rough & (swings > _BLUR * np.spacing(np.abs(highs / 2)))

    def _holding(self, tile: Array, offset: Pair) -> Field:
        cell = _cell_of(self.grids[0][0])
        (rows, heights), (columns, widths) = map(_cuts, offset, tile.shape, cell)

        def by_cell(function: np.ufunc, values: NDArray[Any], if_masked: float) -> NDArray[Any]:
            values = values if tile.mask is None else np.where(tile.mask, if_masked, values)
            return _rows_joined(function, _rows_joined(function, values, rows).T, columns).T

        with np.errstate(all="ignore"):
            values = tile.widen().astype(np.float64)
            covered = np.outer(heights, widths)
            cells = Cells(
                sums=by_cell(np.add, values * _weight(cell), 0.0),
                lows=by_cell(np.minimum, values, np.inf),
                highs=by_cell(np.maximum, values, -np.inf),
                counts=covered if tile.mask is None else by_cell(np.add, np.ones(tile.shape, np.int64), 0),
                covered=covered,
            )
            peak = Peak.of(values, tile.mask, offset)
        return self._replace(corner=(offset[0] // cell[0], offset[1] // cell[1]), peak=peak, cells=cells.narrowed())


def _cell_of(shape: Pair) -> Pair:
    """A cell's height and width in elements. It is square, unless the field is thin."""
    side = -(-max(shape) // MOST_CELLS)
    return min(side, max(1, shape[0] // _FEWEST_CELLS)), min(side, max(1, shape[1] // _FEWEST_CELLS))


def _weight(cell: Pair) -> float:
    return 0.5 ** (cell[0] * cell[1] - 1).bit_length()  # A power of two, which rounds nothing.


def _cuts(offset: int, length: int, side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Along one axis of a block: where each cell begins in it, and how many of the cell's elements it has."""
    starts = np.arange(-(offset % side), length, side).clip(0)
    return starts, np.diff(starts, append=length)


def _rows_joined(function: np.ufunc, values: NDArray[Any], starts: NDArray[Any]) -> NDArray[Any]:
    """As `function.reduceat(values, starts)`, which is several times slower for short runs."""
    if len(starts) == len(values):
        return values
    return np.stack([function.reduce(rows) for rows in np.split(np.ascontiguousarray(values), starts[1:])])


def _tiles(block: Array, offset: Pair) -> Iterator[tuple[Array, Pair]]:
    height, width = block.shape
    columns = max(_TILE, _TILE**2 // max(height, 1))
    rows = max(_TILE, _TILE**2 // max(width, 1))
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            part = operator.itemgetter((slice(top, top + rows), slice(left, left + columns)))
            yield block.view(part), (offset[0] + top, offset[1] + left)


def _finite_range(values: NDArray[np.float64]) -> tuple[float, float]:
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    return (float(finite.min()), float(finite.max())) if finite.size else _NO_RANGE


def _hull(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _narrow(counts: NDArray[Any]) -> NDArray[Any]:
    return counts.astype(np.min_scalar_type(int(counts.max())))
