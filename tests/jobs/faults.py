"""Faults that the processes outlive, one after another, on 5 ranks. The faulty one is the root, inner or a leaf."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from job import barrier, rank, scenario
from lbsummary import RankError, Summary, SummaryWarning
from lbsummary._exchange import limits

limits.WARN_AFTER = 0.8
limits.PATIENCE, limits.GRACE, limits.HURRY = 1.5, 0.5, 0.7  # The real ones are tested in jobs that end.


def record(summary, step):
    summary.sum_reduce_scalar("ranks", 2**rank, step)  # One bit for each rank that was counted.
    summary.reduce_histogram("bulk", np.random.default_rng(rank).normal(size=9000), step)  # Too large to go eagerly.


def train(summary, steps):
    for step in steps:
        record(summary, step)
        summary.flush()


for faulty in (0, 1, 2):
    with scenario(f"early{faulty}"), Summary(f"early{faulty}") as summary:
        train(summary, range(2 if rank == faulty else 5))
        if rank == faulty:
            record(summary, 2)

    with scenario(f"raises{faulty}"), Summary(f"raises{faulty}") as summary:
        train(summary, range(2))
        if rank == faulty:
            record(summary, 2)
            raise KeyError("the real cause")
        train(summary, range(2, 5))

    with scenario(f"stopped{faulty}"), Summary(f"stopped{faulty}", timeout=1.6) as summary:
        train(summary, range(2))
        barrier()  # All have their verdict, and so will record the next step.
        if rank == faulty:
            waker = subprocess.Popen(["sh", "-c", f"sleep 2.8; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)
            waker.wait(10)
        train(summary, range(2, 5))

with scenario("slow_root_and_absent_leaf"), Summary("slow_root_and_absent_leaf", timeout=1.6) as summary:
    time.sleep({0: 1.2, 2: 3.5}.get(rank, 0))
    train(summary, range(1))

with scenario("slow"), Summary("slow", timeout=30) as summary:
    if rank == 2:
        time.sleep(1.7)  # The warning comes with a round, and each round takes a few polls.
    train(summary, range(3))

with scenario("slow_beside_failed"), Summary("slow_beside_failed") as summary:
    record(summary, 0)
    if rank == 1:
        raise KeyError("the real cause")
    time.sleep(1.0 * (rank == 4))
    summary.flush()

with scenario("all_raise"), Summary("all_raise") as summary:
    record(summary, 0)
    raise KeyError("everywhere")

with scenario("survivors") as facts, Summary("survivors") as summary:
    if rank == 3:
        raise KeyError("the real cause")
    try:
        train(summary, range(1))
    except RankError as error:
        facts["caught"] = error.ranks
    train(summary, range(1, 3))

with scenario("survivors_after_root"), Summary("survivors_after_root") as summary:
    for step in range(4 if rank else 0):
        if (rank, step) == (3, 1):
            raise KeyError("the real cause")
        with contextlib.suppress(RankError):
            train(summary, [step])

with scenario("closes_long_before"):
    summary = Summary("closes_long_before")
    if rank == 1:
        summary.sum_reduce_scalar("ranks", 2**rank, 0)
        summary.close()
    barrier()  # The others cannot flush until rank 1 is out of close().
    if rank != 1:
        train(summary, range(2))
    summary.close()

with scenario("exit0"), Summary("exit0") as summary:
    record(summary, 0)
    if rank == 3:
        sys.exit(0)
    train(summary, range(1, 3))

with scenario("interrupted") as facts, Summary("interrupted") as summary:
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    if rank == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    time.sleep(0.5 * (rank == 4))
    train(summary, range(3))

with scenario("closed_by_handler"), Summary("closed_by_handler") as summary:
    signal.signal(signal.SIGALRM, lambda *_: summary.close())
    if rank == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    time.sleep(0.3 * (rank == 4))
    train(summary, range(1 if rank == 1 else 3))

with scenario("strict") as facts, Summary("strict") as summary:
    if rank == 0:
        warnings.simplefilter("error")
    summary.reduce_mean("bad", np.nan, 0)
    summary.reduce_scalar("huge", 1e40, 0)
    try:
        train(summary, range(1))
    except SummaryWarning as warning:
        facts["raised"] = str(warning)
    train(summary, range(1, 3))

with scenario("no_folder"):
    Path("a_file").touch()
    Summary("a_file/below")

with scenario("url"):
    Summary("s3://bucket/run" if rank == 0 else "fine")

# Last, as MPI cannot take back a duplication that the others never join.
with scenario("alone"):
    if rank == 0:
        Summary("alone", timeout=1.2)
