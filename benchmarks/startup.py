"""The CPU time of a new process's steps, with Numba's cache cold and warm."""

import json
import os
import subprocess
import sys
import tempfile

from timing import duration, print_table

PROGRAM = """
import json, sys, time, numpy
sys.modules["torch"] = None
sizes, steps = json.loads(sys.argv[2])
tensors = [numpy.random.default_rng(0).standard_normal(size, "f4") for size in sizes]
marks = [time.process_time()]
import lbsummary
summary = lbsummary.Summary(sys.argv[1])
marks.append(time.process_time())
for step in range(steps):
    for number, tensor in enumerate(tensors):
        summary.reduce_stats(f"stats/{number}", tensor, step)
    summary.flush()
    marks.append(time.process_time())
print(*numpy.diff(marks))
"""
RUNS = {
    "30 steps of 50,000 float32": ([50_000], 30),
    "300 steps of 80 tensors, 10 million float32": ([256, 2**18] * 40, 300),
}


def main() -> None:
    rows = []
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", PROGRAM, folder, json.dumps(run)]
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            for cache in ("cold", "warm"):
                opening, *steps = map(float, subprocess.check_output(command, env=environment, timeout=900).split())
                rows.append([name, cache, *map(duration, (opening, steps[0], max(steps), steps[-1], sum(steps)))])
    header = ["Run", "Cache", "Import and `Summary()`", "First step", "Slowest step", "Last step", "All steps"]
    print_table("Start-up without torch.", header, rows)


if __name__ == "__main__":
    main()
