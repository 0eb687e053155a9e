"""The merge of whole batches of records, in which a record that fails costs only its own point."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .base import Batch, Canvas, Key, Plain, Record


@dataclass(slots=True)
class Broken(Plain):
    """What stands in for a record that could not be merged or sent. Rank 0 leaves its point out, with a warning."""

    cause: str
    wall_time: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Any:
        return parts[0]

    def render(self, _key: Key, _canvas: Canvas) -> None:
        raise RuntimeError(self.cause)


def merge_records(parts: Sequence[Record]) -> Record:
    """One record from the parts of one key."""
    if len(parts) == 1:
        return parts[0]
    if len(kinds := set(map(type, parts))) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        return next((part for part in parts if isinstance(part, Broken)), Broken(f"its parts are {names}"))
    try:
        return parts[0].merge(parts)
    except Exception as error:
        return Broken(f"its parts do not merge: {error!r}")


def merge_gathered(gathered: Mapping[Key, Sequence[Record]]) -> Batch:
    """`merge_records` for each key. A kind that has `merge_each` merges all its keys in one go."""
    by_kind: dict[Any, list[Key]] = {}
    for key, parts in gathered.items():
        if len(parts) > 1 and hasattr(parts[0], "merge_each") and len(set(map(type, parts))) == 1:
            by_kind.setdefault(type(parts[0]), []).append(key)
    merged: Batch = {}
    for kind, keys in by_kind.items():
        with contextlib.suppress(Exception):  # The keys are then merged one by one, which finds the culprit.
            merged.update(zip(keys, kind.merge_each([gathered[key] for key in keys]), strict=True))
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
