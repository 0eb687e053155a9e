"""One bad sample on one rank ruins every rank's weights within a step. Find where it began.

torchrun --nproc-per-node 2 examples/nan_hunt.py
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

from lbsummary import Summary
from lbsummary.torch import watch


class UnitLength(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / x.norm(dim=-1, keepdim=True)  # The bug: 0 / 0 for a sample of zeros.


def main() -> None:
    dist.init_process_group("gloo")
    layers = OrderedDict(embed=nn.Linear(16, 32, bias=False), unit=UnitLength(), head=nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    with Summary("runs/nan_hunt") as summary, watch(model, summary, every=100, find_nan=True) as watcher:
        for step in range(10):
            batch = torch.randn(8, 16)
            if step == 6 and summary.rank == summary.world_size - 1:
                batch[3] = 0  # A blank record.
            loss = (model(batch) - batch[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if summary.rank == 0:
                print(f"step {step}  rank 0's loss {loss.item():.3f}", flush=True)
        summary.flush()  # The finding is known once it is written.
        if summary.rank == 0:
            print(repr(watcher.first_nonfinite))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
