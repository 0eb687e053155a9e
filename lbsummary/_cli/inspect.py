"""`lbsummary inspect`: a row of statistics for each saved tensor."""

import math
from collections.abc import Sequence

import numpy as np

from .._backends import measure
from .._base.display import number, position_text, printable, shape_text, table
from .._kernels import Array
from .._stats import Measurement, Need
from .._stats.buckets import join_bins
from .sources import Source, name_unread
from .terminal import COULD_NOT_RUN, FINE, FOUND, Progress, shows_unicode

_BLOCK = 2**20
_CELLS = 16
_HEADER = (
    "tensor",
    "type",
    "shape",
    "min",
    "max",
    "mean",
    "stdev",
    "zeros",
    "nan",
    "inf",
    "histogram",
    "first NaN/Inf",
)


def inspect(paths: Sequence[str]) -> int:
    sources = [Source(path) for path in paths]
    rows, first = [], ""
    with Progress() as progress:
        for source in sources:
            for name, array, _ in source:
                label = _label(source.path, name, is_only_path=len(paths) == 1)
                measured, nonfinite = _survey(array, label, progress)
                rows.append([label, array.type_name, shape_text(array.shape), *_cells(measured), nonfinite])
                if nonfinite and not first:
                    first = f"First NaN or Inf: {nonfinite} in {printable(label)}"
    if rows:
        print(table(_HEADER, rows, "<<<>>>>>>><<"))
    if first:
        print(f"\n{first}. The statistics are those of the finite values.")
    name_unread(sources)
    if any(source.failures for source in sources):
        return COULD_NOT_RUN
    return FOUND if first else FINE


def _label(path: str, name: str, is_only_path: bool) -> str:
    if not name:
        return path
    return name if is_only_path else f"{path}: {name}"


def _survey(array: Array, label: str, progress: Progress) -> tuple[Measurement, str]:
    """The measurement, and the first NaN or Inf with its position."""
    measured, nonfinite = Measurement(), ""
    for block in array.in_order(_BLOCK):
        done = int(measured.moments.size)
        progress.show(f"{label}: {done / array.data.size:.0%}")
        part = measure(block, Need.HISTOGRAM)
        if part.moments.nonfinite and not nonfinite:
            index = int(np.isfinite(block).argmin())
            nonfinite = f"{block[index]} at {position_text([*map(int, np.unravel_index(done + index, array.shape))])}"
        measured = Measurement.merge([measured, part])
    return measured, nonfinite


def _cells(measured: Measurement) -> list[str]:
    moments = measured.moments
    finite = moments._replace(nans=0, positive_infs=0, negative_infs=0)
    zeros = moments.zero_fraction()
    return [
        *map(number, (finite.minimum(), finite.maximum(), finite.mean(), finite.stdev())),
        "-" if zeros is None else f"{zeros:.1%}",
        str(moments.nans),
        str(moments.infs),
        _sparkline(measured) if moments.finite else "",
    ]


def _sparkline(measured: Measurement) -> str:
    """Equal cells from the least value to the greatest. Only an empty cell is blank."""
    bars = " ▁▂▃▄▅▆▇█" if shows_unicode() else " .:-=+*#@"
    least, greatest = float(measured.moments.least), float(measured.moments.greatest)
    limits, counts = join_bins(measured.histogram, least, greatest)
    width = greatest / 2 - least / 2
    if not width:
        return f"|{bars[-1]:^{_CELLS}}|"
    edges = [(edge / 2 - least / 2) / width for edge in (least, *limits.tolist())]
    below_each_cell_end = np.interp(np.linspace(0, 1, _CELLS + 1)[1:], edges, np.cumsum([0, *counts]))
    cells = np.diff(below_each_cell_end, prepend=0).clip(0)
    return "|" + "".join(bars[math.ceil(8 * (cell / cells.max()))] for cell in cells) + "|"
