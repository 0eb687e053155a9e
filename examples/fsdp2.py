"""Train a model that FSDP2 shards, and log the statistics of its whole weights, gradients and activations.

    torchrun --nproc-per-node 2 examples/fsdp2.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository).
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lbsummary import Summary
from lbsummary.torch import watch


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(fc1=nn.Linear(64, 128), norm=nn.LayerNorm(128), act=nn.GELU(), fc2=nn.Linear(128, 10))
    )
    for part in (model.fc1, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(dist.get_rank())

    with Summary("runs/fsdp2") as summary, watch(model, summary, every=10, find_nan=True):
        for step in range(101):
            batch = torch.randint(len(labels), (32,))
            loss = nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            summary.reduce_mean("train/loss", loss, step)
            if step % 25 == 0 and summary.rank == 0:
                print(f"step {step:3d}  rank 0's loss {loss.item():.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
