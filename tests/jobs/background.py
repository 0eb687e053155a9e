"""Flushing in the background, reading values back, and stalls, on 3 ranks."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import job
from job import barrier, rank, scenario
from lbsummary import Summary
from lbsummary._exchange import limits
from lbsummary._kernels import Later
from lbsummary._session import session
from lbsummary._summary import recorder_of
from waiting import until

limits.PATIENCE, limits.GRACE, limits.HURRY = 2.0, 0.5, 1.2


def record(summary, step):
    summary.sum_reduce_scalar("ranks", 2**rank, step)


with scenario("unwaited"), Summary("unwaited") as summary:
    if rank == 2:
        barrier()  # Not before the others are past all their flushes.
    for step in range(300):
        record(summary, step)
        summary.reduce_mean("nan", float("nan"), step)
        summary.flush(wait=rank == 2 and step % 7 == 0)
    if rank != 2:
        barrier()

with scenario("read") as facts, Summary("read", trainer=rank // 2) as summary:
    for step in (2, 1):
        summary.reduce_mean("loss", step + rank / 3, step)
        summary.reduce_stats("w", [3.0 + rank], step)
    tags = [["loss", "w/2norm", "w/histogram", "absent"], ["loss", "model1/loss"], ["loss"]][rank]
    facts["values"] = [summary.flush(read=tags), summary.flush(read=["loss"] if rank else None)]

with scenario("clock") as facts, Summary("clock", flush_secs=0.3) as summary:
    barrier()
    for step in range(20):
        record(summary, step)
        time.sleep(0.01 * rank)
        if rank == 1:
            summary.flush()
    summary.sum_reduce_scalar("marker", 1, 19)
    if rank == 1:  # Rank 0 sits in the barrier meanwhile.
        until(lambda: b"marker" in next(Path("clock").iterdir()).read_bytes())
        shutil.copytree("clock", "clock_before_close")
    barrier()

with scenario("clock_on_one_rank"):
    Summary("clock_on_one_rank", flush_secs=1 if rank == 1 else None)

with scenario("clock_failure"), Summary("clock_failure", flush_secs=1000) as summary:
    record(summary, 0)
    barrier()
    if rank == 2:
        raise KeyError("the real cause")
    until(lambda: b"ranks" in next(Path("clock_failure").iterdir()).read_bytes())

with scenario("paces"), Summary("paces") as summary:
    if rank == 1:
        summary.flush()
    record(summary, 0)
    summary.flush()

for root_flushes in (False, True):
    with scenario(f"final{root_flushes}"), Summary(f"final{root_flushes}") as summary:
        try:
            if rank:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                summary.flush()
        except KeyboardInterrupt:
            pass
        barrier()
        if root_flushes and rank == 0:
            summary.flush()
        summary.sum_reduce_scalar("final", 1, 1)

with scenario("order"):
    summaries = [Summary(name, timeout=30) for name in ("order_a", "order_b")]
    for summary in summaries[:: -1 if rank else 1]:
        record(summary, 0)
        summary.report_text("too large for MPI to send unasked", "x" * 2**20, 0)
        summary.close()

with scenario("finally"):
    session._LONGEST_SILENCE_IN_A_HANDLER = 0.5
    summary = Summary("finally", timeout=60)
    try:
        record(summary, 0)
        summary.flush()
        if rank == 0:
            raise KeyError("the real cause")
        until(Path("finally.0.json").exists)  # As in a collective that rank 0 has missed.
    finally:
        summary.close()

thaw = threading.Event()

with scenario("device"), Summary("device", timeout=1) as summary:
    record(summary, 0)
    if rank == 1:
        recorder = recorder_of(summary)
        recorder.add(recorder.key("scalar", "stuck", 0), Later(lambda: thaw.wait(60) and None, 0))
    summary.flush()

with scenario("disk"), Summary("disk", timeout=1) as summary:
    if rank == 0:
        pwrite, os.pwrite = os.pwrite, lambda *arguments: thaw.wait(60) and pwrite(*arguments)
    record(summary, 0)
    summary.flush(wait=rank != 0)
    until(lambda: all(Path(f"disk.{other}.json").exists() for other in (1, 2)))
    raise KeyError("the real cause")
thaw.set()

if hasattr(job, "dist"):
    with scenario("store_in_use"), Summary("store_in_use", timeout=20) as summary:
        store = job.dist.distributed_c10d._get_default_store()
        other, waiter = store.clone(), threading.Thread(target=store.wait, args=([f"mine{rank}"],))
        waiter.start()
        for step in range(20):
            record(summary, step)
            summary.flush()
        other.set(f"mine{rank}", "done")
        waiter.join()

    with scenario("frozen_store"), Summary("frozen_store", timeout=1.5) as summary:
        barrier()
        if rank == 0:
            os.kill(os.getppid(), signal.SIGSTOP)  # torchrun, which this test started, hosts the store.
        barrier()
        record(summary, 0)
        summary.flush()
    if rank == 0:
        os.kill(os.getppid(), signal.SIGCONT)
    until(lambda: threading.active_count() == 1)
else:
    with scenario("threads_end") as facts:
        until(lambda: threading.active_count() == 1)
