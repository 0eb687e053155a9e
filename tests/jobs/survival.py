"""Jobs that are killed, crash or hang. The argument says which. Each ends by SIGTERM, as under a scheduler."""

import math
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from job import barrier, rank, tell
from lbsummary import Summary, SummaryWarning
from waiting import until

SECRET = "ftp://me:hunter2-secret@127.0.0.1:1/data"


def train(summary, steps, flush_every=0):
    for step in steps:
        summary.reduce_mean("loss", 1.0 + rank, step)
        if flush_every and step % flush_every == flush_every - 1:
            summary.flush()


def has_stored(folder, text):
    return any(text in path.read_bytes() for path in Path(folder).iterdir())


def be_killed():
    barrier()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(30)


def killed():
    never, seldom, one = Summary("never"), Summary("seldom"), Summary("one", flush_secs=0.5)
    train(never, range(60)), train(seldom, range(60), 50), train(one, range(60))
    for step in range(50, 55) if rank == 2 else ():
        one.reduce_max("mine", step, step)
    time.sleep(4)
    be_killed()


def crashed():
    summary = Summary("log")
    train(summary, range(60), 1)
    if rank == 1:
        summary.reduce_mean("loss", math.nan, 60)
        raise OSError(f"cannot read {SECRET}")
    barrier()


def next_batch(is_over):
    while not is_over(): time.sleep(0.05)  # noqa: E701  # fmt: skip


def hung():
    """The first stop is an evaluation, which ends."""
    with Summary("goes_on", timeout=3) as summary:
        train(summary, range(21))
        if rank == 2:
            next_batch(lambda: has_stored("goes_on", b"no rank has recorded"))
        barrier()
        train(summary, range(21, 30))
    summary = Summary("log", timeout=3)
    train(summary, range(21))
    if rank == 2:
        next_batch(lambda: has_stored("log", b"no rank has recorded"))
    be_killed()


def frozen():
    victim = int(sys.argv[2])
    Path(f"{rank}.pid").write_text(str(os.getpid()))
    summary = Summary("log", timeout=3)
    train(summary, range(21), 21)
    if rank == victim:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        time.sleep(7)
        if victim:
            until(lambda: has_stored("log", b"no rank has recorded"))
        os.kill(int(Path(f"{victim}.pid").read_text()), signal.SIGCONT)
    be_killed()


def warned():
    with warnings.catch_warnings(), Summary("log") as summary:
        warnings.simplefilter("ignore", SummaryWarning)
        for step in range(3):
            for part in (3.0, 2.0, 1.0):
                summary.reduce_mean("epoch", part, step)
                summary.flush()
        for norm in (4.0, 3.0):
            for step in range(2):
                summary.reduce_2norm("restarts", norm * (rank == 0), step)
    with Summary("timer", flush_secs=0.05) as summary:
        for _ in range(2):
            with summary.timer("work", 0):
                time.sleep(0.1)
            summary.flush()
            time.sleep(0.3)
    tell("done")


def resumed():
    """Rank 1 is slow for 25 steps, a NaN comes at step 70, and the job is resumed from step 50."""
    for steps in (range(80), range(50, 60)):
        with Summary("log", overview=True, resume_step=steps.start or None) as summary:
            for step in steps:
                with summary.timer("load", step):
                    time.sleep(0.03 if rank == 1 and step < 25 else 0)
                summary.reduce_stats("state", [math.nan if step == 70 else 1.0], step)


globals()[sys.argv[1]]()
