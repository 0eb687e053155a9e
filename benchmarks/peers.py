"""What people do without lbsummary."""

import time
from typing import Any

import fast_histogram
import numpy as np


def log_statistics(writer: Any, tag: str, values: np.ndarray, step: int) -> None:
    """NumPy's five statistics and the writer's own histogram. For tensorboardX's writer, and for torch's."""
    _log_scalars(writer, tag, values, step)
    writer.add_histogram(f"{tag}/histogram", values, step)


def log_with_fast_histogram(writer: Any, tag: str, values: np.ndarray, step: int) -> None:
    mean, _, least, greatest, norm = _log_scalars(writer, tag, values, step)
    edges = np.linspace(least, greatest + 1e-6, 257)
    counts = fast_histogram.histogram1d(values, 256, (edges[0], edges[-1]))
    totals = (values.size, mean * values.size, norm**2)
    writer.add_histogram_raw(f"{tag}/histogram", least, greatest, *totals, edges[1:].tolist(), counts.tolist(), step)


def drain(writer: Any) -> None:
    """The peers' flush() leaves their queue to a thread, whose work belongs in the time."""
    queue = getattr(writer.file_writer.event_writer, "_event_queue", None)
    while queue is not None and not queue.empty():
        time.sleep(0.0002)
    writer.flush()


def _log_scalars(writer: Any, tag: str, values: np.ndarray, step: int) -> list[float]:
    statistics = {"mean": np.mean, "stdev": np.std, "min": np.min, "max": np.max, "2norm": np.linalg.norm}
    results = [float(statistic(values)) for statistic in statistics.values()]
    for name, result in zip(statistics, results, strict=True):
        writer.add_scalar(f"{tag}/{name}", result, step)
    return results
