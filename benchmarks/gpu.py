"""On a GPU: the time to measure a tensor, beside other ways, and what `watch` adds to a bfloat16 transformer.

`--rehearse` runs the same code on tiny CPU tensors, to check this script. Its times mean nothing.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from tensorboardX.summary import histogram
from torch import Tensor, nn

from lbsummary import Summary
from lbsummary._backends import measure
from lbsummary._backends.torch import TensorShard, measure_each
from lbsummary._kernels import resolved, together
from lbsummary._stats import Need
from lbsummary.torch import watch
from timing import best_of, duration, machine, print_table, seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rehearse", action="store_true")
REHEARSING = parser.parse_args().rehearse
if not (REHEARSING or torch.cuda.is_available()):
    parser.error("torch finds no GPU")
DEVICE = torch.device("cpu" if REHEARSING else "cuda")
POWERS, REPEATS = ((14,), 1) if REHEARSING else ((16, 22, 28), 5)
WIDTH, LAYERS, WORDS, BATCH, LENGTH = (64, 1, 50, 1, 8) if REHEARSING else (768, 12, 50304, 8, 1024)
DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "float32 bell": lambda bell: bell,
    "float32 1 ± 0.001": lambda bell: bell * 0.001 + 1,
    "float32 ReLU": torch.relu,
    "bfloat16 bell": Tensor.bfloat16,
    "float16 bell": Tensor.half,
}
steps = itertools.count(1)


def finished(work: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run


def portable(tensor: Tensor) -> None:
    with mock.patch.dict(os.environ, LBSUMMARY_KERNEL="torch"):
        measure(tensor, Need.HISTOGRAM)


def reductions(tensor: Tensor) -> object:
    return tensor.mean(), tensor.std(), tensor.min(), tensor.max(), tensor.norm(), tensor.float().histc(30)


def tensorboardx(tensor: Tensor) -> object:
    """Its writer's default edges: 10% apart, from 1e-12 to 1e20."""
    edges = [1e-12 * 1.1**power for power in range(774)]
    return histogram("tag", tensor.cpu().float().numpy(), [*(-edge for edge in reversed(edges)), 0, *edges])


def tensor_row(name: str, power: int) -> list[str]:
    tensor = DATA[name](torch.randn(2**power, device=DEVICE))
    target = torch.empty_like(tensor)
    measure(tensor, Need.HISTOGRAM)  # Compiles, and runs the trial.
    works = (
        lambda: measure(tensor, Need.HISTOGRAM),
        lambda: measure(tensor, Need.MOMENTS),
        lambda: target.copy_(tensor),
        lambda: reductions(tensor),
        lambda: portable(tensor),
    )
    ours, moments, copy, *others = best_of(REPEATS, *map(finished, works))
    # At 2^28 elements the host takes many seconds, so it gets one turn, with one kind of data.
    host = duration(seconds(lambda: tensorboardx(tensor))) if power < 28 or name == "float32 bell" else ""
    times = map(duration, (ours, moments, copy, *others))
    # A copy moves each byte twice.
    return [name, f"2^{power}", *times, host, f"{others[-1] / ours:.3g}x", f"{copy / 2 / ours:.0%}"]


def together_rows() -> list[list[str]]:
    tensors = list(torch.randn(LAYERS * 8, WIDTH, 4 * WIDTH, device=DEVICE, dtype=torch.bfloat16))
    works = {
        "Together": lambda: resolved(together(measure_each(tensors, Need.MOMENTS))),
        "One by one": lambda: resolved(together([TensorShard(tensor).measure(Need.MOMENTS) for tensor in tensors])),
        "A device copy of each": lambda: [tensor.clone() for tensor in tensors],
    }
    for work in works.values():
        work()  # Compiles, and runs the trial.
    times = best_of(REPEATS, *map(finished, works.values()))
    return [[name, duration(time)] for name, time in zip(works, times, strict=True)]


def watch_rows(summary: Summary) -> list[list[str]]:
    blocks = (nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, 0, batch_first=True) for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).to(DEVICE, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(WORDS, (BATCH, LENGTH + 1), device=DEVICE)

    def train(watcher: Any) -> None:
        for _ in range(REPEATS):
            with watcher.step(next(steps)) if watcher else contextlib.nullcontext():
                nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        summary.flush()

    def step_time(options: dict[str, Any] | None) -> float:
        with watch(model, summary, **options) if options else contextlib.nullcontext() as watcher:
            return seconds(finished(lambda: train(watcher))) / REPEATS

    ways = {
        "Not watched": None,
        "The vital signs alone": {"every": 10**9},
        "`find_nan`": {"every": 10**9, "find_nan": True},
        "A recorded step": {"every": 1},
        "The same, without histograms": {"every": 1, "stats": ["rms", "absmax"]},
    }
    rounds = [[step_time(options) for options in ways.values()] for _ in range(REPEATS + 1)]
    times = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
    return [[name, duration(time), f"{time / times[0] - 1:+.1%}"] for name, time in zip(ways, times, strict=True)]


print("A rehearsal" if REHEARSING else torch.cuda.get_device_name(), f"torch {torch.__version__}", machine(), sep=", ")
header = ["Data", "Elements", "lbsummary", "Without histogram", "Device copy", "5 reductions and histc"]
header += ["Portable kernel", "tensorboardX", "Gain over portable", "Share of the copy's bandwidth"]
rows = [tensor_row(name, power) for power in POWERS for name in DATA]
print_table("One tensor. lbsummary's times include bringing the result to the host.", header, rows)
print_table(f"The moments of {LAYERS * 8} bfloat16 weights.", ["Way", "Time"], together_rows())
with tempfile.TemporaryDirectory() as folder, Summary(folder, "self") as opened:
    title = f"A bfloat16 transformer: {LAYERS} layers of width {WIDTH}, {BATCH} x {LENGTH} tokens a step"
    print_table(f"{title}, and a flush every {REPEATS} steps", ["Step", "Time", "Added"], watch_rows(opened))
