"""A job of six ranks, two on each host: across_hosts.py SCENARIO. Files tell it what the test did to the network.

Rank 0 has the children 1 and 3. Rank 2 is below rank 1, and ranks 4 and 5 are below rank 3.
"""

import os
import socket
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from job import rank, tell
from lbsummary import RankError, Summary, SummaryWarning

IS_LINKED = "TORCHELASTIC_RUN_ID" in os.environ
if IS_LINKED:
    import linking

facts = {"host": socket.gethostname()}


def record(summary, step):
    summary.sum_reduce_scalar("ranks", 2**rank, step)
    summary.reduce_histogram("bulk", np.random.default_rng(rank).normal(size=9000), step)


def train(summary, steps):
    for step in steps:
        record(summary, step)
        summary.flush()


def wait_until(condition):
    """All on one line, as a rank must stand still for a hang."""
    while not condition(): time.sleep(0.05)  # noqa: E701  # fmt: skip


def await_links(summary):
    if IS_LINKED:
        linking.await_links(summary)


def tell_trained():
    tell("trained", detours=len(linking.posted) if IS_LINKED else None)


def await_cut():
    tell("ready")
    wait_until(Path("cut").exists)


def healthy():
    with Summary("log", timeout=120) as summary:
        await_links(summary)
        train(summary, range(20))
        tell_trained()


def comes_back():
    with Summary("log", timeout=30) as summary:
        await_links(summary)
        train(summary, range(10))
        await_cut()
        record(summary, 10)
        wait_until(Path("mended").exists)
        train(summary, range(11, 15))
        await_links(summary)
        train(summary, range(15, 20))
        tell_trained()


def stays_away():
    summary = Summary("log", timeout=20)
    await_links(summary)
    train(summary, range(10))
    await_cut()
    start = time.monotonic()
    try:
        with summary:
            try:
                train(summary, [10])
            finally:
                facts["flush_seconds"] = time.monotonic() - start
    except RankError as error:
        facts["blamed"] = error.ranks
    facts["seconds"] = time.monotonic() - start


def plain():
    with Summary("log", timeout=120) as summary:
        train(summary, range(20))


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    globals()[sys.argv[1]]()
tell("done", warnings=[str(one.message) for one in caught if one.category is SummaryWarning], **facts)
