"""The memory that the compiled loops work in. It is kept, as fresh pages would cost more than the work itself."""

import numpy as np

from .bins import LONGEST_PACKED, ROOM
from .placing import MARK_BITS
from .strays import BLOCK, new_strays
from .sweep import LANES, QUEUE, SLOTS


class Workspace:
    """About 2 MiB, of which a call touches only a part."""

    def __init__(self) -> None:
        table = np.zeros(SLOTS + QUEUE + LANES, np.uint32)
        self.table = table[-table[SLOTS:].ctypes.data % 64 // 4 :]  # The queue, at its end, starts a cache line.
        self.strays = new_strays()
        self.work, self.packed = np.empty((6, ROOM + 72), np.int64), np.empty(LONGEST_PACKED, np.uint8)
        self.keys, self.marks = self.work[0], np.zeros(2**MARK_BITS, np.uint8)
        self.copies = {np.dtype(dtype): np.empty(BLOCK, dtype) for dtype in (np.float32, np.float64)}


_idle: list[Workspace] = []


def borrow() -> Workspace:
    """Safe on any thread and in a signal handler. After an exception, leave it: its tables may not be empty."""
    try:
        return _idle.pop()
    except IndexError:
        return Workspace()


give_back = _idle.append
