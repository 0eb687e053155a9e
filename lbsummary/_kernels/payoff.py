"""The rule for compiling: a loop is compiled once the work without it has lost about as much time as that will cost.

A program then never spends much more than twice what it would have, had it known its own length. Importing Numba goes
by the same rule, and a loop in Numba's cache costs nothing beyond that.

Losses are estimated from sizes, not clocked. So a huge tensor counts before it is read, every run of a program switches
at the same call, and the balance holds on a faster or a slower processor.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .._base.internals import warn_of_loss
from .._base.launcher import place_in_job

if TYPE_CHECKING:
    from .numba.kernel import NumbaKernel


class Work(NamedTuple):
    """A kind of work that has compiled loops. The times are seconds on a 2 GHz Xeon, and only their ratios matter."""

    name: str
    compiling: float
    loss_a_call: float
    loss_an_element: float = 0.0

    def loss(self, elements: int) -> float:
        """How much longer one call takes without the loops."""
        return self.loss_a_call + self.loss_an_element * elements


RANGE = Work("ranges", compiling=1.0, loss_a_call=14e-6, loss_an_element=0.4e-9)
MOMENTS = Work("moments", compiling=1.0, loss_a_call=32e-6, loss_an_element=2e-9)
MOMENTS_OF_EACH = Work("the moments of many tensors", compiling=1.7, loss_a_call=0.0, loss_an_element=5e-6)  # A tensor.
SHORT_HISTOGRAM = Work("small histograms", compiling=4.0, loss_a_call=45e-6, loss_an_element=25e-9)
HISTOGRAM = Work("histograms", compiling=13.0, loss_a_call=500e-6, loss_an_element=9e-9)
WIDENING = Work("small tensors of narrow floats", compiling=0.2, loss_a_call=0.0, loss_an_element=3.5e-9)
PATTERNS = Work("large tensors of narrow types", compiling=0.6, loss_a_call=0.0, loss_an_element=3e-9)
SQUARES = Work("norms", compiling=0.2, loss_a_call=10e-6, loss_an_element=0.2e-9)
NARROW_SQUARES = Work("norms of narrow floats", compiling=0.2, loss_a_call=15e-6, loss_an_element=1.2e-9)
FLUSHING = Work("writing histograms", compiling=6.0, loss_a_call=400e-6)

IMPORTING = 1.0  # The seconds that Numba takes to start.
SORTED = 4000  # The longest SHORT_HISTOGRAM. Up to here, a sort of all values is quicker than a sample and a table.
_NOTICEABLE = 2.0  # A compilation of this many seconds would look like a hang.


class Job(NamedTuple):
    """What is compiled at one time: a kind of work, for one type of element."""

    work: Work
    type_name: str = ""


class Ledger:
    """The time that each job has lost so far, and which jobs are compiled."""

    def __init__(self, load_numba: Callable[[], NumbaKernel | str]) -> None:
        """`load_numba` gives the kernel, or the reason that it cannot be had."""
        self._load_numba = load_numba
        self._lost: defaultdict[Job, float] = defaultdict(float)
        self._all_lost = 0.0
        self._prices: dict[Job, float] = {}
        self._decided: dict[Job, NumbaKernel | None] = {}  # None for a job that cannot be compiled.
        self._has_announced = False

    def kernel_for(self, job: Job, loss: float) -> NumbaKernel | None:
        """The kernel, with this job's loops ready. Or None: the caller does without, and loses `loss` seconds."""
        if job in self._decided:
            return self._decided[job]
        self._lost[job] += loss
        self._all_lost += loss
        if self._all_lost < IMPORTING or self._lost[job] < self._prices.get(job, 0.0) or not _may_compile():
            return None
        kernel = self._load_numba()
        if isinstance(kernel, str):
            self._decided[job] = None
            return None
        price = self._prices[job] = 0.0 if kernel.is_cached(job) else job.work.compiling
        if self._lost[job] < price:
            return None
        if price >= _NOTICEABLE:
            self._announce(job)
        try:
            kernel.prepare(job)
            self._decided[job] = kernel
        except Exception as error:  # Numba and LLVM raise many kinds, and none may cost the record.
            self._decided[job] = None
            warn_of_loss(f"Numba cannot compile a loop ({str(error)[:300]}). NumPy does its work, more slowly")
        return self._decided[job]

    def _announce(self, job: Job) -> None:
        """Once, and on rank 0 only. It is not a warning, as nothing is wrong."""
        rank, _ = place_in_job()
        if self._has_announced or rank != 0 or sys.stderr is None:
            return
        self._has_announced = True
        with contextlib.suppress(OSError, ValueError):  # The stream is closed.
            print(
                f"lbsummary: compiling faster code for {job.work.name}, which takes some seconds. More may follow. "
                "Numba keeps it in its cache for later runs.",
                file=sys.stderr,
                flush=True,
            )


def _may_compile() -> bool:
    """Not on a background thread, where a flush would wait for it, and not once the program is exiting."""
    is_background = threading.current_thread().name.partition(" ")[0] == "lbsummary"
    return not is_background and threading.main_thread().is_alive()
