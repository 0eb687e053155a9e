"""SummaryWriter on several ranks."""

import time
from unittest import mock

import numpy as np

from job import barrier, rank, scenario
from lbsummary import SummaryWriter

with scenario("clock"), SummaryWriter("clock", flush_secs=1, comm="world") as writer:
    for turn, step in enumerate([0, 1, 1, 2, 0, 1]):
        time.sleep(2.5 if (rank, turn) == (2, 2) else 0)  # The clock cuts between the ranks' parts.
        writer.add_scalar("loss", 10 * step + rank, step, walltime=5.0)
        writer.add_scalar("no_step", step + rank)
        writer.add_scalars("lines", {"a": rank, "b": np.float32(2 * rank)}, step)
        if rank == 1:
            writer.flush()

with scenario("world") as facts, SummaryWriter(f"world{rank}", flush_secs=1000, comm="world") as writer:
    facts["logdir"] = writer.logdir
    writer.summary.reduce_max("greatest", rank, 7)
    writer.add_scalar("skipped", rank, 0)
    if rank > 0:
        writer.add_scalar("skipped", rank, 1)
    if rank == 2:
        writer.add_scalar("one_rank", 5, 3, display_name="Shown")
    writer.add_histogram("shards", np.arange(1000 * rank), 1)
    writer.add_image("image", np.full((3, 2, 2), 0.25 * (rank + 1)), 1)
    writer.add_images("images", np.full((rank, 2, 2, 1), 50 * rank, np.uint8), 1, dataformats="NHWC")
    writer.add_text("text", f"from rank {rank}")
    writer.add_hparams({"rank": rank}, {"score": rank + 1}, name="trial")
    writer.add_embedding(np.full((1, 1), rank))

with scenario("bins"), SummaryWriter("bins", comm="world") as writer:
    writer.add_histogram("shards", [rank], 1, bins=3)

with scenario("after_close"):
    writer.add_scalar("late", rank + 1, 1)
    writer.close()

with scenario("first_point"), SummaryWriter("first_point", flush_secs=0.1, comm="world") as writer:
    time.sleep(1.5 * (rank == 1))
    for step in range(3):
        writer.add_scalar("eval", 10 * rank, step)
    barrier()

with scenario("last_point"), SummaryWriter("last_point", flush_secs=0.1, comm="world") as writer:
    time.sleep(1.5 * (rank == 1))  # The others have closed by then.
    for step in range(3):
        writer.add_scalar("eval", 10 * rank, step)

with (
    scenario("tight"),
    mock.patch("lbsummary._dropin.handle._UNAWAITED_BYTES", 2**21),
    mock.patch("lbsummary._flushing.pending.MOST_BYTES", 2**20),  # 1,300 calls
    SummaryWriter("tight", flush_secs=1000, comm="world") as writer,
):
    for step in range(1500):
        writer.add_scalar("loss", rank, step)

with scenario("own"):
    if rank == 1:
        with SummaryWriter("own") as writer:
            writer.add_scalar("loss", 1, 1)

with scenario("failure"), SummaryWriter("failure", comm="world") as writer:
    writer.add_scalar("loss", rank, 1)
    barrier()
    if rank == 1:
        raise KeyError("mine")

writer = SummaryWriter("unclosed", comm="world")
writer.add_scalar("loss", rank, 1)
