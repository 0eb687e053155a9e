"""The time that `watch` adds to training a small transformer on one core, with a flush() after every step."""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lbsummary import Summary
from lbsummary._backends.torch import TensorShard
from lbsummary.torch import watch
from lbsummary.torch._nan.tracer import Tracer
from lbsummary.torch._steps import StepRunner
from timing import duration, print_table, seconds

WIDTH, LAYERS, WORDS, BATCH, LENGTH, ROUNDS = 256, 4, 1000, 16, 128, 50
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


def watched(summary: Summary, **options: Any) -> Callable[..., float]:
    def step(watcher: Any) -> None:
        train(watcher.step(next(steps)))
        summary.flush()

    def timed(on_start: Callable[[], None] = lambda: None) -> float:
        """A new watcher each time, so that the plain steps have none. An untimed step takes its one-time work.

        That step is of full size. After a tiny one the allocator returns its memory, and any next step is 2% slower.
        """
        with watch(model, summary, **options) as watcher:
            step(watcher)
            on_start()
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


def share_in_hooks(timed: Callable[..., float]) -> float:
    """The time inside lbsummary's own code, over that of the rest of the step. Drifting speed hardly moves it."""
    inside: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            earlier, start = len(inside), time.perf_counter()
            result = function(*arguments, **options)
            inside[earlier:] = [time.perf_counter() - start]  # In place of the clocked calls within this one.
            return result

        return call

    def share() -> float:
        total = timed(inside.clear)
        return sum(inside) / (total - sum(inside))

    names = ("move_to", "begin", "_enter", "_leave", "_before_optimizer", "_after_optimizer", "end")
    others = [(Tracer, "_check_gradients"), (TensorShard, "measure"), (Summary, "flush")]
    with contextlib.ExitStack() as patches:
        for owner, name in [*((StepRunner, name) for name in names), *others]:
            patches.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        return statistics.median(share() for _ in range(9))


def main() -> None:
    def plain() -> float:
        return seconds(lambda: train(contextlib.nullcontext()))

    def added(timed: Callable[[], float], rounds: int) -> tuple[float, float]:
        """The median and its standard error. Each step is held against its two plain neighbours, as speed drifts."""
        timed()
        times = [step() for _ in range(rounds) for step in (plain, timed)] + [plain()]
        shares = [2 * times[i] / (times[i - 1] + times[i + 1]) - 1 for i in range(1, len(times), 2)]
        medians = [statistics.median(random.choices(shares, k=rounds)) for _ in range(1000)]
        return statistics.median(shares), statistics.stdev(medians)

    def between_records(summary: Summary) -> float:
        """Such a step has no hooks, so its cost can be timed alone. It would drown in the noise of a whole step."""
        with watch(model, summary, every=10**9) as watcher:

            def bookkeeping() -> None:
                with watcher.step(next(steps)):
                    pass
                summary.flush()

            return statistics.median(1 / plain() * seconds(bookkeeping) for _ in range(9))

    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary, SummaryWriter(f"{folder}/peer") as writer:
        idle = between_records(summary)
        searching, searching_error = added(watched(summary, every=10**9, find_nan=True), ROUNDS)
        inside = share_in_hooks(watched(summary, every=10**9, find_nan=True))
        recording, error = added(watched(summary, every=1), ROUNDS)
        recording_inside = share_in_hooks(watched(summary, every=1))
        peer, peer_error = added(lambda: seconds(lambda: train(histogram_hooks(writer))), ROUNDS // 8)
    sparse, hunting = idle * 0.99 + recording / 100, searching + recording / 100
    rows = [
        ["`every=100`", f"{sparse:.2%} ± {error / 100:.2%}"],
        ["`every=100, find_nan=True`", f"{hunting:.1%} ± {searching_error:.1%}"],
        ["The same, clocked inside the hooks", f"{inside + recording / 100:.1%}"],
        ["`every=1`", f"{recording:.1%} ± {error:.1%}"],
        ["The same, clocked inside the hooks", f"{recording_inside:.1%}"],
        ["Hooks with torch's `add_histogram`, every step", f"{peer:.0%} ± {peer_error:.0%}"],
    ]
    size = sum(parameter.numel() for parameter in model.parameters())
    step = statistics.median(plain() for _ in range(5))
    title = f"{size:,} parameters, {BATCH} x {LENGTH} tokens, {duration(step)} a step."
    print_table(title, ["Watching", "Added time"], rows)


if __name__ == "__main__":
    main()
