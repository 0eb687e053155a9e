"""Users' values in, measurements out."""

from . import tensors
from .arrays import Array, as_array, as_number
from .host import kernel_status, measure_array
from .values import Deferred, measure, measure_soon, resolved

__all__ = [
    "Array",
    "Deferred",
    "as_array",
    "as_number",
    "kernel_status",
    "measure",
    "measure_array",
    "measure_soon",
    "resolved",
    "tensors",
]
