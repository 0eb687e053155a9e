"""The public calls, flush() included, beside their peers. One core, warm."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import functools
import itertools
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorboardX
import torch
import torch.utils.tensorboard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import peers
from lbsummary import DummySummary, Summary
from lbsummary._kernels import host
from lbsummary.debug import BlobDebugInformation
from timing import best_of, compile_at_once, duration, machine, print_table

BELL = np.random.default_rng(0).standard_normal(2**25, np.float32) * np.float32(0.02)
HEADER = ["Work", "Time a call", "Faster than the peer", "Reads", "A read"]
steps = itertools.count()
Work = Callable[[], object]


def ours(summary: Summary, call: str, tensors: Sequence[Any]) -> Work:
    record, tags = getattr(summary, call), [f"{call}/{index}" for index in range(len(tensors))]

    def work() -> None:
        step = next(steps)
        for tag, values in zip(tags, tensors, strict=True):
            record(tag, values, step)
        summary.flush()

    return work


def theirs(writer: Any, log: Callable[..., None], tensors: Sequence[Any]) -> Work:
    tags = [f"tensor/{index}" for index in range(len(tensors))]

    def work() -> None:
        step = next(steps)
        for tag, values in zip(tags, tensors, strict=True):
            log(writer, tag, values.float().numpy() if isinstance(values, torch.Tensor) else values, step)
        peers.drain(writer)

    return work


def row(name: str, work: Work, peer: Work | None, arrays: Sequence[Any] = (), calls: int = 1) -> list[str]:
    """A read is NumPy's max of each of the `arrays`."""
    own, read = best_of(9, work, lambda: [array.max() for array in arrays])
    speedup = best_of(2, peer)[0] / own if peer else 0
    return [
        name,
        duration(own / calls),
        f"{speedup:.0f}x" if speedup >= 10 else f"{speedup:.1f}x" if peer else "",
        f"{own / read:.1f}" if arrays else "",
        duration(read / calls) if arrays else "",
    ]


def stats_row(summary: Summary, writer: Any, name: str, tensors: Sequence[Any], read: Sequence[Any]) -> list[str]:
    peer = theirs(writer, peers.log_statistics, tensors)
    return row(name, ours(summary, "reduce_stats", tensors), peer, read, len(tensors))


def large(summary: Summary, writer: Any) -> None:
    def stats(name: str, values: Any) -> list[str]:
        return stats_row(summary, writer, name, [values], [values if isinstance(values, np.ndarray) else BELL])

    rng = np.random.default_rng(1)
    rows = [
        stats("`reduce_stats`, N(0, 0.02)", BELL),
        stats("after ReLU", np.maximum(BELL, 0)),
        stats("constant", np.full_like(BELL, 0.3)),
        stats("1 ± 0.001", 1 + BELL / 20),
        stats("bfloat16, against a read of float32", torch.from_numpy(BELL).bfloat16()),
        stats("2^24 with 200 distinct values", rng.choice(BELL[:200], 2**24)),
    ]
    with mock.patch.dict(os.environ, LBSUMMARY_KERNEL="numpy"):
        rows.append(stats("without Numba", BELL))
    for name in ("mean", "min", "max", "stdev", "2norm"):
        rows.append(row(f"`reduce_{name}`", ours(summary, f"reduce_{name}", [BELL]), None, [BELL]))
    rows.append(row("`BlobDebugInformation`", lambda: BlobDebugInformation("blob", BELL), None, [BELL]))
    print_table("One tensor a flush, of 2^25 float32 unless stated.", HEADER, rows)


def many(summary: Summary, writer: Any) -> None:
    def stats(name: str, size: int, count: int, is_read: bool = True) -> list[str]:
        shards = list(BELL[: size * count].reshape(count, size))
        return stats_row(summary, writer, f"`reduce_stats` of {name}, {count:,} a flush", shards, shards * is_read)

    rows = [stats("768", 768, 300, is_read=False)]
    rows += [stats(f"2^{power}", 2**power, 2 ** (24 - power)) for power in (14, 16, 20)]
    numbers = [0.5] * 5000
    peer = theirs(writer, tensorboardX.SummaryWriter.add_scalar, numbers)
    rows.append(row("`reduce_scalar`, 5,000 a flush", ours(summary, "reduce_scalar", numbers), peer, calls=5000))
    print_table("Many tensors a flush, of N(0, 0.02) in float32.", HEADER, rows)


def other_peers(summary: Summary, writer: Any, torch_writer: Any) -> None:
    contenders = {
        "lbsummary": ours(summary, "reduce_stats", [BELL]),
        "NumPy and tensorboardX": theirs(writer, peers.log_statistics, [BELL]),
        "NumPy and torch's writer": theirs(torch_writer, peers.log_statistics, [BELL]),
        "NumPy and fast-histogram": theirs(writer, peers.log_with_fast_histogram, [BELL]),
    }
    times = best_of(2, *contenders.values())
    rows = [[name, duration(time), f"{time / times[0]:.0f}x"] for name, time in zip(contenders, times, strict=True)]
    print_table("Statistics and a histogram of N(0, 0.02).", ["With", "Time", "Ratio"], rows)


def costs(summary: Summary, folder: Path) -> None:
    def peak_memory(values: np.ndarray) -> int:
        tracemalloc.start()
        ours(summary, "reduce_stats", [values])()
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

    one_core = ours(summary, "reduce_stats", [BELL])
    views = (BELL, BELL[::2], BELL.reshape(4096, -1)[:, 1:].T, BELL.view(np.int64), BELL.astype(">f8"))
    best_of(1, *(ours(summary, "reduce_stats", [view]) for view in views))
    memory = max(map(peak_memory, views))
    timers = [timeit.Timer("it.reduce_stats('a', 1, 0)", globals={"it": it}) for it in (DummySummary(), Empty())]
    dummy, empty = (time / 10**4 for time in best_of(99, *(functools.partial(one.timeit, 10**4) for one in timers)))
    sizes = bytes_of("a", Summary, "reduce_histogram"), bytes_of("b", tensorboardX.SummaryWriter, "add_histogram")
    alone, together = best_of(15, one_core, with_own_cores)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=""):
        cores = min(host.own_cores(), 4)
    rows = [
        ["Extra memory in a call, worst of five layouts", f"{memory / 2**20:.1f} MiB", ""],
        ["A call on the dummy", duration(dummy), f"an empty method: {duration(empty)}"],
        ["A file with one histogram", f"{sizes[0]:,} bytes", f"tensorboardX: {sizes[1]:,} bytes"],
        [f"`reduce_stats` on {cores} cores", duration(together), f"on one: {duration(alone)}"],
    ]
    print_table("Other costs.", ["Cost", "Measured", "Beside"], rows)


def percentiles(folder: Path) -> None:
    def errors(name: str, values: np.ndarray, open_writer: Any, call: str) -> list[str]:
        run = str(folder / f"{name} {call}")
        with open_writer(run) as writer:
            getattr(writer, call)("h", values, 0)
        points, shown = np.array(
            EventAccumulator(run).Reload().CompressedHistograms("h")[0].compressed_histogram_values
        ).T
        exact = np.percentile(values.astype(np.float64), points[1:-1] / 100)
        error, size = np.abs(shown[1:-1] - exact), sum(path.stat().st_size for path in Path(run).iterdir())
        of_value = f"{(error / np.abs(exact)).max():.2%}" if name in decades else ""
        return [f"{error.max() / (exact[-1] - exact[0]):.2%}", of_value, f"{size:,}"]

    rng = np.random.default_rng(0)
    normal, other = rng.standard_normal((2, 10**6))
    decades = {"exp(3 N)": np.exp(3 * normal), "-exp(3 N)": -np.exp(3 * normal), "(0.001 N)^2": (normal / 1000) ** 2}
    data = {"N": normal, "1 + 0.001 N": 1 + normal / 1000, **decades}
    data["sigmoid(30 N)"] = 1 / (1 + np.exp(-30 * normal))
    data["1 + 0.001 Cauchy"] = 1 + normal / other / 1000
    data["1 + 0.001 N, 1% replaced by 0.02 N"] = np.where(rng.random(10**6) < 0.01, other / 50, 1 + normal / 1000)
    writers = [(Summary, "reduce_histogram"), (tensorboardX.SummaryWriter, "add_histogram")]
    rows = [
        [name, *(cell for writer in writers for cell in errors(name, values.astype(np.float32), *writer))]
        for name, values in data.items()
    ]
    header = ["Data", "Of the span", "Of its value", "Bytes", "tensorboardX: of the span", "Of its value", "Bytes"]
    print_table("The worst error of the seven percentiles that TensorBoard draws, for a million float32.", header, rows)


def main() -> None:
    print(machine())
    with (
        tempfile.TemporaryDirectory() as folder,
        Summary(f"{folder}/ours") as summary,
        tensorboardX.SummaryWriter(f"{folder}/tensorboardX") as writer,
        torch.utils.tensorboard.SummaryWriter(f"{folder}/torch") as torch_writer,
    ):
        for call, dtype in itertools.product(("reduce_stats", "reduce_mean", "reduce_max"), "fd"):
            ours(summary, call, [BELL[: 2**15].astype(dtype)] * 16)()
        large(summary, writer)
        many(summary, writer)
        other_peers(summary, writer, torch_writer)
        costs(summary, Path(folder))
        percentiles(Path(folder))


if __name__ == "__main__":
    compile_at_once()
    main()
