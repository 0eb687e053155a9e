import numpy as np

from lbsummary import Summary

with Summary("runs/first") as summary:  # on every rank
    rng = np.random.default_rng(summary.rank)
    for step in range(100):
        shard = rng.normal(step / 50, 1, 10_000)  # this rank's part of a tensor
        summary.reduce_stats("weights", shard, step)  # of the whole tensor
