"""A loop of your own under Accelerate, with gradient accumulation and clipping. A small network learns a sine.

torchrun --nproc-per-node 2 examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn

from lbsummary import SummaryWriter
from lbsummary.torch import watch

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
loader = torch.utils.data.DataLoader(torch.linspace(-3, 3, 12_800)[:, None], 16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.02), loader)

# On every rank, and so not one of Accelerate's trackers, which start on rank 0 alone.
with SummaryWriter("runs/accelerate", comm="world") as writer, watch(model, writer.summary, every=10):
    step = 0
    for batch in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(batch), batch.sin())
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                writer.add_scalar("grad_norm", accelerator.clip_grad_norm_(model.parameters(), 0.1), step)
                writer.add_scalar("loss", loss, step)
                step += 1
            optimizer.step()
            optimizer.zero_grad()
accelerator.end_training()
