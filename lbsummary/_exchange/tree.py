"""A tree in which every subtree is a run of consecutive ranks, so that records merge in rank order."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

FAN_IN = 8


class Place(NamedTuple):
    """One rank's neighbours in the tree."""

    parent: int | None
    children: dict[int, Sequence[int]]  # Each child, and the ranks of its subtree.


def place_in_tree(ranks: Sequence[int], rank: int) -> Place:
    """`ranks` is ascending, and its first is the root."""
    parent = None
    while ranks[0] != rank:
        parent = ranks[0]
        ranks = next(subtree for subtree in _subtrees(ranks) if rank <= subtree[-1])
    return Place(parent, {subtree[0]: subtree for subtree in _subtrees(ranks)})


def _subtrees(ranks: Sequence[int]) -> list[Sequence[int]]:
    """The ranks below the first, in runs of about equal length."""
    below = ranks[1:]
    count = min(FAN_IN, len(below))
    starts = [len(below) * index // count for index in range(count)]
    return [below[start:end] for start, end in itertools.pairwise([*starts, len(below)])]
