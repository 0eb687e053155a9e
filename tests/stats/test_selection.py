"""`reduce_stats(stats=)`."""

import enum
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from lbsummary import SummaryWarning
from lbsummary._backends import measure
from lbsummary._backends.numpy import HostShard
from lbsummary._stats import USUAL, Need, Selection, selection_of
from lbsummary._stats.statistics import OFFERED, STATISTICS, Statistic, percentile

RNG = np.random.default_rng(0)
BELL = RNG.standard_normal(10**6, np.float32)
EXACT = {
    "mean": np.mean,
    "stdev": lambda values: values.std(ddof=1),
    "min": np.min,
    "max": np.max,
    "2norm": np.linalg.norm,
    "nan_count": lambda values: 0,
    "inf_count": lambda values: 0,
    "zero_fraction": lambda values: np.mean(values == 0),
    "rms": lambda values: np.sqrt(np.mean(values**2)),
    "absmax": lambda values: np.abs(values).max(),
    "p0": np.min,
    "p100": np.max,
}


@pytest.mark.parametrize("name", ["numpy", "numba", "torch"])
@pytest.mark.parametrize("size", [50, 70003])
def test_each_statistic_alone(monkeypatch, summary, written, name, size):
    monkeypatch.setenv("LBSUMMARY_KERNEL", name)
    values = np.minimum(BELL[:size] - 0.5, 0)
    for statistic in EXACT:
        summary.reduce_stats("t", torch.from_numpy(values), list(EXACT).index(statistic), stats=[statistic])
    log = written()
    assert {tag: log.scalar(tag) for tag in log.tags} == {
        f"t/{statistic}": approx(exact(values.astype(np.float64))) for statistic, exact in EXACT.items()
    }


@pytest.mark.parametrize(
    ("stats", "replicated", "need"),
    [
        (["min", "absmax", "nan_count"], False, Need.RANGE),
        ("max", True, Need.MOMENTS),
        ({"rms", "zero_fraction"}, False, Need.MOMENTS),
        (USUAL.without_histogram(), False, Need.MOMENTS),
        (iter(["p50"]), False, Need.HISTOGRAM),
    ],
)
def test_no_more_is_measured_than_needed(monkeypatch, summary, stats, replicated, need):
    needs, original = [], HostShard.measure
    monkeypatch.setattr(HostShard, "measure", lambda shard, need: needs.append(need) or original(shard, need))
    summary.reduce_stats("t", BELL[:9], 0, stats=stats, replicated=replicated)
    assert needs == [need]


def test_a_selection_may_change_from_step_to_step(summary, written):
    name = enum.Enum("Name", {"MEAN": "mean"}, type=str).MEAN
    for step in range(4):
        summary.reduce_stats("t", [step, step + 2], step, stats=[name, "mean"] + ["histogram"] * (step % 2))
        summary.flush()
    log = written()
    assert log.tags == {"t/mean", "t/histogram"}
    assert log.series("t/mean") == [(step, step + 1) for step in range(4)]
    assert [point.step for point in log.events.Histograms("t/histogram")] == [1, 3]


@pytest.mark.parametrize("replicated", [False, True])
def test_calls_that_differ_write_only_what_all_name(summary, written, replicated):
    summary.reduce_stats("t", [1, 2], 0, stats=["max", "stdev", "p50"], replicated=replicated)
    summary.reduce_stats("t", [3, 9], 0, stats=["max", "min"], replicated=replicated)
    with pytest.warns(SummaryWarning, match="'t' at step 0 give different stats=.*left out: stdev, min, p50$"):
        log = written()
    assert log.tags == {"t/max"} and log.scalar("t/max") == 9


def test_selections_merge_in_any_order():
    parts = [USUAL, selection_of(["max", "mean", "p1"]), selection_of(["rms", "max"])]
    merged = {Selection.merge([Selection.merge([a, b]), c]) for a, b, c in itertools.permutations(parts)}
    assert merged == {Selection.merge(parts)} and merged.pop().names == ("max",)


@pytest.mark.parametrize("stats", [[], "", ["std"], ["p101"], ["p-1"], ["p"], ["p5\n"], ["2norm_squared"], "mean,max"])
def test_bad_names(summary, stats):
    with pytest.raises(ValueError, match=r"tag 't': stats (is empty|has no .*choose from mean, stdev)"):
        summary.reduce_stats("t", [1], 0, stats=stats)


@pytest.mark.parametrize("stats", [5, True, b"mean", [50], [["mean"]], [None]])
def test_bad_types(summary, stats):
    with pytest.raises(TypeError, match="tag 't': stats must"):
        summary.reduce_stats("t", [1], 0, stats=stats)


def test_empty_and_nonfinite_tensors(summary):
    names = ["rms", "absmax", "p0", "p50", "p90"]
    tensors = {"empty": [], "nan": [1, np.nan, np.inf], "inf": [-np.inf, 1, 2, 3, np.inf], "one": -3.0}
    for tag, values in tensors.items():
        summary.reduce_stats(tag, values, 0, stats=names)
    with pytest.warns(SummaryWarning, match="holds"):
        read = summary.flush(read=[f"{tag}/{name}" for tag in tensors for name in names])
    expected = [None] * 5 + [np.nan] * 5 + [np.inf, np.inf, -np.inf, 2, np.inf] + [3, 3, -3, -3, -3]
    np.testing.assert_equal(list(read.values()), expected)


@given(st.lists(st.floats(-1e300, 1e300), min_size=1), st.floats(0, 100))
def test_percentiles_of_few_values_are_exact(values, percent):
    found = percentile(measure(values, Need.HISTOGRAM), percent)
    assert found == approx(np.percentile(values, percent), abs=1e-13 * np.abs(values).max())


@pytest.mark.parametrize(
    "values",
    [
        BELL,
        np.maximum(BELL, 0),
        np.clip(BELL, -0.9, 0.7),
        1 / (1 + np.exp(-10 * BELL)),
        -np.exp(3 * BELL),
        np.append(1 + BELL[:99000] / 1000, BELL[:1000] / 50),
        10.0 ** RNG.uniform(-150, 150, 9000),
    ],
    ids=["bell", "relu", "clipped", "saturated", "decades", "peak", "float64"],
)
def test_percentiles_keep_their_bound(values):
    measured, ordered = measure(values, Need.HISTOGRAM), np.sort(values).astype(np.float64)
    powers = len(np.unique(ordered.view(np.int64) >> 52))
    percents = np.array([0.01, 0.1, *range(101), 99.9, 99.99])
    places = percents * (len(ordered) - 1) / 100
    larger = np.maximum(*(np.abs(ordered[rounded(places).astype(int)]) for rounded in (np.floor, np.ceil)))
    errors = np.abs([percentile(measured, percent) for percent in percents] - np.percentile(ordered, percents))
    assert (errors <= powers / 1024 * larger).all()


def test_percentiles_of_smooth_data_are_far_better():
    values = np.exp(3 * BELL)
    measured, percents = measure(values, Need.HISTOGRAM), range(1, 100)
    assert [percentile(measured, percent) for percent in percents] == approx(np.percentile(values, percents), rel=2e-3)


def test_one_row_adds_a_statistic(monkeypatch, summary, written):
    row = Statistic(Need.RANGE, lambda measured: measured.moments.greatest - measured.moments.least)
    for table in (OFFERED, STATISTICS):  # The second is built from the first.
        monkeypatch.setitem(table, "span", row)
    summary.reduce_stats("t", [2, 9, 4], 0, stats=["span", "min"])
    assert written().scalar("t/span") == 7
