"""The shares of underflow and overflow, against real casts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from lbsummary._backends import measure
from lbsummary._stats import STATISTICS, Measurement, Need

NAMES = ["underflow_fp16", "overflow_fp16", "underflow_e4m3", "underflow_e5m2"]
BELL = np.random.default_rng(0).standard_normal(10**6, np.float32)
CASTS = {"underflow_e4m3": torch.float8_e4m3fn, "underflow_e5m2": torch.float8_e5m2}


def ordinary(values):
    values = torch.as_tensor(values).double()
    return values[values.isfinite() & (values != 0)]


def by_casting(values):
    values = ordinary(values)
    shares = [(values.half() == 0), values.half().isinf()]
    shares += [(values * torch.finfo(to).max / values.abs().max()).to(to).float() == 0 for to in CASTS.values()]
    return [share.double().mean().item() for share in shares]


def by_bins(values, shards=1):
    parts = [measure(shard, Need.HISTOGRAM) for shard in torch.as_tensor(values).tensor_split(shards)]
    return [STATISTICS[name].value(Measurement.merge(parts)) for name in NAMES]


def stated_bounds(values):
    values = ordinary(values)
    powers, magnitudes = len((values.view(torch.int64) >> 52).unique()), values.abs()
    limits = [2.0**-25, 65520, magnitudes.max() / 448 * 2.0**-10, magnitudes.max() / 57344 * 2.0**-17]
    return [((magnitudes - limit).abs() < powers / 1024 * limit).double().mean().item() for limit in limits]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("limit", [2.0**-25, 65520, 2.0**-2, 2.0**-16])
def test_a_tie_rounds_to_even(limit, sign):
    """With this peak, the last two limits are those of e4m3 and e5m2."""
    limit = np.float32(limit)
    near = [np.nextafter(limit, np.float32(0)), limit, limit, np.nextafter(limit, np.float32(np.inf))]
    values = sign * np.float32([*near, -448 * 2**8, 0, np.nan, np.inf])
    assert by_bins(values) == approx(by_casting(values), abs=1e-15)


@given(st.lists(st.floats(width=32)).filter(lambda values: len(ordinary(values))))
def test_few_values_are_exact(values):
    assert by_bins(values, 3) == approx(by_casting(values), abs=1e-15)


SMOOTH = {
    "small bell": BELL * 4e-8,
    "large bell": BELL * 7e4,
    "relu": np.maximum(BELL, 0) * 1e-7,
    "small decades": -np.exp(3 * BELL) * 1e-8,
    "large decades": np.exp(3 * BELL) * 1e4,
}
CROWDED = {
    "ties": np.append(BELL[:9000], np.full(9000, -(2.0**-25), np.float32)),
    "clamped": np.append(BELL[:9000] * 1e5, np.full(9000, 65504, np.float32)),
    "narrow": 65520 + BELL[:9000] * 30,
    "float64": 10.0 ** np.random.default_rng(0).uniform(-150, 150, 9000),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SMOOTH | CROWDED)
def test_the_shares_keep_their_bound_for_any_sharding(name, dtype):
    values = torch.from_numpy((SMOOTH | CROWDED)[name]).to(dtype=dtype)
    found = by_bins(values)
    errors = np.abs(np.subtract(found, by_casting(values)))
    assert (errors <= np.add(stated_bounds(values), 1e-15)).all() and found == by_bins(values, 7)
    assert name in CROWDED or errors.max() < (0.003 if dtype else 0.001)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_overflow_is_missed_or_made_up(sign):
    values = sign * np.minimum(np.abs(BELL[:50000]) * 1e5, 65519)
    assert by_bins(values)[1] == 0
    values[0] = sign * 65520
    assert by_bins(values)[1] == approx(1 / 50000)


def test_through_a_summary(anywhere, summary, written):
    shards = [[2.0**-30, 0, 1, 2.0**-13], [2.0**20, -4, 0, 8, 9, 10]]
    for shard in shards:
        summary.reduce_stats("t", torch.tensor(shard), 0, stats=NAMES)
    summary.reduce_stats("zeros", torch.zeros(3), 0, stats=[*NAMES, "max"])
    summary.reduce_stats("integers", torch.tensor([0, 1, -(2**62) - 1]), 0, stats=NAMES)
    log = written()
    assert [log.scalar(f"t/{name}") for name in NAMES] == [1 / 8, 1 / 8, 3 / 8, 2 / 8]
    assert [log.scalar(f"integers/{name}") for name in NAMES] == [0, 0.5, 0.5, 0.5]
    assert {tag for tag in log.tags if tag.startswith("zeros")} == {"zeros/max"}
