"""Merging whole batches of records."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .base import Batch, Key, Record
from .tensors import Shards


def merge_records(parts: Sequence[Record]) -> Record:
    """One record from the parts of one key."""
    return parts[0] if len(parts) == 1 else parts[0].merge(parts)


def merge_gathered(gathered: Mapping[Key, Sequence[Any]]) -> Batch:
    """`merge_records` for each key. The histograms of all tensors are merged in one go."""
    tensors = {key: parts for key, parts in gathered.items() if len(parts) > 1 and type(parts[0]) is Shards}
    merged = dict(zip(tensors, Shards.merge_each([*tensors.values()]), strict=True))
    return {key: merged.get(key) or merge_records(parts) for key, parts in gathered.items()}


def merge_batches(batches: Iterable[Batch]) -> Batch:
    """Keys keep the order of their first appearance. No batch is changed, but one may be returned as it is."""
    filled = [batch for batch in batches if batch]
    if len(filled) < 2:
        return filled[0] if filled else {}
    gathered: dict[Key, list[Record]] = {}
    for batch in filled:
        for key, record in batch.items():
            gathered.setdefault(key, []).append(record)
    return merge_gathered(gathered)
