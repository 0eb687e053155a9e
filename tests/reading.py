"""Reads logs back with TensorBoard's own code."""

import collections
import contextlib
import io
import json
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

from launching import free_port


class Log:
    def __init__(self, folder):
        self.events = EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()

    @property
    def tags(self):
        return {tag for kind in ("scalars", "histograms", "images", "tensors") for tag in self.events.Tags()[kind]}

    def series(self, tag):
        return [(point.step, point.value) for point in self.events.Scalars(tag)]

    def scalar(self, tag):
        (point,) = self.events.Scalars(tag)
        return point.value

    def histogram(self, tag):
        return self.events.Histograms(tag)[-1].histogram_value

    def picture(self, tag):
        return Image.open(io.BytesIO(self.events.Images(tag)[-1].encoded_image_string))

    def pixels(self, tag):
        return np.asarray(self.picture(tag))

    def text(self, tag):
        return self.events.Tensors(tag)[-1].tensor_proto.string_val[0].decode()


Series = collections.namedtuple("Series", "metadata points")
Point = collections.namedtuple("Point", "step wall_time value")


def read_runs(folder):
    """`{run: {tag: Series}}`, as TensorBoard's Python loader hands it to the plugins."""
    loader = EventMultiplexer(tensor_size_guidance=collections.defaultdict(int), size_guidance={"tensors": 0})
    loader.AddRunsFromDirectory(str(folder)).Reload()
    return {
        run: {
            tag: Series(
                loader.SummaryMetadata(run, tag),
                [Point(one.step, one.wall_time, make_ndarray(one.tensor_proto)) for one in loader.Tensors(run, tag)],
            )
            for tag in kinds["tensors"]
        }
        for run, kinds in loader.Runs().items()
    }


def assert_histogram(histogram, values):
    """The guarantees on edges and counts."""
    values = np.asarray(values, np.float64).ravel()
    values = np.sort(values[np.isfinite(values)])
    edges, counts = np.array([histogram.min, *histogram.bucket_limit]), np.array(histogram.bucket)
    assert (histogram.min, histogram.max, histogram.num) == (values[0], values[-1], len(values))
    assert np.isfinite(edges).all() and edges[-1] == values[-1]
    assert len(counts) <= 400 and counts[0] > 0 and counts[-1] > 0
    assert values[0] == values[-1] or (edges[1:] > edges[:-1]).all()
    assert counts.tolist() == np.diff([*values.searchsorted(edges[:-1]), len(values)]).tolist()


def assert_stats(log, tag, values, rtol=1e-6):
    """The last point of `reduce_stats`, against NumPy."""
    values = np.asarray(values, np.float64).ravel()
    expected = {
        "mean": values.mean(),
        "stdev": values.std(ddof=1) if values.size > 1 else 0,
        "min": values.min(),
        "max": values.max(),
        "2norm": np.linalg.norm(values),
        "nan_count": 0,
        "inf_count": 0,
        "zero_fraction": (values == 0).mean(),
    }
    for name, value in expected.items():
        slack = rtol * np.sqrt(np.mean(values**2)) if name in ("mean", "min", "max") else 0
        np.testing.assert_allclose(log.series(f"{tag}/{name}")[-1][1], value, rtol, slack, err_msg=f"{tag}/{name}")
    assert log.histogram(f"{tag}/histogram").num == values.size, tag


@contextlib.contextmanager
def tensorboard(folder, load_fast):
    """A running TensorBoard, as a function that gets one of its routes once `ready` holds for the answer."""
    port = free_port()
    options = ["--logdir", str(folder), "--host", "127.0.0.1", "--port", str(port), f"--load_fast={load_fast}"]
    options += ["--reload_interval", "1"]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, ready=bool, **query):
        url, answer = f"http://127.0.0.1:{port}/data/plugin/{route}?{urllib.parse.urlencode(query)}", None
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError), direct.open(url, timeout=10) as response:
                answer = json.load(response)
                if ready(answer):
                    return answer
            time.sleep(0.1)
        raise AssertionError(f"{url} gave {answer}")

    try:
        yield get
    finally:
        server.terminate()
        server.wait(30)


def without_ending(data):
    """An event file as it was before its last record, which says that the run has ended."""
    start = 0
    while (end := start + 16 + int.from_bytes(data[start : start + 8], "little")) < len(data):
        start = end
    assert b'"ended"' in data[start:]
    return data[:start]
