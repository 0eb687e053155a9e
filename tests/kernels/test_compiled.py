"""The compiled loops against their NumPy forms."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_measure import KINDS

from launching import run
from lbsummary._backends import measure
from lbsummary._backends.torch import measure_each
from lbsummary._kernels import Array
from lbsummary._kernels.numba import NumbaKernel
from lbsummary._kernels.numpy import NumpyKernel
from lbsummary._stats import Histogram, Measurement, Moments, Need
from lbsummary._stats.buckets import join_bins
from reading import Log

FINITE = st.floats(allow_nan=False, allow_infinity=False)
SHAPES = KINDS | {
    "decades": lambda rng, n: np.exp(rng.normal(0, 9, n)) * rng.choice([-1, 0, 1], n),
    "sparse": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.02),
    "levels": lambda rng, n: np.round(rng.normal(0, rng.choice([3, 400]), n)) * 0.37,
    "peak and outliers": lambda rng, n: rng.normal(1, np.where(rng.random(n) < 0.003, 99, 1e-4)),
    "far from zero": lambda rng, n: 1e9 + rng.normal(size=n),
    "bits": lambda rng, n: np.frombuffer(rng.bytes(8 * n)),
}


@pytest.fixture(scope="module")
def batches():
    return NumbaKernel().batches()


def measured(values, kernel=NumpyKernel):
    with np.errstate(all="ignore"):
        return kernel().measure_floats(values, Need.HISTOGRAM)


def drawn(name, size, dtype, seed=0):
    with np.errstate(all="ignore"):
        return SHAPES[name](np.random.default_rng(seed), size).astype(dtype)


def assert_same_buckets(batches, measurements):
    measurements = [one for one in measurements if one.histogram]
    for (moments, histogram), buckets in zip(measurements, batches.join(measurements), strict=True):
        assert np.array(buckets).tobytes() == np.array(join_bins(histogram, moments.least, moments.greatest)).tobytes()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", SHAPES)
def test_counting_and_joining(batches, name, dtype):
    vectors = [drawn(name, size, dtype) for size in (1, 700, 4000, 4001, 9999, 65000)]
    compiled = [measured(values, NumbaKernel) for values in vectors]
    assert [one.histogram.packed() for one in compiled] == [measured(values).histogram.packed() for values in vectors]
    assert_same_buckets(batches, compiled)


@settings(max_examples=300)
@given(st.lists(st.tuples(FINITE | st.integers(-3, 3), st.sampled_from([1, 2, 9, 300])), min_size=1))
def test_joining_any_values(batches, repeats):
    assert_same_buckets(batches, [measured(np.repeat(*zip(*repeats, strict=True)).astype("f8"))])


def test_merging(batches):
    rng = np.random.default_rng(0)
    parts = [measured(drawn(name, size, "f8", size)).histogram for name in SHAPES for size in (5, 1900, 2000, 9000)]
    parts += [Histogram(part.shift, part.bins, part.counts << 33) for part in parts[:8]]
    groups = [[parts[at] for at in rng.integers(len(parts), size=size)] for size in [1, 2, 3, 9] * 30]
    groups.append([measured(drawn("bell", 2000, "f4", seed)).histogram for seed in range(33)])
    assert [one.packed() for one in batches.merge(groups)] == [Histogram.merge(group).packed() for group in groups]


@given(st.dictionaries(st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300), st.integers(1, 2**63 - 1)))
def test_packing_loses_nothing(counts):
    pairs = sorted(counts.items())
    bins, numbers = np.array(pairs, np.int64).reshape(-1, 2).T
    _, *arrays = Histogram.of_packed(Histogram(7, bins, numbers).packed()).arrays()
    assert list(zip(*arrays, strict=True)) == pairs


@given(st.lists(st.lists(st.floats(-1e9, 1e9) | st.sampled_from([1.7e308, -1.7e308, np.nan]), max_size=3), max_size=9))
def test_pooled_moments_are_those_merged_in_pairs(groups):
    parts = [functools.reduce(Moments.merge, map(Moments.of_number, group), Moments()) for group in groups]
    pooled, merged = Moments.pooled(parts), functools.reduce(Moments.merge, parts, Moments())
    assert (pooled.finite, *pooled[4:]) == (merged.finite, *merged[4:])
    assert pooled.center == pytest.approx(merged.center, abs=1e-12 * merged.root_mean_square)
    assert pooled.spread == pytest.approx(merged.spread, rel=1e-9)


def test_a_narrow_window_leaves_nothing_behind_for_a_wider_one():
    for levels in ([0, 1, -2, 4, np.inf, -np.inf, np.nan], [1, 1 + 2**-7, -(2.0**120), 2.0**-125]):
        values = np.resize(levels, 50000).astype("f4")
        assert measured(values, NumbaKernel).histogram.packed() == measured(values).histogram.packed()


OTHER_VECTORS = """
import sys, numpy
sys.modules["torch"] = None
from lbsummary._kernels import Array
from lbsummary._kernels.numba import NumbaKernel, sweep
from lbsummary._kernels.numpy import NumpyKernel

sweep._VECTOR_BITS = {256: 512, 512: 256}[sweep._VECTOR_BITS]
bell = numpy.random.default_rng(0).standard_normal(50001, "f4")
for values in (bell, numpy.maximum(bell, 0), numpy.minimum(bell, 0.3), numpy.round(bell * 9), bell**9):
    ours, plain = (kernel().measure_floats(values, 2) for kernel in (NumbaKernel, NumpyKernel))
    assert ours.histogram.packed() == plain.histogram.packed() and ours.moments[4:] == plain.moments[4:]
    assert numpy.isclose(ours.moments.spread, plain.moments.spread, 1e-12, 0)
print("same")
"""


def test_the_vector_width_of_other_processors(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert run(tmp_path, "-c", OTHER_VECTORS).out.split() == ["same"]


@pytest.mark.parametrize("size", [0, 9, 50000])
def test_signalling_nans_trip_no_setting_of_numpys(size):
    values = np.resize(np.uint32([0x7F800001, 0x3F800000, 0xFF800001]), size).view("f4")
    with np.errstate(all="raise"):
        assert NumbaKernel().measure(Array(values, "float32"), Need.HISTOGRAM).moments.nans == size - (size + 1) // 3


def test_threads_share_no_tables():
    vectors = [drawn(name, 50000, "f4") for name in ("bell", "relu", "levels", "narrow")]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda values: measured(values, NumbaKernel).histogram.packed(), vectors * 50))
    assert found == [measured(values).histogram.packed() for values in vectors] * 50


@pytest.mark.guarded
def test_a_histogram_that_was_not_counted_is_not_written(summary, written):
    recorder = summary._recorder
    recorder.measured(recorder.key("histogram", "h", 0), Measurement(Moments.of_number(1.0)))
    with pytest.warns(UserWarning, match="its bins were not counted"):
        assert not written().tags


DEVICE_IMAGES = """
import sys, torch, lbsummary
from lbsummary._kernels import choice

choice._best_for = lambda _: "torch"
torch.Tensor.is_cpu = property(lambda _: sys._getframe(1).f_code.co_name != "kernel_for_tensor")
with lbsummary.Summary("log") as summary:
    image = torch.rand(3, 200, 200)
    assert choice.kernel_for_tensor(image) is not None
    summary.reduce_image("gallery", image, 0)
    summary.report_image("picture", "png", image.half(), image.shape, 0)
    summary.reduce_field("field", image[0], 0, offset=(0, 0), shape=(200, 200))
print("numba" in sys.modules)
"""


def test_a_flush_of_device_images_compiles_nothing(tmp_path):
    assert run(tmp_path, "-c", DEVICE_IMAGES).out.split() == ["False"]
    assert len(Log(tmp_path / "log").tags) == 3


@pytest.mark.parametrize("need", Need)
def test_many_tensors_in_one_call(kernel, need):
    base = torch.from_numpy(drawn("bell", 40000, "f4"))
    base[[5, 30000, 30001]] = torch.tensor([np.nan, -np.inf, 0])
    tensors = [
        base,
        base[:0],
        base[7],
        base[9:20].half(),
        base[::2],
        base[1:],
        base[:99].relu().to_sparse(),
        base[6:99],
    ]
    assert [one.moments for one in measure_each(tensors, need)] == [measure(tensor, need).moments for tensor in tensors]
