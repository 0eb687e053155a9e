"""Trials of the anomaly rules: how many planted faults they find, and how many alarms they raise on healthy runs.

    python benchmarks/anomalies.py [--seeds N] [--distilgpt2]

Each trial trains a small model under `watch`, and is judged twice: by the overview, and by `lbsummary show`'s reading
of the log. `--distilgpt2` adds a fine-tuning of distilbert/distilgpt2, which it downloads.
"""

import argparse
import contextlib
import functools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import trial_models as models
from lbsummary import Summary, SummaryWarning
from lbsummary._cli.logs.show import Runs
from lbsummary.torch import watch
from timing import print_table

ONSET, STEPS, LONG = 12, 30, 300
Change = Callable[[int], None]  # Called before each step.


class Fault(NamedTuple):
    name: str
    kind: str
    plant: Callable[[nn.Module], Change]  # In a block with the layers `up`, `act` and `down`.
    delay: int = 0  # How many steps may pass before it shows.


def at_onset(change: Callable[[Any], object]) -> Callable[[nn.Module], Change]:
    def plant(block: nn.Module) -> Change:
        def before(step: int) -> None:
            if step == ONSET:
                with torch.no_grad():
                    change(block)

        return before

    return plant


def scaling(factor: Callable[[int], float], backward: bool) -> Callable[[nn.Module], Change]:
    """Of the output of `up`, or of its gradient, by a factor of the steps since the onset."""

    def plant(block: Any) -> Change:
        now = [1.0]

        def scale(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            if not backward:
                return output * now[0]
            output.register_hook(lambda gradient: gradient * now[0])
            return output

        block.up.register_forward_hook(scale)
        return lambda step: now.__setitem__(0, factor(step - ONSET) if step >= ONSET else 1.0)

    return plant


FAULTS = [
    Fault("A ReLU's input is made negative", "dead", at_onset(lambda block: block.up.bias.fill_(-100))),
    Fault("A layer's output is zero", "dead", scaling(lambda _: 0, False)),
    Fault("No gradient passes", "dead", scaling(lambda _: 0, True)),
    Fault("Weights times 1,000", "exploding", at_onset(lambda block: block.up.weight.mul_(1000))),
    Fault("An output times 100", "exploding", scaling(lambda _: 100, False)),
    Fault("An output grows by half each step", "exploding", scaling(lambda since: 1.5**since, False), 17),
    Fault("A gradient times 100", "exploding", scaling(lambda _: 100, True)),
    Fault("A gradient times 10,000, once", "exploding", scaling(lambda since: 1 if since else 1e4, True)),
    Fault("An output times 0.001", "vanishing", scaling(lambda _: 1e-3, False)),
    Fault("A gradient times 0.001", "vanishing", scaling(lambda _: 1e-3, True)),
    Fault("A gradient halves each step", "vanishing", scaling(lambda since: 0.5**since, True), 17),
    Fault("A NaN in an output", "nonfinite", scaling(lambda _: math.nan, False)),
    Fault("A NaN in a gradient", "nonfinite", scaling(lambda _: math.nan, True)),
    Fault("An Inf in a weight", "nonfinite", at_onset(lambda block: block.up.weight[0, :1].fill_(math.inf))),
]


def shown_in(folder: str) -> list[Any]:
    runs = Runs([folder])
    runs.read()
    return [finding.anomaly for finding in runs.by_name[folder].contents.findings()]


def train(task: models.Task, steps: int, before: Change = lambda _: None, every: int = 1) -> tuple[list[Any], ...]:
    """Every anomaly that the overview listed at any time, and the final lists of the overview and of `show`."""
    ever: dict[Any, None] = {}
    with tempfile.TemporaryDirectory() as folder:
        with Summary(folder) as summary, watch(task.model, summary, every=every, **task.options) as watcher:
            for step in range(steps):
                before(step)
                task.step(step, watcher.step(step))
                summary.flush()
                ever |= dict.fromkeys(watcher.anomalies)
        return list(ever), watcher.anomalies, shown_in(folder)


def faulty(fault: Fault, seeds: int) -> list[object]:
    trials, found, first, lines = 0, [0, 0], [0, 0], []
    for seed in range(seeds):
        for make in (models.transformer, models.perceptron):
            torch.manual_seed(seed)
            task = make()
            place = 1 + seed % (len(task.model.blocks) - 1)
            _, *lists = train(task, STEPS, fault.plant(task.model.blocks[place]))
            trials += 1
            for judge, anomalies in enumerate(lists):
                right = [
                    anomaly.kind == fault.kind
                    and f"/blocks.{place}." in anomaly.name
                    and 0 <= anomaly.step - ONSET <= fault.delay
                    for anomaly in anomalies
                ]
                found[judge] += any(right)
                first[judge] += right[:1] == [True]
                lines.append(len(anomalies))
                if options.verbose and right[:1] != [True]:
                    print(fault.name, make.__name__, f"block {place}:", anomalies)
    return [fault.name, trials, *(" / ".join(map(str, counts)) for counts in (found, first)), max(lines)]


def healthy(name: str, make: Callable[[], models.Task], seeds: int, steps: int, every: int) -> list[object]:
    passing, alarms = 0, [0, 0]
    for seed in range(seeds):
        torch.manual_seed(seed)
        ever, *lists = train(make(), steps, every=every)
        passing += len(set(ever) - set(lists[0]))
        alarms = [count + len(anomalies) for count, anomalies in zip(alarms, lists, strict=True)]
        if options.verbose and (ever or any(lists)):
            print(name, ever, *lists)
    return [name, seeds, f"{steps:,}", every, " / ".join(map(str, alarms)), passing]


def digits_example() -> list[object]:
    import runpy
    from unittest import mock

    script = str(Path(__file__).parents[1] / "examples" / "digits.py")
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.argv", [script, "--logdir", folder, "--steps=3000"]):
        with contextlib.redirect_stdout(None):
            runpy.run_path(script, run_name="__main__")
        return ["`examples/digits.py`", 1, "3,000", 10, f"- / {len(shown_in(folder))}", "-"]


def healthy_rows(seeds: int) -> Iterator[list[object]]:
    tasks = {
        "Transformer, warm-up and cosine decay": models.transformer,
        "Perceptron, to a loss near zero": functools.partial(models.perceptron, examples=64),
        "Convolutions and BatchNorm": models.convolutions,
        "LoRA on frozen layers": models.lora,
        "Zero-initialised branches and head": models.zero_initialised,
        "Layers frozen and thawed": models.thawing,
        "Experts, some unused": models.experts,
        "Sparse embeddings, one rarely used": models.embeddings,
        "float16 with a gradient scaler": models.mixed_precision,
    }
    for name, make in tasks.items():
        yield healthy(name, make, seeds, LONG, 3)
        yield healthy(name, make, seeds, STEPS, 1)
    yield digits_example()
    if options.distilgpt2:
        yield healthy("distilgpt2, fine-tuned", models.distilgpt2, 1, 40, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--distilgpt2", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print each miss and each false alarm")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", SummaryWarning)
    header = ["Fault", "Trials", "Found", "Listed first", "Most lines"]
    print_table("Planted faults (overview / show)", header, [faulty(fault, options.seeds) for fault in FAULTS])
    header = ["Healthy run", "Runs", "Steps", "`every`", "False alarms", "Withdrawn"]
    print_table("Healthy runs (overview / show)", header, list(healthy_rows(options.seeds)))
