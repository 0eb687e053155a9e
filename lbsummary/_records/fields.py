"""The record of a 2-D field that is split over the ranks.

All ranks lay one grid of cells over the whole field, and keep a count and a sum, or the extreme element, for each cell.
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


class Field(NamedTuple):
    """A rectangle of the grid's cells."""

    wall_time: float
    grids: tuple[Grid, ...]  # That of the whole field, or two on which the ranks disagree.
    asked_range: tuple[float, float]
    finite_range: tuple[float, float]  # Of the elements. Unlike that of their means, it has no rounding error.
    corner: Pair
    sums: NDArray[np.float64]  # Times `_weight`, so that they cannot overflow. For EXTREME, that one element.
    counts: NDArray[Any]  # The elements in those sums.
    covered: NDArray[Any]  # The same, and the masked ones.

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
        blank = cls._blank(wall_time, ((shape, combine),), value_range or _NO_RANGE)
        return cls.merge([blank, *(blank._holding(*tile) for tile in _tiles(block, offset))])

    @classmethod
    def merge(cls, parts: Sequence[Field]) -> Field:
        grids = tuple(sorted({grid for part in parts for grid in part.grids})[:2])
        blank = cls._blank(parts[0].wall_time, grids, _hull([part.asked_range for part in parts]))
        filled = [part for part in parts if part.sums.size]
        if len(grids) > 1 or not filled:
            return blank
        if len(filled) == 1:
            return filled[0]._replace(wall_time=blank.wall_time, asked_range=blank.asked_range)
        top, left = np.min([part.corner for part in filled], 0).tolist()
        size = np.max([np.add(part.corner, part.sums.shape) for part in filled], 0) - (top, left)
        sums, counts, covered = np.zeros(size), np.zeros(size, np.uint64), np.zeros(size, np.uint64)
        for part in filled:
            place = part._place(top, left)
            with np.errstate(all="ignore"):
                sums[place] = _extreme(sums[place], part.sums) if grids[0][1] == EXTREME else sums[place] + part.sums
            counts[place] += part.counts
            covered[place] += part.covered
        finite_range = _hull([part.finite_range for part in filled])
        return cls(*blank[:3], finite_range, (top, left), sums, _narrow(counts), _narrow(covered))

    def footprint(self) -> int:
        return 2 * OVERHEAD + self.sums.nbytes + self.counts.nbytes + self.covered.nbytes

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        arrays = (self.sums, self.counts, self.covered)
        return (*self[:5], [(array.shape, array.dtype.str, array.tobytes()) for array in arrays]), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Field:
        return cls._make((*fields[:5], *(np.frombuffer(data, kind).reshape(size) for size, kind, data in fields[5])))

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
        values, missing, mine = np.zeros(areas.shape), np.ones(areas.shape, bool), self._place(0, 0)
        if (self.covered > areas[mine]).any():
            effect = "are averaged" if combine == MEAN else "may hide a missing part"
            canvas.warn("overlap", f"blocks of {place} overlap, and {effect}: leave their halos out")
        with np.errstate(all="ignore"):
            values[mine] = self.sums / np.maximum(self.counts, 1) / _weight(cell) if combine == MEAN else self.sums
        missing[mine] = (self.covered < areas[mine]) | (self.counts == 0)
        ends = self._span(values[~missing], is_exact=combine == EXTREME or cell == (1, 1))
        canvas.picture("", [draw_field(values, missing, ends)], "PNG")

    def _span(self, drawn: NDArray[np.float64], is_exact: bool) -> tuple[float, float] | None:
        """The ends of the colour bar. Those of means are rounded, or a flat field would show its rounding errors."""
        if self.asked_range != _NO_RANGE:
            return self.asked_range
        if (ends := _finite_range(drawn)) == _NO_RANGE:
            return None
        least, greatest = self.finite_range
        unit = _BLUR * math.ulp(max(-least, greatest))
        low, high = ends if is_exact else (min(max(round(end / unit) * unit, least), greatest) for end in ends)
        return low, high

    @classmethod
    def _blank(cls, wall_time: float, grids: tuple[Grid, ...], asked_range: tuple[float, float]) -> Field:
        none = np.zeros((0, 0), np.uint8)
        return cls(wall_time, grids, asked_range, _NO_RANGE, (0, 0), np.zeros((0, 0)), none, none)

    def _holding(self, tile: Array, offset: Pair) -> Field:
        shape, combine = self.grids[0]
        cell = _cell_of(shape)
        (rows, heights), (columns, widths) = map(_cuts, offset, tile.shape, cell)

        def by_cell(function: np.ufunc, values: NDArray[Any], dtype: type = np.float64) -> NDArray[Any]:
            reduced: NDArray[Any] = function.reduceat(function.reduceat(values, columns, 1, dtype), rows, 0)
            return reduced

        with np.errstate(all="ignore"):
            values = tile.widen().astype(np.float64)
            counts = covered = _narrow(np.outer(heights, widths))
            finite_range = _finite_range(values if tile.mask is None else values[~tile.mask])
            if tile.mask is not None:
                values[tile.mask] = 0.0
                counts = _narrow(by_cell(np.add, ~tile.mask, np.uint64))
            if combine == EXTREME:
                sums = _extreme(by_cell(np.maximum, values), by_cell(np.minimum, values))
            else:
                values *= _weight(cell)
                sums = by_cell(np.add, values)
        corner = (offset[0] // cell[0], offset[1] // cell[1])
        return self._replace(finite_range=finite_range, corner=corner, sums=sums, counts=counts, covered=covered)

    def _place(self, top: int, left: int) -> tuple[slice, slice]:
        """Its cells in an array that begins at that cell of the grid."""
        row, column = self.corner[0] - top, self.corner[1] - left
        return slice(row, row + self.sums.shape[0]), slice(column, column + self.sums.shape[1])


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


def _tiles(block: Array, offset: Pair) -> Iterator[tuple[Array, Pair]]:
    height, width = block.shape
    columns = max(_TILE, _TILE**2 // max(height, 1))
    rows = max(_TILE, _TILE**2 // max(width, 1))
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            part = operator.itemgetter((slice(top, top + rows), slice(left, left + columns)))
            yield block.view(part), (offset[0] + top, offset[1] + left)


def _extreme(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each two elements, the one of the greater magnitude. NaN wins, and the positive one wins a tie."""
    high, low = np.maximum(one, other), np.minimum(one, other)
    return np.where(high >= -low, high, low)


def _finite_range(values: NDArray[np.float64]) -> tuple[float, float]:
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    return (float(finite.min()), float(finite.max())) if finite.size else _NO_RANGE


def _hull(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _narrow(counts: NDArray[Any]) -> NDArray[Any]:
    return counts.astype(np.min_scalar_type(int(counts.max())))
