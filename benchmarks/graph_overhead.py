"""The CPU time that `compiled="graph"` adds to a step without a full record, on the Llama of watch_overhead.py.

A watched and an unwatched copy are compiled by Inductor, block by block, and take turns.
"""

import copy
import statistics
import tempfile

import torch

from lbsummary import Summary
from lbsummary.torch import watch
from timing import duration, machine, print_table
from watch_overhead import BATCH, LENGTH, NEVER, WORDS, cell, cpu_seconds, model

TURNS = 40


def train(copied: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tokens = torch.randint(WORDS, (BATCH, LENGTH))
    copied(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    plain, watched = ((one, torch.optim.AdamW(one.parameters(), lr=1e-4)) for one in (copy.deepcopy(model), model))
    for block in (*plain[0].model.layers, *model.model.layers):
        block.compile(fullgraph=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        Summary(folder) as summary,
        watch(model, summary, every=NEVER, spikes=False, compiled="graph") as watcher,
    ):

        def watched_step(step: int) -> None:
            with watcher.step(step):
                train(*watched)

        turns = [(cpu_seconds(train, *plain), cpu_seconds(watched_step, step)) for step in range(1, TURNS + 3)][2:]
    title = f"{machine()}: {duration(statistics.median(alone for alone, _ in turns))} a compiled step."
    added = cell([(1, [together / alone - 1 for alone, together in turns])])
    print_table(title, ["Watching", "Whole steps"], [['`compiled="graph"`, without the vital signs', added]])


if __name__ == "__main__":
    main()
