"""Sums, trees, numbers of ranks and fields, in one process. test_ranks.py has them on real ranks."""

import collections
import dataclasses
import enum
import itertools
import math
import random

import numpy as np
import pytest
import torch
from PIL import Image

from lbsummary import SummaryWarning
from lbsummary._backends import as_array, measure
from lbsummary._records import Key, field_picture, merge_records, wire
from lbsummary._records.drawing import MISSING, NOT_FINITE, RED
from lbsummary._records.field_picture import SCALE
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


def maxima(log):
    return {tag.removesuffix("/max"): log.scalar(tag) for tag in log.events.Tags()["scalars"]}


def test_a_dataclass_gives_its_numbers(summary, written):
    @dataclasses.dataclass(slots=True)
    class State:
        values: object
        name: str = "run"
        unset: int = dataclasses.field(init=False)

    class Image:
        __array__ = staticmethod(lambda *_, **__: np.array([5]))

    others = [len, State, torch.nn.ReLU(), np.array(["a"]), b"x"]
    summary.reduce_tree("t", {"a": State({"b": State(torch.ones(2)), "c": [*others, 3]})}, 0, stats="max")
    summary.reduce_tree("array", dataclasses.make_dataclass("Both", ["x"], bases=(Image,))(1), 0, stats="max")
    summary.reduce_tree("complex", State(np.array([2j])), 0, stats="max")
    assert maxima(written()) == {"t/a/values/b/values": 1, "t/a/values/c/5": 3, "array": 5, "complex/values": 2}


def test_sorted_names_go_by_their_numbers_and_others_keep_their_order(summary, written):
    summary.reduce_tree("sorted", dict.fromkeys(["Dense_1", "Dense_10", "Dense_7", "head"], 1), 0, stats="max")
    summary.reduce_tree("own", dict.fromkeys(["up_10", "up_7", "down"], 1), 0, stats="max")
    names = [tag.partition("/")[2] for tag in maxima(written())]
    assert names == ["Dense_1", "Dense_7", "Dense_10", "head", "up_10", "up_7", "down"]


def test_the_states_of_flax_and_optax(summary, written):
    import jax
    import optax
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    @dataclasses.dataclass
    class Registered:
        data: object
        width: int

    class Nameless:
        pass

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.fc = nnx.Linear(2, 2, kernel_init=linen.initializers.ones, use_bias=False, rngs=rngs)
            self.drop, self.extra = nnx.Dropout(0.1, rngs=rngs), nnx.Variable({"a": np.array(4), "b": "text"})

    jax.tree_util.register_dataclass(Registered, ["data"], ["width"])
    jax.tree_util.register_pytree_node(Nameless, lambda _: ((6, "text"), None), lambda *_: Nameless())
    layer = linen.Dense(2, False, kernel_init=linen.with_partitioning(linen.initializers.ones, ("model", None)))
    params, net = layer.init(jax.random.key(0), np.ones(2))["params"], Net(nnx.Rngs(0))
    state = TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.5, b1=0.5, b2=0.75))
    gradient = jax.grad(lambda n: 1.0, allow_int=True)(1)
    trees = {"train": state.apply_gradients(grads=params), "net": net, "state": nnx.state(net)}
    trees["own"] = [Registered(jax.numpy.array([5]), 9), Nameless(), jax.random.key(0), gradient]
    for tag, tree in trees.items():
        summary.reduce_tree(tag, tree, 0, stats="max")
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(lambda traced: summary.reduce_tree("traced", traced, 0))(state)
    in_net = {"fc/kernel": 1, "drop/rngs/count": 0, "extra/a": 4}
    assert maxima(written()) == {
        "train/step": 1,
        "train/params/kernel": pytest.approx(0.5),
        "train/opt_state/0/count": 1,
        "train/opt_state/0/mu/kernel": 0.5,
        "train/opt_state/0/nu/kernel": 0.25,
        **{f"{tag}/{path}": value for tag in ("net", "state") for path, value in in_net.items()},
        "own/0/data": 5,
        "own/1/0": 6,
    }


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
    parts = [Ranks.of_number(0.0, x, measure(x, Need.HISTOGRAM), rank, 1000) for rank, x in enumerate(numbers.tolist())]
    whole = merged_in_any_order(parts, 0)
    assert (whole.lowest[2], whole.highest[2]) == (numbers.argmin(), numbers.argmax())
    assert whole.measurement.moments.size == 1000 and whole.footprint() < 3000
    greatest = np.where(np.isfinite(numbers), numbers, np.inf)
    assert {first: number for first, (number, _) in whole.bands.items()} == {
        first: greatest[first : first + 16].max() for first in range(0, 1000, 16)
    }


def cells_of(pixels, rows, columns):
    """The colour of each cell of a field that fills the picture's width."""
    zoom = pixels.shape[1] // columns
    return pixels[: rows * zoom : zoom, ::zoom]


def test_each_cell_has_the_colour_of_its_mean(summary, written, anywhere):
    values = np.random.default_rng(0).normal(size=(300, 2100)).cumsum(0).cumsum(1).astype(np.float32) / 30
    block = torch.from_numpy(values.copy())
    summary.reduce_field("own", block, 0, offset=(0, 0), shape=values.shape)
    summary.reduce_field("given", block, 0, offset=(0, 0), shape=block.shape, value_range=(-5, 10))
    block.zero_()
    log, means = written(), values.reshape(100, 3, 700, 3).mean((1, 3), dtype=np.float64)
    for tag, (low, high) in {"own": (means.min(), means.max()), "given": (-5, 10)}.items():
        levels = ((means - low) / (high - low) * 256).clip(0, 255).astype(int)
        errors = np.abs(cells_of(log.pixels(tag), 100, 700) - SCALE[levels].astype(int))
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
        lambda y, x: (-1.0) ** (x + y) * 1e6 * (y < 999) + np.sin(x / 9),  # Most of each sum cancels.
        lambda y, x: (-1.0) ** (x // 2) * 0.1 * (1 + y % 3),  # All of it does, and the extremes tie.
    ],
)
@pytest.mark.parametrize("shape", [(7, 5), (2, 70_001), (3079, 259)])
@pytest.mark.parametrize("combine", ["mean", "extreme"])
def test_the_picture_does_not_depend_on_the_decomposition(make, shape, combine):
    values, chance, pictures = make(*np.mgrid[: shape[0], : shape[1]]), random.Random(0), []
    for cuts in (0, 5):
        spans = [itertools.pairwise([0, *sorted(chance.choices(range(n), k=cuts)), n]) for n in shape]
        parts = [
            Field.of_block(0.0, as_array(values[top:bottom, left:right]), (top, left), shape, None, combine)
            for (top, bottom), (left, right) in itertools.product(*spans)
        ]
        whole = merged_in_any_order(parts, cuts)
        sums = whole.cells.sums
        assert max(sums.shape) <= 1024 and whole.footprint() < 27 * sums.size + 1000 and np.isfinite(sums).all()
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


def test_extremes_show_a_checkerboard_that_means_cancel(summary, written, anywhere):
    y, x = np.mgrid[:128, :2048]
    values = np.ma.array(np.sin(x / 100) + (-1.0) ** (x + y) * 1e6 * (x < 500))
    values[0, 1000], values[2, 1000], values[4, 1000], values[4, 1000] = -2e6, np.nan, 9e9, np.ma.masked
    for combine in ("mean", "extreme"):
        summary.reduce_field(combine, values, 0, offset=(0, 0), shape=values.shape, combine=combine)
        summary.reduce_field("both", [[1]], 0, offset=(0, 0), shape=(1, 1), combine=combine)
    summary.reduce_field("waves", values[6:], 0, offset=(0, 0), shape=values[6:].shape)
    with pytest.warns(SummaryWarning, match="'both' at step 0 is left out: it is given both values of combine="):
        log = written()
    cells = values.filled(0).reshape(64, 2, 1024, 2).transpose(0, 2, 1, 3).reshape(64, 1024, 4)
    extremes = np.take_along_axis(cells, np.abs(cells).argmax(2)[..., None], 2)[..., 0]
    shares = np.nan_to_num((extremes + 2e6) / (np.nanmax(extremes) + 2e6))
    expected = SCALE[(shares * 256).clip(0, 255).astype(int)]
    expected[1, 500] = NOT_FINITE
    assert np.abs(cells_of(log.pixels("extreme"), 64, 1024) - expected).max() <= 4
    assert len(np.unique(log.pixels("waves")[0], axis=0)) > 200  # The bar spans the means, not the elements.


@pytest.mark.parametrize("amplitude", [100, 0.3])
def test_means_that_hide_a_checkerboard_are_hatched(summary, written, amplitude):
    y, x = np.mgrid[:128, :2048]
    ramp, board = x / 2048, (-1.0) ** (x + y) * amplitude * ((x >= 800) & (x < 1200))
    fields = {"ramp": ramp, "board": ramp + board, "flat": 0.1 * (1 + 1e-15 * (x % 2)), "only board": board}
    for tag, values in fields.items():
        summary.reduce_field(tag, values, 0, offset=(0, 0), shape=values.shape)
    summary.reduce_field("beyond", ramp + board + 200, 0, offset=(0, 0), shape=ramp.shape, value_range=(0, 1))
    log = written()
    hatched = {tag: np.flatnonzero((log.pixels(tag)[:64] == RED).all(2).any(0)).tolist() for tag in log.tags}
    assert hatched == {
        "ramp": [],
        "flat": [],
        "beyond": [],
        "board": [*range(400, 600)],
        "only board": [*range(400, 600)],
    }


@pytest.mark.parametrize(
    ("planted", "note"),
    [
        ({(5, 2000): -7.5, (90, 3): 7.5, (1, 1): 7}, "peak -7.5 at row 5, column 2000"),
        ({(0, 0): 1e300, (70, 1500): -np.inf}, "-Inf at row 70, column 1500"),
        ({(0, 0): np.inf, (99, 1): np.nan, (70, 1500): np.nan}, "NaN at row 70, column 1500"),
    ],
)
def test_the_picture_says_where_the_peak_or_a_nan_lies(summary, written, planted, note):
    values = np.ma.array(np.ones((128, 2048)))
    values[0, 1], values[0, 1] = np.nan, np.ma.masked
    for place, value in planted.items():
        values[place] = value
    corners = itertools.product((0, 64), (0, 1024))
    parts = [
        Field.of_block(0, as_array(values[y:, x:][:64, :1024]), (y, x), (128, 2048), None, "mean") for y, x in corners
    ]
    assert {str(merged_in_any_order(parts, seed).peak) for seed in range(5)} == {note}
    for tag, block in {"one": [[0, 2]], "other": [[2, 0]]}.items():
        summary.reduce_field(tag, block, 0, offset=(0, 0), shape=(1, 2))
    log = written()
    assert not np.array_equal(log.pixels("one")[256:], log.pixels("other")[256:]), "the legends differ"


@pytest.mark.parametrize("shape", [(1024, 1024), (600, 600), (1000, 300), (100, 1000), (8, 8)])
def test_the_bars_numbers_keep_their_minus_signs_in_a_card(shape):
    pixels = field_picture.draw_field(np.zeros(shape), *np.zeros((2, *shape), bool), (-7.0, -1.0), "")
    picture = Image.frombytes("RGB", pixels[1::-1], pixels[3])
    shrink = max(picture.width / 352, picture.height / 215)
    size = round(picture.width / shrink), round(picture.height / shrink)
    for shift in np.linspace(0, shrink, 5):  # Whichever pixels are dropped.
        card = picture.transform(size, Image.AFFINE, (shrink, 0, 0, 0, shrink, -shift), fillcolor="white")
        ink = np.asarray(card)[-45:-32, :20].max(2) < 128  # The first label.
        columns = np.flatnonzero(ink.any(0))
        sign = ink[:, columns[0] : columns[0] + 3]
        assert ink.any(1).sum() >= 9 and sign.all(1).any() and sign.any(1).sum() <= 2


def test_blocks_that_disagree(summary, written):
    summary.reduce_field("whole", [[0, 1, 2]], 0, offset=(0, 0), shape=(1, 3), value_range=(-1, 4))
    for left, block, value_range in [(0, [[0, 0]], (-1, 2)), (1, [[2, 2]], (0, 4))]:
        summary.reduce_field("halos", block, 0, offset=(0, left), shape=(1, 3), value_range=value_range)
        summary.reduce_field("shapes", block, 0, offset=(0, left), shape=(1, 3 + left))
    with pytest.warns(SummaryWarning) as caught:
        log = written()
    halos, shapes = (str(warning.message) for warning in caught)
    assert "'halos' at step 0 overlap" in halos and "the shapes (1, 3) and (1, 4)" in shapes
    assert log.tags == {"whole", "halos"}
    assert np.array_equal(log.pixels("whole")[:171], log.pixels("halos")[:171])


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
        ([[1]], {"combine": "max"}, "combine must be 'mean' or 'extreme', not 'max'"),
    ],
)
def test_a_bad_block_is_refused(summary, block, options, message):
    with pytest.raises((TypeError, ValueError), match=f"tag 'f': .*{message}"):
        summary.reduce_field("f", block, 0, **{"offset": (0, 0), "shape": (4, 4)} | options)
