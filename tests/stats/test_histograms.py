"""The guarantees on written histograms."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.plugins.distribution.compressor import compress_histogram_proto
from tensorboardX.proto.summary_pb2 import HistogramProto

from lbsummary import SummaryWarning
from lbsummary._backends import measure
from lbsummary._stats import Need
from lbsummary._stats.buckets import join_bins
from reading import assert_histogram

DISTRIBUTIONS = {
    "bell": lambda rng, n: rng.normal(0, 0.02, n),
    "layer norm": lambda rng, n: rng.normal(1, 0.001, n),
    "layer norm and outliers": lambda rng, n: np.append(rng.normal(1, 0.001, n), [0, -5, 1e30]),
    "vanishing": lambda rng, n: rng.normal(0, 1e-20, n),
    "outlier": lambda rng, n: np.append(rng.normal(size=n), 1e30),
    "negative": lambda rng, n: -5 - rng.exponential(size=n),
    "uniform": lambda rng, n: rng.uniform(size=n),
    "relu": lambda rng, n: np.maximum(rng.normal(size=n), 0),
    "saturated": lambda rng, n: np.clip(rng.normal(size=n), -0.9, 0.7),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "integers": lambda rng, n: rng.poisson(4, n),
    "subnormal": lambda rng, n: rng.normal(0, 1e-41, n),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("size", "dtype"), [(5000, "f4"), (10**6, "f4"), (10**5, "f8")])
def test_percentiles_are_within_1_percent_of_their_span(summary, written, name, size, dtype):
    values = DISTRIBUTIONS[name](np.random.default_rng(1), size).astype(dtype)
    summary.reduce_histogram("h", values, 0)
    histogram, wide = written().histogram("h"), values.astype(np.float64)
    assert_histogram(histogram, values)
    assert histogram.sum == pytest.approx(wide.sum(), abs=1e-9 * np.abs(wide).sum())
    assert histogram.sum_squares == pytest.approx(wide @ wide, rel=1e-9, abs=0)
    points, shown = np.array(compress_histogram_proto(HistogramProto(**vars(histogram)))[1:-1]).T
    exact = np.percentile(wide, points / 100)
    assert np.abs(shown - exact).max() <= 0.01 * (exact[-1] - exact[0])


BELL = np.random.default_rng(1).standard_normal(10**6, np.float32)
DECADES = {
    "exp(3 N)": np.exp(3 * BELL),
    "exp(6 N)": np.exp(6 * BELL[: 10**5].astype("f8")),
    "squared gradients": (BELL * 1e-4) ** 2,
    "second moments": (BELL * 1e-4) ** 2 * np.exp(2 * BELL[::-1]),
    "both signs": np.exp(3 * BELL) * np.where(BELL[::-1] < -0.25, -1, 1),
    "a few zeros": np.exp(3 * BELL) * (BELL[::-1] < 2),
}


@pytest.mark.parametrize("name", DECADES)
@pytest.mark.parametrize("sign", [1, -1])
def test_percentiles_over_decades_are_within_1_percent_of_their_value(summary, written, kernel, name, sign):
    values = sign * DECADES[name]
    summary.reduce_histogram("h", values, 0)
    histogram = written().histogram("h")
    assert_histogram(histogram, values)
    points, shown = np.array(compress_histogram_proto(HistogramProto(**vars(histogram)))[1:-1]).T
    exact = np.percentile(values, points / 100)
    assert shown == pytest.approx(exact, rel=0.01, abs=0)
    assert np.abs(shown - exact).max() <= 0.01 * (exact[-1] - exact[0])


def test_a_bell_takes_under_220_buckets():
    assert len(joined(BELL).bucket) < 220


def joined(values):
    moments, histogram = measure(values, Need.HISTOGRAM)
    limits, counts = np.array(join_bins(histogram, moments.least, moments.greatest)).tolist()
    return SimpleNamespace(
        min=moments.least, max=moments.greatest, num=moments.finite, bucket_limit=limits, bucket=counts
    )


@given(st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.integers(1, 99)), min_size=1))
def test_counts_are_exact_for_any_values(repeats):
    values = np.repeat(*zip(*repeats, strict=True))
    assert_histogram(joined(values), values)


@pytest.mark.parametrize(
    "values",
    [
        [1, 1e30],
        [0.5],
        [True, False, True],
        np.arange(5),
        [-0.0, 0.0],
        [-0.0, 5e-324, -5e-324],
        [1.0, np.nextafter(1, 2)],
        [-np.finfo("f8").max, np.finfo("f8").max],
        [np.finfo("f8").max] * 99 + [0],
        10.0 ** np.linspace(-300, 300, 9000) * np.resize([1, -1], 9000),
        np.append(np.zeros(10**5), 10.0 ** np.linspace(-30, 30, 3000)),
    ],
)
def test_edge_cases(values):
    assert_histogram(joined(values), values)


@pytest.mark.parametrize(
    "values",
    [
        [0] * 99 + [1],
        [1] * 99 + [0],
        [-1] + [0] * 99,
        [0, 1, 2, 3, 4],
        np.arange(241),
        [0.1, 0.7] * 9,
        np.clip(BELL, 0, 1),
        np.clip(BELL, -1, 0),
    ],
)
def test_no_bucket_vanishes_when_tensorboard_casts_to_float32(values):
    histogram = joined(values)
    assert (np.diff(np.float32([histogram.min, *histogram.bucket_limit])) > 0).all()


def test_nonfinite_values_are_left_out(summary, written):
    summary.reduce_histogram("none", [np.nan, np.nan], 0)
    summary.reduce_histogram("some", [1, 2, np.inf], 0)
    summary.reduce_histogram("empty", [], 0)
    with pytest.warns(SummaryWarning) as caught:
        log = written()
    assert [line[:28] for warning in caught for line in str(warning.message).splitlines()] == [
        "'none' holds 2 NaN and 0 Inf",
        "'some' holds 0 NaN and 1 Inf",
    ]
    assert log.tags == {"some", "!verdict", "_overview/anomalies"}
    assert_histogram(log.histogram("some"), [1, 2])
