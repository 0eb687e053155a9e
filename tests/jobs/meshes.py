"""Situations in which `watch` could be silently wrong, on a mesh of 2 by 2 ranks under torchrun."""

import dataclasses
import sys

import torch
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

from job import rank, scenario
from lbsummary import Summary
from lbsummary.torch import watch
from models import Net, Trap, batch, loss_of

grid, PLANS = sys.modules["__main__"].grid, sys.modules["__main__"].PLANS

with scenario("grouped_experts"), Summary("grouped_experts") as summary:
    inner = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    nn.init.constant_(inner[0].weight, 3)
    nn.init.constant_(inner[1].weight, (4, 12)[rank % 2])
    inner[1] = DistributedDataParallel(inner[1], process_group=grid["dp"].get_group())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["1.module.weight"])
    model = DistributedDataParallel(inner)
    with watch(model, summary) as watcher, watcher.step(0):
        model(torch.ones(1)).backward()

with scenario("unreplicated") as facts, Summary("unreplicated") as summary:
    model = PLANS["hsdp"][0](Net())
    with watch(model, summary, every=1, include=["Net", "last"]) as watcher:
        for step, is_reduced in ((0, False), (0, True), (1, False)):
            model.set_requires_all_reduce(is_reduced)
            with watcher.step(step):
                loss_of(model, batch(0)).backward()


class Stage(nn.Module):
    """Zeros, or whatever else stands in for the data, would become NaN."""

    def forward(self, x):
        return x / (x == 1)


if torch.__version__ >= "2.6":  # Older stages must be told their shapes.
    with scenario("schedule") as facts, Summary("schedule") as summary:
        model = nn.Sequential(Stage())
        schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(model, rank, 4, torch.device("cpu")), 4)
        with watch(model, summary, find_nan=True, prefix=f"{rank}/") as watcher, watcher.step(0):
            schedule.step(*[torch.ones(8, 3)] * (rank == 0))

    for culprit, name in ((2, "bad_stage"), (None, "bad_loss")):
        with scenario(name) as facts, Summary(name) as summary:
            model = nn.Sequential(nn.Linear(3, 3), Trap())
            stage = pipelining.PipelineStage(model, rank, 4, torch.device("cpu"))
            schedule = pipelining.ScheduleGPipe(stage, 4, loss_fn=lambda output, target: (output * target).sum())
            model[1].armed = "backward" if rank == culprit else None
            with watch(model, summary, find_nan=True) as watcher, watcher.step(1):
                schedule.step(*[torch.ones(8, 3)] * (rank == 0), target=torch.full((8, 3), culprit or torch.nan))
            summary.flush()
            facts["found"] = watcher.first_nonfinite and dataclasses.astuple(watcher.first_nonfinite)

with scenario("copied_stages"), Summary("copied_stages") as summary:
    model = nn.ModuleDict({str(rank % 2): Net()})
    with watch(model, summary) as watcher, watcher.step(0):
        loss_of(model[str(rank % 2)], batch(0)).backward()

with scenario("positions"), Summary("positions") as summary:
    model = nn.ModuleDict({"tokens": nn.Identity(), "positions": nn.Identity(), "chosen": nn.Identity()})
    with watch(model, summary) as watcher, watcher.step(0):
        model.tokens(torch.ones(2, 3))
        model.positions(torch.arange(3.0)[None])
        model.chosen(torch.full((1, 3), rank))
