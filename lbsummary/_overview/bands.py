"""Fits any number of tensors into the rows of a picture, and chooses which to name."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from .history import Grid
from .tags import block_of

_MARKED_HEIGHT = 5
_STANDING_OUT = 1.0  # Decades from a row's usual level.


def edges_of(rows: int, marked: Collection[int], height: int) -> NDArray[np.float64]:
    """Where each row begins, and the last one ends. A marked row is never too thin to see."""
    heights = np.full(rows, height / rows)
    if heights[0] < _MARKED_HEIGHT:
        heights[:] = (height - _MARKED_HEIGHT * len(marked)) / (rows - len(marked))
        heights[list(marked)] = _MARKED_HEIGHT
    return np.concatenate([[0], heights.cumsum()])


def squeezed(grid: Grid, edges: NDArray[np.float64], height: int) -> NDArray[np.float32]:
    """A row of cells for each row of pixels. Where tensors share one, it shows the largest, or what stands out most."""
    cells, usual, _ = grid
    with np.errstate(invalid="ignore"):
        oddness = np.where(cells == np.inf, np.inf, np.fmin(np.abs(cells - usual[:, None]), 1e3))
    oddness[np.isnan(usual)[:, None] & (cells < np.inf)] = 0  # It has been zero all along.
    largeness = np.nan_to_num(usual, nan=-999)[:, None] / 1e3
    claims = np.where(np.isnan(cells), -np.inf, np.where(oddness > _STANDING_OUT, oddness, largeness))
    firsts = [*(edges.searchsorted(np.arange(height) + 0.5, "right") - 1).tolist(), len(cells)]
    firsts[0], columns = 0, np.arange(cells.shape[1])
    bands = [slice(first, max(last, first + 1)) for first, last in itertools.pairwise(firsts)]
    return np.array([cells[band.start + claims[band].argmax(0), columns] for band in bands])


def labels_of(
    names: Sequence[str], marked: Sequence[int], edges: NDArray[np.float64], spacing: int
) -> list[tuple[float, str, bool]]:
    """The height, text and marking of labels that do not overlap: all rows' if they fit, else the blocks'."""
    middles = ((edges[:-1] + edges[1:]) / 2).tolist()
    wishes = [(middles[row], names[row], True) for row in marked]
    if len(names) * spacing <= edges[-1] + 1:
        wishes += [(middle, name, False) for middle, name in zip(middles, names, strict=True)]
    else:
        blocks = [list(rows) for _, rows in itertools.groupby(range(len(names)), lambda row: _group(names[row]))]
        blocks.sort(key=lambda rows: not block_of(names[rows[0]]))  # Numbered ones are named first.
        wishes += [((edges[rows[0]] + edges[rows[-1] + 1]) / 2, _group(names[rows[0]]), False) for rows in blocks]
        if len(blocks) * spacing * 4 < edges[-1]:  # There are few blocks, so there is room for some of their rows.
            wishes += [(middle, name, False) for middle, name in zip(middles, names, strict=True)]
    labels: list[tuple[float, str, bool]] = []
    for wish in wishes:
        if all(abs(wish[0] - label[0]) > spacing - 0.5 for label in labels):
            labels.append(wish)
    return labels


def _group(name: str) -> str:
    return block_of(name).rstrip(".") or name
