"""The time that default `watch` adds to a step that is nearly all Python, as a launch-bound GPU job's is.

The model is a Llama of 32 layers and width 8. Its tensors take the path of a device's. Whole steps of a watched model
take turns with those of an unwatched twin, and none of them gets a full record. The time of the threads that merge and
write is included. Launches are counted as the operations that would each start a kernel or a copy.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lbsummary import Summary
from lbsummary.torch import watch
from timing import duration, machine, print_table

STEPS_A_TURN = 10
NO_LAUNCH = {"view", "reshape", "detach", "slice", "empty", "to_dense", "resolve_conj", "resolve_neg"}
first_steps = itertools.count(1000, 1000)


class Training:
    """With one optimizer, or with one for each parameter, which steps in the backward pass."""

    def __init__(self, layers: int, steps_in_backward: bool) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": layers}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes))
        self.tell: Callable[[torch.Tensor], None] = lambda _: None
        self._optimizer = None if steps_in_backward else torch.optim.AdamW(self.model.parameters(), 1e-4, foreach=True)
        for parameter in self.model.parameters() if steps_in_backward else ():
            optimizer = torch.optim.AdamW([parameter], 1e-4)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: update(own))

    def step(self) -> None:
        tokens = torch.randint(32, (2, 8))
        self.tell(loss := self.model(tokens, labels=tokens).loss)
        loss.backward()
        if self._optimizer is not None:
            update(self._optimizer)

    def seconds(self, then: Callable[[], object] = bool) -> float:
        start = time.process_time()
        for _ in range(STEPS_A_TURN):
            self.step()
        then()
        return (time.process_time() - start) / STEPS_A_TURN


def update(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()


def operations(training: Training) -> Counter[str]:
    """The outermost ones of a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        training.step()

    def is_outermost(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    names = [event.name for event in profile.events() if event.name.startswith("aten::") and is_outermost(event)]
    return Counter(name.removeprefix("aten::") for name in names)


@contextlib.contextmanager
def watching(training: Training, summary: Summary) -> Iterator[None]:
    with watch(training.model, summary, every=10**9) as watcher:
        training.tell = watcher.loss
        watcher.step(next(first_steps))
        for _ in range(3):  # They take the work that a watcher does once.
            training.step()
        summary.flush()
        yield


def measured(layers: int, steps_in_backward: bool, rounds: int) -> list[str]:
    plain, watched = Training(layers, steps_in_backward), Training(layers, steps_in_backward)
    shares, seconds = [], [plain.seconds()]
    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:
        for _ in range(rounds):  # The plain steps have no watcher, as one hears of all optimizers in the process.
            with watching(watched, summary):
                own = watched.seconds(then=summary.flush)
            seconds.append(plain.seconds())
            shares.append(own / statistics.mean(seconds[-2:]) - 1)
        with watching(watched, summary):
            added = operations(watched)
    added -= operations(plain)
    launches = sum(count for name, count in added.items() if name not in NO_LAUNCH)
    if options.verbose:
        print(added)
    error = statistics.stdev(shares) / rounds**0.5 * 1.25
    step = duration(statistics.median(seconds))
    return [step, f"{statistics.median(shares):.1%} ± {error:.1%}", str(launches)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--verbose", action="store_true", help="print the added operations")
    options = parser.parse_args()
    os.environ["LBSUMMARY_KERNEL"] = "torch"
    torch.set_num_threads(1)
    rows = [
        [name, str(layers), *measured(layers, steps_in_backward, options.rounds)]
        for name, steps_in_backward in (("One", False), ("One for each parameter", True))
        for layers in options.layers
    ]
    print_table(f"{machine()}.", ["Optimizers", "Layers", "A step", "Added", "Added launches"], rows)
