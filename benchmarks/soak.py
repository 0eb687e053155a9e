"""Memory must stay flat for 200,000 steps, also behind a slow rank 0, and time grow with the tags. Needs Linux."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

from lbsummary import Summary
from timing import duration, print_table, seconds

STEPS, WARM_UP = 200_000, 20_000
VALUES = np.random.default_rng(0).normal(size=32)
comm = MPI.COMM_WORLD


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def memory_growth(root_delay: float = 0, wait: bool = True, flush_secs: float | None = None) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, Summary(folder, flush_secs=flush_secs) as summary:
        for step in range(STEPS):
            if step == WARM_UP:
                before = resident_mib()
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
        return comm.allgather(resident_mib() - before)


def time_for(tags: int) -> float:
    def step(number: int) -> None:
        for index in range(tags):
            summary.reduce_stats(f"tensor/{index}", VALUES, number)
        summary.flush()

    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:
        return comm.bcast(min(seconds(lambda number=number: step(number)) for number in range(5)))


def main() -> bool:
    growth = {
        "flush()": memory_growth(),
        "flush(), rank 0 slower": memory_growth(1e-4),
        "flush(wait=False)": memory_growth(1e-4, wait=False),
        "flush_secs=0.2": memory_growth(1e-4, wait=False, flush_secs=0.2),
    }
    times = {tags: time_for(tags) for tags in (100, 1000, 10000)}
    flat, linear = max(map(max, growth.values())) < 2, times[10000] < 15 * times[1000]
    if comm.rank == 0:
        rows = [[pace, *(f"{mib:+.1f} MiB" for mib in ranks)] for pace, ranks in growth.items()]
        header = ["Flushing", *(f"Rank {rank}" for rank in range(comm.size))]
        print_table(f"Memory from step {WARM_UP:,} to {STEPS:,}.", header, rows)
        print_table("Time by the number of tags.", ["Tags", "A step"], [[n, duration(t)] for n, t in times.items()])
    return flat and linear


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
