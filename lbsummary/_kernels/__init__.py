"""The kernels turn one dense tensor into a Measurement. A new one is a class here and a row in `choice`."""

from .choice import (
    AT_ONCE,
    forced_kernel,
    host_kernel,
    host_kernel_status,
    join_each,
    kernel_for_tensor,
    merge_each,
    note_histogram,
    start_copies,
)
from .interface import Array, Kernel, Later, Soon, resolved, then, together, values_by_pattern
from .numpy import NumpyKernel

__all__ = [
    "AT_ONCE",
    "Array",
    "Kernel",
    "Later",
    "NumpyKernel",
    "Soon",
    "forced_kernel",
    "host_kernel",
    "host_kernel_status",
    "join_each",
    "kernel_for_tensor",
    "merge_each",
    "note_histogram",
    "resolved",
    "start_copies",
    "then",
    "together",
    "values_by_pattern",
]
