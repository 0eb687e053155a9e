"""Opens more summaries than MPICH has communicators."""

import atexit
import os
import sys
import threading

import job
from lbsummary import Summary
from lbsummary._session import exits


def leftovers():
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(30)
    retired = getattr(sys.modules.get("lbsummary._transport.mpi"), "_retired", ())
    keys = job.dist.distributed_c10d._get_default_store().num_keys() if hasattr(job, "dist") else 0
    return [
        threading.active_count(),
        len(os.listdir("/dev/fd")),
        atexit._ncallbacks(),
        len(exits._open),
        len(retired),
        keys,
    ]


counts = []
for index in range(int(sys.argv[1])):
    with Summary(f"runs/{index}") as summary:
        summary.sum_reduce_scalar("ranks", 1, index)
    if index in (0, int(sys.argv[1]) - 1):
        job.barrier()
        counts.append(leftovers())
        job.barrier()
job.tell("many", counts=counts)
