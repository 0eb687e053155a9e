"""Batches of records as bytes. The form is private to one job: it is never stored, and runs no code when read."""

import marshal
from typing import Any

from .._stats import Histogram
from .base import Batch, Key, Record
from .batch import Broken
from .bookkeeping import Groups, Names, Progress
from .dropin import Mean, Reduced
from .fields import Field
from .findings import Findings
from .images import Gallery, Picture
from .mistakes import Mistake
from .ranks import Ranks, Times
from .ratios import Ratio
from .scalars import Scalar, Total
from .tensors import Copy, Repeatable, Shards
from .text import Text
from .vitals import Vitals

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
    Mean,
    Reduced,
    Broken,
    Ranks,
    Field,
    Ratio,
    Vitals,
    Repeatable,
    Groups,
    Times,
    Mistake,
)


def encode(batch: Batch) -> bytes:
    try:
        return marshal.dumps([_row(key, record) for key, record in batch.items()]) if batch else b""
    except Exception:
        return marshal.dumps([_checked_row(key, record) for key, record in batch.items()])


def decode(message: bytes) -> Batch:
    if not message:
        return {}
    batch: Batch = {}
    for key, code, fields, packed in marshal.loads(message):
        try:
            record = _KINDS[code].from_wire(fields, Histogram.of_packed(packed))
        except Exception as error:
            record = Broken(f"a part cannot be decoded: {error!r}")
        batch[Key._make(key)] = record
    return batch


def _row(key: Key, record: Record) -> tuple[Any, ...]:
    fields, histogram = record.to_wire()
    return tuple(key), _KINDS.index(type(record)), fields, histogram.packed() if histogram else b""


def _checked_row(key: Key, record: Record) -> tuple[Any, ...]:
    try:
        marshal.dumps(row := _row(key, record))
    except Exception as error:
        return _row(key, Broken(f"a part cannot be encoded: {error!r}"))
    return row
