"""The arrays of a .npy file, which holds several after repeated `np.save` calls on one open file."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x93NUMPY"
PICKLED = "holds an object array, which would have to be unpickled"


def array_at(path: str, start: int) -> tuple[Callable[[], NDArray[Any]], int]:
    """A function that maps the array whose header begins at `start`, and where that array ends."""
    with open(path, "rb") as file:
        file.seek(start)
        major, _ = np.lib.format.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"has version {major} of the .npy format, which is unknown")
        # Version 3 differs from 2 only in the encoding of field names.
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise ValueError(f"{PICKLED}; anything after it is not read")
    if min(shape, default=0) < 0:
        raise ValueError(f"has the impossible shape {shape}")
    end = offset + math.prod(shape) * dtype.itemsize
    if end > os.path.getsize(path):
        raise ValueError("is cut off: it is shorter than its header says")
    if end == offset:  # There is nothing to map.
        return functools.partial(np.empty, shape, dtype), end
    return lambda: np.memmap(path, dtype, "r", offset, shape, "F" if fortran_order else "C"), end
