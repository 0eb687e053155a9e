"""Sums, trees, numbers of ranks and fields, in one process. test_ranks.py has them on real ranks."""

import collections
import enum
import itertools
import math
import random

import numpy as np
import pytest
import torch

from lbsummary import SummaryWarning
from lbsummary._backends import as_array, measure
from lbsummary._records import Key, field_picture, merge_records, wire
from lbsummary._records.field_picture import MISSING, NOT_FINITE, SCALE
from lbsummary._records.fields import Field
from lbsummary._records.ranks import Ranks
from lbsummary._stats import Need


def test_counts_are_exact_and_other_sums_close(summary, anywhere):
    rng = np.random.default_rng(0)
    for step, size in enumerate([0, 1, 3, 7, 1000, 20_001, 300_007]):
        mask, whole, reals = rng.random(size) < 0.3, rng.integers(-999, 999, size), rng.normal(size=size) * 1e-20
        cases = {"mask": mask, "whole": whole, "floats": np.float32([*whole, *-whole]), "reals": reals}
        for tag, values in cases.items():
            for part in np.array_split(values, 3):
                summary.reduce_sum(tag, torch.from_numpy(part), step)
        assert summary.flush(read=cases) == {
            "mask": mask.sum(),
            "whole": whole.sum(),
            "floats": 0,
            "reals": pytest.approx(math.fsum(reals), rel=1e-10, abs=0),
        }


@pytest.mark.parametrize("values", [[1, np.inf], [-np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [1e308, 1e308]])
def test_a_sum_carries_nan_and_inf(summary, values):
    summary.reduce_sum("s", values, 0)
    with pytest.warns(SummaryWarning):
        np.testing.assert_equal(summary.flush(read=["s"])["s"], sum(values))


def test_a_tree_is_written_by_path(summary, written):
    pair, name = collections.namedtuple("Pair", "mu nu"), enum.Enum("Name", {"A": "a"}, type=str)
    model = torch.nn.BatchNorm1d(2)
    tree = {name.A: [1, (2, None)], ("x", 0): pair(np.array([3, 4]), {}), "state": model.state_dict()}
    summary.reduce_tree("t", tree, 0, stats=iter(["max"]))
    summary.reduce_tree("leaf", np.array([7]), 0, stats="max")
    expected = {"t/a/0": 1, "t/a/1/0": 2, "t/x/0/mu": 4, "leaf": 7}
    expected |= {f"t/state/{key}": value.max() for key, value in model.state_dict().items()}
    log = written()
    assert {tag.removesuffix("/max"): log.scalar(tag) for tag in log.tags} == expected


def test_a_bad_tree_names_its_leaf_and_records_nothing(summary, written):
    endless = [1]
    endless.append(endless)
    for tree, message in [
        ({"good": 1, "b": ["text"]}, "leaf 't/b/0': expected real numbers"),
        ({"a/b": 1, "a": {"b": 2}}, "two leaves have the path 't/a/b'"),
        ({"good": 1, "k" * 1024: 1}, "1,024 characters"),
        (endless, "holds itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"tag 't': .*{message}"):
            summary.reduce_tree("t", tree, 0)
    assert not written().tags


def merged_in_any_order(records, seed):
    """Each partial merge crosses the wire."""
    chance, key = random.Random(seed), Key("call", "tag", 0)
    records = chance.sample(records, len(records))
    while len(records) > 1:
        count = chance.randint(2, 8)
        records = [*records[count:], wire.decode(wire.encode({key: merge_records(records[:count])}))[key]]
    return records[0]


@pytest.mark.parametrize("planted", [{}, {70: np.inf, 9: -np.inf}, {5: np.inf, 600: np.nan, 700: np.nan}])
def test_the_extreme_ranks_among_a_thousand_are_numpys(planted):
    numbers = np.random.default_rng(0).integers(0, 50, 1000).astype(float)
    numbers[list(planted)] = list(planted.values())
    parts = [Ranks.of_number(0.0, x, measure(x, Need.HISTOGRAM), rank) for rank, x in enumerate(numbers.tolist())]
    whole = merged_in_any_order(parts, 0)
    assert (whole.lowest[2], whole.highest[2]) == (numbers.argmin(), numbers.argmax())
    assert whole.measurement.moments.size == 1000 and whole.footprint() < 3000


def cells_of(pixels, rows, columns):
    """The colour of each cell of a field that fills the picture's width."""
    zoom = pixels.shape[1] // columns
    return pixels[: rows * zoom : zoom, ::zoom]


def test_each_cell_has_the_colour_of_its_mean(summary, written, anywhere):
    values = np.random.default_rng(0).normal(size=(300, 2100)).cumsum(0).astype(np.float32)
    block = torch.from_numpy(values.copy())
    summary.reduce_field("own", block, 0, offset=(0, 0), shape=values.shape)
    summary.reduce_field("given", block, 0, offset=(0, 0), shape=block.shape, value_range=(-5, 10))
    block.zero_()
    log, means = written(), values.reshape(100, 3, 700, 3).mean((1, 3), dtype=np.float64)
    for tag, (low, high) in {"own": (values.min(), values.max()), "given": (-5, 10)}.items():
        levels = ((means - low) / (high - low) * 256).clip(0, 255).astype(int)
        errors = np.abs(cells_of(log.pixels(tag), 100, 700) - SCALE[levels])
        assert errors.max() <= 4 and (errors > 0).mean() < 0.001


class Drawn:
    def picture(self, _suffix, tiles, _encoding):
        (self.pixels,) = tiles


@pytest.mark.parametrize(
    "make",
    [
        lambda y, x: np.sin(x / 50) * y,
        lambda y, x: (x + y) % 256 * 0.1,  # Many means lie on a border between two colours.
        lambda y, x: np.full(x.shape, 0.1),
        lambda y, x: np.where(x > y, 1.7e308, -1.7e308),
        lambda y, x: np.ma.array(x * 1.0, mask=(x * y % 7 == 0) | (x < 50)),
        lambda y, x: (x + y).astype(np.uint8),
    ],
)
@pytest.mark.parametrize("shape", [(7, 5), (2, 70_001), (3079, 259)])
def test_the_picture_does_not_depend_on_the_decomposition(make, shape):
    values, chance, pictures = make(*np.mgrid[: shape[0], : shape[1]]), random.Random(0), []
    for cuts in (0, 5):
        spans = [itertools.pairwise([0, *sorted(chance.choices(range(n), k=cuts)), n]) for n in shape]
        parts = [
            Field.of_block(0.0, as_array(values[top:bottom, left:right]), (top, left), shape, None)
            for (top, bottom), (left, right) in itertools.product(*spans)
        ]
        whole = merged_in_any_order(parts, cuts)
        assert max(whole.sums.shape) <= 1024 and whole.footprint() < 11 * whole.sums.size + 1000
        assert np.isfinite(whole.sums).all()
        whole.render(Key("field", "tag", 0), canvas := Drawn())
        pictures.append(canvas.pixels)
    assert pictures[0] == pictures[1]


def test_one_bad_or_missing_element_shows_in_its_cell(summary, written):
    values = np.ma.array(np.ones((128, 2048)))
    values[0, 0], values[10, 21], values[20:22, 40:42], values[30, 60] = np.nan, -np.inf, np.ma.masked, np.ma.masked
    summary.reduce_field("f", values[:, :1001], 0, offset=(0, 0), shape=values.shape)
    summary.reduce_field("f", values[:, 1002:], 0, offset=(0, 1002), shape=values.shape)
    summary.reduce_field("f", [], 0, offset=(0, 0), shape=values.shape)
    summary.reduce_field("none", [], 0, offset=(0, 0), shape=(64, 1024))
    log, expected = written(), np.full((64, 1024, 3), SCALE[128])
    expected[0, 0] = expected[5, 10] = NOT_FINITE
    expected[10, 20] = expected[:, 500] = MISSING
    assert np.array_equal(cells_of(log.pixels("f"), 64, 1024), expected)
    assert (cells_of(log.pixels("none"), 64, 1024) == MISSING).all()


def test_blocks_that_disagree(summary, written):
    summary.reduce_field("whole", [[0, 1, 2]], 0, offset=(0, 0), shape=(1, 3), value_range=(-1, 4))
    for left, block, value_range in [(0, [[0, 0]], (-1, 2)), (1, [[2, 2]], (0, 4))]:
        summary.reduce_field("halos", block, 0, offset=(0, left), shape=(1, 3), value_range=value_range)
        summary.reduce_field("shapes", block, 0, offset=(0, left), shape=(1, 3 + left))
    with pytest.warns(SummaryWarning) as caught:
        log = written()
    halos, shapes = (str(warning.message) for warning in caught)
    assert "'halos' at step 0 overlap" in halos and "the shapes (1, 3) and (1, 4)" in shapes
    assert log.tags == {"whole", "halos"} and np.array_equal(log.pixels("whole"), log.pixels("halos"))


@pytest.mark.parametrize(
    ("ends", "labels"),
    [
        ((-1.0, 1.0000001), ["-1", "0", "1"]),
        ((299.999, 300.001), ["299.999", "300", "300.001"]),
        ((1e15, 1e15 + 2), ["1000000000000000", "1000000000000002"]),
        ((-1.7e308, 1.7e308), ["-1.7e+308", "0", "1.7e+308"]),
    ],
)
def test_the_bars_labels_tell_its_ends_apart(ends, labels):
    assert list(field_picture._labels(*ends).values()) == labels


@pytest.mark.parametrize(
    ("block", "options", "message"),
    [
        ([1, 2], {}, "two axes"),
        ([[1, 2]], {"offset": (0, 3)}, "reaches past"),
        ([[1]], {"offset": (-1, 0)}, "each of offset"),
        ([[1]], {"offset": 0}, "offset must be"),
        ([[1]], {"shape": (0, 4)}, "each of shape"),
        ([[1]], {"shape": (2**62, 4)}, "limited to"),
        ([[1]], {"value_range": (1, 1)}, "lo < hi"),
        ([[1j]], {}, "complex"),
    ],
)
def test_a_bad_block_is_refused(summary, block, options, message):
    with pytest.raises((TypeError, ValueError), match=f"tag 'f': .*{message}"):
        summary.reduce_field("f", block, 0, **{"offset": (0, 0), "shape": (4, 4)} | options)
