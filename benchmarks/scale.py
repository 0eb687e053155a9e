"""One flush of 300 tensors' statistics: simulated for up to 16,384 ranks, and real for up to 16.

The simulation runs the real decoding, merging and encoding along the longest path of the real tree. Siblings would
run at the same time, so one's message stands for them all. It leaves out the network, and each rank's measuring.

It also counts the bytes that the busiest process of a torchrun job carries in a step, over the store and over links.

Given the folder of another checkout, it holds the largest simulation against that checkout's own, and does no more.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lbsummary import Summary
from lbsummary._backends import measure
from lbsummary._base.notices import Notices
from lbsummary._exchange.messages import Flushes, Report, Verdict, encode, pack
from lbsummary._exchange.tree import place_in_tree
from lbsummary._kernels import note_histogram
from lbsummary._records import Batch, Key, merge_batches, wire
from lbsummary._records.tensors import Shards
from lbsummary._records.vitals import VITALS, Leaders, Norms, Slot, Vitals
from lbsummary._stats import Need
from timing import best_of, compile_at_once, duration, print_table, seconds

TENSORS, SHARD = 300, 2**15
SIGNS = (
    40  # The most local signs that `watch` takes: two at each of 16 boundaries, 6 gradients, the loss and the batch.
)


def shards(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((TENSORS, SHARD), np.float32) * np.float32(0.02)


def simulate(ranks: Sequence[int], batches: list[Batch]) -> tuple[Batch, int, float, int]:
    """The subtree's merged records, the bytes into its root, the time of its longest path, and its depth."""
    children = list(place_in_tree(ranks, ranks[0]).children.values())
    if not children:
        return batches[0], 0, 0.0, 0
    below, _, time_below, depth = simulate(max(children, key=len), batches)
    # Siblings get other data mixed in, as equal histograms would be too easy to merge.
    messages = [
        wire.encode(merge_batches([below, other]) if depth else other) for other in batches[1 : len(children) + 1]
    ]

    def merge() -> Batch:
        return merge_batches([batches[0], *map(wire.decode, messages)])

    return merge(), sum(map(len, messages)), time_below + sum(best_of(3, lambda: wire.encode(below), merge)), depth + 1


def tensors(rank: int, name: str = "tensor") -> Batch:
    return {
        Key("stats", f"{name}/{i}", 0): Shards(0.0, measure(shard, Need.HISTOGRAM), ())
        for i, shard in enumerate(shards(rank))
    }


def vital_signs(rank: int) -> Batch:
    """What `watch` sends at every step of a sharded model. The names have gone with the first step."""
    rng = np.random.default_rng(rank)
    norms = Norms.of_rank(rng.random(TENSORS), rank, np.arange(0))
    signs = Leaders.of_rank(rng.random(SIGNS).tolist(), rank)
    return {Key(VITALS, VITALS, 0): Vitals(0.0, (1.0, 1), {Slot(None, 1, 0): norms}, True, {2: signs}, {}, False, {})}


def busiest(size: int, batches: list[Batch]) -> tuple[int, int]:
    """The bytes of one round, in and out: of a server that relays every message, and of the busiest rank."""
    verdict = len(pack(Verdict(2, 1, {}, {})))

    @functools.cache
    def subtree(ranks: int, seed: int) -> tuple[Batch, int, int, int]:
        """Its merged records, the bytes between its root and the parent, those of all its pairs, and of its busiest."""
        children = place_in_tree(range(ranks), 0).children.values()
        below = [subtree(len(child), index) for index, child in enumerate(children, 1)]
        merged = merge_batches([batches[seed], *(child[0] for child in below)])
        report = Report(2, False, encode({2: merged}), tuple(Flushes(3, 3, 3, {"": ((0, ranks - 1),)})), ())
        upwards = 0 if ranks == size else len(pack(report)) + verdict
        own = upwards + sum(child[1] for child in below)
        return merged, upwards, upwards + sum(child[2] for child in below), max([own, *(child[3] for child in below)])

    _, _, everything, most = subtree(size, 0)
    return 2 * everything, most


def traffic() -> None:
    plain = [vital_signs(rank) for rank in range(9)]
    recorded = [
        signs | tensors(rank, "weights") | tensors(rank, "gradients") | tensors(rank, "activations")
        for rank, signs in enumerate(plain)
    ]
    rows = [
        [f"{size:,}", *(f"{count / 1e6:,.2f} MB" for batches in (plain, recorded) for count in busiest(size, batches))]
        for size in (16, 64, 256, 1024, 10_000)
    ]
    header = ["Ranks", "Vital signs, store", "Vital signs, links", "With 900 tensors, store", "With 900 tensors, links"]
    print_table("SIMULATED bytes into and out of the busiest process, in one step under torchrun.", header, rows)


def simulated() -> None:
    from lbsummary._events import Writer

    batches = [tensors(rank) for rank in range(9)]
    for _ in range(TENSORS):  # As the recording calls do, after which a flush's loops are compiled.
        note_histogram()
    rows = []
    for size in (16, 64, 256, 1024, 4096, 16384):
        merged, received, path, depth = simulate(range(size), batches)
        with tempfile.TemporaryDirectory() as folder:
            writer = Writer(folder, None, Notices())
            writing = seconds(lambda writer=writer, merged=merged: (writer.add(merged), writer.commit()))
            writer.close()
        rows.append([f"{size:,}", depth, f"{received / 1e6:.1f} MB", duration(path + writing)])
    print_table("SIMULATED flush of 300 tensors.", ["Ranks", "Levels", "Bytes into rank 0", "Critical path"], rows)


def against(other: Path) -> None:
    """Each checkout runs its own copy of this file, as the simulation uses private names."""

    def largest(checkout: Path) -> tuple[str, float]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "benchmarks")])}
        command = [sys.executable, "-c", "import scale; scale.simulated()"]
        table = subprocess.check_output(command, cwd=checkout, env=environment, text=True, timeout=600)
        *_, received, path = table.strip("| \n").split(" | ")
        number, unit = path.split()
        return received, float(number) * {"s": 1, "ms": 1e-3}[unit]

    results = {"This one": largest(Path(__file__).resolve().parents[1]), other.name: largest(other)}
    base = results[other.name][1]
    rows = [[name, received, duration(path), f"{path / base:.2f}"] for name, (received, path) in results.items()]
    header = ["Checkout", "Bytes into rank 0", "Critical path", "Ratio"]
    print_table("SIMULATED flush of 300 tensors on 16,384 ranks.", header, rows)


def one_real_rank() -> None:
    from mpi4py import MPI

    comm, times = MPI.COMM_WORLD, []
    values = shards(comm.rank)
    with tempfile.TemporaryDirectory() as folder, Summary(folder) as summary:
        for step in range(5):
            for index, shard in enumerate(values):
                summary.reduce_stats(f"tensor/{index}", shard, step)
            comm.Barrier()
            times.append(seconds(summary.flush))
    if comm.rank == 0:
        print(statistics.median(times))


def real() -> None:
    mpirun = Path(sys.executable).with_name("mpirun")
    rows = []
    for size in (2, 4, 8, 16):
        command = [str(mpirun), "-n", str(size), sys.executable, __file__, "rank"]
        rows.append([size, duration(float(subprocess.check_output(command, timeout=600)))])
    print_table("Real flush of 300 tensors. All ranks share this machine's cores.", ["Ranks", "Rank 0's flush()"], rows)


if __name__ == "__main__":
    compile_at_once()
    if sys.argv[1:] == ["rank"]:
        one_real_rank()
    elif sys.argv[1:]:
        against(Path(sys.argv[1]).resolve())
    else:
        simulated()
        traffic()
        real()
