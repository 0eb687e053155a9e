"""What each way of flushing costs the training loop. Run it on 2 ranks, under mpirun or torchrun."""

import functools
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
from timing import compile_at_once, duration, print_table, seconds

TENSORS, ROUNDS, LATE, OPERATIONS = 300, 15, 0.1, 30_000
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


def with_tensors_pending(summary: Summary, timed: Callable[[], float]) -> float:
    step = next(steps)
    for index, shard in enumerate(SHARDS):
        summary.reduce_stats(f"tensor/{index}", shard, step)
    barrier()
    taken = timed()
    summary.flush()
    return taken


def lost_by_a_loop(first: Callable[[], object]) -> float:
    """The time for `first` and a loop after it, beyond as many typical turns. Drifting speed hardly moves it."""
    marks = [time.perf_counter()]
    first()
    for _ in range(OPERATIONS if rank == 0 else 1):
        SMALL.add(1)
        marks.append(time.perf_counter())
    return marks[-1] - marks[0] - OPERATIONS * float(np.median(np.diff(marks)))


def idle_share(**options: float) -> float:
    with tempfile.TemporaryDirectory() as folder, Summary(folder, **options) as summary:
        summary.reduce_scalar("s", 1, 0)
        summary.flush()
        time.sleep(1)
        before = time.process_time()
        time.sleep(5)
        return (time.process_time() - before) / 5


def with_one_scalar(summary: Summary, wait: bool) -> float:
    """Here the changes of thread are nearly all of the cost."""
    times = []
    for step in itertools.islice(steps, 1000):
        summary.reduce_scalar("scalar", 1, step)
        times.append(seconds(lambda: summary.flush(wait=wait)))
    summary.flush()
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:

        def call(wait: bool, delay: float = 0) -> float:
            time.sleep(delay) if rank else None
            return seconds(lambda: summary.flush(wait=wait))

        def medians(*timed: Callable[[], float]) -> list[str]:
            rounds = [[with_tensors_pending(summary, one) for one in timed] for _ in range(ROUNDS)]
            return [duration(statistics.median(times)) for times in zip(*rounds, strict=True)]

        flushes = [summary.flush, lambda: summary.flush(wait=False), lambda: None]
        rows = [
            ["The call", *medians(lambda: call(True), lambda: call(False)), ""],
            ["The call, with rank 1 late by 100 ms", *medians(lambda: call(True, LATE), lambda: call(False, LATE)), ""],
            [
                "Time lost by a loop of small torch operations",
                *medians(*(functools.partial(lost_by_a_loop, flush) for flush in flushes)),
            ],
            ["The call, with one scalar instead", *(duration(with_one_scalar(summary, w)) for w in (True, False)), ""],
        ]
    idle = [["The defaults", f"{idle_share():.2%}"], ["`flush_secs=5`", f"{idle_share(flush_secs=5):.2%}"]]
    if rank == 0:
        header = ["Cost", "`flush()`", "`flush(wait=False)`", "No flush"]
        print_table(f"Rank 0, with {TENSORS} tensors pending.", header, rows)
        print_table("Rank 0's use of a core while the program sleeps.", ["Idle", "Share"], idle)


if __name__ == "__main__":
    compile_at_once()
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
