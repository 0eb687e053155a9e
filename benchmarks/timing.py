"""Timing and tables. Contenders take turns within one run, so that a drift in speed touches them alike."""

import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path


def compile_at_once() -> None:
    """The figures are those of a long run, in which every loop has come to pay. Child processes inherit this."""
    os.environ.setdefault("LBSUMMARY_KERNEL", "numba")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_of(repeats: int, *contenders: Callable[[], object]) -> list[float]:
    """Each one's least time, after a call to warm up."""
    rounds = [[seconds(work) for work in contenders] for _ in range(repeats + 1)]
    return [min(times) for times in zip(*rounds[1:], strict=True)]


def duration(time_in_seconds: float) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if time_in_seconds >= s or u == "ns"
    )
    return f"{time_in_seconds / scale:.3g} {unit}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)


def machine() -> str:
    cpu = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    return f"{model[1] if model else platform.machine()}, Python {platform.python_version()}"
