"""`Summary(overview=True)` and `timer`, for programs that record by themselves."""

import math

import numpy as np
import pytest

from launching import JOBS, WITHOUT_TORCH, run
from lbsummary import Summary
from lbsummary._cli import main
from lbsummary._overview import Analysis, Observation
from lbsummary._overview.observations import Leader
from reading import Log


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return run(folder, JOBS / "plain_overview.py", launcher="mpirun", ranks=4, env=WITHOUT_TORCH)


def found(job, name):
    facts = job.result(name, 0)
    assert facts["error"] is None and job.result(name, 1)["found"] == [], facts
    return [tuple(anomaly) for anomaly in facts["found"]]


@pytest.mark.mpi
def test_a_solver_that_goes_unstable_on_one_rank(job, capsys):
    ((step, _, kind, rank),) = found(job, "unstable")
    onset = next(step for step, value in Log(job.folder / "unstable").series("temperature/max") if value > 1.5)
    assert (kind, rank) == ("exploding", 3) and onset - 3 <= step <= onset + 4
    assert "_overview/tensors" in Log(job.folder / "unstable").tags
    assert main(["show", str(job.folder / "unstable")]) == 1 and "on rank 3: grew from" in capsys.readouterr().out
    assert main(["show", str(job.folder / "unstable_unwatched")]) == 1 and "exploding" in capsys.readouterr().out
    assert not any(tag.startswith("_overview") for tag in Log(job.folder / "unstable_unwatched").tags)


@pytest.mark.mpi
def test_a_field_that_fills_up_is_healthy_and_a_nan_has_its_rank(job):
    assert found(job, "filling") == [] and found(job, "nan") == [(3, "pressure", "nonfinite", 2)]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "rank", "words"), [("nan_in_a_copy", 2, "rank 2"), ("inf_in_two_copies", None, "ranks 1, 3")]
)
def test_a_nan_in_a_copy_that_is_not_written_is_listed(job, name, rank, words):
    assert found(job, name) == [(0, "weights/w", "diverged", 1), (3, "weights/w", "nonfinite", rank)]
    drift, nonfinite = job.result(name, 0)["warnings"]
    assert "step 0" in drift and "NaN" not in drift
    assert "step 3" in nonfinite and nonfinite.endswith(f"NaN or Inf on {words}")
    assert Log(job.folder / name).series("weights/w/max") == [(step, 1) for step in range(6)]


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["slow", "slow_by_the_clock"])
def test_a_slow_rank_and_a_bad_loss(job, name):
    (step, *straggler), spike = found(job, name)
    assert step <= 5 and straggler == ["compute", "straggler", 2] and spike == (20, "train/loss", "spike", 1)
    log = Log(job.folder / name)
    assert [step for step, _ in log.series("compute/max")] == list(range(25)) and job.result(name, 0)["warnings"] == []
    assert (
        min(value for _, value in log.series("compute/max")[3:]) >= 0.04 and log.histogram("compute/histogram").num == 4
    )
    assert {f"_overview/ranks/{tag}" for tag in ("compute", "load", "samples")} <= log.tags
    redness = -np.diff(log.pixels("_overview/ranks/compute")[20:187, 200:280, ::2].astype(int), axis=2)
    assert np.median(redness.reshape(167, -1)[:164].reshape(4, -1), 1).argmax() == 2


def add_times(analysis, tag, step, times):
    leaders = sorted((Leader(seconds, rank) for rank, seconds in enumerate(times)), reverse=True)
    analysis.add(step, [Observation(tag, {"": np.mean(times)}, leaders=leaders, is_of_each_rank=True, is_time=True)])


def tensor_findings(level, steps=300):
    analysis = Analysis()
    for step in range(steps):
        analysis.add(step, [Observation("u", {"absmax": level(step)})])
    return [found.anomaly[:3] for found in analysis.findings()]


@pytest.mark.parametrize(
    "level",
    [
        pytest.param(lambda step: step**3, id="a power of time"),
        pytest.param(lambda step: 1 - math.exp(-step / 50), id="filling up"),
        pytest.param(lambda step: 1e-3 + max(step - 99, 0), id="a source that is turned on"),
        pytest.param(lambda step: 1 if step < 99 else 1e4, id="another unit"),
        pytest.param(lambda step: 0.5 ** (step % 30), id="a residual of each solve"),
        pytest.param(lambda step: abs(math.sin(step / 20)), id="a wave"),
        pytest.param(lambda step: math.erfc(60 / math.sqrt(step + 6)), id="a front that arrives"),
        pytest.param(lambda step: min(1e-40 * 10**step, 0.5), id="the foot of a wave"),
    ],
)
def test_silent_on(level):
    assert tensor_findings(level) == []


@pytest.mark.parametrize(("rate", "start", "latest"), [(3, 27, 32), (1.05, 0, 70), (1.01, 500, 900), (1e3, 50, 53)])
def test_exponential_growth_at_any_pace(rate, start, latest):
    ((step, *_),) = tensor_findings(lambda step: rate ** max(step - start, 0), latest + 20)
    assert start < step <= latest


def test_a_corrupt_value_and_an_instability_in_a_small_field():
    assert tensor_findings(lambda step: 1 if step < 50 else 1e12 / (step - 49)) == [(50, "u", "exploding")]
    ((step, *_),) = tensor_findings(lambda step: 1e-4 * (1 - 0.8**step) * 2 ** max(step - 40, 0), 60)
    assert 40 < step < 48


@pytest.mark.parametrize("tags", [("physics", "step", "mixing"), ("halo", "step", "physics")])
def test_a_rank_that_waits_is_no_straggler(tags):
    analysis, times = Analysis(), {"physics": (0.005, 0.04), "step": (0.03, 0.05)}
    for step in range(25):
        for tag in tags:
            add_times(analysis, tag, step, times.get(tag, (0.037, 0.004)))
    assert [(found.tag, found.rank) for found in analysis.findings()] == [("physics", 1)]


@pytest.mark.parametrize(("slow_steps", "expected"), [(range(100), 1), (range(0, 100, 2), 0), (range(40, 49), 0)])
def test_only_a_rank_that_is_steadily_slow_is_a_straggler(slow_steps, expected):
    analysis, rng = Analysis(), np.random.default_rng(0)
    for step in range(100):
        times = 0.05 * rng.lognormal(0, 0.4, 8) + 0.2 * (step in slow_steps) * (np.arange(8) == 5)
        add_times(analysis, "t", step, times.tolist())
    assert [(found.kind, found.rank) for found in analysis.findings()] == [("straggler", 5)] * expected


@pytest.mark.parametrize(("times", "expected"), [((1, 15, 15), []), ((1, 1, 15), [2])])
def test_an_idle_rank_makes_no_stragglers(times, expected):
    analysis = Analysis()
    for step in range(25):
        add_times(analysis, "t", step, [time / 1000 for time in times])
    assert [found.rank for found in analysis.findings()] == expected


def test_blocks_add_up_and_one_that_raises_does_not(summary, monkeypatch):
    clock = iter(range(0, 100, 2))
    monkeypatch.setattr("lbsummary._session.calls.time", type("", (), {"time": float, "perf_counter": clock.__next__}))
    for step in (1, 1, 2):
        with summary.timer("t", step):
            pass
    with pytest.raises(KeyError), summary.timer("t", 2):
        raise KeyError
    with pytest.raises(ValueError, match="step"):
        summary.timer("t", 0.5)
    summary.flush()
    assert Log(summary.logdir).series("t/mean") == [(1, 4), (2, 2)]


def test_layers_go_by_their_numbers_and_other_tags_are_no_layers(tmp_path):
    values = np.random.default_rng(0).normal(size=100)
    with Summary(tmp_path, overview=True) as summary:
        for step in range(20):
            for name in sorted(f"Dense_{number}" for number in range(12)):
                summary.reduce_stats(f"activations/{name}", values * 1e3 ** (step >= 15 and int(name[6:]) >= 7), step)
            summary.reduce_stats("loss_weights/aux", values * (step < 5), step)
            summary.reduce_scalar("loss_scale", 2.0 ** (step > 15), step)
    assert [anomaly[:3] for anomaly in summary.anomalies] == [(15, "activations/Dense_7", "exploding")]
    cards = {tag for tag in Log(tmp_path).tags if tag.startswith("_overview")}
    assert cards == {"_overview/activations", "_overview/tensors", "_overview/anomalies"}
