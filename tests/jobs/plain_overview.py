"""Programs without torch, on 4 ranks with `overview=True`."""

import time
import types

import numpy as np
from mpi4py import MPI

from job import rank, scenario, size
from lbsummary import Summary
from lbsummary._session import calls


def solve(summary, steps, rate_at, heating):
    """Diffusion along a rod, of which each rank has 50 cells."""
    cells = np.zeros(52) if heating else 1 + np.random.default_rng(rank).normal(0, 0.01, 52)
    for step in range(steps):
        ends = MPI.COMM_WORLD.allgather((cells[1], cells[-2]))
        cells[0], cells[-1] = ends[rank - 1][1] if rank else 0, ends[rank + 1][0] if rank + 1 < size else 0
        change = rate_at(step) * np.diff(cells, 2) + heating
        cells[1:-1] += change
        summary.reduce_stats("temperature", cells[1:-1], step)
        summary.reduce_2norm("residual", change, step)
    return summary


def found(summary):
    return [anomaly[:4] for anomaly in summary.anomalies]


for name, overview in (("unstable", True), ("unstable_unwatched", False)):
    with scenario(name) as facts:
        with Summary(name, overview=overview) as summary:
            solve(
                summary, 60, lambda step: np.where(np.arange(50) > 20, 1.0, 0.2) if rank == 3 and step >= 20 else 0.2, 0
            )
        facts["found"] = found(summary)

with scenario("filling") as facts:
    with Summary("filling", overview=True) as summary:
        solve(summary, 200, lambda _: 0.2, 0.1 * (rank == 1))
    facts["found"] = found(summary)


def spend(seconds):
    """The timers' clock moves only here, so a busy host changes nothing."""
    spent.append(seconds)
    time.sleep(seconds)


spent = []
calls.time = types.SimpleNamespace(time=time.time, perf_counter=lambda: sum(spent))
for name, flush_secs in (("slow", None), ("slow_by_the_clock", 0.2)):
    with scenario(name) as facts:
        with Summary(name, overview=True, flush_secs=flush_secs) as summary:
            for step in range(25):
                for _ in range(2):
                    with summary.timer("compute", step):
                        spend(0.004 + 0.02 * (rank == 2 and step >= 3))
                with summary.timer("load", step):
                    spend(0.004 + 0.1 * (rank == 1 and step == 9))
                summary.reduce_ranks("samples", 8 + 8 * rank, step)
                summary.reduce_mean("train/loss", 3 + np.sin(step + rank) / 20 + 5 * ((rank, step) == (1, 20)), step)
        facts["found"] = found(summary)

with scenario("nan") as facts:
    with Summary("nan", overview=True) as summary:
        for step in range(6):
            summary.reduce_stats("pressure", [np.nan if step >= 3 + (rank != 2) else 1.0], step)
    facts["found"] = found(summary)

for name, holders in {"nan_in_a_copy": [2], "inf_in_two_copies": [1, 3]}.items():
    with scenario(name) as facts:
        with Summary(name, overview=True) as summary:
            for step in range(6):
                last = (np.nan if "nan" in name else np.inf) if step >= 3 and rank in holders else 1 + rank / 100
                summary.reduce_stats("weights/w", [1.0, last], step, replicated=True)
                summary.flush()
        facts["found"] = found(summary)
