"""What the first call costs in a new process, with Numba's cache cold and warm."""

import os
import subprocess
import sys
import tempfile

from timing import duration, print_table

PROGRAM = """
import sys, time, numpy
sys.modules["torch"] = None
values, marks = numpy.ones(10**5, "f4"), [time.perf_counter()]
import lbsummary
marks.append(time.perf_counter())
summary = lbsummary.Summary(sys.argv[1])
marks.append(time.perf_counter())
for call in (summary.reduce_stats, summary.reduce_mean):
    call(call.__name__, values, 0)
    marks.append(time.perf_counter())
print(*numpy.diff(marks))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", PROGRAM, folder], os.environ | {"NUMBA_CACHE_DIR": folder}
        rows = [
            [cache, *map(duration, map(float, subprocess.check_output(command, env=environment, timeout=300).split()))]
            for cache in ("cold", "warm")
        ]
    header = ["Cache", "`import lbsummary`", "`Summary()`", "First `reduce_stats`", "Then the first `reduce_mean`"]
    print_table("Start-up, without torch installed.", header, rows)


if __name__ == "__main__":
    main()
