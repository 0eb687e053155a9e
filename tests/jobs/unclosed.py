"""Two ranks end at different times, with two Summaries open."""

import time

from job import barrier, rank
from lbsummary import Summary
from lbsummary._exchange import limits
from lbsummary._session import exits, session

limits.PATIENCE, limits.GRACE = 0.3, 0.1

# Rank 1 exits with flushes that rank 0 makes only after rank 1's short timeout has passed.
usual, session._LONGEST_WAIT_AT_EXIT = session._LONGEST_WAIT_AT_EXIT, 30 if rank == 0 else 2
backlog = Summary("backlog")
time.sleep(2.5 * (rank == 0))
for step in range(2):
    backlog.sum_reduce_scalar("ranks", 2**rank, step)
    backlog.flush(wait=False)
exits._close_all()  # What the interpreter's exit calls.
session._LONGEST_WAIT_AT_EXIT = usual
barrier()

# Rank 0 exits while rank 1 goes on flushing both.
summaries = [Summary("first"), Summary("second")]
for step in range(2 * rank):
    for summary in summaries:
        summary.sum_reduce_scalar("ranks", 1, step)
        summary.flush()
