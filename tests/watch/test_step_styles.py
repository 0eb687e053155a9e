"""A number is that of one unwatched process, whether there is a block, and wherever it ends."""

import functools

import pytest
import torch

from jobs.loops import STYLES, Loop, Model, Training, batch, expected_series, some_loops
from launching import JOBS, LAUNCHERS, run
from lbsummary import Summary
from lbsummary.torch import watch
from reading import Log

expected_of = functools.cache(expected_series)


def assert_series(log, expected, where, tags=None):
    for tag, series in expected.items():
        if tags is None or tag.startswith(tags):
            assert tag in log.tags, (where, tag)
            assert log.series(tag) == [(step, pytest.approx(x, 2e-5, 1e-7)) for step, x in series], (where, tag)


@pytest.mark.filterwarnings("ignore:watch cannot see inside torch.compile")
@pytest.mark.parametrize(
    ("index", "loop"), list(enumerate([*some_loops(24, 0), Loop(scaler=True, update="two")])), ids=str
)
def test_one_process(tmp_path, monkeypatch, index, loop):
    monkeypatch.setenv("LBSUMMARY_KERNEL", "numpy" if index % 10 else "torch")
    torch.compiler.reset()
    unwatched = Training(loop).run()
    for style in STYLES:
        with Summary(tmp_path / style) as summary:
            training = Training(loop)
            watcher = watch(training.inner if index % 2 else training.call, summary, every=1, stats=["2norm", "max"])
            assert all(map(torch.equal, training.run(watcher, style), unwatched))
        assert_series(Log(tmp_path / style), expected_of(loop), style)


@pytest.fixture(scope="module", params=LAUNCHERS)
def job(request, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("styles"), {"JOB_USES_TORCH": "1", "LBSUMMARY_KERNEL": "numpy"}
    return run(folder, JOBS / "step_styles.py", launcher=request.param, ranks=2, env=env, preload="torch._dynamo")


def outcome(job, name):
    facts = job.result(name, 0)
    assert facts["error"] is None, (name, facts)
    return [one for one in facts["warnings"] if "inside torch.compile" not in one], Log(job.folder / name)


def test_two_ranks(job):
    for name, fields in job.result("runs", 0)["runs"]:
        warnings, log = outcome(job, name)
        assert warnings == [] and all(job.result(name, rank)["is_same"] for rank in range(2)), (name, fields)
        assert_series(log, expected_of(Loop(*fields)), (name, fields))


def first_steps(count):
    expected = expected_of(Loop(update=".data"))
    return {tag: series[:count] for tag, series in expected.items() if tag != "vitals/loss"}


def test_gradients_that_are_averaged_and_applied_by_hand_are_right_or_left_out(job):
    warnings, log = outcome(job, "left")
    assert warnings == []
    assert_series(log, first_steps(2), "left")
    warnings, log = outcome(job, "cleared")
    assert_series(log, first_steps(2), "cleared", ("weights", "activations"))
    assert "they differ" in warnings[0] and not any("gradient" in tag for tag in log.tags)


def test_copies_that_drift_apart_do_not_become_shards(job):
    _, log = outcome(job, "never_averaged")
    assert "diverged" in log.text("_overview/anomalies")
    norms, (expected,) = log.series("weights/first.weight/2norm"), first_steps(1)["weights/first.weight/2norm"]
    assert (
        len(norms) > 1 and norms[0][1] == pytest.approx(expected[1]) and norms[1][1] == pytest.approx(norms[0][1], 0.1)
    )


def test_shards_without_a_wrapper_add_up_also_if_they_began_as_one_constant(job):
    log = outcome(job, "shards")[1]
    assert log.series("weights/weight/2norm") == [(step, pytest.approx(125**0.5)) for step in range(2)]
    assert log.series("weights/bias/2norm")[1] == (1, pytest.approx(15**0.5))
    assert log.series("gradients/total_2norm") == log.series("vitals/gradient_2norm") == [(1, pytest.approx(15**0.5))]


def test_ranks_with_one_batch_each_count(job):
    log = outcome(job, "same_batch")[1]
    counts = [log.histogram(f"activations/{name}/histogram").num for name in ("first", "positions")]
    assert counts == [2 * Model().first(batch(0)).numel(), 2 * 4 * 8]


def test_a_rank_that_has_run_out_of_inputs_keeps_count(job):
    if not (job.folder / "uneven").exists():
        pytest.skip("DDP runs in the other launch")
    warnings, log = outcome(job, "uneven")
    assert warnings == [] and [step for step, _ in log.series("vitals/gradient_2norm")] == list(range(6))


def test_main_grad_is_the_gradient(job):
    warnings, log = outcome(job, "main_grad")
    assert warnings == []
    assert_series(log, first_steps(1), "main_grad")


def test_what_only_rank_0_saw_is_marked_as_its_own(job):
    warnings, log = outcome(job, "rank_0_writes")
    assert warnings == [] and not any(tag.startswith(("activations", "vitals/loss")) for tag in log.tags)
    assert_series(log, expected_of(Loop()), "rank 0", ("weights", "gradients", "vitals/gradient"))
    alone = outcome(job, "rank_0_alone")[1]
    for tag in ("vitals/loss", "activations/last/max"):
        assert log.series(f"rank0/{tag}") == alone.series(tag)
