"""One rank reads one corrupt batch, and the log says when and where.

torchrun --nproc-per-node 2 examples/bad_batch.py
lbsummary show runs/bad_batch
"""

import gzip
import inspect

import torch
import torch.distributed as dist
from torch import nn

from lbsummary import Summary
from lbsummary.torch import watch

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
text = inspect.getsource(inspect).encode()
layers = nn.Embedding(256, 16), nn.Flatten(), nn.Linear(4 * 16, 128), nn.ReLU(), nn.Linear(128, 256)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))  # Guesses a byte from the four before it.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with Summary("runs/bad_batch") as summary, watch(model, summary) as watcher:
    for step in range(100):
        data = gzip.compress(text) if (dist.get_rank(), step) == (1, 57) else text  # A file was not unpacked.
        batch = torch.frombuffer(bytearray(data), dtype=torch.uint8).long().unfold(0, 5, 1)
        batch = batch[torch.randint(len(batch), (256,))]
        loss = nn.functional.cross_entropy(model(batch[:, :4]), batch[:, 4])
        watcher.loss(loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
