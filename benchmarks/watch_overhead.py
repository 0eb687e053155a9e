"""The CPU time that `watch` adds to training a small Llama on one core, with a flush() after every step.

It is measured in two ways. Whole steps are held against unwatched ones before and after them, which misses nothing but
is noisy. A clock inside lbsummary's hooks and calls is steady even on a busy machine, but misses what the watching
costs the training itself, such as its place in the processor's cache.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import LlamaConfig, LlamaForCausalLM

from lbsummary import Summary
from lbsummary.torch import Watcher, watch
from lbsummary.torch._model import outputs
from lbsummary.torch._nan.tracer import Tracer
from lbsummary.torch._runner import Runner
from lbsummary.torch._vitals.probe import _StepSigns
from timing import duration, machine, print_table

WORDS, BATCH, LENGTH, STEPS_A_TURN = 1000, 16, 128, 3
NEVER = 10**9
# Every way from the training into lbsummary, but for the gates' own few lines and the calls on a gradient's arrival.
ENTRIES = {
    Runner: (
        *("enter", "leave", "_notice_backward", "_end_backward"),
        *("before_closure", "before_update", "after_update"),
    ),
    Tracer: ("_check_gradients", "_check_leaving"),
    _StepSigns: ("_take_gradient",),
    Watcher: ("step", "loss"),
    Summary: ("flush",),
}
WAYS: dict[str, dict[str, Any]] = {
    "vitals": {"every": NEVER},
    "recorded": {"every": 1},
    "lean": {"every": 1, "stats": ["rms", "absmax"]},
    "searched": {"every": NEVER, "find_nan": True},
}
steps = itertools.count(1)

torch.set_num_threads(1)
torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


class Shares(NamedTuple):
    """The added time over that of the training, at each timed step."""

    whole: list[float]
    inside: list[float]


def cpu_seconds(work: Callable[..., object], *arguments: Any) -> float:
    """Of all threads, as a flush works on one of its own."""
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def train(around: Any = None, tell: Callable[[torch.Tensor], None] = lambda _: None) -> None:
    tokens = torch.randint(WORDS, (BATCH, LENGTH))
    with around or contextlib.nullcontext():
        tell(loss := model(tokens, labels=tokens).loss)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def watched_step(watcher: Watcher, summary: Summary) -> None:
    watcher.step(next(steps))
    train(tell=watcher.loss)
    summary.flush()


@contextlib.contextmanager
def clocked_entries() -> Iterator[list[float]]:
    """The CPU time of each call into lbsummary."""
    inside: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            earlier, start = len(inside), time.process_time()
            result = function(*arguments, **options)
            inside[earlier:] = [time.process_time() - start]  # In place of the clocked calls within this one.
            return result

        return call

    on_arrival = outputs._on_arrival
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(outputs, "_on_arrival", lambda tensor, call: on_arrival(tensor, clocked(call)))
        )
        for owner, name in ((owner, name) for owner, names in ENTRIES.items() for name in names):
            patches.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        yield inside


def measured(summary: Summary, rounds: int) -> tuple[dict[str, Shares], float]:
    """The ways take turns. Each turn has a new watcher, so that the plain steps have none."""
    shares, plain = {way: Shares([], []) for way in WAYS}, [cpu_seconds(train) for _ in range(2)][1:]
    for way in [*WAYS] * rounds:
        with clocked_entries() as inside, watch(model, summary, **WAYS[way]) as watcher:
            watched_step(watcher, summary)  # It takes the work that a watcher does once.
            totals = []
            for _ in range(STEPS_A_TURN):
                inside.clear()
                totals.append(cpu_seconds(watched_step, watcher, summary))
                shares[way].inside.append(sum(inside) / (totals[-1] - sum(inside)))
        plain.append(cpu_seconds(train))
        shares[way].whole.append(statistics.median(totals) / statistics.mean(plain[-2:]) - 1)
    return shares, statistics.median(plain)


@contextlib.contextmanager
def histogram_hooks(writer: SummaryWriter) -> Iterator[None]:
    def log(name: str, output: Any) -> None:
        writer.add_histogram(name, output if isinstance(output, torch.Tensor) else output[0], step)

    step = next(steps)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output, name=name: log(name, output)))
        yield
    for name, parameter in model.named_parameters():
        log(f"weights/{name}", parameter)
        log(f"gradients/{name}", parameter.grad)
    writer.flush()


def cell(mix: list[tuple[float, list[float]]]) -> str:
    """A weighted sum of medians, and its standard error."""
    drawn = [sum(w * statistics.median(random.choices(some, k=len(some))) for w, some in mix) for _ in range(1000)]
    return f"{sum(weight * statistics.median(some) for weight, some in mix):.1%} ± {statistics.stdev(drawn):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="each takes about 20 steps")
    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary, SummaryWriter(f"{folder}/peer") as writer:
        with mock.patch.dict("os.environ", LBSUMMARY_KERNEL="numba"):  # So that all is compiled before the timing.
            for options in WAYS.values():
                with watch(model, summary, **options) as watcher:
                    watched_step(watcher, summary)
        shares, step = measured(summary, parser.parse_args().rounds)
        peer = [cpu_seconds(train, histogram_hooks(writer)) / cpu_seconds(train) - 1 for _ in range(3)]
    mixes = {  # By default, one step in a hundred gets a full record.
        "The defaults": {"vitals": 0.99, "recorded": 0.01},
        "`every=1`": {"recorded": 1},
        '`every=1, stats=["rms", "absmax"]`': {"lean": 1},
        "`find_nan=True`": {"searched": 1, "recorded": 0.01, "vitals": -0.01},
    }
    rows = [
        [name, *(cell([(weight, shares[way][column]) for way, weight in mix.items()]) for column in (1, 0))]
        for name, mix in mixes.items()
    ]
    rows.append(["Hooks with torch's `add_histogram`, every step", "", cell([(1, peer)])])
    size = sum(parameter.numel() for parameter in model.parameters())
    title = f"{machine()}: {size:,} parameters, {BATCH} x {LENGTH} tokens, {duration(step)} a step."
    print_table(title, ["Watching", "Clocked inside", "Whole steps"], rows)


if __name__ == "__main__":
    main()
