"""Every call, in a different order on each rank."""

import random
import sys
from pathlib import Path

import numpy as np

from job import rank, scenario, size
from lbsummary import Summary
from shards import blocks, field, rank_number, shard

last = rank == size - 1
values = shard(rank, size)

with scenario("calls") as facts, Summary("calls" if rank == 0 else f"unused{rank}") as summary:
    if rank == 0:
        facts["early_logdir"] = summary.logdir
    calls = [
        lambda: summary.reduce_mean("mean", values, 1),
        lambda: summary.reduce_mean("weighted", float(rank), 1, weight=rank + 1),
        lambda: summary.reduce_mean("ones", np.ones(4 + rank), 1),
        lambda: summary.reduce_min("min", values, 1),
        lambda: summary.reduce_max("max", -1 - np.abs(values), 1),
        lambda: summary.reduce_stdev("stdev", values, 1),
        lambda: summary.reduce_2norm("norm", values, 1),
        lambda: summary.reduce_2norm("squared", values, 1, squared=True),
        lambda: summary.reduce_histogram("histogram", values, 1),
        lambda: [summary.reduce_stats("stats", part, 1) for part in np.array_split(values, 3)],
        lambda: summary.reduce_stats("empty", [], 1),
        lambda: summary.reduce_stats("copy", shard(0, 1), 1, replicated=True),
        lambda: [summary.reduce_2norm("copies", [n], 1, replicated=True) for n in (3, 4)],
        lambda: [summary.reduce_2norm("mixed", [3], 1, replicated=True), summary.reduce_2norm("mixed", [2], 1)],
        lambda: summary.reduce_mean("rounded", np.float32([1 + rank % 2 * 1e-7, 3]), 1, replicated=True),
        lambda: summary.reduce_scalar("loss", 1 + rank, 1),
        lambda: summary.reduce_scalar("acc", 100 + rank, 1),
        lambda: rank >= size // 2 and [summary.reduce_scalar("upper", n + rank, 1) for n in (10, 20)],
        lambda: last and summary.reduce_mean("last_only", [5, 7], 1),
        lambda: summary.sum_reduce_scalar("sum", rank + 0.5, 1),
        lambda: summary.reduce_scalar_all("each", rank * 2, 1),
        lambda: summary.report_text("text", f"from {rank}", 1, markdown=True),
        lambda: summary.report_image("lowest", "png", [0, 1, 2 + rank], (1, 1, 3), 1),
        lambda: summary.reduce_image("tiles", np.full((4 + rank, 6 - rank), 10 * rank + 10, np.uint8), 1),
        lambda: summary.reduce_image("big", np.full((3, 1500, 1000), rank, np.uint8), 1, max_images=1),
    ]
    random.Random(rank).shuffle(calls)
    for call in calls:
        call()
    summary.flush()
    facts |= {"rank": summary.rank, "size": summary.world_size, "logdir": summary.logdir, "enabled": summary.enabled}
    facts["imported_writer"] = "tensorboardX" in sys.modules

with scenario("odd"), Summary("odd") as summary:
    for step in (7, 8):
        summary.reduce_max("nan_first", [1, np.nan if rank == 0 else 2], step)
        summary.reduce_max("nan_last", [1, np.nan if last else 2], step)
        summary.reduce_mean("differs", [1, 2 + last], step, replicated=True)
        if rank == 0:
            summary.reduce_scalar("both", 1, step)
        if last:
            summary.reduce_histogram("both", [1, 2], step)
        summary.flush()

with scenario("chosen"), Summary("chosen") as summary:
    summary.reduce_stats("same", values, 0, stats=["rms", "absmax", "p90"][:: 1 if rank % 2 else -1])
    summary.reduce_stats("mixed", values, 0, stats=["max"] if last else None)

with scenario("simulation") as facts, Summary("simulation") as summary:
    summary.reduce_sum("sum", values, 0)
    summary.reduce_sum("count", values > 0.5, 0)
    summary.reduce_sum("once", [1, 2], 0, replicated=True)
    summary.reduce_tree("tree", {"a": [values, None], "b": {rank: rank}}, 0, stats=["max", "2norm"])
    summary.reduce_tree("copied", {"w": np.array([3, 4])}, 0, replicated=True)
    summary.reduce_ranks("seconds", rank_number(rank), 0)
    for top, left, block in blocks()[rank::size]:
        summary.reduce_field("field", block, 0, offset=(top, left), shape=field().shape)
    facts["read"] = summary.flush(read=["count", "seconds/max_rank"])

with scenario("trainers"), Summary("trainers", trainer=rank % 2) as summary:
    summary.reduce_mean("mean", rank, 0)
    summary.reduce_scalar_all("each", rank, 0)

with scenario("nist"), Summary("nist") as summary:
    for path in sorted(Path(sys.argv[1]).glob("*.txt")):
        part = np.array_split(np.loadtxt(path), size)[rank]
        summary.reduce_mean(f"{path.stem}/mean", part, 0)
        summary.reduce_stdev(f"{path.stem}/stdev", part, 0)

with scenario("subgroup") as facts:
    if sys.modules.get("mpi4py"):
        comm = sys.modules["mpi4py.MPI"].COMM_WORLD.Split(rank % 2)
        anything = comm.irecv()  # Would take a message of ours, if they could mix.
    else:
        dist = sys.modules["torch.distributed"]
        groups = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
        comm, anything = groups[rank % 2], None
    with Summary(f"half{rank % 2}", comm) as summary:
        summary.sum_reduce_scalar("sum", rank, 0)
    if anything is not None:
        comm.send("mine", comm.rank)
        assert anything.wait() == "mine"
