"""Properties of the measurement: on both host kernels and the device's, for all types and strides."""

import math
import sys
import tracemalloc
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from lbsummary._backends import measure
from lbsummary._kernels import Later, choice, host
from lbsummary._kernels import numpy as plain
from lbsummary._kernels import torch as device
from lbsummary._records import Key, wire
from lbsummary._records.tensors import Shards
from lbsummary._stats import MOST_BINS, Measurement, Need
from lbsummary._stats.keys import bins_of

KEY = Key("stats", "t", 0)
FLOATS = ["f2", "f4", "f8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
TYPES = [*FLOATS, "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
KINDS = {
    "bell": lambda rng, n: rng.normal(0, 0.02, n),
    "narrow": lambda rng, n: rng.normal(1, 1e-3, n),
    "negative": lambda rng, n: -1 - rng.exponential(9, n),
    "relu": lambda rng, n: np.maximum(rng.normal(0, 50, n), 0),
    "few": lambda rng, n: rng.choice([-0.0, 0.0, 0.37, -3, 99], n),
    "whole": lambda rng, n: rng.integers(-300, 300, n) + (np.arange(n) > 0.9 * n) * rng.choice([0, 0.001], n),
    "widened": lambda rng, n: rng.normal(0, 0.02, n).astype(ml_dtypes.bfloat16).astype("f8"),
    "saturated": lambda rng, n: np.maximum(rng.normal(-3, 1, n), -2),
    "drifting": lambda rng, n: np.sort(rng.normal(0, 1, n) * 10.0 ** rng.integers(-6, 4, n)),
    "late": lambda rng, n: rng.normal(0, 1, n) * (np.arange(n) > 0.8 * n),
    "subnormal32": lambda rng, n: rng.normal(0, 1e-39, n),
    "subnormal64": lambda rng, n: rng.normal(0, 1e-310, n),
    "huge32": lambda rng, n: rng.uniform(-1, 1, n) * 3.4e38,
    "huge64": lambda rng, n: rng.uniform(-1, 1, n) * 1.79e308,
    "masked": lambda rng, n: rng.choice([1, 2.5, np.nan, np.inf, -np.inf], n, p=[0.5, 0.497, 0.001, 0.001, 0.001]),
}


@st.composite
def tensors(draw, dtype):
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), np.dtype(dtype)
    size, kind = draw(st.sampled_from([0, 1, 2, 17, 3000, 16401, 70001])), draw(st.sampled_from([*KINDS, "bits"]))
    if kind == "bits" and dtype.kind != "b":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype)
    with np.errstate(all="ignore"):
        return KINDS.get(kind, KINDS["few"])(rng, size).astype(dtype)


def assert_exact(measured, values):
    """Against the definition, in extended precision."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64).ravel()
    finite, moments = wide[np.isfinite(wide)], measured.moments
    counts = (len(finite), np.isnan(wide).sum(), (wide == np.inf).sum(), (wide == -np.inf).sum(), (wide == 0).sum())
    assert (moments.finite, moments.nans, moments.positive_infs, moments.negative_infs, moments.zeros) == counts
    shift = (
        next(s for s in range(64) if len(np.unique(bins_of(finite) >> s)) <= MOST_BINS) if len(finite) < 4000 else None
    )
    bins, numbers = np.unique(bins_of(finite) >> measured.histogram.shift, return_counts=True)
    assert np.array_equal(measured.histogram.bins, bins) and np.array_equal(measured.histogram.counts, numbers)
    assert shift in (None, measured.histogram.shift) and len(bins) <= MOST_BINS
    assert not measured.histogram.shift or len(np.unique(bins_of(finite) >> measured.histogram.shift - 1)) > MOST_BINS
    if len(finite):
        assert (float(moments.least), float(moments.greatest)) == (finite.min(), finite.max())
        scale = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)
        scaled = (finite / scale).astype(np.longdouble)
        assert abs(moments.center / scale - scaled.mean()) <= 1e-9 * np.sqrt((scaled**2).mean())
        if values.dtype.kind not in "iu" or scale < 2**53:
            assert moments.spread / scale == pytest.approx(float(scaled.std()), rel=1e-8, abs=1e-14)


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
@given(data=st.data())
def test_any_split_and_merge_order_gives_the_same(kernel, dtype, data):
    values = data.draw(tensors(dtype))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(values)), max_size=4)))
    parts = data.draw(st.permutations([measure(part, Need.HISTOGRAM) for part in np.split(values, cuts)]))
    while len(parts) > 1:
        count = data.draw(st.integers(2, len(parts)))
        sent = wire.encode({KEY: Shards(0.0, Measurement.merge(parts[:count]), ())})
        parts = [*parts[count:], wire.decode(sent)[KEY].measurement]
    assert_exact(parts[0], values)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_long_enough_for_several_windows(monkeypatch, kernel, dtype, kind):
    monkeypatch.setattr(plain, "_RUN", 2**17)
    with np.errstate(all="ignore"):
        values = KINDS[kind](np.random.default_rng(0), 600_007).astype(dtype)
    assert_exact(measure(values, Need.HISTOGRAM), values)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "?", "i1", "i4", "i8"])
@given(data=st.data())
def test_the_device_kernel_agrees(monkeypatch, accelerator, dtype, data):
    monkeypatch.setattr(device, "_BLOCK", 20000)
    values = data.draw(tensors(dtype))
    assert_exact(measure(torch.from_numpy(values.copy()), Need.HISTOGRAM), values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64])
def test_the_device_kernel_reads_no_value_and_works_in_blocks(monkeypatch, dtype):
    """A fake tensor has no values: anything that would wait for a device raises."""
    monkeypatch.setattr(device, "_BLOCK", 2**12)
    with FakeTensorMode():
        tensor = torch.empty(2, 3000, 3, dtype=dtype).transpose(1, 2)
        assert [block.numel() for block in device.blocks(tensor, 2**12)] == [3000] * 6
        assert isinstance(device.TorchKernel().measure(tensor, Need.HISTOGRAM), Later)


def test_a_merge_may_mix_types():
    values = np.random.default_rng(0).normal(size=60000).astype(np.float16)
    parts = [part.astype(dtype) for part, dtype in zip(np.split(values, 3), ("f2", "f4", "f8"), strict=True)]
    assert_exact(Measurement.merge([measure(part, Need.HISTOGRAM) for part in parts]), values)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", ">f4", ">i2", ">f8", "longdouble"])
@pytest.mark.parametrize("length", [5, 700])
def test_strides_byte_order_and_masks(kernel, dtype, length):
    base = np.random.default_rng(0).normal(0, 99, (length, 50, 4)).astype(dtype)
    unaligned = np.frombuffer(b"." + base.tobytes(), dtype, offset=1)
    for view in (base.T, base[::-2, :, 1], base.transpose(1, 0, 2), np.broadcast_to(base[0], (99, 50, 4)), unaligned):
        assert_exact(measure(view, Need.HISTOGRAM), view)
    assert_exact(measure(np.ma.masked_greater(base, 20).T, Need.HISTOGRAM), base[base <= 20])
    assert_exact(measure(np.ma.masked_all(base.shape, dtype), Need.HISTOGRAM), base[:0])


@pytest.mark.parametrize("need", [Need.RANGE, Need.MOMENTS])
@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 8191, 50002])
def test_no_level_misses_a_nan(kernel, need, odd, place):
    values = np.full(50003, 2, np.float32)
    values[place] = odd
    measured = measure(values, need)
    assert measured.moments.nonfinite == 1 and not len(measured.histogram.bins)
    np.testing.assert_equal([measured.moments.minimum(), measured.moments.maximum()], [values.min(), values.max()])


@pytest.mark.parametrize("base", [np.float64(1e15), np.int64(2**62), np.int64(-(2**62)), np.uint64(2**64 - 9)])
@pytest.mark.parametrize("size", [7, 40000])
def test_a_large_mean_does_not_swallow_the_spread(kernel, base, size):
    steps = np.arange(size) % 7
    parts = np.array_split(base + steps.astype(base.dtype), 3)
    moments = Measurement.merge([measure(part, Need.MOMENTS) for part in parts]).moments
    assert moments.stdev() == pytest.approx(steps.std(ddof=1), rel=1e-9)
    assert Fraction(moments.least) == Fraction(base.item())


def test_counts_pass_32_bits():
    moments, histogram = measure(np.broadcast_to(np.uint8(3), 2**20), Need.HISTOGRAM)
    merged = Measurement(moments, histogram)
    for _ in range(14):
        merged = wire.decode(wire.encode({KEY: Shards(0.0, Measurement.merge([merged] * 2), ())}))[KEY].measurement
    assert (merged.moments.finite, merged.histogram.counts.tolist()) == (2**34, [2**34])


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i8", ">f4"])
def test_extra_memory_is_bounded(kernel, dtype):
    values = (np.random.default_rng(0).standard_normal(2**23, np.float32) * 1000).astype(dtype)
    for view in (values, values[::2], np.ma.masked_less(values, 0)):
        measure(view[:99999], Need.HISTOGRAM)
        tracemalloc.start()
        measure(view, Need.HISTOGRAM)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= 16 * 2**20


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_threads_give_the_same(monkeypatch, dtype):
    monkeypatch.setattr(host, "ELEMENTS_A_THREAD", host.SMALL)
    monkeypatch.setattr(host, "own_cores", lambda: 3)
    values = np.random.default_rng(0).normal(size=99999).astype(dtype)
    assert host.spread_over_cores(len, values) == [33333] * 3
    assert_exact(measure(values, Need.HISTOGRAM), values)


@pytest.mark.parametrize(
    ("variables", "cores"),
    [({}, 8), ({"OMP_NUM_THREADS": "2"}, 2), ({"PMI_SIZE": "4"}, 1), ({"PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, 2)],
)
def test_threads_use_only_the_ranks_own_cores(monkeypatch, variables, cores):
    monkeypatch.setattr(host.os, "environ", variables)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(host, "_cpu_quota", lambda: 8)
    assert host.own_cores() == cores


def test_one_class_and_one_row_add_a_kernel(monkeypatch):
    class MetaKernel(device.TorchKernel):
        device_type = "meta"

    monkeypatch.setitem(sys.modules, "lbsummary._kernels.meta", SimpleNamespace(MetaKernel=MetaKernel, __spec__=None))
    monkeypatch.setitem(choice._KERNELS, "meta", choice._Row("MetaKernel", takes_tensors=True, best_on="meta"))
    for name in ("_best_for", "_load"):
        monkeypatch.setattr(choice, name, getattr(choice, name).__wrapped__)
    assert isinstance(choice.kernel_for_tensor(torch.empty(3, device="meta")), MetaKernel)
    monkeypatch.setenv("LBSUMMARY_KERNEL", "meta")
    assert choice.forced_kernel() == "meta"
