"""Uneven and empty shards, which the tests can make again."""

import numpy as np


def shard(rank, size):
    length = 0 if rank == 1 and size > 2 else 7 + 9000 * (size - rank)
    values = np.random.default_rng(rank).normal(rank - 3, 1 + rank, length).astype(np.float32)
    values[::10] = 0
    return values


def whole(size):
    return np.concatenate([shard(rank, size) for rank in range(size)])
