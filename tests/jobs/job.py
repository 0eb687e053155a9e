"""What every test job needs, under mpirun or torchrun alike. Jobs work in the current folder."""

import atexit
import contextlib
import json
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

from lbsummary import SummaryWarning
from lbsummary._base.notices import Notices
from lbsummary._exchange import tree
from lbsummary._transport import choice

# On 5 ranks, rank 0 has the inner nodes 1 and 3, and they have the leaves 2 and 4.
tree.FAN_IN = 2
if "JOB_IS_LARGE" in os.environ:
    choice.LARGEST_SMALL_JOB = 1


def _let_bug_through(_notices, _topic, _consequence, error):
    """In place of a guard's warning, which a job may ignore."""
    traceback.print_exception(error)
    os._exit(70)


Notices.failed = _let_bug_through

if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch.distributed as dist

    sys.modules["mpi4py"] = None  # This transport must need no MPI.
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    rank, size, barrier = dist.get_rank(), dist.get_world_size(), dist.barrier
else:
    from mpi4py import MPI

    if not os.environ.get("JOB_USES_TORCH"):
        sys.modules["torch"] = None  # tensorboardX would spend seconds importing it.
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    _own = MPI.COMM_WORLD.Dup()

    def barrier():
        """A blocking one would spin, and the ranks share cores. It waits on one line, where a hang finds all ranks."""
        all(time.sleep(0.002) is None for _ in iter(_own.Ibarrier().Test, True))


def tell(name, **facts):
    Path(f"{name}.{rank}.json").write_text(json.dumps(facts))


@contextlib.contextmanager
def scenario(name):
    """Tells the block's warnings, exception and duration, and whatever it adds to the yielded dict."""
    facts = {"error": None}
    barrier()
    start = time.monotonic()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield facts
        except BaseException as error:
            facts |= {"error": type(error).__name__, "message": str(error), "ranks": getattr(error, "ranks", None)}
    said = [str(warning.message) for warning in caught if warning.category is SummaryWarning]
    tell(name, seconds=time.monotonic() - start, warnings=said, **facts)
    barrier()
