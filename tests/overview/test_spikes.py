"""The rules for the vital signs, on made-up signs. test_vitals.py has real models."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbsummary._overview import Analysis, Anomaly, Observation, Tensor
from lbsummary._overview.findings import Finding
from lbsummary._overview.listing import DamagedCard, card_of, stored_in
from lbsummary._overview.observations import Signs
from lbsummary._overview.spike_card import spike_card
from lbsummary._records import Key, wire
from lbsummary._records.vitals import MOST_RANKS, Leaders, Norms, Slot, Vitals

USUAL = {  # Each sign's value, and its scatter in decades.
    "batch": (1, 0),
    "activations/a": (1, 0.02),
    "activations/b": (1, 0.02),
    "vitals/loss": (3, 0.02),
    "activation_gradients/b": (0.1, 0.02),
    "activation_gradients/a": (0.1, 0.02),
    "activation_gradients/first": (0.1, 0.25),
}
PARAMETERS = ("first.weight", "a.weight", "b.weight", "head.weight")


def analysed(factor, steps=range(100), ranks=4, is_scaled=False, analysis=None):
    """`factor(step, name, rank)` multiplies a noisy sign. A parameter's gradient has no rank."""
    analysis, rng = analysis or Analysis(), np.random.default_rng(0)
    for step in steps:
        rows = [
            [
                value * 10 ** rng.normal(0, scatter) * factor(step, name, rank)
                for name, (value, scatter) in USUAL.items()
            ]
            for rank in range(ranks)
        ]
        values, holders = Leaders.merge([Leaders.of_rank(row, rank) for rank, row in enumerate(rows)])
        norms = np.array([factor(step, name, None) for name in PARAMETERS]) * 10 ** rng.normal(0, 0.12)
        total = np.full((len(values), 1), -np.inf)
        total[0] = Leaders.of_rank([np.linalg.norm(norms)], 0).values
        values, holders = np.hstack([values, total]), np.hstack([holders, np.full(total.shape, -1)])
        analysis.add_signs(
            "", Signs(step, (*USUAL, "vitals/gradient_2norm"), values, holders, PARAMETERS, norms, is_scaled)
        )
    return analysis


def found(*arguments, **options):
    return [finding.anomaly[:4] for finding in analysed(*arguments, **options).findings()]


def fault(times, *places, at=(57,), rank=None):
    def factor(step, name, holder):
        return (
            times
            if step in at and holder in (rank, None if rank is not None else holder) and any(p in name for p in places)
            else 1
        )

    return factor


def both(*factors):
    return lambda *where: math.prod(factor(*where) for factor in factors)


@pytest.mark.parametrize("ranks", [4, 300])
@pytest.mark.parametrize(
    ("factor", "expected"),
    [
        (fault(2.6, "loss", rank=2), [(57, "vitals/loss", "spike", 2)]),
        (fault(2.6, "loss"), [(57, "vitals/loss", "spike", None)]),
        (both(fault(2.6, "loss", rank=2), fault(2.5, "loss", rank=3)), [(57, "vitals/loss", "spike", None)]),
        (fault(50, "ns/b", "loss", "gradients", "weight", rank=3), [(57, "activations/b", "spike", 3)]),
        (fault(1e3, "ts/first", "first.w", "a.w", rank=1), [(57, "gradients/a.weight", "spike", 1)]),
        (fault(30, "weight"), [(57, "vitals/gradient_2norm", "spike", None)]),
        (
            both(fault(2.6, "loss", rank=1), fault(21, "weight", "gradients", at=[64], rank=1)),
            [(57, "vitals/loss", "spike", 1), (64, "vitals/gradient_2norm", "spike", 1)],
        ),
        (
            fault(1e4, "loss", at=[5, 40, 60]),
            [(step, "vitals/loss", "spike", None) for step in (5, 40, 60)],
        ),
        (fault(math.nan, "loss", at=[20, 70], rank=1), [(step, "vitals/loss", "nonfinite", 1) for step in (20, 70)]),
        (fault(3, "loss", at=range(57, 100), rank=0), [(57, "vitals/loss", "spike", 0)]),
        (lambda step, name, _: 2 ** max(step - 56, 0) if "loss" in name else 1, [(57, "vitals/loss", "spike", None)]),
        (fault(math.nan, "ns/b", "loss", "gradients", "weight", rank=2), [(57, "activations/b", "nonfinite", 2)]),
        (fault(math.nan, "ts/first", "first.w", "a.w", rank=2), [(57, "gradients/a.weight", "nonfinite", 2)]),
        (
            both(fault(math.inf, "ns/a", at=range(100)), fault(math.nan, "loss", "gradients", "weight", rank=1)),
            [(57, "vitals/loss", "nonfinite", 1)],
        ),
    ],
)
def test_one_cause_is_one_line_with_its_place_and_rank(factor, expected, ranks):
    assert found(factor, ranks=ranks) == expected


def converging(step, name, _rank):
    """One hard sample makes a thousandfold jump, which stays below the early values."""
    return 0.9 ** (step - 66 * (step == 90)) if "ns/" not in name and name != "batch" else 1


@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(fault(13, "weight", "ts/first"), id="a gradient of 13 times its median"),
        pytest.param(fault(100, "ts/first", rank=1), id="one rank's first layer"),
        pytest.param(fault(1.65, "loss"), id="a harder batch on all ranks"),
        pytest.param(converging, id="a hard sample"),
        pytest.param(
            both(fault(32, "batch"), fault(32**0.5, "gradients", "weight"), fault(2, "loss")), id="a last batch"
        ),
        pytest.param(lambda _, name, rank: 4 if rank == 1 else 1, id="a rank with other data"),
        pytest.param(lambda step, name, _: (-1) ** step if "loss" in name else 1, id="a loss of either sign"),
        pytest.param(fault(math.inf, "ns/b", at=range(100)), id="a mask"),
    ],
)
def test_silent_on(factor):
    assert found(factor) == []


def test_steady_growth_between_two_records():
    def growing(step, name, _rank):
        return 1.08 ** max(step - 110, 0) if name == "activations/b" else 1

    ((step, *rest),) = found(growing, range(195))
    assert rest == ["activations/b", "exploding", None] and step < 180


@pytest.mark.parametrize(("scatter", "expected"), [(0.01, [["vitals/loss", "exploding", None]]), (0.1, [])])
def test_a_loss_that_climbs_smoothly(monkeypatch, scatter, expected):
    monkeypatch.setitem(USUAL, "vitals/loss", (3, scatter))
    lines = found(lambda step, name, _: 1.02**step if "loss" in name else 1)
    assert [rest for step, *rest in lines if 70 < step < 95] == expected and len(lines) == len(expected)


@pytest.mark.parametrize(("others", "expected"), [(1, [(57, "vitals/gradient_2norm", "spike", 1)]), (12, [])])
def test_one_ranks_gradient_of_the_last_weight(monkeypatch, others, expected):
    monkeypatch.setitem(USUAL, "gradients/head.weight", (0.6, 0.05))
    assert found(both(fault(16, "ts/head", rank=1), fault(others, "ts/head", rank=0))) == expected


@pytest.mark.parametrize(
    ("loss", "gradients", "rank"),
    [
        (fault(1.42, "loss", rank=1), fault(1.5, "ts/b", "ts/a", "ts/head", rank=1), 1),
        (fault(1.7, "loss"), fault(4, "weight"), None),
    ],
)
def test_a_calm_loss_needs_less_if_the_gradients_bear_it_out(monkeypatch, loss, gradients, rank):
    monkeypatch.setitem(USUAL, "vitals/loss", (3, 0.005))
    monkeypatch.setitem(USUAL, "gradients/head.weight", (0.6, 0.02))
    assert found(loss) == found(gradients) == []
    assert found(both(loss, gradients)) == [(57, "vitals/loss", "spike", rank)]


def test_one_process_names_no_rank():
    assert found(fault(3, "loss"), ranks=1) == [(57, "vitals/loss", "spike", None)]


def test_a_negative_loss_has_spikes_too():
    analysis, rng = Analysis(), np.random.default_rng(0)
    for step in range(100):
        analysis.add(step, [Observation("nll_loss", {"": rng.normal(-40 + 25 * (step == 70), 0.5)})])
    assert [found.anomaly[:3] for found in analysis.findings()] == [(70, "nll_loss", "spike")]


def test_optimizers_that_take_turns_have_their_own_pasts():
    analysis, rng = Analysis(), np.random.default_rng(0)
    for step in range(400):
        is_critic = step % 50 >= 20
        norm = (
            (50 * 0.8 ** (step % 50 - 20) if is_critic else 0.01)
            * rng.lognormal(0, 0.05)
            * (1000 if step == 315 else 1)
        )
        parameters = ("critic.weight" if is_critic else "actor.weight",)
        values, ranks = np.array([[norm]]), np.array([[-1]])
        analysis.add_signs("", Signs(step, ("vitals/gradient_2norm",), values, ranks, parameters, values[0]))
    assert [(found.step, found.kind) for found in analysis.findings()] == [(315, "spike")]


ANY_NUMBER = st.floats() | st.floats(-3, 3) | st.sampled_from([0.0, 1.0, -1.0, 1e-310, 1.7e308, -1.7e308])


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(ANY_NUMBER, st.integers(1, 12), st.sampled_from([1, 1, 1, 0, -7])), max_size=30))
def test_no_course_of_numbers_breaks_a_rule(stretches):
    analysis, step, rng = Analysis(), 0, np.random.default_rng(0)
    for level, length, advance in stretches:
        step += advance - 1
        for noise in rng.uniform(0.9, 1, length).tolist():
            step, value = step + 1, level * noise
            points = [Observation(tag, {"": value}) for tag in ("loss", "value_loss", "grad_norm", "residual")]
            for tag in ("field", "weights/a.w", "activations/a", "gradients/a.w"):
                points.append(Observation(tag, {"rms": abs(value)}, fingerprint=value))
            analysis.add(step, points)
            values, ranks = Leaders.merge([Leaders.of_rank([abs(x), x, abs(x)], n) for n, x in enumerate((value, 1.0))])
            names = "activations/a", "vitals/loss", "vitals/gradient_2norm"
            analysis.add_signs("", Signs(step, names, values, ranks, ("a.w",), np.array([abs(value)])))
    assert all(found.anomaly.evidence for found in analysis.findings())


def test_only_a_scaler_excuses_an_overflow():
    overflow = fault(math.inf, "gradients", "weight", rank=1)
    assert found(overflow, is_scaled=True) == []
    assert found(overflow) == [(57, "vitals/gradient_2norm", "nonfinite", 1)]


def test_a_scaler_may_overflow_until_it_does_harm():
    overflow = lambda steps: fault(math.nan, "gradients", "weight", at=steps)  # noqa: E731
    assert found(overflow(range(50, 69)), is_scaled=True) == []
    assert found(overflow(range(50, 75)), is_scaled=True) == [(50, "vitals/gradient_2norm", "nonfinite", None)]
    harm = both(overflow(range(50, 60)), fault(math.nan, "ns/b", at=[53], rank=2))
    assert found(harm, is_scaled=True) == [(53, "activations/b", "nonfinite", 2)]


def test_steps_that_are_run_again_replace_their_spikes():
    analysis = analysed(
        both(fault(3, "loss", at=[20], rank=1), fault(3, "loss", rank=2), fault(math.nan, "loss", at=range(90, 100)))
    )
    assert [finding.step for finding in analysis.findings()] == [20, 57, 90]
    assert found(fault(math.nan, "loss", at=[60]), range(50, 70), analysis=analysis)[1:] == [
        (60, "vitals/loss", "nonfinite", None)
    ]


def test_memory_and_messages_grow_with_neither_steps_nor_ranks():
    spiking = lambda step, name, rank: 9 if step % 40 == 39 and "loss" in name else 1  # noqa: E731
    sizes = [len(pickle.dumps(analysed(spiking, range(steps), ranks=1).histories[0].spikes)) for steps in (400, 800)]
    assert sizes[1] < 1.05 * sizes[0]
    parts = [
        Vitals(
            0.0,
            (float(rank), 1),
            {
                Slot(None, 1, 0): Norms.of_rank(np.ones(9), rank, np.arange(0)),
                Slot(0, 2, 0): Norms.of_rank(np.ones(4), rank, np.arange(4)),
            },
            True,
            {3: Leaders.of_rank([rank, -rank], rank)},
            {},
            False,
            {rank % 500: (rank,)},
        )
        for rank in range(1000)
    ]
    key, halves = Key("vitals", "vitals", 0), [Vitals.merge(parts[start::2]) for start in (1, 0)]
    whole = wire.decode(message := wire.encode({key: Vitals.merge(halves)}))[key]
    assert len(message) < 1000 and (whole.mean_loss, whole.gradient_norm) == (499.5, pytest.approx(9004**0.5))
    assert whole.signs[3].ranks.T.tolist() == [list(range(999, 999 - MOST_RANKS, -1)), list(range(MOST_RANKS))]


@pytest.mark.parametrize("ranks", [1, 4, 300])
def test_the_card_shows_the_step_and_the_rank(ranks):
    (spike,) = analysed(fault(1e3, "ts/first", "first.w", "a.w", rank=0), ranks=ranks).histories[0].spikes
    pixels = np.asarray(spike_card(spike)).astype(int)
    rows, columns = (abs(pixels[60:185, 104:236] - (253, 231, 37)) < 12).all(2).nonzero()
    assert abs(columns.mean() / 132 - 0.5) < 0.02 and np.ptp(columns) < 5 and 55 < rows.max() < 65, "two of four layers"
    assert ((pixels[30:200, 340] == (205, 0, 30)).all(1).sum() > 2) == (ranks > 1), "the rank's bar is red and full"


def test_an_anomaly_compares_by_all_its_fields():
    anomaly = pickle.loads(pickle.dumps(Anomaly(3, "a", "spike", 1, "why")))
    assert anomaly._asdict() == {"step": 3, "name": "a", "kind": "spike", "rank": 1, "evidence": "why"}
    assert (
        len({anomaly, Anomaly(3, "a", "spike", 1, "why"), anomaly._replace(rank=2), anomaly._replace(evidence="")}) == 3
    )


def test_a_name_stays_text_in_the_card_and_in_the_stored_list():
    from tensorboard.plugin_util import markdown_to_safe_html

    name = "a`` [x](y) <b>-->\n\x1b**\ud800"
    card = card_of(
        [Finding(3, "spike", Tensor("", "tensors", name.encode(errors="replace").decode()), "why", rank=1)],
        [],
        "me",
        True,
    )
    page = markdown_to_safe_html(card)
    assert (
        "<code>a`` [x](y) &lt;b&gt;--&gt;\\n\\x1b**?</code></a>" in page
        and page.count("<a ") == 1
        and "lbsummary" not in page
    )
    assert stored_in(card) == ("me", [(3, name[:-1] + "?", "spike", 1, "why")], True)
    with pytest.raises(DamagedCard):
        stored_in(card[:-9] + b" -->")
