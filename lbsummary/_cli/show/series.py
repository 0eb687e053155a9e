"""One tag's latest point, and the outline of its past in bounded memory."""

import bisect
import math
from array import array

_MOST_BINS = 64


class Series:
    """Bins of equally many points. When they are all used, neighbours are joined."""

    __slots__ = ("_counts", "_firsts", "_room", "_size", "_sums", "step", "value")

    def __init__(self) -> None:
        self.step, self.value = 0, 0.0
        self._firsts, self._counts, self._sums = array("q"), array("q"), array("d")  # `_firsts` are steps.
        self._size, self._room = 1, 0

    @property
    def points(self) -> int:
        return sum(self._counts) - self._room

    def add(self, step: int, value: float) -> None:
        """As in TensorBoard, a point replaces those at its step and after it."""
        if step <= self.step:
            self._rewind(step)
        self.step, self.value = step, value
        if self._room:
            self._room -= 1
            self._sums[-1] += value
        else:
            self._begin_bin(step, value)

    def outline(self, most: int) -> list[float]:
        """The means of at most so many stretches, in order."""
        counts, bins = [*self._counts[:-1], self._counts[-1] - self._room], len(self._sums)
        cells = min(most, bins)
        stretches = [slice(cell * bins // cells, (cell + 1) * bins // cells) for cell in range(cells)]
        return [sum(self._sums[stretch]) / sum(counts[stretch]) for stretch in stretches]

    def _begin_bin(self, step: int, value: float) -> None:
        if len(self._sums) == _MOST_BINS:
            self._firsts, self._size = self._firsts[::2], 2 * self._size
            self._counts = array("q", map(int.__add__, self._counts[::2], self._counts[1::2]))
            self._sums = array("d", map(float.__add__, self._sums[::2], self._sums[1::2]))
        self._firsts.append(step)
        self._counts.append(self._size)
        self._sums.append(value)
        self._room = self._size - 1

    def _rewind(self, step: int) -> None:
        """The bin that the step falls into keeps its mean, unless that holds a NaN or Inf that may be replaced."""
        kept = bisect.bisect_left(self._firsts, step)
        if kept and not math.isfinite(self._sums[kept - 1]) and not math.isfinite(self.value):
            kept -= self._counts[kept - 1] > 1
        if kept < len(self._firsts):
            del self._firsts[kept:], self._counts[kept:], self._sums[kept:]
            self._size, self._room = self._size if kept else 1, 0
