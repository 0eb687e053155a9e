"""On the first attempt, rank 1 dies while rank 0 is in the constructor."""

import os
import time

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

from lbsummary import Summary

# The real store, but no Gloo, which may itself trip over the last attempt's keys.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("fake", store=store, rank=rank, world_size=size)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    time.sleep(2)
    os._exit(1)
with Summary("log", timeout=30) as summary:
    summary.sum_reduce_scalar("ranks", 1, 0)
