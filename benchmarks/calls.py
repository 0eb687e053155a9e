"""The public calls, flush() included, beside their peers. One core, warm."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import itertools
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorboardX
import torch
import torch.utils.tensorboard

import peers
from lbsummary import DummySummary, Summary
from lbsummary._kernels import threads
from lbsummary.debug import BlobDebugInformation
from timing import best_of, duration, machine, print_table, verdict

BELL = np.random.default_rng(0).standard_normal(2**25, np.float32) * np.float32(0.02)
steps = itertools.count()
Work = Callable[[], object]


def ours(summary: Summary, call: str, values: Any, count: int = 1) -> Work:
    record, tags = getattr(summary, call), [f"{call}/{index}" for index in range(count)]

    def work() -> None:
        step = next(steps)
        for tag in tags:
            record(tag, values, step)
        summary.flush()

    return work


def theirs(writer: Any, log: Callable[..., None], values: Callable[[], Any], count: int = 1) -> Work:
    tags = [f"tensor/{index}" for index in range(count)]

    def work() -> None:
        step = next(steps)
        for tag in tags:
            log(writer, tag, values(), step)
        peers.drain(writer)

    return work


def row(name: str, work: Work, peer: Work | None, times: float = 0, reads: float = 0, calls: int = 1) -> list[str]:
    """`times` and `reads` are the targets."""
    own, read = best_of(9, work, BELL.max)
    speedup = best_of(3, peer)[0] / own if peer else 0
    targets = [f"{times:g}x"] * bool(times) + [f"{reads:g} reads"] * bool(reads)
    met = speedup >= times and (not reads or own / read <= reads)
    target = f"{', '.join(targets)}: {verdict(met)}" if targets else ""
    return [
        name,
        duration(own / calls),
        f"{speedup:.0f}x" if speedup >= 10 else f"{speedup:.1f}x" if peer else "",
        f"{own / read:.2f}" if calls == 1 else "",
        target,
    ]


def speed(summary: Summary, writer: Any) -> None:
    def stats(name: str, values: Any, widen: Callable[[], Any] | None = None, count: int = 1, **targets: float) -> Any:
        peer = theirs(writer, peers.log_statistics, widen or (lambda: values), count)
        return row(name, ours(summary, "reduce_stats", values, count), peer, calls=count, **targets)

    narrow = torch.from_numpy(BELL).bfloat16()
    rows = [
        stats("`reduce_stats`, N(0, 0.02)", BELL, times=15, reads=5),
        stats("after ReLU", np.maximum(BELL, 0), reads=5),
        stats("constant", np.full_like(BELL, 0.3), reads=5),
        stats("1 ± 0.001", 1 + BELL / 20, reads=5),
        stats("bfloat16", narrow, lambda: narrow.float().numpy(), times=30),
        stats("200 distinct values", np.round(BELL * 1000) * np.float32(0.37)),
    ]
    with mock.patch.dict(os.environ, LBSUMMARY_KERNEL="numpy"):
        rows.append(stats("without Numba", BELL, times=3))
    for name in ("mean", "min", "max", "stdev", "2norm"):
        rows.append(row(f"`reduce_{name}`", ours(summary, f"reduce_{name}", BELL), None, reads=2))
    rows.append(row("`BlobDebugInformation`", lambda: BlobDebugInformation("blob", BELL), None, reads=2.5))
    rows.append(stats("`reduce_stats` of 768, 300 a flush", BELL[:768], count=300, times=5))
    peer = theirs(writer, tensorboardX.SummaryWriter.add_scalar, lambda: 0.5, 5000)
    rows.append(row("`reduce_scalar`, 5,000 a flush", ours(summary, "reduce_scalar", 0.5, 5000), peer, 5, calls=5000))
    title = f"2^25 float32 unless stated. A read, NumPy's max, takes {duration(best_of(9, BELL.max)[0])}."
    print_table(title, ["Work", "Time a call", "Faster than the peer", "Reads", "Target"], rows)


def other_peers(summary: Summary, writer: Any, torch_writer: Any) -> None:
    contenders = {
        "lbsummary": ours(summary, "reduce_stats", BELL),
        "NumPy and tensorboardX": theirs(writer, peers.log_statistics, lambda: BELL),
        "NumPy and torch's writer": theirs(torch_writer, peers.log_statistics, lambda: BELL),
        "NumPy and fast-histogram": theirs(writer, peers.log_with_fast_histogram, lambda: BELL),
    }
    times = best_of(3, *contenders.values())
    rows = [[name, duration(time), f"{time / times[0]:.0f}x"] for name, time in zip(contenders, times, strict=True)]
    print_table("Statistics and a histogram of N(0, 0.02).", ["With", "Time", "Ratio"], rows)


def costs(summary: Summary, folder: Path) -> None:
    def peak_memory(values: np.ndarray) -> int:
        tracemalloc.start()
        ours(summary, "reduce_stats", values)()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def bytes_of(name: str, open_writer: Any, call: str) -> int:
        with open_writer(str(folder / name)) as writer:
            getattr(writer, call)("histogram", BELL, 0)
        return sum(path.stat().st_size for path in (folder / name).iterdir())

    class Empty:
        def reduce_stats(self, tag: str, value: Any, step: int) -> None:
            pass

    def with_own_cores() -> None:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=""):
            one_core()

    one_core = ours(summary, "reduce_stats", BELL)
    views = (BELL, BELL[::2], BELL.reshape(4096, -1)[:, 1:].T, BELL.view(np.int64), BELL.astype(">f8"))
    best_of(1, *(ours(summary, "reduce_stats", view) for view in views))
    memory = max(map(peak_memory, views))
    dummy, empty = (
        min(timeit.repeat("it.reduce_stats('a', 1, 0)", globals={"it": it}, number=10**5)) / 10**5
        for it in (DummySummary(), Empty())
    )
    sizes = bytes_of("a", Summary, "reduce_histogram"), bytes_of("b", tensorboardX.SummaryWriter, "add_histogram")
    alone, together = best_of(15, one_core, with_own_cores)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=""):
        cores = min(threads.own_cores(), 4)
    rows = [
        [
            "Extra memory in a call, worst of five layouts",
            f"{memory / 2**20:.1f} MiB",
            f"16 MiB: {verdict(memory <= 2**24)}",
        ],
        ["A call on the dummy", duration(dummy), f"an empty method: {duration(empty)}"],
        ["A file with one histogram", f"{sizes[0]:,} bytes", f"tensorboardX: {sizes[1]:,} bytes"],
        [f"`reduce_stats` on {cores} cores", duration(together), f"on one: {duration(alone)}"],
    ]
    print_table("Other costs.", ["Cost", "Measured", "Beside"], rows)


def main() -> None:
    print(machine())
    with (
        tempfile.TemporaryDirectory() as folder,
        Summary(f"{folder}/ours") as summary,
        tensorboardX.SummaryWriter(f"{folder}/tensorboardX") as writer,
        torch.utils.tensorboard.SummaryWriter(f"{folder}/torch") as torch_writer,
    ):
        speed(summary, writer)
        other_peers(summary, writer, torch_writer)
        costs(summary, Path(folder))


if __name__ == "__main__":
    main()
