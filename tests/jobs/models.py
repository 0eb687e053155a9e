"""A model with everything that trips hooks up, and its data."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

ADAM = {"lr": 0.01, "eps": 1e-3}  # With the usual eps, the rounding of a gradient near 0 would decide its step.


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * torch.nan


class Trap(nn.Module):
    """Passes its input on, unless it is armed."""

    armed = None

    def forward(self, x):
        if self.armed == "backward":
            return BadBackward.apply(x)
        return x * {None: 1, "forward": torch.nan, "inf": torch.inf}[self.armed]


class Pair(nn.Module):
    def forward(self, x):
        return {"both": (x[..., :3] + 1, None, x[..., 3:] + 1)}


class Net(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.first, self.relu = nn.Linear(5, 8), nn.ReLU(inplace=True)
        self.block = nn.Sequential(nn.Linear(8, 12), Trap(), nn.Linear(12, 8))
        self.norm, self.pair, self.last = nn.LayerNorm(8), Pair(), nn.Linear(8, 2)
        self.norm.bias.requires_grad_(False)

    def forward(self, x):
        x = self.relu(self.first(x))
        x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        left, _, right = self.pair(self.norm(x))["both"]
        return self.last(torch.cat([left, right], -1))


def batch(step):
    return torch.randn(12, 4, 5, generator=torch.Generator().manual_seed(step))


def loss_of(model, inputs):
    return model(inputs).square().mean()
