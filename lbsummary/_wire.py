"""Batches of records as bytes. The form is private to one job: it is never stored, and runs no code when read."""

import marshal
from typing import Any

import numpy as np

from ._histogram import EMPTY_HISTOGRAM, Histogram, Integers
from ._measurement import Measurement
from ._moments import Moments
from ._records import Batch, Chosen, Copy, Gallery, Shards, Total

_MEASURED = (Shards, Copy, Total)  # Their second field is a Measurement.
_TYPES: tuple[Any, ...] = (*_MEASURED, Chosen, Gallery)
_CODES = {record_type: code for code, record_type in enumerate(_TYPES)}


def encode(batch: Batch) -> bytes:
    if not batch:
        return b""
    rows, histograms = [], []
    record: Any
    for key, record in batch.items():
        code = _CODES[type(record)]
        if code < len(_MEASURED):
            moments, histogram = record.measurement
            record = (record[0], (tuple(moments), histogram.shift, len(histogram.bins)), *record[2:])
            if len(histogram.bins):
                histograms.append(histogram)
        rows.append((key, code, tuple(record)))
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
    batch, start = {}, 0
    for key, code, fields in rows:
        if code < len(_MEASURED):
            moments, shift, length = fields[1]
            end = start + length
            histogram = Histogram(shift, bins[start:end], counts[start:end]) if length else EMPTY_HISTOGRAM
            fields, start = (fields[0], Measurement(Moments._make(moments), histogram), *fields[2:]), end
        batch[key] = _TYPES[code]._make(fields)
    return batch


def _narrow(numbers: Integers, dtype: str) -> tuple[bytes, bytes]:
    """Small numbers in `dtype`, whose greatest value stands for the next of the others."""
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
