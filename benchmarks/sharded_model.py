"""All tensors of a model shaped like GPT-2 small, sharded over real ranks: lbsummary against gathering to rank 0."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import itertools
import tempfile

import numpy as np
import tensorboardX
from mpi4py import MPI

import peers
from lbsummary import Summary
from timing import best_of, compile_at_once, duration, print_table

WIDTH = 768
BLOCK = [WIDTH * n for n in (1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1)]
SIZES = [50257 * WIDTH, 1024 * WIDTH, *BLOCK * 12, WIDTH, WIDTH]


def main() -> None:
    comm, steps = MPI.COMM_WORLD, itertools.count()
    rng = np.random.default_rng(comm.rank)
    shards = [rng.standard_normal(size // comm.size, np.float32) * np.float32(0.02) for size in SIZES]

    def ours() -> None:
        step = next(steps)
        for index, shard in enumerate(shards):
            summary.reduce_stats(f"tensor/{index}", shard, step)
        summary.flush()

    def gathered() -> None:
        step = next(steps)
        for index, shard in enumerate(shards):
            whole = np.empty(shard.size * comm.size, np.float32) if comm.rank == 0 else None
            comm.Gather(shard, whole)
            if whole is not None:
                peers.log_statistics(writer, f"tensor/{index}", whole, step)
        if comm.rank == 0:
            peers.drain(writer)
        comm.Barrier()

    with (
        tempfile.TemporaryDirectory() as folder,
        Summary(folder) as summary,
        tensorboardX.SummaryWriter(f"{folder}/peer") as writer,
    ):
        own, peer = best_of(3, ours, gathered)
    if comm.rank == 0:
        row = [duration(own), duration(peer), f"{peer / own:.0f}x"]
        title = f"{len(SIZES)} tensors, {sum(SIZES):,} float32, on {comm.size} ranks."
        print_table(title, ["lbsummary", "Gather, NumPy and tensorboardX", "Ratio"], [row])


if __name__ == "__main__":
    compile_at_once()
    main()
