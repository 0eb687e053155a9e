"""A tree in which every subtree is a run of consecutive ranks, so that records merge in rank order."""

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
    below = len(ranks) - 1
    count = min(FAN_IN, below)
    return [ranks[1 + below * index // count : 1 + below * (index + 1) // count] for index in range(count)]
