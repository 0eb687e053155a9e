"""One training loop with many variations, and what one unwatched process computes in it."""

import contextlib
import dataclasses
import itertools
import math
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS, SAMPLES = 3, 12
# Where the step's block ends. Without one, the watcher is told the number, or nothing.
ENDS = ["backward", "averaging", "unscaling", "clipping", "update", "clearing"]
STYLES = ["nothing", "number", *ENDS]


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.positions = nn.Linear(5, 8), nn.Embedding(4, 8)
        self.block, self.last = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 2)
        nn.init.zeros_(self.last.bias)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x) + self.positions(torch.arange(4))
        x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.last(x)


@dataclasses.dataclass(frozen=True)
class Loop:
    micro_batches: int = 1
    scaler: bool = False
    clip: str = ""  # "norm" or "value".
    update: str = "one"  # Or "two" optimizers, a "closure", a "fused" one, "by hand", or by hand through ".data".
    reentrant: bool | None = None
    compiled: bool = False
    clears_first: bool = False  # Between the step's first forward pass and its backward pass.

    @property
    def is_possible(self):
        is_by_hand = self.update in ("by hand", ".data")
        return not (self.scaler and (is_by_hand or self.update == "closure"))


def some_loops(count, seed, **fixed):
    """A seeded sample of all the variations."""
    choices = {
        "micro_batches": (1, 2),
        "scaler": (False, True),
        "clip": ("", "norm", "value"),
        "update": ("one", "two", "closure", "fused", "by hand", ".data"),
        "reentrant": (None, False, True),
        "compiled": (False, False, False, False, True),
        "clears_first": (False, True),
    } | fixed
    loops = {Loop(*values): None for values in itertools.product(*choices.values())}
    weights = [0.2 if loop.compiled else 1 for loop in loops if loop.is_possible]
    return random.Random(seed).choices([loop for loop in loops if loop.is_possible], weights, k=count)


def batch(step):
    return 3 * torch.randn(SAMPLES, 4, 5, generator=torch.Generator().manual_seed(step))


class Training:
    """`wrap` makes the model parallel, and `average` is for a wrapper that does not average the gradients."""

    def __init__(self, loop, rank=0, size=1, wrap=lambda model: model, average=lambda model: None, scaler=None):
        self.loop, self.rank, self.size, self.average = loop, rank, size, average
        self.inner = Model(loop.reentrant)
        self.model = wrap(self.inner)
        self.call = torch.compile(self.model, backend="eager") if loop.compiled else self.model
        parameters = self.parameters = list(self.model.parameters())
        groups = {"two": [parameters[:3], parameters[3:]], "by hand": [], ".data": []}.get(loop.update, [parameters])
        self.optimizers = [torch.optim.SGD(group, 0.05, 0.5, fused=loop.update == "fused" or None) for group in groups]
        self.scaler = (scaler or torch.amp.GradScaler)("cpu", init_scale=1024.0, enabled=loop.scaler)
        self.seen = {}  # By step and tag: this process's own account.

    def run(self, watcher=None, style="nothing"):
        """Returns the last weights."""
        self.watcher, self.style = watcher, style
        for self.step in range(STEPS):
            with contextlib.ExitStack() as self.block:
                if style != "nothing":
                    block = watcher.step(self.step)
                    if style != "number":
                        self.block.enter_context(block)
                self._update()
                self._reach("update")
                if not self.loop.clears_first:
                    self._clear()
            with torch.no_grad():
                self.call(10 * batch(9))
        return [whole(parameter.detach()) for parameter in self.parameters]

    def _update(self):
        if self.loop.update == "closure":
            self.optimizers[0].step(self._passes)
            return
        self._passes()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in [] if self.optimizers else self.parameters:
            with torch.no_grad():
                (parameter.data if self.loop.update == ".data" else parameter).sub_(0.05 * parameter.grad)

    def _passes(self):
        loop = self.loop
        self._note("weights", {name: one.detach() for name, one in self.inner.named_parameters()})
        for index, inputs in enumerate(batch(self.step).chunk(loop.micro_batches)):
            is_last = index + 1 == loop.micro_batches
            with contextlib.nullcontext() if is_last else getattr(self.model, "no_sync", contextlib.nullcontext)():
                loss = self.call(inputs.chunk(self.size)[self.rank]).square().mean()
                if loop.clears_first and not index:
                    self._clear()
                self._note("vitals", {"loss": loss.detach()})
                if self.watcher:
                    self.watcher.loss(loss)
                self.scaler.scale(loss / loop.micro_batches).backward()
        self._reach("backward")
        self.average(self.model)
        scale = self.scaler.get_scale()
        self._note("gradients", {name: one.grad for name, one in self.inner.named_parameters()}, scale)
        self._reach("averaging")
        for optimizer in self.optimizers if loop.clip else ():
            self.scaler.unscale_(optimizer)
        self._reach("unscaling")
        if loop.clip == "norm":
            nn.utils.clip_grad_norm_(self.parameters, 0.01)
        elif loop.clip:
            nn.utils.clip_grad_value_(self.parameters, 0.001)
        self._reach("clipping")

    def _clear(self):
        for parameter in self.parameters:
            if parameter.grad is not None and self.loop.update == ".data":
                parameter.grad.data.zero_()
            elif parameter.grad is not None and self.loop.update == "by hand":
                parameter.grad.zero_()
            else:
                parameter.grad = None

    def _reach(self, end):
        if self.style == end:
            self.block.close()

    def _note(self, folder, tensors, scale=1):
        for name, tensor in tensors.items() if self.size == 1 else ():
            self.seen.setdefault((self.step, f"{folder}/{name}"), []).append(tensor.double().ravel() / scale)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def expected_series(loop):
    """By tag, from one process without a watcher."""
    training = Training(dataclasses.replace(loop, compiled=False))

    def note(name, output):
        if training.is_training and torch._C._current_graph_task_id() == -1:  # No evaluation, and no recomputation.
            training._note("activations", {name: output.detach()})

    for name in () if loop.compiled else ("first", "positions", "block.0", "block.1", "last"):
        training.inner.get_submodule(name).register_forward_hook(lambda _, __, output, name=name: note(name, output))
    training.inner.register_forward_pre_hook(lambda *_: setattr(training, "is_training", torch.is_grad_enabled()))
    training.run()
    series, squares = {}, [0.0] * STEPS
    for (step, tag), parts in training.seen.items():
        values = torch.cat(parts)
        if tag == "vitals/loss":
            series.setdefault(tag, []).append((step, values.mean().item()))
            continue
        series.setdefault(f"{tag}/2norm", []).append((step, values.norm().item()))
        series.setdefault(f"{tag}/max", []).append((step, values.max().item()))
        squares[step] += values.square().sum().item() * tag.startswith("gradients/")
    totals = list(enumerate(map(math.sqrt, squares)))
    return series | {"gradients/total_2norm": totals, "vitals/gradient_2norm": totals}
