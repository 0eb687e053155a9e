"""The same calls on tensorboardX's SummaryWriter, torch's and ours, each timed until it is in the file."""

import functools
import tempfile
from typing import Any

import numpy as np
import tensorboardX
import torch.utils.tensorboard

import lbsummary
from peers import drain
from timing import best_of, compile_at_once, duration, machine, print_table

WRITERS = {"lbsummary": lbsummary, "tensorboardX": tensorboardX, "torch": torch.utils.tensorboard}


def repeat(writer: Any, call: str, value: Any, count: int) -> None:
    add = getattr(writer, call)
    for step in range(count):
        add("tag", value, step)
    if isinstance(writer, lbsummary.SummaryWriter):
        writer.flush()
    else:
        drain(writer)


def main() -> None:
    rng = np.random.default_rng(0)
    cases = [
        ("`add_scalar` of a float", "add_scalar", 0.5, 5000),
        ("`add_scalar` of a torch tensor", "add_scalar", torch.tensor(0.5), 5000),
        ("`add_histogram` of 2^10 float32", "add_histogram", rng.standard_normal(2**10, np.float32), 100),
        ("`add_histogram` of 2^20 float32", "add_histogram", rng.standard_normal(2**20, np.float32), 20),
        ("`add_image` of 3 x 256 x 256", "add_image", rng.random((3, 256, 256), np.float32), 5),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        writers = [module.SummaryWriter(f"{folder}/{name}") for name, module in WRITERS.items()]
        for title, call, value, count in cases:
            ours, *others = best_of(5, *(functools.partial(repeat, writer, call, value, count) for writer in writers))
            rows.append([title, duration(ours / count), *(f"{duration(t / count)} ({t / ours:.1f}x)" for t in others)])
        for writer in writers:
            writer.close()
    print_table(f"SummaryWriter, for each call ({machine()})", ["Call", *WRITERS], rows)


if __name__ == "__main__":
    compile_at_once()
    main()
