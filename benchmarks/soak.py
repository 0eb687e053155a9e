"""Memory must stay flat for 200,000 steps, also behind a slow rank 0, and time grow with the tags. Needs Linux."""

import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from lbsummary import Summary
from timing import compile_at_once, duration, print_table, seconds

STEPS, WARM_UP, SAMPLE_EVERY = 200_000, 20_000, 250
CALLS = 100_000
VALUES = np.random.default_rng(0).normal(size=32)
comm = MPI.COMM_WORLD


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


class Growth(NamedTuple):
    mib: float
    objects: int


def memory_growth(root_delay: float = 0, wait: bool = True, flush_secs: float | None = None) -> list[Growth]:
    resident, objects = np.zeros((2, STEPS // SAMPLE_EVERY + 1))  # Lists would count as growth themselves.
    with tempfile.TemporaryDirectory() as folder, Summary(folder, flush_secs=flush_secs) as summary:
        for step in range(STEPS + 1):
            if step % SAMPLE_EVERY == 0:
                resident[step // SAMPLE_EVERY] = resident_mib()
                objects[step // SAMPLE_EVERY] = sys.getallocatedblocks()
            summary.reduce_mean("mean", VALUES, step)
            summary.reduce_scalar_all("each", 1.0, step)
            if step % 20 == 0:
                summary.reduce_stats("stats", VALUES, step)
            if root_delay and comm.rank == 0:
                time.sleep(root_delay)
            if not wait:
                comm.Barrier()  # As in training, the ranks keep in step by themselves.
            if flush_secs is None:
                summary.flush(wait=wait)
    warm = WARM_UP // SAMPLE_EVERY
    kept = min(objects[-warm:]) - min(objects[warm : 2 * warm])  # The least, as records come and go with each round.
    return comm.allgather(Growth(resident[-1] - resident[warm], int(kept)))


def time_for(tags: int) -> float:
    """A mean over as many calls for each size, since the best step would miss Python's full collections."""

    def step(number: int) -> None:
        for index in range(tags):
            summary.reduce_stats(f"tensor/{index}", VALUES, number)
        summary.flush()

    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:
        step(0)
        return comm.bcast(statistics.mean(seconds(partial(step, 1 + number)) for number in range(CALLS // tags)))


def main() -> bool:
    times = {100: time_for(100)}  # First, so that Numba is loaded for the rest.
    growth = {
        "`flush()`": memory_growth(),
        "`flush()`, rank 0 slower": memory_growth(1e-4),
        "`flush(wait=False)`": memory_growth(1e-4, wait=False),
        "`flush_secs=0.2`": memory_growth(1e-4, wait=False, flush_secs=0.2),
    }
    times |= {tags: time_for(tags) for tags in (1000, 10000)}  # Last, as the memory that they free would hide growth.
    every = [(pace, rank, one) for pace, ranks in growth.items() for rank, one in enumerate(ranks)]
    # By the clock, a pause of the machine makes a larger round than any before, and the allocator keeps that memory.
    flat = all(one.objects < STEPS / 20 and one.mib < (16 if "secs" in pace else 2) for pace, _, one in every)
    if comm.rank == 0:
        rows = [[pace, rank, f"{one.mib:+.1f} MiB", f"{one.objects:+,}"] for pace, rank, one in every]
        header = ["Flushing", "Rank", "Resident memory", "Live objects"]
        print_table(f"Growth from step {WARM_UP:,} to {STEPS:,}.", header, rows)
        print_table("Time by the number of tags.", ["Tags", "A step"], [[n, duration(t)] for n, t in times.items()])
    return flat and times[10000] < 15 * times[1000]


if __name__ == "__main__":
    compile_at_once()
    sys.exit(0 if main() else 1)
