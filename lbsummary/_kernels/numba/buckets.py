"""The compiled form of `_stats/buckets.py`, which explains the method. Both give the same buckets, bit for bit."""

from typing import Any

import numpy as np

from ..._stats.buckets import CORE_CELLS, DRAWN, LARGEST, MOST_BUCKETS, SMALLEST, THIN
from .bins import END, key_of, unpack, value_of
from .compiler import part_of_a_loop


def join_all(packed: Any, starts: Any, ranges: Any, tail: Any, work: Any, edges: Any, buckets: Any, sizes: Any) -> None:
    """Histogram i begins at `starts[i]`. It gets `sizes[i]` limits in `buckets`, which as many counts follow."""
    bins, totals, pins, written = work[0], work[1], work[2], 0
    for index in range(len(starts)):
        part, least, greatest = packed[starts[index] :], ranges[2 * index], ranges[2 * index + 1]
        length = unpack(part, bins, totals[1:])
        totals[0] = total = 0
        for at in range(1, length + 1):
            total += totals[at]
            totals[at] = total
        size, limits, counts = 1, buckets[written:], buckets[written + MOST_BUCKETS :]
        limits[0], counts[0] = greatest, total
        if least != greatest:
            size = _join(
                int(np.int64(part[0])), bins[:length], totals, least, greatest, tail, pins, edges, limits, counts
            )
        for at in range(size):
            limits[size + at] = counts[at]
        sizes[index], written = size, written + 2 * size


@part_of_a_loop
def _join(
    shift: int,
    bins: Any,
    totals: Any,
    least: float,
    greatest: float,
    tail: Any,
    pins: Any,
    edges: Any,
    limits: Any,
    counts: Any,
) -> int:
    drawn, at = pins[-len(DRAWN) :], 0
    for index in range(len(DRAWN)):
        place = np.int64(DRAWN[index] * totals[len(bins)])
        while totals[np.uint64(at + 1)] <= place:
            at += 1
        drawn[index] = at
    low, high = value_of(bins[drawn[0]] << shift), value_of(bins[drawn[-1]] << shift)
    low = least if least > low else low
    if drawn[0] == drawn[-1]:
        gap = LARGEST
        for near in bins[max(drawn[0] - 1, 0) : drawn[0] + 2]:
            distance = abs(value_of(near << shift) - low)
            gap = distance if 0 < distance < gap else gap
        spike_width = min(max(abs(low), gap) * THIN, gap)
        width, cells = max(spike_width, SMALLEST), 0
        pins[0] = END
    else:
        width, cells = max(high / CORE_CELLS - low / CORE_CELLS, SMALLEST), CORE_CELLS
        _place_pins(shift, bins, drawn, width, least, greatest, pins)
    stride, size = 1, MOST_BUCKETS + 1
    while size > MOST_BUCKETS:
        _place_cells(shift, low, width, cells, stride, least, greatest, tail, edges)
        size = _count_between(shift, bins, totals, edges, pins, greatest, limits, counts)
        stride *= 2
    return size


@part_of_a_loop
def _place_pins(shift: int, bins: Any, drawn: Any, cell: float, least: float, greatest: float, pins: Any) -> None:
    """In ascending order, and closed with END."""
    pins[0], length = END, 1
    for index in drawn:
        own = bins[index]
        start, end = value_of(own << shift), value_of((own + 1) << shift)
        end = end if end < greatest else greatest
        margin = (cell if own == 0 else abs(start)) * THIN
        for pin in (min(own, key_of(end - margin) >> shift), max(own + 1, key_of(start + margin) >> shift)):
            if least + abs(least) * THIN / 4 < value_of(pin << shift) < greatest - abs(greatest) * THIN / 4:
                at, length = length, length + 1
                while at and pins[at - 1] > pin:
                    pins[at] = pins[at - 1]
                    at -= 1
                pins[at] = pin


@part_of_a_loop
def _place_cells(
    shift: int, low: float, width: float, cells: int, stride: int, least: float, greatest: float, tail: Any, edges: Any
) -> None:
    """The bins of the edges, closed with END."""
    scale = 2.0 if max(greatest, -least) > LARGEST / 4 else 1.0
    low, step, least, greatest = low / scale, max(width / scale, SMALLEST), least / scale, greatest / scale
    first, last = low + -0.5 * step, low + (cells + 0.5) * step
    left = _steps_within(tail, stride, (first - least) / step)
    right = _steps_within(tail, stride, (greatest - last) / step)
    length = 0
    for index in range(-left, cells + 2 + right):
        if index < 0:
            edge = first - tail[-index * stride - 1] * step
        elif index < cells + 2:
            edge = low + (index - 0.5) * step
        else:
            edge = last + tail[(index - cells - 1) * stride - 1] * step
        if least + step / 4 < edge < greatest - step / 4:
            edges[length] = key_of(edge * scale) >> shift
            length += 1
    edges[length] = END


@part_of_a_loop
def _steps_within(tail: Any, stride: int, distance: float) -> int:
    steps = 0
    while (steps + 1) * stride <= len(tail) and tail[(steps + 1) * stride - 1] < distance:
        steps += 1
    return steps


@part_of_a_loop
def _count_between(
    shift: int, bins: Any, totals: Any, edges: Any, pins: Any, greatest: float, limits: Any, counts: Any
) -> int:
    """Returns the number of buckets, and stops early if they are too many."""
    size = next_edge = next_pin = at = below = 0
    last, was_empty = bins[0], False
    while True:
        edge = min(edges[next_edge], pins[next_pin])
        if edge == pins[next_pin]:
            next_pin += 1
        else:
            next_edge += 1
        if edge <= last:
            continue
        while at + 8 <= len(bins) and bins[np.uint64(at + 7)] < edge:
            at += 8
        ahead = bins[at : at + 8]
        for index in range(len(ahead)):
            at += ahead[index] < edge  # A branch here would be as good as random.
        count = totals[at] - below
        below, last = totals[at], edge
        if count or not was_empty:  # An edge between two empty buckets says nothing.
            size += 1
        if size > MOST_BUCKETS:
            return size
        limits[size - 1] = greatest if edge == END else value_of(edge << shift)
        counts[size - 1] = count
        was_empty = count == 0
        if edge == END:
            return size
