"""One dense tensor in, one Measurement out. A new kernel is a module here and a row in `choice`."""

from .array import Array, values_by_pattern
from .batches import AT_ONCE, join_each, merge_each
from .choice import forced_kernel, host_kernel_status, kernel_for_array, kernel_for_tensor, note_histogram
from .interface import Kernel, Later, Soon, resolved, then, together
from .numpy import NumpyKernel

__all__ = [
    "AT_ONCE",
    "Array",
    "Kernel",
    "Later",
    "NumpyKernel",
    "Soon",
    "forced_kernel",
    "host_kernel_status",
    "join_each",
    "kernel_for_array",
    "kernel_for_tensor",
    "merge_each",
    "note_histogram",
    "resolved",
    "then",
    "together",
    "values_by_pattern",
]
