"""The heat equation on a plate, split over a 2-D grid of ranks with halos, until it is steady.

    mpirun -n 4 python -m mpi4py examples/heat.py

A heater warms the plate, and its edges are held at 0.
"""

import argparse
import time

import numpy as np
from mpi4py import MPI

from lbsummary import Summary

RATE = 0.24  # Diffusivity times the time step over the squared spacing. Over 0.25, the scheme is unstable.


def exchange_halos(grid: MPI.Cartcomm, padded: np.ndarray) -> None:
    """Beyond the plate's edge there is no neighbour, and the halo stays 0."""
    for axis, lines in enumerate((padded, padded.T)):
        before, after = grid.Shift(axis, 1)
        for edge, receiver, halo, sender in ((1, before, -1, after), (-2, after, 0, before)):
            received = lines[halo].copy()
            grid.Sendrecv(lines[edge].copy(), receiver, recvbuf=received, source=sender)
            lines[halo] = received


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the heat equation, and log to TensorBoard.")
    parser.add_argument("--logdir", default="runs/heat")
    parser.add_argument("--shape", type=int, nargs=2, default=(60, 90))
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of the residual, relative to its first value")
    parser.add_argument("--every", type=int, default=200, help="steps between records")
    options = parser.parse_args()

    grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2))
    shape = options.shape
    rows, columns = (np.array_split(np.arange(n), k)[i] for n, k, i in zip(shape, grid.dims, grid.coords, strict=True))
    y, x = (rows[:, None] + 0.5) / shape[0], (columns + 0.5) / shape[1]
    heating = 0.1 * (np.hypot((y - 0.6) * shape[0], (x - 0.35) * shape[1]) < min(shape) / 6)
    padded = np.zeros((len(rows) + 2, len(columns) + 2))
    inner = padded[1:-1, 1:-1]

    with Summary(options.logdir, grid) as summary:
        step, first, busy = 0, None, 0.0
        while True:
            exchange_halos(grid, padded)
            start = time.perf_counter()  # After the exchange, in which the quick ranks wait for the slow one.
            around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
            change = RATE * (around - 4 * inner) + heating
            inner += change
            busy += time.perf_counter() - start

            if step % options.every == 0:
                summary.reduce_field("temperature", inner, step, offset=(rows[0], columns[0]), shape=shape)
                summary.reduce_sum("heat", inner, step)
                summary.reduce_2norm("residual", change, step)
                summary.reduce_ranks("busy_seconds", busy, step)
                read = summary.flush(read=["residual", "busy_seconds/max_rank"])  # The same on every rank.
                first = first or read["residual"]
                if read["residual"] <= options.tolerance * first:
                    break
            step += 1

    if grid.rank == 0:
        print(f"Steady after {step} steps, with a residual of {read['residual']:.3g}.")
        print(f"Rank {read['busy_seconds/max_rank']:.0f} was the slowest.")
        print(f"tensorboard --logdir {options.logdir}")


if __name__ == "__main__":
    main()
