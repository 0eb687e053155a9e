"""Spreads a very large vector over the cores that this rank has to itself."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base.launcher import ranks_on_this_host

ELEMENTS_A_THREAD = 2**23  # Below this, starting a thread costs more than it saves.
_MOST_THREADS = 4  # More would only share the same memory bus, and each has tables of its own.

Result = TypeVar("Result")


def spread_over_cores(work: Callable[[NDArray[Any]], Result], values: NDArray[Any]) -> list[Result]:
    """The results of `work` on consecutive pieces of `values`."""
    threads = min(len(values) // ELEMENTS_A_THREAD, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, own_cores())) < 2:
        return [work(values)]

    def work_quietly(piece: NDArray[Any]) -> Result:
        with np.errstate(all="ignore"):  # Each thread has its own setting.
            return work(piece)

    first, *others = np.array_split(values, threads)
    with ThreadPoolExecutor(len(others), "lbsummary") as pool:
        try:
            futures = [pool.submit(work_quietly, piece) for piece in others]
        except RuntimeError:  # No thread can start: a process limit, or the interpreter is shutting down.
            return [work(values)]
        return [work(first), *(future.result() for future in futures)]


def own_cores() -> int:
    """A cautious count: the cores are taken to be shared by all ranks on the host, even if each rank is pinned."""
    neighbours = ranks_on_this_host()
    if neighbours is None or not hasattr(os, "sched_getaffinity"):
        return 1
    cores = min(len(os.sched_getaffinity(0)), _cpu_quota()) // neighbours
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(min(cores, int(requested)) if requested.isdecimal() else cores, 1)


@functools.cache
def _cpu_quota() -> int:
    """The cores' worth of time that a container may use."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0:
            return quota // period
    return os.cpu_count() or 1
