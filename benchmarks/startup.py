"""The CPU time of a new process's first step, with Numba's cache cold and warm."""

import os
import subprocess
import sys
import tempfile

from timing import duration, print_table

PROGRAM = """
import sys, time, numpy
sys.modules["torch"] = None
tensors = [numpy.random.default_rng(0).standard_normal(size, "f4") for size in [256, 2**18] * 40]
marks = [time.process_time()]
import lbsummary
marks.append(time.process_time())
summary = lbsummary.Summary(sys.argv[1])
marks.append(time.process_time())
for step in range(10):
    for number, tensor in enumerate(tensors):
        summary.reduce_stats(f"stats/{number}", tensor, step)
    summary.reduce_mean("mean", tensor, step)
    summary.reduce_max("max", tensor, step)
    summary.flush()
    marks.append(time.process_time())
print(*numpy.diff(marks))
"""


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", PROGRAM, folder], os.environ | {"NUMBA_CACHE_DIR": folder}
        for cache in ("cold", "warm"):
            times = [float(time) for time in subprocess.check_output(command, env=environment, timeout=900).split()]
            rows.append([cache, *map(duration, (*times[:3], max(times[3:]), sum(times[2:])))])
    header = ["Cache", "`import lbsummary`", "`Summary()`", "First step", "Slowest later step", "Ten steps"]
    print_table("Start-up without torch. A step records 80 tensors, 10 million float32 in all.", header, rows)


if __name__ == "__main__":
    main()
