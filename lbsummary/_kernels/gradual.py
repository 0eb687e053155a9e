"""The default kernel for host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._stats import Measurement, Need
from .host import MOST_WIDENED, SMALL, HostKernel, job_for_floats, job_for_patterns
from .interface import Array
from .numpy import NumpyKernel
from .payoff import MOMENTS_OF_EACH, PATTERNS, WIDENING, Job, Ledger

_TABLE_OF_PATTERNS = 500e-6  # The seconds to clear and read it, which widening would save.


class GradualKernel(HostKernel):
    """The HostKernel that starts as NumPy's, and hands each job to Numba's once compiling that job pays."""

    is_quiet = True

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._numpy = ledger, NumpyKernel()

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        job = job_for_floats(need, len(values), values.itemsize)
        if compiled := self._ledger.kernel_for(job, job.work.loss(len(values))):
            return compiled.measure_floats(values, need)
        with np.errstate(all="ignore"):
            return self._numpy.measure_floats(values, need)

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        compiled = self._ledger.kernel_for(job_for_patterns(PATTERNS, patterns), PATTERNS.loss(len(patterns)))
        return (compiled or self._numpy).count_patterns(patterns)

    def widen(self, array: Array) -> NDArray[Any]:
        compiled = self._ledger.kernel_for(job_for_patterns(WIDENING, array.data), WIDENING.loss(array.data.size))
        return (compiled or self._numpy).widen(array)

    def prefers_widening(self, size: int, need: Need) -> bool:
        if size <= SMALL:
            return True
        if size > MOST_WIDENED:
            return False
        # In between, widening is the quicker way only if a compiled loop then measures the floats.
        return self._ledger.kernel_for(job_for_floats(need, size, 4), _TABLE_OF_PATTERNS) is not None

    def measure_each(self, arrays: Sequence[Array], need: Need) -> list[Measurement]:
        if need == Need.MOMENTS and len(arrays) > 1 and arrays[0].type_name == "float32":
            compiled = self._ledger.kernel_for(Job(MOMENTS_OF_EACH), MOMENTS_OF_EACH.loss(len(arrays)))
            if compiled is not None:
                return compiled.measure_together(arrays, self)
        return super().measure_each(arrays, need)
