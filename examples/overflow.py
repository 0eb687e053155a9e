"""Run one network in float32 and in float16, and find the layer that overflows.

python examples/overflow.py
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from lbsummary.debug import BlobDebugInformation, DebugInformation, Location, debug_tensor


def run(dtype: type, trace: Path) -> DebugInformation:
    rng = np.random.default_rng(0)
    first, last = (rng.uniform(0, 1, shape).astype(dtype) for shape in ((16, 32), (32, 4)))
    layers = {
        "input": lambda x: x,
        "dense1": lambda x: x @ first,
        "square": lambda x: x * x,  # Float16 ends at 65,504.
        "normalise": lambda x: x / x.max(axis=1, keepdims=True),
        "dense2": lambda x: x @ last,
    }
    report, x = DebugInformation(), rng.uniform(0, 55, (8, 16)).astype(dtype)
    trace.unlink(missing_ok=True)
    for guid, (name, layer) in enumerate(layers.items()):
        with np.errstate(all="ignore"):
            x = debug_tensor(layer(x), name, guid=guid, file=trace)
        report.add(BlobDebugInformation(name, x, location=Location.TOP))
    return report


def main() -> None:
    folder = Path("runs/overflow")
    folder.mkdir(parents=True, exist_ok=True)
    traces = [folder / "float32.jsonl", folder / "float16.jsonl"]
    single, half = run(np.float32, traces[0]), run(np.float16, traces[1])
    print(half, end="\n\n")
    print("First NaN or Inf in float16:", half.detect_first_nan())
    print("First layer that differs by more than rounding:", single.first_difference(half, rtol=0.01))

    command = ["lbsummary", "diff", *map(str, traces), "--rtol", "0.01"]
    print("\n$", *command, flush=True)
    subprocess.run([sys.executable, "-m", *command], timeout=60, check=False)


if __name__ == "__main__":
    main()
