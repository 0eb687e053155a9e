"""Batches of records as bytes. The form is private to one job: it is never stored, and runs no code when read."""

import marshal

from .._stats import Histogram
from .base import Batch, Key, Record
from .bookkeeping import Names, Progress
from .fields import Field
from .findings import Findings
from .images import Gallery, Picture
from .ported import Point
from .ranks import Ranks
from .ratios import Ratio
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
    Ratio,
)
_CODES = {kind: code for code, kind in enumerate(_KINDS)}


def encode(batch: Batch) -> bytes:
    rows = []
    for key, record in batch.items():
        fields, histogram = record.to_wire()
        rows.append((tuple(key), _CODES[type(record)], fields, histogram.packed() if histogram else b""))
    return marshal.dumps(rows) if rows else b""


def decode(message: bytes) -> Batch:
    return {
        Key._make(key): _KINDS[code].from_wire(fields, Histogram.of_packed(packed))
        for key, code, fields, packed in (marshal.loads(message) if message else ())
    }
