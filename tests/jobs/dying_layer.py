"""A layer dies under DDP with `flush_secs`, and in a stage that only rank 1 holds."""

from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from job import rank, tell
from lbsummary import Summary
from lbsummary._flushing import held_points
from lbsummary.torch import watch
from overview.test_overview import network, train
from waiting import until


def be_late(*_):
    """Until rank 0's first activations are written without this rank's. A busy machine does that by chance."""
    until(lambda: b"activations/blocks.0.up" in next(Path("clock").iterdir()).read_bytes())


held_points.LONGEST_QUIET = 0.0
with Summary("clock", flush_secs=0.05) as summary:
    wrapper = DistributedDataParallel(network())
    wrapper.__dict__["blocks"] = wrapper.module.blocks
    torch.manual_seed(rank)
    if rank:
        register_optimizer_step_pre_hook(be_late)
    train(wrapper, summary, watcher := watch(wrapper, summary, every=1))
tell("clock", found=watcher.anomalies)

with Summary("stages") as summary:
    model = network()
    watcher = watch(model, summary, every=1, prefix=f"stage{rank}/")
    train(model, summary, watcher, *([] if rank else [lambda _: None]))
tell("stages", found=watcher.anomalies)
