"""The trials of the anomaly rules: runs that go wrong, with what should be said of each, and restless healthy runs."""

import functools
import gzip
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import trial_agents as agents
import trial_models as models
from trial_models import Task

ONSET = 57  # No full record is made at this step.
TEXT = ("llama", "post_norm", "lstm")
IMAGES = ("resnet", "perceptron")
ALL = TEXT + IMAGES


class Failure(NamedTuple):
    """A way to go wrong, and the first line that should be listed."""

    name: str
    plant: Callable[[Task], object]
    models: Sequence[str]  # With a set-up after a colon, if it is not DDP.
    kinds: Sequence[str] = ("spike",)
    steps: range = range(ONSET, ONSET + 1)
    rank: int | None = None
    place: str = ""  # The field of the Task that names where it should be found, if it has one place.


def on_rank_1(change: Callable[[Task, Tensor, Tensor], Any], **fields: Any) -> Callable[[Task], None]:
    """Changes rank 1's batch at the onset."""

    def plant(task: Task) -> None:
        usual = task.batch
        task.batch = lambda step: change(task, *usual(step)) if (dist.get_rank(), step) == (1, ONSET) else usual(step)
        vars(task).update(fields)

    return plant


def reading(data: Callable[[], bytes], **fields: Any) -> Callable[[Task], None]:
    return on_rank_1(lambda task, inputs, _: models.cut_from(task.encode(data()), *inputs.shape), **fields)


def faulty_hardware(backward: bool, factor: float) -> Callable[[Task], None]:
    """On rank 1, one element of a block's output or of its gradient gets another exponent."""

    def flipped(tensor: Tensor) -> Tensor:
        factors = torch.ones(tensor.numel(), dtype=tensor.dtype)
        factors[tensor.abs().argmax()] = factor
        return tensor * factors.view(tensor.shape)

    def plant(task: Task) -> None:
        def spoil(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            if backward:
                output.register_hook(flipped)
            return output if backward else flipped(output)

        def before(step: int) -> None:
            while hooks:
                hooks.pop().remove()
            if (dist.get_rank(), step) == (1, ONSET):
                hooks.append(task.model.get_submodule(task.layer).register_forward_hook(spoil))

        hooks: list[Any] = []
        task.before_step = before

    return plant


def growing_layer(task: Task) -> None:
    weight = task.model.get_submodule(task.layer).weight
    task.before_step = lambda step: 30 <= step < 100 and weight.mul_(1.08)


def left_out_of_the_optimizer(task: Task) -> None:
    make, forgotten = task.make_optimizer, set(task.model.get_submodule(task.layer).parameters())
    task.make_optimizer = lambda parameters, rate: make([p for p in parameters if p not in forgotten], rate)


def summed_loss(task: Task) -> None:
    """A code path for some batches forgets to take the mean."""
    usual, steps = task.loss, []
    task.before_step = steps.append
    task.loss = lambda model, batch: usual(model, batch) * (batch[1].numel() if steps[-1] == ONSET else 1)


def setting(**fields: Any) -> Callable[[Task], None]:
    return lambda task: vars(task).update(fields)


def optimizing(**options: Any) -> Callable[[Task], None]:
    return lambda task: setattr(task, "make_optimizer", functools.partial(task.make_optimizer, **options))


def in_bfloat16(task: Task) -> None:
    task.model.bfloat16()
    task.rate, task.layer = 1e-3, "norm"


SETUPS = tuple(f"llama:{setup}" for setup in ("fsdp2", "accumulation", "scaler", "compile"))
BLOWN_UP = ("exploding", "spike", "nonfinite")
FAILURES = [
    Failure("A rate of 5e-2 with no warm-up", setting(rate=5e-2, schedule=lambda _: 1), ["llama"], BLOWN_UP, range(17)),
    Failure("A rate of 0.5 with no warm-up", setting(rate=0.5, schedule=lambda _: 1), ALL, BLOWN_UP, range(17)),
    Failure(
        "One rank reads gzip bytes",
        reading(lambda: gzip.compress(models.source()[:30_000])),
        (*TEXT, *SETUPS, "distilgpt2"),
        rank=1,
    ),
    Failure("One rank reads NUL bytes", reading(lambda: bytes(999)), (*TEXT, *SETUPS), rank=1),
    Failure("The same, and no loss is told", reading(lambda: bytes(999), tells_loss=False), (*TEXT, *SETUPS), rank=1),
    Failure(
        "One rank's labels are shuffled", on_rank_1(lambda _, x, y: (x, y.flatten().roll(7).view(y.shape))), ALL, rank=1
    ),
    Failure("One rank's pixels run to 255", on_rank_1(lambda _, x, y: (x * 255, y)), IMAGES, rank=1),
    Failure(
        "One rank's input holds a NaN",
        on_rank_1(lambda _, x, y: (x.where(x != 1, math.nan), y)),
        IMAGES,
        ["nonfinite"],
        rank=1,
    ),
    Failure("A bit flips in an output", faulty_hardware(False, 2.0**16), (*ALL, "llama:fsdp2"), rank=1, place="block"),
    Failure(
        "A bit flips in a gradient",
        faulty_hardware(True, 2.0**16),
        (*ALL, "llama:fsdp2", "distilgpt2"),
        rank=1,
        place="block",
    ),
    Failure(
        "A device makes a NaN",
        faulty_hardware(False, math.nan),
        (*ALL, "llama:fsdp2"),
        ["nonfinite"],
        rank=1,
        place="block",
    ),
    Failure("A loss is summed, not averaged", summed_loss, ALL),
    Failure(
        "The schedule jumps a hundredfold",
        setting(schedule=lambda step: min((step + 1) / 20, 1) if step < ONSET else 100),
        ALL,
        BLOWN_UP,
        range(ONSET, ONSET + 8),
    ),
    Failure("One layer grows by 8% a step", growing_layer, ALL, ["exploding"], range(30, 101), place="layer"),
    Failure("The model is in pure bfloat16", in_bfloat16, ["llama", "post_norm"], ["stuck"], range(65), place="layer"),
    Failure("The optimizer lacks a layer", left_out_of_the_optimizer, ALL, ["stuck"], range(65), place="layer"),
    Failure("The optimizer climbs", optimizing(maximize=True), ALL, BLOWN_UP, range(101)),
]


def unwrapped(task: Task) -> None:
    usual, steps = task.loss, []
    task.before_step = steps.append
    task.loss = lambda model, batch: usual(model.module if steps[-1] >= ONSET else model, batch)


def drifting_weight(task: Task) -> None:
    weight = task.model.get_submodule(task.layer).weight
    task.before_step = lambda step: dist.get_rank() == 1 and step >= 70 and weight.mul_(1.001)


def one_seed(task: Task) -> None:
    task.before_step = torch.manual_seed


def validated(task: Task) -> None:
    task.before_step = lambda step: step == ONSET and task.model.eval()


def detached(task: Task) -> None:
    task.model.get_submodule(task.block).register_forward_hook(lambda _module, _inputs, output: output.detach())
    task.has_unused = True


def at(step: int) -> range:
    return range(step, step + 1)


MISTAKES = [
    Failure("DDP's wrapper is not called", unwrapped, ALL, ["diverged"], rank=1),
    Failure(
        "One rank makes no update at one step",
        setting(schedule=lambda step: float((dist.get_rank(), step) != (1, ONSET))),
        ALL,
        ["diverged"],
        range(ONSET, 101),
        rank=1,
    ),
    Failure("One weight drifts on one rank", drifting_weight, ALL, ["diverged"], range(70, 101), 1, "layer"),
    Failure("All ranks have one seed", one_seed, (*ALL, *SETUPS), ["same_data"], at(0)),
    Failure("zero_grad is forgotten", setting(clears_gradients=False), (*ALL, *SETUPS), ["stale_gradients"], at(1)),
    Failure("The model stays in eval()", validated, ["resnet"], ["eval_mode"]),
    Failure("A block's output is detached", detached, ALL, ["detached"], at(0), place="block"),
    Failure("The rate falls to 0", setting(schedule=lambda step: max(1 - step / 5, 0)), ALL, ["stuck"], at(5)),
    Failure("A resume lacks the optimizer's state", setting(resume_step=20), (*ALL, *SETUPS), ["reset"], at(20)),
]


def schedule(shape: Callable[[int], float]) -> Callable[[Task], None]:
    return setting(schedule=shape)


def uneven_lengths(task: Task) -> None:
    tokens = models.as_tokens(models.source())
    task.batch = lambda _: models.cut_from(tokens, int(torch.randint(1, 9, ())), int(2 ** (2 + 4 * torch.rand(()))))


def ranks_differ(task: Task) -> None:
    """Rank 1 has texts of its own, and half as many."""
    tokens = models.as_tokens(models.source().upper()[::-1])
    if dist.get_rank():
        task.batch = lambda _: models.cut_from(tokens, 4)


def in_file_order(task: Task) -> None:
    """The data is not shuffled, so the batches pass through code, prose and tables in turn."""
    tokens, stride = models.as_tokens(models.source()), 2 * models.BATCH * models.LENGTH
    task.batch = lambda step: models.cut_from(tokens[step * stride + dist.get_rank() * stride // 2 :][: stride // 2])


def lora(task: Task) -> None:
    for layer in task.model.requires_grad_(False).model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = models.Adapted(attention.q_proj), models.Adapted(attention.v_proj)


def zero_initialised(task: Task) -> None:
    for name, parameter in task.model.named_parameters():
        if any(word in name for word in ("o_proj", "down_proj", "head", "conv2", ".out.")):
            nn.init.zeros_(parameter)


def experts(task: Task) -> None:
    task.model.blocks.extend([models.Mixture(skips=True), models.Mixture(skips=False)])
    task.has_unused = True


def memorising(rows: int) -> Callable[[Task], None]:
    """The loss falls by decades, and then single hard samples stand out."""

    def prepare(task: Task) -> None:
        task.batch, task.rate = models.perceptron(examples=200, rows=rows).batch, task.rate * (rows / 32) ** 0.5

    return prepare


def denoising(task: Task) -> None:
    """One level of noise for each batch, as in a diffusion model with a small batch."""
    usual = task.batch

    def batch(step: int) -> models.Batch:
        images, level = usual(step)[0], torch.rand(()) ** 2
        noise = torch.randn_like(images)
        return images * (1 - level).sqrt() + noise * level.sqrt(), noise

    task.model.head, task.batch = nn.Linear(models.WIDTH, 64), batch
    task.model.blocks = nn.Sequential(task.model.blocks[0])
    task.loss = lambda model, batch: functional.mse_loss(model(batch[0]), batch[1])


def gan(task: Task) -> Task:
    networks = {"critic": models.small_network(64, 1), "generator": models.small_network(16, 64)}
    return models.Gan(nn.ModuleDict(networks), task.batch, 1e-3)


class Healthy(NamedTuple):
    """A run of which nothing should be said. `prepare` changes the task, or returns another."""

    name: str
    prepare: Callable[[Task], Task | None]
    models: Sequence[str]
    steps: int = 400


HEALTHY = [
    Healthy(
        "Warm-up and cosine decay", schedule(lambda step: min(step / 40, (1 + math.cos(step / 191)) / 2)), ALL, 600
    ),
    Healthy("No warm-up", schedule(lambda _: 1), ALL, 200),
    Healthy("Three times the usual rate", schedule(lambda step: min((step + 1) / 7, 3)), TEXT, 200),
    Healthy("Restarts of the schedule", schedule(lambda step: (1 + math.cos(step % 120 / 38.2)) / 2), ALL),
    Healthy("Batches of uneven length", uneven_lengths, TEXT, 600),
    Healthy("Ranks with different data", ranks_differ, TEXT),
    Healthy("Data that is not shuffled", in_file_order, TEXT),
    Healthy("A loss that falls by decades", memorising(16), IMAGES, 1500),
    Healthy("The same, with four samples a rank", memorising(4), IMAGES, 1500),
    Healthy("A GAN", gan, ["perceptron"], 2000),
    Healthy("REINFORCE on a cart and pole", agents.reinforce, ["perceptron"], 800),
    Healthy("PPO on it", agents.Ppo, ["perceptron"], 1500),
    Healthy("DQN on it", agents.Dqn, ["perceptron"], 1500),
    Healthy("A solver's pattern that grows and settles", agents.Solver, ["perceptron"], 600),
    Healthy("Denoising at random levels", denoising, ["perceptron"], 1500),
    Healthy("LoRA on frozen layers", lora, ["llama"]),
    Healthy("Zero-initialised branches and head", zero_initialised, ["llama", "resnet", "lstm"], 300),
    Healthy("Experts, some unused", experts, ["post_norm"]),
    Healthy("FSDP2, accumulation, a scaler, torch.compile", lambda _: None, SETUPS, 200),
    Healthy("Fine-tuning", lambda _: None, ["distilgpt2"], 100),
]
