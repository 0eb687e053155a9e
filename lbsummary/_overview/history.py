"""One family's levels by layer and step, in a fixed number of columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMNS = 128
_Key = tuple[str, str]  # A prefix and a name.


class Grid(NamedTuple):
    """In decades: NaN where nothing was recorded, -inf for all zeros, and +inf for NaN or Inf."""

    cells: NDArray[np.float32]  # Of what each stands for, the one that is farthest from its row's usual level.
    usual: NDArray[np.float32]  # For each row.
    starts: list[int]  # Each column's first recorded step.


class History:
    """The levels of some rows. Each cell keeps the least and the greatest of its steps, and columns are joined."""

    def __init__(self) -> None:
        self._rows: dict[_Key, int] = {}
        self._least = self._greatest = np.empty((0, COLUMNS), np.float32)
        self._starts: dict[int, int] = {}
        self._origin, self._width = 0, 1
        self.last_step = 0

    def add(self, prefix: str, step: int, levels: Mapping[str, float | None]) -> None:
        if not self._starts or step < self._origin:
            self._begin_at(step)
        while (column := (step - self._origin) // self._width) >= COLUMNS:
            self._join_columns()
        self._starts[column] = min(step, self._starts.get(column, step))
        self.last_step = max(step, self.last_step)
        known = {name: level for name, level in levels.items() if level is not None}
        rows = np.array([self._rows.setdefault((prefix, name), len(self._rows)) for name in known], int)
        if (missing := len(self._rows) - len(self._least)) > 0:
            blank = np.full((missing, COLUMNS), np.nan, np.float32)
            self._least, self._greatest = np.vstack([self._least, blank]), np.vstack([self._greatest, blank])
        with np.errstate(divide="ignore"):
            sizes = np.fmin(np.log10(np.array(list(known.values()), float)), np.inf)
        self._greatest[rows, column] = np.fmax(self._greatest[rows, column], sizes)
        # A pause among other steps is no death, so zeros only count in a cell that holds nothing else.
        self._least[rows, column] = np.fmin(self._least[rows, column], np.where(sizes > -np.inf, sizes, np.nan))

    @property
    def keys(self) -> list[_Key]:
        return list(self._rows)

    def __contains__(self, key: _Key) -> bool:
        return key in self._rows

    def grid(self, keys: Sequence[_Key]) -> Grid:
        columns = sorted(self._starts)
        chosen = np.ix_([self._rows[key] for key in keys], columns)
        least, greatest = self._least[chosen], self._greatest[chosen]
        # A fault may fill most of a row, so the usual level is that of the row's first few columns.
        finite = np.isfinite(greatest)
        early = np.sort(np.where(finite & (finite.cumsum(1) <= 5), greatest, np.nan), 1)
        usual = early[np.arange(len(early)), np.minimum(finite.sum(1), 5) // 2][:, None]
        with np.errstate(invalid="ignore"):
            cells = np.where(usual - least > greatest - usual, least, greatest)
        return Grid(cells, usual[:, 0], [self._starts[column] for column in columns])

    def _begin_at(self, step: int) -> None:
        """Points come in any order of tags, so the first one seen need not be the earliest."""
        if not self._starts:
            self._origin = self.last_step = step
            return
        while max(self._starts) + (shift := -((step - self._origin) // self._width)) >= COLUMNS:
            self._join_columns()
        self._origin -= shift * self._width
        self._least, self._greatest = np.roll(self._least, shift, 1), np.roll(self._greatest, shift, 1)
        self._starts = {column + shift: start for column, start in self._starts.items()}

    def _join_columns(self) -> None:
        for cells, join in ((self._least, np.fmin), (self._greatest, np.fmax)):
            cells[:, : COLUMNS // 2] = join(cells[:, ::2], cells[:, 1::2])
            cells[:, COLUMNS // 2 :] = np.nan
        self._starts = {column // 2: start for column, start in sorted(self._starts.items(), reverse=True)}
        self._width *= 2
