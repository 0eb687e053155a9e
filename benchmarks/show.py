"""How long `lbsummary show` and `diff` take over a large log, and their memory. Needs 1 GB of temporary files."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tensorboardX.proto.event_pb2 import Event

from lbsummary import Summary
from lbsummary._events.framing import framed, read_events
from timing import duration, machine, print_table

FAMILIES = ("activations", "weights", "gradients")
TAGS = [f"{family}/blocks.{n // 12}.part{n % 12}" for family in FAMILIES for n in range(144)]
VALUES = np.random.default_rng(0).normal(size=100_000)
# A child's `ru_maxrss` would include its parent's.
SHOW = """
import re, sys, time
from lbsummary._cli import main
assert main(sys.argv[1:]) in (0, 1)  # Weights that are repeated are stuck.
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def statistics(stats: list[str] | None) -> Callable[[Summary], object]:
    return lambda summary: [summary.reduce_stats(tag, VALUES, 0, stats=stats) for tag in TAGS]


def scalars(summary: Summary) -> None:
    for number in range(20):
        summary.reduce_scalar(f"train/metric{number}", 0.5, 0)


def write(folder: str, one_step: Callable[[Summary], object], size: float) -> Path:
    """One real step, repeated under later numbers."""
    with Summary(folder) as summary:
        one_step(summary)
    (path,) = Path(folder).iterdir()
    with path.open("r+b") as file:
        events = [Event.FromString(data) for data in read_events(file)][1:]
        while file.tell() < size:
            for event in events:
                event.step += 1
                file.write(framed(event.SerializeToString()))
    return path


def row(
    name: str, one_step: Callable[[Summary], object], size: float, command: str = "show", unordered: bool = False
) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = write(folder, one_step, size)
        if unordered:
            with Summary(folder) as summary:
                summary.reduce_scalar("epoch", 0, 0)  # A step that lies far back.
        arguments, start = [command, *[folder] * (2 if command == "diff" else 1)], time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", SHOW, *arguments], text=True, timeout=600)
        elapsed, (cpu, kibibytes) = time.perf_counter() - start, map(float, output.split()[-2:])
        size_text = f"{path.stat().st_size / 1e6:,.0f} MB"
        return [name, size_text, duration(elapsed), duration(cpu), f"{kibibytes / 1024:.0f} MiB"]


if __name__ == "__main__":
    rows = [
        row(f"All statistics of {len(TAGS)} tensors", statistics(None), 0),
        row("The same", statistics(None), 1e9),
        row("Only `rms` and `absmax`", statistics(["rms", "absmax"]), 1e8),
        row("20 scalars", scalars, 1e8),
        row("All statistics, with steps out of order", statistics(None), 1e8, unordered=True),
        row("`diff` of two equal logs of all statistics", statistics(None), 1e8, "diff"),
    ]
    print_table(f"`lbsummary show`, with its start. {machine()}.", ["Log", "Size", "Time", "CPU time", "Memory"], rows)
