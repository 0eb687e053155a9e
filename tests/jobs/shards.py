"""Uneven and empty shards, which the tests can make again."""

import itertools

import numpy as np


def shard(rank, size):
    length = 0 if rank == 1 and size > 2 else 7 + 9000 * (size - rank)
    values = np.random.default_rng(rank).normal(rank - 3, 1 + rank, length).astype(np.float32)
    values[::10] = 0
    return values


def whole(size):
    return np.concatenate([shard(rank, size) for rank in range(size)])


def rank_number(rank):
    return [0.3, 0.9, 0.1, 0.9, 0.1][rank]


def field():
    """Its cells are 3 by 3, and those of the last row and column are smaller."""
    values = np.random.default_rng(0).normal(size=(200, 2051)).cumsum(1)
    values[100, 1000] = np.nan
    return values


def blocks():
    """Their edges cut through cells."""
    whole_field, rows, columns = field(), [0, 1, 101, 200], [0, 1000, 1001, 2051]
    spans = itertools.product(itertools.pairwise(rows), itertools.pairwise(columns))
    return [(top, left, whole_field[top:bottom, left:right]) for (top, bottom), (left, right) in spans]
