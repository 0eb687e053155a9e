"""The record of a 2-D field that is split over the ranks.

All ranks lay one grid of cells over the whole field, and keep a sum and a count for each cell. The parts of a cell that
a block's edge cuts through then add up, so the picture does not depend on the decomposition.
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

MOST_CELLS = 1024  # A side.
_FEWEST_CELLS = 64  # The short side of a thin field keeps this many, or all its elements.
_TILE = 1024  # A block is converted to float64 in squares of this side.
_NO_RANGE = (math.inf, -math.inf)

Pair = tuple[int, int]


class Field(NamedTuple):
    """A rectangle of the grid's cells."""

    wall_time: float
    shapes: tuple[Pair, ...]  # That of the whole field, or two on which the ranks disagree.
    asked_range: tuple[float, float]
    finite_range: tuple[float, float]  # Of the elements. Unlike that of their means, it has no rounding error.
    corner: Pair
    sums: NDArray[np.float64]  # Times `_weight`, so that they cannot overflow.
    counts: NDArray[Any]  # The elements in those sums.
    covered: NDArray[Any]  # The same, and the masked ones.

    @classmethod
    def of_block(
        cls, wall_time: float, block: Array, offset: Pair, shape: Pair, value_range: tuple[float, float] | None
    ) -> Field:
        """The block must lie within the field."""
        blank = cls._blank(wall_time, (shape,), value_range or _NO_RANGE)
        return cls.merge([blank, *(blank._holding(*tile) for tile in _tiles(block, offset))])

    @classmethod
    def merge(cls, parts: Sequence[Field]) -> Field:
        shapes = tuple(sorted({shape for part in parts for shape in part.shapes})[:2])
        blank = cls._blank(parts[0].wall_time, shapes, _hull([part.asked_range for part in parts]))
        filled = [part for part in parts if part.sums.size]
        if len(shapes) > 1 or not filled:
            return blank
        if len(filled) == 1:
            return filled[0]._replace(wall_time=blank.wall_time, asked_range=blank.asked_range)
        top, left = np.min([part.corner for part in filled], 0).tolist()
        size = np.max([np.add(part.corner, part.sums.shape) for part in filled], 0) - (top, left)
        sums, counts, covered = np.zeros(size), np.zeros(size, np.uint64), np.zeros(size, np.uint64)
        for part in filled:
            place = part._place(top, left)
            with np.errstate(all="ignore"):
                sums[place] += part.sums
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
        if len(self.shapes) > 1:
            canvas.warn("shape", f"{place} is left out: it is given the shapes {self.shapes[0]} and {self.shapes[1]}")
            return
        shape = self.shapes[0]
        cell = _cell_of(shape)
        areas = np.outer(*(_cuts(0, length, side)[1] for length, side in zip(shape, cell, strict=True)))
        means, missing, mine = np.zeros(areas.shape), np.ones(areas.shape, bool), self._place(0, 0)
        if (self.covered > areas[mine]).any():
            canvas.warn("overlap", f"blocks of {place} overlap, and are averaged: leave their halos out")
        with np.errstate(all="ignore"):
            means[mine] = self.sums / np.maximum(self.counts, 1) / _weight(cell)
        missing[mine] = (self.covered < areas[mine]) | (self.counts == 0)
        ends = self.finite_range if self.asked_range == _NO_RANGE else self.asked_range
        canvas.picture("", [draw_field(means, missing, None if ends == _NO_RANGE else ends)], "PNG")

    @classmethod
    def _blank(cls, wall_time: float, shapes: tuple[Pair, ...], asked_range: tuple[float, float]) -> Field:
        none = np.zeros((0, 0), np.uint8)
        return cls(wall_time, shapes, asked_range, _NO_RANGE, (0, 0), np.zeros((0, 0)), none, none)

    def _holding(self, tile: Array, offset: Pair) -> Field:
        cell = _cell_of(self.shapes[0])
        (rows, heights), (columns, widths) = map(_cuts, offset, tile.shape, cell)

        def by_cell(values: NDArray[Any], dtype: type) -> NDArray[Any]:
            summed: NDArray[Any] = np.add.reduceat(np.add.reduceat(values, columns, 1, dtype), rows, 0)
            return summed

        with np.errstate(all="ignore"):
            values = tile.widen().astype(np.float64)
            counts = covered = _narrow(np.outer(heights, widths))
            counted = np.isfinite(values)
            if tile.mask is not None:
                values[tile.mask], counted[tile.mask] = 0.0, False
                counts = _narrow(by_cell(~tile.mask, np.uint64))
            finite = values if counted.all() else values[counted]
            finite_range = (float(finite.min()), float(finite.max())) if finite.size else _NO_RANGE
            values *= _weight(cell)
            sums = by_cell(values, np.float64)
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


def _hull(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _narrow(counts: NDArray[Any]) -> NDArray[Any]:
    return counts.astype(np.min_scalar_type(int(counts.max())))
