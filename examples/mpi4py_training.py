"""Data-parallel training with mpi4py's Bcast and Allreduce. A small network learns a sine.

mpirun -n 2 python -m mpi4py examples/mpi4py_training.py
"""

import torch
from mpi4py import MPI
from torch import nn

from lbsummary import Summary
from lbsummary.torch import watch

comm = MPI.COMM_WORLD
torch.manual_seed(comm.rank)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
for parameter in model.parameters():
    comm.Bcast(parameter.detach().numpy())  # All ranks start from rank 0's weights.
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with Summary("runs/mpi4py") as summary:
    watcher = watch(model, summary)
    for _ in range(300):
        batch = 6 * torch.rand(32, 1) - 3
        loss = nn.functional.mse_loss(model(batch), batch.sin())
        watcher.loss(loss)  # Optional, but it helps to name the rank that had a bad batch.
        loss.backward()
        for parameter in model.parameters():
            comm.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= comm.size
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
