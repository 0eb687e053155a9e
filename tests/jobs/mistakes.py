"""Mistakes between 3 ranks: under torchrun with DDP, and under mpirun with gradients that mpi4py averages."""

import os

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from job import rank, scenario, size
from lbsummary import Summary
from lbsummary.torch import watch

HAS_DDP = "TORCHELASTIC_RUN_ID" in os.environ


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, _positions):
        return super().forward(x)


def average(parameters):
    from mpi4py import MPI

    for parameter in parameters:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
        parameter.grad /= size


def train(name, steps=12, weight_seed=0, data_seed=rank, averages=lambda _: True, change=lambda *_: None, **options):
    """`change` may stand in for the update, by returning something true."""
    torch.manual_seed(weight_seed)
    model = Network()
    wrapper = DistributedDataParallel(model) if HAS_DDP and name != "slices" else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.Generator().manual_seed(data_seed)
    with scenario(name) as facts:
        with Summary(name) as summary:
            watcher = watch(model, summary, **options)
            for step in range(steps):
                optimizer.zero_grad()
                x = torch.randn(32, 4, generator=data)
                target = x[:, :1] + (rank if name == "other_targets" else 0)
                output = (wrapper if averages(step) else model)(x, torch.arange(9000))
                watcher.loss(loss := (output - target).square().mean())
                loss.backward()
                if averages(step) and not HAS_DDP:
                    average(model.parameters())
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                with torch.no_grad():
                    if not change(model, step):
                        optimizer.step()
        facts["found"] = watcher.anomalies


def drift(model, step):
    if rank == 2 and step >= 70:
        model[3].weight += 1e-3


def by_hand(model, _step):
    for parameter in model.parameters():
        parameter -= 0.01 * parameter.grad
    return True


def serve(model, _step):
    """Rank 0 alone updates, and broadcasts."""
    from mpi4py import MPI

    if rank == 0:
        torch.optim.SGD(model.parameters(), 0.01).step()
    for parameter in model.parameters():
        MPI.COMM_WORLD.Bcast(parameter.data.numpy())
    return True


train("healthy")
train("never_averaged", averages=lambda _: False)
train("once_not_averaged", averages=lambda step: step != 5)
train("skipped", 18, change=lambda _, step: (rank, step) == (1, 9))
train("drift", 102, change=drift)
train("drift_unrecorded", 102, change=drift, every=1000)
train("same_data", data_seed=0)
train("two_with_the_same_data", data_seed=min(rank, 1))
train("other_targets", data_seed=0)
train("slices", weight_seed=rank, data_seed=0, averages=lambda _: False)
train("expected", averages=lambda _: False, ignore=["diverged"])
if not HAS_DDP:
    train("served", 17, change=serve)
    train("never_broadcast", weight_seed=rank)
    train("by_hand", change=by_hand)
    train("by_hand_never_averaged", averages=lambda _: False, change=by_hand)

with scenario("copies") as facts:
    with Summary("copies") as summary:
        for step in range(8):
            summary.reduce_stats("w", np.arange(4.0) + (rank == 1 and step >= 3), step, replicated=True)
    facts["found"] = summary.anomalies

with scenario("numbers") as facts:
    with Summary("numbers", overview=True) as summary:
        for step in range(60):
            loss = 2 + np.sin(step + rank) / 50 + 4 * ((rank, step) == (1, 40))
            summary.reduce_mean("loss", loss, step, weight=32)
            summary.reduce_scalar("score", np.nan if (rank, step) == (1, 50) else 1.0, step)
    facts["found"] = summary.anomalies
