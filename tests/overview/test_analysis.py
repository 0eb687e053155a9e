"""The anomaly rules and the heat maps, on made-up levels. test_overview.py has real models."""

import math
import pickle

import numpy as np
import pytest

from lbsummary._overview import Analysis, Observation, Tensor, tensor_of
from lbsummary._overview.history import COLUMNS, History
from lbsummary._overview.maps import Mark, edges_of, heat_map, labels_of
from lbsummary._overview.order import Order

LAYERS = [f"blocks.{block}.{layer}" for block in range(6) for layer in ("up", "act", "down")]
PARAMETERS = [f"{layer}.{name}" for layer in LAYERS if "act" not in layer for name in ("weight", "bias")]
NAMES = {"activations": LAYERS, "weights": PARAMETERS, "gradients": PARAMETERS}


def observed(folder, levels):
    return [Observation(folder + name, {"rms": level}) for name, level in levels]


def feed(analysis, factor, steps=range(40), prefix="", names=NAMES, parts=1):
    """`factor(step, tag)` multiplies a noisy level. None leaves the tensor out."""
    rng = np.random.default_rng(0)
    for step in steps:
        for family, members in names.items():
            factors = [(name, factor(step, f"{family}/{name}")) for name in members]
            levels = [(name, times * 10 ** rng.normal(0, 0.05)) for name, times in factors if times is not None]
            for part in range(count := parts if step else 1):
                analysis.add(step, observed(f"{prefix}{family}/", levels[part::count]))
    return [finding.anomaly[:3] for finding in analysis.findings()]


def found(factor, **options):
    return feed(Analysis(), factor, **options)


def fault(times, *places, since=12, until=math.inf):
    return lambda step, tag: times if since <= step < until and any(place in tag for place in places) else 1.0


def both(*factors):
    return lambda step, tag: math.prod(factor(step, tag) for factor in factors)


UPSTREAM = [f"gradients/blocks.{block}" for block in range(3)]
DOWNSTREAM = [f"activations/blocks.{block}" for block in (3, 4, 5)]


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("factor", "expected"),
    [
        (fault(0.0, "ns/blocks.3.act", *UPSTREAM), [(12, "activations/blocks.3.act", "dead")]),
        (fault(0.0, *UPSTREAM), [(12, "gradients/blocks.2.down.bias", "dead")]),
        (fault(1e3, *DOWNSTREAM, "gradients"), [(12, "activations/blocks.3.up", "exploding")]),
        (fault(1e3, *UPSTREAM, until=13), [(12, "gradients/blocks.2.down.bias", "exploding")]),
        (fault(1e4, "gradients"), [(12, "gradients/blocks.5.down.bias", "exploding")]),
        (fault(1e-4, *UPSTREAM), [(12, "gradients/blocks.2.down.bias", "vanishing")]),
        (fault(1e-4, *DOWNSTREAM), [(12, "activations/blocks.3.up", "vanishing")]),
        (fault(math.nan, *UPSTREAM, until=13), [(12, "gradients/blocks.2.down.bias", "nonfinite")]),
        (
            both(fault(math.nan, *DOWNSTREAM, "gradients"), fault(math.nan, "", since=13)),
            [(12, "activations/blocks.3.up", "nonfinite")],
        ),
        (
            both(fault(math.inf, *UPSTREAM), fault(math.nan, "", since=13)),
            [(12, "gradients/blocks.2.down.bias", "nonfinite")],
        ),
        (
            both(fault(1e3, "activations/blocks.3.up"), fault(0.0, "activations/blocks.3.act")),
            [(12, "activations/blocks.3.act", "dead"), (12, "activations/blocks.3.up", "exploding")],
        ),
        (
            fault(0.0, "blocks.1.act", "blocks.4.act", "activations/blocks.4.down"),
            [(12, "activations/blocks.1.act", "dead"), (12, "activations/blocks.4.act", "dead")],
        ),
        (
            both(fault(1e3, "activations/blocks.4.up"), fault(1e3, "activations/blocks.1.up", since=30)),
            [(12, "activations/blocks.4.up", "exploding"), (30, "activations/blocks.1.up", "exploding")],
        ),
        (fault(0.0, "blocks.3.act", until=30), [(12, "activations/blocks.3.act", "dead")]),
        (fault(0.0, "blocks.3.act", "gradients/blocks.3.up", since=0), [(0, "activations/blocks.3.act", "dead")]),
    ],
)
def test_a_cause_gives_its_origin(factor, expected, parts):
    assert found(factor, parts=parts) == expected


def test_a_slow_explosion_is_one_line():
    ((step, *rest),) = found(lambda step, tag: 1.1 ** max(step - 99, 0) if "ns/" in tag else 1, steps=range(400))
    assert 130 < step < 160 and rest[1] == "exploding"


@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(lambda step, tag: 0.5**step if "gradients" in tag else 1, id="convergence"),
        pytest.param(lambda step, tag: 0.7**step if "gradients" in tag and step != 35 else 1, id="a hard batch"),
        pytest.param(lambda step, tag: (step / 40) ** 4 if "blocks.2" in tag else 1, id="zero-initialised"),
        pytest.param(lambda step, tag: 0 if "blocks.2.down" in tag else 1, id="frozen at zero"),
        pytest.param(lambda step, tag: None if step > 11 and "gradients/blocks.2" in tag else 1, id="frozen later"),
        pytest.param(lambda step, tag: step % 7 == 0 if "blocks.2" in tag and "weights" not in tag else 1, id="idle"),
        pytest.param(
            lambda step, tag: 1 if step < 12 or "blocks.2" not in tag else {"a": None, "g": 0, "w": 1}[tag[0]],
            id="no longer run",
        ),
        pytest.param(fault(math.inf, *UPSTREAM, until=15), id="skipped by a scaler"),
        pytest.param(fault(0.0, "gradients", since=35), id="a flat loss"),
        pytest.param(lambda step, tag: 1e-8 * (step < 12) if tag == "gradients/blocks.2.up.bias" else 1, id="noise"),
    ],
)
def test_silent_on(factor):
    assert found(factor) == []


def test_an_expert_without_tokens_is_not_dead_but_its_relu_can_be():
    names = {family: [name.replace("blocks", "experts") for name in members] for family, members in NAMES.items()}
    assert found(fault(0.0, "ns/experts.2", "ts/experts.2"), names=names) == []
    assert found(fault(0.0, "experts.2.act"), names=names) == [(12, "activations/experts.2.act", "dead")]


def test_a_known_scaler_may_overflow_until_it_does_harm():
    for factor, steps, count in [(fault(math.nan, "gradients"), 20, 0), (fault(math.nan, "gradients"), 40, 1)]:
        analysis = Analysis()
        analysis.run.scaled.add("")
        assert len(feed(analysis, factor, range(steps))) == count


def test_a_prefix_has_its_own_past_and_shares_a_cause_by_name():
    analysis = Analysis()
    feed(analysis, fault(0.0, "blocks.3.act"))
    feed(analysis, both(fault(1e4, "", since=0), fault(0.0, "blocks.3.act")), prefix="eval/")
    assert feed(analysis, fault(0.0, "blocks.1.act"), prefix="critic.") == [
        (12, "activations/blocks.3.act", "dead"),
        (12, "critic.activations/blocks.1.act", "dead"),
    ]


def test_steps_that_are_logged_again_replace_their_anomalies():
    analysis = Analysis()
    early = fault(1e3, "activations/blocks.1.up", since=5, until=6)
    assert len(feed(analysis, both(early, fault(0.0, "blocks.3.act"), fault(math.nan, "", since=20)))) == 3
    assert feed(analysis, fault(1.0), range(10, 15)) == [(5, "activations/blocks.1.up", "exploding")]


def test_memory_does_not_grow_with_the_steps():
    analysis, history, sizes = Analysis(), History(), []
    for step in range(20_000):
        levels = {"a": 1e6 if step % 50 == 49 else 1.0, "b": 1.0}
        analysis.add(step, observed("activations/", levels.items()))
        history.add("", step * 50, levels)
        if step % 10_000 == 9_999:
            sizes.append(len(pickle.dumps((analysis, history))))
    assert sizes[1] < 1.05 * sizes[0] and [finding.step for finding in analysis.findings()] == [49]


def test_tags():
    assert tensor_of("model0/gradients/a.weights") == Tensor("model0/", "gradients", "a.weights")
    assert tensor_of("optimizer/a.weights/exp_avg") == Tensor("", "optimizer", "a.weights/exp_avg")
    for tag in ("gradients/total_2norm", "loss", "loss_weights/aux", "a/classweights/aux", "policy_gradients/aux"):
        assert tensor_of(tag) == Tensor("", "tensors", tag)
    assert tensor_of("gen_weights/fc.bias", known_prefix="gen_") == Tensor("gen_", "weights", "fc.bias")


def test_late_tensors_and_those_of_other_ranks_find_their_place():
    order = Order()
    order.note(
        "", "weights", ["embed", "h.0.experts.0", "h.1.experts.0", "head", "h.0.experts.1", "h.1.experts.1"], False
    )
    order.note("", "weights", ["embed", "h.0.router", "h.0.experts.0"], True)
    places = order.places("", "weights")
    assert " ".join(places) == "embed h.0.router h.0.experts.0 h.0.experts.1 h.1.experts.0 h.1.experts.1 head"


def test_history_keeps_spikes_dips_and_deaths_but_not_pauses():
    history = History()
    for step in [*range(5000, 10_000, 10), *range(-10, 5000, 10)]:
        odd = step == 7000
        levels = {"spike": 1e3**odd, "dip": 1e-3**odd, "nan": math.nan if odd else 1, "pause": 1 - odd}
        history.add("", step, levels | {"dead": step < 7000} | ({"late": 10} if step >= 7000 else {}))
    cells, _, starts = history.grid([("", name) for name in ("spike", "dip", "nan", "pause", "dead", "late")])
    column = np.searchsorted(starts, 7000, "right") - 1
    assert COLUMNS // 2 <= len(starts) <= COLUMNS and starts[0] == -10 and starts == sorted(starts)
    np.testing.assert_allclose(cells[:4, column], [3, -3, np.inf, 0], 1e-6)
    np.testing.assert_array_equal(cells[:, [0, -1]].T, [[0, 0, 0, 0, 0, np.nan], [0, 0, 0, 0, -np.inf, 1]])


@pytest.mark.parametrize("marks", [[], [Mark(1500, 600_000, "dead")]])
def test_one_dead_tensor_in_two_thousand_shows_in_its_place(marks):
    names, history = [f"layers.{row // 25}.part{row % 25}" for row in range(2000)], History()
    for step in range(0, 10**6, 10**5):
        history.add("", step, dict.fromkeys(names, 0.1) | {names[1500]: 0.1 * (step < 600_000)})
    pixels = np.asarray(heat_map("", names, history.grid([("", name) for name in names]), marks, step))[:-20]
    rows, columns = (np.ptp(pixels, axis=2) > 50).nonzero()  # The map and its scale are what has colour.
    black_rows, black_columns = (pixels.max(2) == 0).nonzero()
    assert abs((black_rows.mean() - 20) / (rows.max() - 20 - 10 * bool(marks)) - 0.75) < 0.03
    assert 0.3 < np.ptp(black_columns) / (columns.max() - np.percentile(columns, 2)) < 0.45

    marked = [mark.row for mark in marks]
    labels = sorted(labels_of(names, marked, edges_of(2000, marked, 167), 11))
    assert len(labels) > 10 and np.diff([label[0] for label in labels]).min() > 10
    assert labels[0][1] == "layers.0" and [text for _, text, red in labels if red] == [names[row] for row in marked]
