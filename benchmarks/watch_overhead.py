"""The time that `watch` adds to training a small transformer on one core, with a flush() after every step."""

import contextlib
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lbsummary import Summary
from lbsummary.torch import watch
from timing import duration, print_table, seconds, verdict

WIDTH, LAYERS, WORDS, BATCH, LENGTH, ROUNDS = 256, 4, 1000, 16, 128, 60
steps = itertools.count(1)

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(WORDS, WIDTH),
    *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(LAYERS)),
    nn.Linear(WIDTH, WORDS),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def train(around: contextlib.AbstractContextManager[Any]) -> None:
    tokens = torch.randint(WORDS, (BATCH, LENGTH + 1))
    with around:
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


def watched(summary: Summary, **options: Any) -> Callable[[], float]:
    def step(watcher: Any) -> None:
        train(watcher.step(next(steps)))
        summary.flush()

    def timed() -> float:
        with watch(model, summary, **options) as watcher:
            return seconds(lambda: step(watcher))

    return timed


@contextlib.contextmanager
def histogram_hooks(writer: SummaryWriter) -> Iterator[None]:
    step = next(steps)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not list(module.children()):
                hooks.enter_context(
                    module.register_forward_hook(
                        lambda _module, _in, out, name=name: writer.add_histogram(name, out, step)
                    )
                )
        yield
    for name, parameter in model.named_parameters():
        writer.add_histogram(f"weights/{name}", parameter, step)
        writer.add_histogram(f"gradients/{name}", parameter.grad, step)
    writer.flush()


def main() -> None:
    def plain() -> float:
        return seconds(lambda: train(contextlib.nullcontext()))

    def added(timed: Callable[[], float], rounds: int) -> float:
        """Each step is held against its two plain neighbours, as the machine's speed drifts."""
        timed()
        times = [step() for _ in range(rounds) for step in (plain, timed)] + [plain()]
        return statistics.median(2 * times[i] / (times[i - 1] + times[i + 1]) - 1 for i in range(1, len(times), 2))

    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary, SummaryWriter(f"{folder}/peer") as writer:
        idle = added(watched(summary, every=10**9), ROUNDS)
        searching = added(watched(summary, every=10**9, find_nan=True), ROUNDS)
        recording = added(watched(summary, every=1), ROUNDS // 2)
        peer = added(lambda: seconds(lambda: train(histogram_hooks(writer))), ROUNDS // 6)
    sparse, hunting = idle * 0.99 + recording / 100, searching + recording / 100
    rows = [
        ["`every=100`", f"{sparse:+.1%}", f"under 1%: {verdict(sparse < 0.01)}"],
        ["`every=100, find_nan=True`", f"{hunting:+.1%}", f"under 5%: {verdict(hunting < 0.05)}"],
        ["`every=1`", f"{recording:+.1%}", f"a tenth of the next row: {verdict(recording <= peer / 10)}"],
        ["Hooks with torch's `add_histogram`, every step", f"{peer:+.0%}", ""],
    ]
    size = sum(parameter.numel() for parameter in model.parameters())
    step = statistics.median(plain() for _ in range(5))
    title = f"{size:,} parameters, {BATCH} x {LENGTH} tokens, {duration(step)} a step."
    print_table(title, ["Watching", "Added time", "Target"], rows)


if __name__ == "__main__":
    main()
