"""One dense tensor in, one Measurement out. A new kernel is a module here and a row in `choice`."""

from .array import Array, values_by_pattern
from .choice import forced_kernel, host_kernel_status, kernel_for_array, kernel_for_tensor
from .interface import Kernel, Later, Soon, resolved, then, together

__all__ = [
    "Array",
    "Kernel",
    "Later",
    "Soon",
    "forced_kernel",
    "host_kernel_status",
    "kernel_for_array",
    "kernel_for_tensor",
    "resolved",
    "then",
    "together",
    "values_by_pattern",
]
