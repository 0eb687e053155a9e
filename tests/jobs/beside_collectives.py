"""Records between a DDP model's collectives: with NCCL on one GPU for each rank, or else with gloo on the CPU."""

import os

import torch
import torch.distributed as dist
from torch import nn

from lbsummary import Summary
from lbsummary.torch import watch

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(128, 128).to(device))
with Summary("log") as summary, watch(model, summary, every=1, find_nan=True) as watcher:
    for step in range(3):
        with watcher.step(step):
            model(torch.randn(128, 128, device=device)).square().mean().backward()
        shard = torch.full((2**16,), step + 1.0, device=device)
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")
        dist.all_reduce(shard)
        summary.reduce_stats("summed", shard, step)
        summary.flush()
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
    assert watcher.first_nonfinite is None
dist.destroy_process_group()
