"""The rules for a program's own numbers. A running Summary and `lbsummary show` must find the same."""

import math
import time

import numpy as np
import pytest

from lbsummary import Summary
from lbsummary._cli import main
from lbsummary._overview import Analysis, Observation

pytestmark = pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")


@pytest.fixture
def found(tmp_path, capsys):
    def find(tag, value_at, steps=300, call="reduce_scalar", noise=0.02):
        rng, lists = np.random.default_rng(0), []
        for overview in (True, False):
            with Summary(tmp_path / str(overview), overview=overview) as summary:
                for step in range(steps):
                    getattr(summary, call)(tag, value_at(step) * rng.lognormal(0, noise), step)
            lists.append(summary.anomalies)
        capsys.readouterr()
        assert main(["show", str(tmp_path / "False")]) == bool(lists[0])
        shown = capsys.readouterr().out
        assert all(anomaly.kind in shown for anomaly in lists[0])
        return lists[0]

    return find


@pytest.mark.parametrize("tag", ["train/loss", "weighted_loss", "nll", "grad_norm", "Loss/train", "trainLoss"])
def test_a_jump_is_found_in_any_loss(found, tag):
    assert [one[:3] for one in found(tag, lambda step: 200 if step == 70 else 2, 100)] == [(70, tag, "spike")]


@pytest.mark.parametrize("tag", ["glossary_size", "loss_scale", "loss_weight", "tokens_per_second", "lr", "num_losses"])
def test_counters_rates_and_scales_are_no_losses(found, tag):
    assert found(tag, lambda step: 200 if step == 70 else 2, 100) == []


def test_a_residual_that_blows_up(found):
    (anomaly,) = found("residual", lambda step: 1e-3 * 1.5 ** max(step - 50, 0), 151)
    assert anomaly.kind == "exploding" and 50 < anomaly.step < 80


def test_a_sum_is_told_in_the_numbers_of_its_chart(found):
    (anomaly,) = found("mass", lambda step: np.full(2000, 1e-3) * 1.3 ** max(step - 20, 0), 70, "reduce_sum")
    assert anomaly.kind == "exploding" and "grew from 2" in anomaly.evidence


def test_a_finite_number_beyond_float32_is_no_nan(found):
    assert found("flops", lambda _: 1e40, 20) == []


@pytest.mark.parametrize("tag", ["losses/value_loss", "losses/td_loss", "loss"])
@pytest.mark.parametrize("height", [2, 8])
def test_a_loss_whose_target_is_refreshed(found, tag, height):
    assert found(tag, lambda step: 1 + (height - 1) * 0.8 ** (step % 50), 400) == []


@pytest.mark.parametrize("tag", ["charts/average_return", "mean_score"])
def test_a_mean_over_no_episodes_yet(found, tag):
    assert found(tag, lambda step: math.nan if step < 30 else 20, 60) == []


@pytest.mark.parametrize(("steps_an_e_fold", "noise"), [(3, 0.02), (10, 0.02), (26, 0.0)])
def test_an_instability_that_is_seeded_and_settles(found, steps_an_e_fold, noise):
    def field(step):
        return np.sin(np.arange(50)) * 0.1 / math.sqrt(1 + 1e9 * math.exp(-2 * step / steps_an_e_fold))

    assert found("vorticity", field, 22 * steps_an_e_fold, "reduce_stats", noise) == []


def test_a_head_that_begins_small_may_grow_to_an_ordinary_size():
    analysis = Analysis()
    for step in range(300):
        head = min(0.0012 * 1.05**step, 0.1)
        for family in ("weights", "activations"):
            sizes = {"actor.0": 0.2, "actor.2": 0.2, "actor.4": head, "critic.0": 0.2, "critic.2": 0.1}
            analysis.add(step, [Observation(f"{family}/{name}", {"rms": size}) for name, size in sizes.items()])
    assert analysis.findings() == []


def test_slow_steps_of_a_timer_are_no_explosion(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("lbsummary._session.calls.time", type("", (), {"time": time.time, "perf_counter": clock.pop}))
    with Summary(tmp_path) as summary:
        for step in range(40):
            clock[:] = [1e-3 * 40 ** max(min(step - 29, 3), 0), 0.0]
            with summary.timer("data", step):
                pass
    assert main(["show", str(tmp_path)]) == 0


def test_a_nan_in_thousands_of_tensors_is_one_finding():
    analysis, names = Analysis(), [f"gradients/layers.{number}.weight" for number in range(6000)]
    for step, level in enumerate([1.0, math.nan, math.nan]):
        analysis.add(step, [Observation(name, {"rms": level}) for name in names])
    assert len(list(analysis.run.ledger)) == 1 and analysis.findings()[0].others == 5999


def test_a_list_that_is_cut_short_says_so():
    analysis = Analysis()
    for step in range(40 * 110):
        analysis.add(step, [Observation("loss", {"": 1e3 * 1.1 ** (step // 4) if step % 40 == 39 else 1.0})])
    findings = analysis.findings()
    assert sum(one.kind == "spike" for one in findings) <= 100
    assert any("not listed" in one.anomaly.evidence for one in findings)
