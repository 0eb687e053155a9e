"""BlobDebugInformation and DebugInformation."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy import inf, nan

from lbsummary.debug import BlobDebugInformation as Blob
from lbsummary.debug import BlobType, DebugInformation, Finding, Location


@pytest.mark.parametrize(
    ("value", "size", "expected"),
    [
        (np.array([[-3, nan, 9], [inf, -inf, -1]])[:, ::-1], (2, 3), (-3, 9, 1, 2)),
        (torch.tensor(-2.0, requires_grad=True), (), (-2, -2, 0, 0)),
        (np.zeros((0, 4)), (0, 4), (None, None, 0, 0)),
        ([nan], (1,), (None, None, 1, 0)),
    ],
)
def test_fields(value, size, expected):
    other = np.ones(size)
    ones = (1, 1, 0, 0) if other.size else (None, None, 0, 0)
    assert dataclasses.astuple(Blob("b", value, other)) == ("b", size, BlobType.DATA, Location.NONE, *expected, *ones)
    assert dataclasses.astuple(Blob("b", other, value))[4:] == (*ones, *expected)


def test_a_snapshot_is_immutable_and_one_line():
    values = np.array([1.0, 2.5])
    blob = Blob("fc\n1", values, blob_type=BlobType.PARAM, location=Location.TOP)
    values[:] = nan
    assert str(blob) == "fc\\n1 (PARAM, TOP, 2): data [1, 2.5] nan=0 inf=0; diff [-, -] nan=0 inf=0"
    with pytest.raises(AttributeError):
        blob.data_min = 0
    with pytest.raises(ValueError, match="gradient has"):
        Blob("b", [1, 2], [1])


@pytest.mark.parametrize(
    ("data", "diff", "first", "last"),
    [
        (1, 1, None, None),
        (nan, inf, "data nan", "diff inf"),
        (inf, 1, "data inf", "data inf"),
        (1, nan, "diff nan", "diff nan"),
    ],
)
def test_detection(data, diff, first, last):
    blob = Blob("b", data, diff)
    assert (blob.detect_first_nan(), blob.detect_last_nan()) == tuple(
        kind and Finding("b", kind) for kind in (first, last)
    )


def test_compare():
    blob = Blob("b", [1, 100, inf], [0, 0, 0])
    close = Blob("b", [1, 101, inf], [0, 0, 0])
    assert blob.compare(blob) and not blob.compare(close)
    assert blob.compare(close, rtol=0.01) and blob.compare(close, atol=1) and not blob.compare(close, atol=0.9)
    others = [Blob("c", [1, 100, inf], [0] * 3), Blob("b", [1, 100, 5], [0, 0, inf]), Blob("b", [1, 100, inf])]
    assert not any(blob.compare(other, atol=1e9) for other in others)


def test_a_network():
    good = DebugInformation(Blob(name, 1, 1) for name in ("a", "b", "c"))
    bad = DebugInformation([Blob("a", 1.01, nan), Blob("b", inf, nan)])
    bad.add(Blob("c", nan, 1))
    assert [blob.name for blob in bad] == ["a", "b", "c"]
    assert (bad.detect_first_nan(), bad.detect_last_nan()) == (Finding("a", "diff nan"), Finding("c", "data nan"))
    assert good.detect_first_nan() is good.detect_last_nan() is good.first_difference(good) is None
    assert good.compare(good) and not good.compare(bad) and good.first_difference(bad, rtol=1) == "b"
    shorter = DebugInformation(list(good)[:2])
    assert good.first_difference(shorter) == shorter.first_difference(good) == "c"
    assert str(shorter).splitlines()[:2] == [
        "name  type  location  size    data min  data max  data nan  data inf  diff min  diff max  diff nan  diff inf",
        "a     DATA  NONE      scalar         1         1         0         0         1         1         0         0",
    ]


def test_runs_part_at_the_first_data_or_else_at_the_last_gradient():
    def network(data, diffs):
        return DebugInformation(map(Blob, ("embedding", "norm", "head"), data, diffs))

    good = network([1, 1, 1], [1, 1, 1])
    assert good.first_difference(network([1, 2, 2], [2, 2, 2])) == "norm"
    assert good.first_difference(network([1, 1, 1], [2, 2, 1])) == "norm"
    assert good.first_difference(network([1, 1, 1], [nan, 1.01, 1]), rtol=0.1) == "embedding"
    assert good.first_difference(network([1, 1], [2, 2])) == "head"
