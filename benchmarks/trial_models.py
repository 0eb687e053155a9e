"""Small models and their training steps, for the trials of the anomaly rules."""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

WIDTH, LENGTH, BATCH = 32, 16, 8
TEXT = inspect.getsource(inspect)


@dataclass
class Task:
    model: Any
    loss: Callable[[int], Tensor]
    optimizer: torch.optim.Optimizer
    schedule: Callable[[int], float] = lambda _: 1.0
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False))
    options: dict[str, Any] = field(default_factory=dict)

    def step(self, step: int, watching: AbstractContextManager[None]) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.optimizer.defaults["lr"] * self.schedule(step)
        with watching:
            self.scaler.scale(self.loss(step)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def warm_up_and_decay(step: int) -> float:
    return min(step / 40, (1 + math.cos(math.pi * step / 300)) / 2)


class Layer(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, width), nn.ReLU(), nn.Linear(width, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        heads = (layer(normed) for layer in (self.query, self.key, self.value))
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Stack(nn.Module):
    def __init__(self, first: nn.Module, blocks: list[nn.Module], norm: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.embed, self.blocks, self.norm, self.head = first, nn.Sequential(*blocks), norm, head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(x))))


def language_task(model: nn.Module, rate: float = 3e-3) -> Task:
    """The next character of some Python source."""
    text = torch.tensor(list(TEXT.encode("ascii", "ignore")))

    def loss(_step: int) -> Tensor:
        tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return Task(model, loss, torch.optim.AdamW(model.parameters(), rate), warm_up_and_decay)


def digits_task(model: nn.Module, examples: int, rate: float = 3e-3) -> Task:
    images, labels = _digits()

    def loss(_step: int) -> Tensor:
        batch = torch.randint(examples, (32,))
        return functional.cross_entropy(model(images[batch]), labels[batch])

    return Task(model, loss, torch.optim.Adam(model.parameters(), rate))


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def transformer(depth: int = 4) -> Task:
    blocks: list[nn.Module] = [Block() for _ in range(depth)]
    return language_task(Stack(nn.Embedding(128, WIDTH), blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)))


def perceptron(examples: int = 1797) -> Task:
    """No residual connections and no normalisation, so a fault reaches every other layer."""
    model = Stack(nn.Linear(64, WIDTH), [Layer() for _ in range(4)], nn.Identity(), nn.Linear(WIDTH, 10))
    return digits_task(model, examples)


def convolutions() -> Task:
    """The gradient of a bias before a BatchNorm is rounding noise."""
    blocks = [nn.Sequential(nn.Conv2d(8 if n else 1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True)) for n in range(3)]
    return digits_task(Stack(nn.Unflatten(1, (1, 8, 8)), [*blocks], nn.Flatten(), nn.Linear(32, 10)), 200, 1e-2)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


def lora() -> Task:
    """The last block's adapter is itself frozen, so its output stays zero."""
    model = transformer().model.requires_grad_(False)
    for block in model.blocks:
        block.query, block.value = Adapted(block.query), Adapted(block.value)
    model.blocks[-1].value.b.requires_grad_(False)
    return language_task(model)


def zero_initialised() -> Task:
    task = transformer()
    for layer in (task.model.head, *(layer for block in task.model.blocks for layer in (block.out, block.down))):
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    return task


def thawing() -> Task:
    task = transformer()
    loss = task.loss

    def thawed_loss(step: int) -> Tensor:
        for number, block in enumerate(task.model.blocks):
            block.requires_grad_((step // 7 + number) % 3 == 0)
        return loss(step)

    task.loss = thawed_loss
    return task


class Mixture(nn.Module):
    """Each token goes to one of 16 experts. An expert without tokens is skipped, or run on an empty batch."""

    def __init__(self, skips: bool) -> None:
        super().__init__()
        self.skips, self.router = skips, nn.Linear(WIDTH, 16)
        self.experts = nn.ModuleList(Layer(16) for _ in range(16))
        self.router.bias.data = -torch.arange(16.0) / 5

    def forward(self, x: Tensor) -> Tensor:
        chances, choices = self.router(x).softmax(-1).max(-1)
        output = x.clone()
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any() or not self.skips:
                output[chosen] += expert(x[chosen]) * chances[chosen, None]
        return output


def experts() -> Task:
    blocks = [Block(), Mixture(skips=True), Mixture(skips=False)]
    return language_task(Stack(nn.Embedding(128, WIDTH), blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)))


class Features(nn.Module):
    """Most batches lack the second feature, so its table's output and gradient are mostly zero."""

    def __init__(self) -> None:
        super().__init__()
        self.common, self.rare = nn.Embedding(5000, WIDTH), nn.Embedding(50, WIDTH, padding_idx=0)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.common(tokens * 37) + self.rare((tokens == ord("[")).long())


def embeddings() -> Task:
    return language_task(Stack(Features(), [Layer()], nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)))


def mixed_precision() -> Task:
    """The scale doubles every 10 steps until the gradients overflow. It is not taken out of them inside the block."""
    task = transformer(2)
    task.loss, task.scaler = torch.autocast("cpu", torch.float16)(task.loss), torch.amp.GradScaler("cpu", 2.0**22)
    task.scaler.set_growth_interval(10)
    return task


def distilgpt2() -> Task:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode(TEXT))

    def loss(_step: int) -> Tensor:
        tokens = text[torch.randint(len(text) - 32, (2, 1)) + torch.arange(32)]
        return model(tokens, labels=tokens).loss

    return Task(model, loss, torch.optim.AdamW(model.parameters(), 5e-5), lambda step: min(step / 8, (40 - step) / 32))
