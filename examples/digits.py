"""Data-parallel training of a small network in NumPy and mpi4py.

    mpirun -n 2 python -m mpi4py examples/digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository).
"""

import argparse
import time

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

from lbsummary import Summary

Parameters = dict[str, np.ndarray]
BATCH, HIDDEN, LEARNING_RATE = 100, 512, 0.3


def forward(parameters: Parameters, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(images @ parameters["fc1/weight"] + parameters["fc1/bias"], 0)
    logits = hidden @ parameters["fc2/weight"] + parameters["fc2/bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def backward(parameters: Parameters, images: np.ndarray, hidden: np.ndarray, errors: np.ndarray) -> Parameters:
    hidden_errors = (errors @ parameters["fc2/weight"].T) * (hidden > 0)
    return {
        "fc1/weight": images.T @ hidden_errors,
        "fc1/bias": hidden_errors.sum(axis=0),
        "fc2/weight": hidden.T @ errors,
        "fc2/bias": errors.sum(axis=0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on handwritten digits, and log to TensorBoard.")
    parser.add_argument("--logdir", default="runs/digits")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    comm = MPI.COMM_WORLD
    mine = slice(comm.rank, None, comm.size)
    rng = np.random.default_rng(0)  # The same on every rank: the same weights, and the same batches to split.
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train, test = np.split(rng.permutation(len(labels)), [1400])
    parameters = {
        "fc1/weight": rng.normal(0, (2 / 64) ** 0.5, (64, HIDDEN)).astype(np.float32),
        "fc1/bias": np.zeros(HIDDEN, np.float32),
        "fc2/weight": rng.normal(0, (1 / HIDDEN) ** 0.5, (HIDDEN, 10)).astype(np.float32),
        "fc2/bias": np.zeros(10, np.float32),
    }

    with Summary(options.logdir, overview=True) as summary:
        summary.report_text("settings", f"{comm.size} ranks, batch {BATCH}, learning rate {LEARNING_RATE}", 0)
        for step in range(options.steps + 1):
            start = time.perf_counter()
            batch = rng.choice(train, BATCH, replace=False)[mine]
            with summary.timer("compute_seconds", step):  # Without the all-reduce, in which ranks wait for each other.
                hidden, chances = forward(parameters, images[batch])
                errors = (chances - np.eye(10, dtype=np.float32)[labels[batch]]) / BATCH
                gradients = backward(parameters, images[batch], hidden, errors)
            for name, gradient in gradients.items():
                comm.Allreduce(MPI.IN_PLACE, gradient)
                parameters[name] -= LEARNING_RATE * gradient
            summary.reduce_scalar_all("step_seconds", time.perf_counter() - start, step)
            summary.reduce_mean("train/loss", -np.log(chances[np.arange(len(batch)), labels[batch]]), step)

            if step % 10 == 0:
                summary.reduce_stats("activations/fc1", hidden, step)  # Each rank has its share of the batch.
                for name in parameters:  # Each rank has all of these.
                    summary.reduce_stats(f"weights/{name}", parameters[name], step, replicated=True)
                    summary.reduce_stats(f"gradients/{name}", gradients[name], step, replicated=True)
                right = forward(parameters, images[test[mine]])[1].argmax(axis=1) == labels[test[mine]]
                summary.reduce_mean("test/accuracy", right, step)
                wrong = images[test[mine]][~right].reshape(-1, 8, 8)
                summary.reduce_image("test/misclassified", wrong, step, layout="NHW")
                if step % 50 == 0:
                    accuracy = comm.allreduce(int(right.sum())) / len(test)
                    if comm.rank == 0:
                        print(f"step {step:4d}/{options.steps}  test accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
