"""Merging whole batches of records."""

from collections.abc import Iterable, Sequence

from .base import Batch, Key, Record


def merge_records(parts: Sequence[Record]) -> Record:
    """One record from the parts of one key."""
    return parts[0] if len(parts) == 1 else parts[0].merge(parts)


def merge_batches(batches: Iterable[Batch]) -> Batch:
    """Keys keep the order of their first appearance. No batch is changed, but one may be returned as it is."""
    filled = [batch for batch in batches if batch]
    if len(filled) == 1:
        return filled[0]
    gathered: dict[Key, list[Record]] = {}
    for batch in filled:
        for key, record in batch.items():
            gathered.setdefault(key, []).append(record)
    return {key: merge_records(parts) for key, parts in gathered.items()}
