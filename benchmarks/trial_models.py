"""Small models, their data and their training loop, for the trials of the anomaly rules. Each runs under DDP."""

import contextlib
import functools
import inspect
import pathlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

from lbsummary import Summary
from lbsummary.torch import watch

WIDTH, BATCH, LENGTH = 64, 8, 48
Batch = tuple[Tensor, Tensor]  # Inputs and targets.


@functools.cache
def source() -> bytes:
    """Some of Python's own library."""
    folder = pathlib.Path(inspect.__file__).parent
    return b"".join(path.read_bytes() for path in sorted(folder.glob("*.py"))[:60])


@functools.cache
def digits() -> Batch:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def cut_from(tokens: Tensor, rows: int = BATCH, length: int = LENGTH) -> Batch:
    windows = tokens[torch.randint(len(tokens) - length, (rows, 1)) + torch.arange(length + 1)].long()
    return windows[:, :-1], windows[:, 1:]


def as_tokens(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def cross_entropy(model: Any, batch: Batch) -> Tensor:
    output = model(batch[0])
    return functional.cross_entropy(getattr(output, "logits", output).flatten(0, -2).float(), batch[1].flatten())


@dataclass
class Task:
    """A training run. A trial changes its fields before it begins."""

    model: Any
    batch: Callable[[int], Any]  # For a step.
    rate: float
    layer: str = ""  # A block in the middle, and a layer with a weight in it, for the faults that need one.
    block: str = ""
    loss: Callable[[Any, Any], Tensor] = cross_entropy
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    schedule: Callable[[int], float] = lambda step: min((step + 1) / 20, 1.0)
    before_step: Callable[[int], object] = lambda _: None
    encode: Callable[[bytes], Tensor] = as_tokens
    setup: str = "ddp"  # Or fsdp2, accumulation, scaler or compile.
    clip: float | None = 1.0
    tells_loss: bool = True
    clears_gradients: bool = True
    has_unused: bool = False
    steps: int = 130
    resume_step: int | None = None
    optimizer: Any = field(init=False)
    logs_by_itself: ClassVar[bool] = False  # Then the overview checks what it logs, too.

    def run(self, summary: Summary, seed: int) -> Iterator[Any]:
        """Yields after each step."""
        model = self.wrapped()
        torch.manual_seed(1000 * seed + dist.get_rank() + 1)
        with watch(model, summary) as watcher:
            for step, loss in enumerate(self.train(model, watcher)):
                self.log(summary, step)
                yield loss

    def log(self, summary: Summary, step: int) -> None:
        pass

    def wrapped(self) -> nn.Module:
        if self.setup == "fsdp2":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for block in self.model.get_submodule(self.block.rpartition(".")[0]):
                fully_shard(block, mesh=mesh)
            return fully_shard(self.model, mesh=mesh)  # type: ignore[return-value]
        model = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=self.has_unused)
        return torch.compile(model, backend="aot_eager") if self.setup == "compile" else model  # type: ignore

    def train(self, model: Any, watcher: Any) -> Iterator[float]:
        """Yields each step's loss."""
        optimizer = self.optimizer = self.make_optimizer([p for p in model.parameters() if p.requires_grad], self.rate)
        scaler = torch.amp.GradScaler("cpu", growth_interval=15, enabled=self.setup == "scaler")
        parts = 2 if self.setup == "accumulation" else 1
        for step in range(self.resume_step or 0, self.steps):
            for group in optimizer.param_groups:
                group["lr"] = self.rate * self.schedule(step)
            with torch.no_grad():
                self.before_step(step)
            batch = self.batch(step)
            for part in range(parts):
                own = batch if parts == 1 else [tensor.chunk(parts)[part] for tensor in batch]
                with watcher.step(step), model.no_sync() if part + 1 < parts else contextlib.nullcontext():
                    with torch.autocast("cpu", torch.float16, scaler.is_enabled()):
                        loss = self.loss(model, own)
                    if self.tells_loss:
                        watcher.loss(loss)
                    scaler.scale(loss / parts).backward()
            if self.clip is not None:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            scaler.step(optimizer)
            scaler.update()
            if self.clears_gradients:
                model.zero_grad()
            yield loss.item()


def text_task(model: nn.Module, rate: float, block: str, layer: str) -> Task:
    tokens = as_tokens(source())
    return Task(model, lambda _: cut_from(tokens), rate, f"{block}.{layer}", block)


def digits_task(model: nn.Module, rate: float, block: str, layer: str, examples: int = 1797, rows: int = 32) -> Task:
    images, labels = digits()

    def batch(_step: int) -> Batch:
        chosen = torch.randint(examples, (rows,))
        return images[chosen], labels[chosen]

    return Task(model, batch, rate, f"{block}.{layer}", block, clip=None)


def llama(layers: int = 3) -> Task:
    import transformers

    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    return text_task(model, 3e-3, "model.layers.1", "mlp.up_proj")


class Stack(nn.Module):
    def __init__(self, first: nn.Module, blocks: list[nn.Module], last: nn.Module) -> None:
        super().__init__()
        self.embed, self.blocks, self.head = first, nn.Sequential(*blocks), last

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x)))


class CausalLayer(nn.TransformerEncoderLayer):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


def post_norm() -> Task:
    """torch's own transformer, with LayerNorm after each residual sum."""
    blocks: list[nn.Module] = [CausalLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True) for _ in range(3)]
    return text_task(Stack(nn.Embedding(256, WIDTH), blocks, nn.Linear(WIDTH, 256)), 3e-3, "blocks.1", "linear1")


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.lstm(x)[0])


def lstm() -> Task:
    model = Stack(nn.Embedding(256, WIDTH), [Recurrent(), Recurrent()], nn.Linear(WIDTH, 256))
    return text_task(model, 5e-3, "blocks.0", "out")


class Residual(nn.Module):
    """The gradient of a bias before a BatchNorm is rounding noise."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.act(self.norm(self.conv1(x))))


def resnet() -> Task:
    first = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1))
    model = Stack(first, [Residual() for _ in range(3)], nn.Sequential(nn.Flatten(), nn.Linear(512, 10)))
    task = digits_task(model, 0.02, "blocks.1", "conv2")
    task.make_optimizer = functools.partial(torch.optim.SGD, momentum=0.9)
    return task


class Dense(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, width), nn.ReLU(), nn.Linear(width, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


def perceptron(**data: int) -> Task:
    """No residual connections and no normalisation, so a fault reaches every other layer."""
    model = Stack(nn.Linear(64, WIDTH), [Dense() for _ in range(3)], nn.Linear(WIDTH, 10))
    return digits_task(model, 3e-3, "blocks.1", "up", **data)


def distilgpt2() -> Task:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=10**9)

    def encode(data: bytes) -> Tensor:
        return torch.tensor(tokenizer.encode(data[:200_000].decode("latin-1")))

    tokens = encode(source())
    task = Task(model, lambda _: cut_from(tokens, 4, 32), 5e-5, "transformer.h.3.mlp.c_fc", "transformer.h.3")
    task.make_optimizer, task.encode, task.steps = functools.partial(torch.optim.AdamW, fused=True), encode, 70
    return task


class Mixture(nn.Module):
    """Each token goes to one of 8 experts. An expert without tokens is skipped, or run on an empty batch."""

    def __init__(self, skips: bool) -> None:
        super().__init__()
        self.skips, self.router = skips, nn.Linear(WIDTH, 8)
        self.experts = nn.ModuleList(Dense(16) for _ in range(8))
        self.router.bias.data = -torch.arange(8.0) / 2.5

    def forward(self, x: Tensor) -> Tensor:
        chances, choices = self.router(x).softmax(-1).max(-1)
        output = x.clone()
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any() or not self.skips:
                output[chosen] += expert(x[chosen]) * chances[chosen, None]
        return output


class Adapted(nn.Module):
    """LoRA."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.b(self.a(x))


def small_network(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Gan(Task):
    """A block and an optimizer for each of the two networks."""

    def wrapped(self) -> nn.Module:
        return nn.ModuleDict({name: nn.parallel.DistributedDataParallel(part) for name, part in self.model.items()})

    def train(self, model: Any, watcher: Any) -> Iterator[float]:
        optimizers = {
            name: torch.optim.Adam(part.parameters(), self.rate, (0.5, 0.999)) for name, part in model.items()
        }
        for step in range(self.steps):
            real = self.batch(step)[0]
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                with watcher.step(step):
                    fake = model["generator"](torch.randn(len(real), 16)).sigmoid()
                    scores = model["critic"](torch.cat([real, fake.detach()]) if name == "critic" else fake)
                    targets = (torch.arange(len(scores)) < len(real)).float()[:, None]
                    watcher.loss(loss := functional.binary_cross_entropy_with_logits(scores, targets))
                    loss.backward()
                optimizer.step()
            yield loss.item()
