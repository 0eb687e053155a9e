"""Batches of records as bytes. The form is private to one job: it is never stored, and runs no code when read."""

import marshal

import numpy as np

from .._stats import EMPTY_HISTOGRAM, Histogram
from .._stats.keys import Integers
from .base import Batch, Key, Record
from .bookkeeping import Names, Progress
from .fields import Field
from .findings import Findings
from .images import Gallery, Picture
from .ported import Point
from .ranks import Ranks
from .scalars import Scalar, Total
from .tensors import Copy, Shards
from .text import Text

_KINDS: tuple[type[Record], ...] = (
    Shards,
    Copy,
    Scalar,
    Total,
    Text,
    Picture,
    Gallery,
    Findings,
    Names,
    Progress,
    Point,
    Ranks,
    Field,
)
_CODES = {kind: code for code, kind in enumerate(_KINDS)}


def encode(batch: Batch) -> bytes:
    if not batch:
        return b""
    rows, histograms = [], []
    for key, record in batch.items():
        fields, histogram = record.to_wire()
        shift = length = 0
        if histogram is not None and (length := len(histogram.bins)):
            shift = histogram.shift
            histograms.append(histogram)
        rows.append((tuple(key), _CODES[type(record)], fields, shift, length))
    if not histograms:
        return marshal.dumps((rows, None, None))
    # All histograms at once: most bins follow their neighbour closely, and most counts are small.
    gaps = np.diff(np.concatenate([histogram.bins for histogram in histograms]), prepend=0)
    counts = np.concatenate([histogram.counts for histogram in histograms])
    return marshal.dumps((rows, _narrow(gaps, "<u1"), _narrow(counts, "<u2")))


def decode(message: bytes) -> Batch:
    if not message:
        return {}
    rows, gaps, narrow_counts = marshal.loads(message)
    if gaps is not None:
        bins, counts = _widen(gaps, "<u1"), _widen(narrow_counts, "<u2")
        bins.cumsum(out=bins)
    batch, end = {}, 0
    for key, code, fields, shift, length in rows:
        start, end = end, end + length
        histogram = Histogram(shift, bins[start:end], counts[start:end]) if length else EMPTY_HISTOGRAM
        batch[Key._make(key)] = _KINDS[code].from_wire(fields, histogram)
    return batch


def _narrow(numbers: Integers, dtype: str) -> tuple[bytes, bytes]:
    """The numbers in `dtype`, and apart those too large for it. Its greatest value marks the places of the latter."""
    escape = np.iinfo(dtype).max
    large = (numbers.view(np.uint64) >= escape).nonzero()[0]
    small = numbers.astype(dtype)
    small[large] = escape
    return small.tobytes(), numbers[large].astype("<i8").tobytes()


def _widen(packed: tuple[bytes, bytes], dtype: str) -> Integers:
    small = np.frombuffer(packed[0], dtype)
    numbers = small.astype(np.int64)
    numbers[(small == np.iinfo(dtype).max).nonzero()[0]] = np.frombuffer(packed[1], "<i8")
    return numbers
