"""Faults that end a process: endings.py FAULT RANK."""

import os
import signal
import sys
import time

import job
from job import rank, tell
from lbsummary import RankError, Summary

fault, is_faulty = sys.argv[1], rank == int(sys.argv[2])
summary = Summary("log", timeout=60)


def record(step):
    summary.sum_reduce_scalar("ranks", 2**rank, step)


record(0)
summary.flush()
record(1)

if fault in ("raises", "raises_while_others_work"):
    start = time.monotonic()
    try:
        with summary:
            if is_faulty:
                raise KeyError("the real cause")
            time.sleep(5.5 * (fault == "raises_while_others_work"))
            summary.flush()
    except (KeyError, RankError) as error:
        tell("end", error=type(error).__name__, ranks=getattr(error, "ranks", None), seconds=time.monotonic() - start)
        raise
elif fault == "uncaught":
    if is_faulty:
        raise KeyError("the real cause")
    summary.flush()
elif fault == "killed":
    summary.flush()
    if is_faulty:
        os.kill(os.getpid(), signal.SIGKILL)
    summary.flush()
elif fault == "unclosed":
    child = os.fork()
    if not child:
        record(5)
        summary.flush()
        os._exit(0)
    os.waitpid(child, 0)
elif fault == "finalized":
    job.MPI.Finalize()
    summary.close()
