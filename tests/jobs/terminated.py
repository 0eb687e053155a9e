"""terminated.py RECIPE: SIGTERM reaches all ranks when rank 1 has finished and waits in MPI_Finalize."""

import atexit
import os
import signal
import sys
import time
from pathlib import Path

from job import MPI, rank
from lbsummary import Summary
from lbsummary._exchange import limits
from waiting import until

limits.PATIENCE = 0.1
finished = MPI.COMM_WORLD.bcast(os.getpid(), root=1)
atexit.register(Path(f"finished.{rank}").touch)
exec(sys.argv[1])
with Summary("log") as summary:
    if rank == 0:
        summary.reduce_mean("pending", 1.0, 0)
        until(Path("finished.1").exists)
        time.sleep(1)  # Python gives up its signal handlers after the last exit handler.
        os.kill(finished, signal.SIGTERM)
        time.sleep(1)  # In which the launcher would end the job.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
