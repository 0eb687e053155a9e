"""What each way of flushing costs the training loop. Run it on 2 ranks, under mpirun or torchrun."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from lbsummary import Summary
from timing import duration, print_table, seconds

TENSORS, ROUNDS, LATE = 300, 15, 0.1
steps = itertools.count()
torch.set_num_threads(1)

if "TORCHELASTIC_RUN_ID" in os.environ:
    dist.init_process_group("gloo")
    rank, barrier = dist.get_rank(), dist.barrier
else:
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank

    def barrier() -> None:
        request = MPI.COMM_WORLD.Ibarrier()
        while not request.Test():  # A blocking one would spin on the core that the background thread needs.
            time.sleep(0.001)


SHARDS = np.random.default_rng(rank).standard_normal((TENSORS, 2**15), np.float32)
SMALL = torch.ones(16)


def with_tensors_pending(summary: Summary, work: Callable[[], object]) -> float:
    step = next(steps)
    for index, shard in enumerate(SHARDS):
        summary.reduce_stats(f"tensor/{index}", shard, step)
    barrier()
    taken = seconds(work)
    summary.flush()
    return taken


def small_operations(count: int = 100_000) -> None:
    for _ in range(count if rank == 0 else 0):
        SMALL.add(1)


def idle_share(**options: float) -> float:
    with tempfile.TemporaryDirectory() as folder, Summary(folder, **options) as summary:
        summary.reduce_scalar("s", 1, 0)
        summary.flush(wait=False)
        time.sleep(1)
        before = time.process_time()
        time.sleep(5)
        return (time.process_time() - before) / 5


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:

        def late(wait: bool) -> None:
            time.sleep(LATE) if rank else None
            summary.flush(wait=wait)

        def loop_after(wait: bool) -> None:
            summary.flush(wait=wait)
            small_operations()

        def loop_alone() -> float:
            barrier()
            return seconds(small_operations)

        rows = []
        for name, measure in {
            "The call": lambda wait: with_tensors_pending(summary, lambda: summary.flush(wait=wait)),
            "The call, with rank 1 late by 100 ms": lambda wait: with_tensors_pending(summary, lambda: late(wait)),
            "Time lost by a loop of small torch operations": lambda wait: (
                -loop_alone() / 2 + with_tensors_pending(summary, lambda: loop_after(wait)) - loop_alone() / 2
            ),
        }.items():
            rounds = [(measure(True), measure(False)) for _ in range(ROUNDS)]
            rows.append([name, *(duration(statistics.median(times)) for times in zip(*rounds, strict=True))])
    idle = [["Between flushes", f"{idle_share():.2%}"], ["`flush_secs=1`", f"{idle_share(flush_secs=1):.2%}"]]
    if rank == 0:
        print_table(f"Rank 0, with {TENSORS} tensors pending.", ["Cost", "`flush()`", "`flush(wait=False)`"], rows)
        print_table("Rank 0's use of a core while the program sleeps.", ["Idle", "Share"], idle)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
