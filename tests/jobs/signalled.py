"""signalled.py TRIALS [THREAD_LEVEL]: the documented handler exits at a random moment of a flush loop."""

import gc
import json
import random
import signal
import sys
from pathlib import Path

if len(sys.argv) > 2:
    import mpi4py

    mpi4py.rc.thread_level = sys.argv[2]

from job import barrier, rank, scenario
from lbsummary import Summary

signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
draw, completed = random.Random(rank), []
gc.freeze()

with scenario("signalled"):
    for trial in range(int(sys.argv[1])):
        done = 0
        try:
            with Summary(f"trials/{trial}", timeout=30) as summary:
                gc.collect()  # Python drops an exception that a handler raises in a finaliser, as of the last trial.
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.001, 0.02))
                for step in range(10**9):
                    summary.sum_reduce_scalar("ranks", 4**rank, step)
                    done = step + 1
                    summary.reduce_histogram("bulk", range(step % 2 * 3000), step)
                    summary.flush()
        except SystemExit:
            completed.append(done)
        barrier()
Path(f"completed.{rank}.json").write_text(json.dumps(completed))

if len(sys.argv) > 2:
    with scenario("no_clock"):
        Summary("no_clock", flush_secs=1)
    with scenario("no_background"), Summary("no_background") as summary:
        summary.flush(wait=False)
