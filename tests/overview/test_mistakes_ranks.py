"""The exact checks between ranks, under DDP and in training that mpi4py averages by hand."""

import pytest

from launching import JOBS, LAUNCHERS, run
from lbsummary._cli import main
from lbsummary._overview import Anomaly
from reading import Log


@pytest.fixture(scope="module", params=LAUNCHERS)
def job(request, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("mistakes"), {"env": {"JOB_USES_TORCH": "1"}, "preload": "torch._dynamo"}
    finished = run(folder, JOBS / "mistakes.py", launcher=request.param, ranks=3, **options)
    finished.has_ddp = request.param == "torchrun"
    return finished


def found(job, name):
    facts = job.result(name, 0)
    assert facts["error"] is None, facts
    return [Anomaly(*fields) for fields in facts["found"]]


@pytest.mark.parametrize("name", ["healthy", "other_targets", "slices", "expected"])
def test_silent_on(job, name):
    assert found(job, name) == [] and main(["show", str(job.folder / name)]) == 0


@pytest.mark.parametrize(
    ("name", "step", "tag", "rank", "words"),
    [
        ("never_averaged", 0, "gradients/", 1, "not been seen equal"),
        ("once_not_averaged", 5, "gradients/", 1, "last equal at step 4"),
        ("skipped", 9, "gradients/", 1, "skip no update"),
        ("drift", 100, "weights/3.weight", 2, "last equal at step 64"),
        ("drift_unrecorded", 100, "weights/3.weight", 2, "last equal at step 64"),
        ("copies", 3, "w", 1, "last equal at step 2"),
    ],
)
def test_copies_that_differ_are_one_line(job, name, step, tag, rank, words):
    (anomaly,) = found(job, name)
    assert (anomaly.step, anomaly.kind, anomaly.rank) == (step, "diverged", rank)
    assert anomaly.name.startswith(tag) and words in anomaly.evidence
    assert main(["show", str(job.folder / name)]) == 1


def test_copies_that_differ_keep_their_charts(job):
    log = Log(job.folder / "never_averaged")
    for tag in ("weights/0.weight/max", "gradients/0.weight/max"):
        assert [step for step, _ in log.series(tag)] == [0, 1, 2, 4, 8]
    # Without a wrapper, the norm's constant weights may be shards, until the first update has told.
    assert all("step 0" in warning and not job.has_ddp for warning in job.result("never_averaged", 0)["warnings"])
    assert [step for step, _ in Log(job.folder / "drift_unrecorded").series("weights/3.weight/max")] == [0]


@pytest.mark.parametrize(("name", "words"), [("same_data", "all ranks"), ("two_with_the_same_data", "ranks 1")])
def test_the_same_batch(job, name, words):
    (anomaly,) = found(job, name)
    assert (anomaly.step, anomaly.kind) == (0, "same_data") and anomaly.evidence.startswith(words)


def test_without_a_wrapper(job):
    if job.has_ddp:
        pytest.skip("DDP broadcasts and averages by itself")
    assert found(job, "by_hand") == found(job, "served") == []
    norms = Log(job.folder / "served").series("weights/1.weight/2norm")
    assert [step for step, _ in norms] == [0, 1, 2, 4, 8, 16]
    assert [norm for _, norm in norms] == pytest.approx([8**0.5] * len(norms), 0.01)
    assert [(anomaly.step, anomaly.kind) for anomaly in found(job, "by_hand_never_averaged")] == [(2, "diverged")]
    (anomaly,) = found(job, "never_broadcast")
    assert anomaly.kind == "diverged" and "Broadcast" in anomaly.evidence


def test_one_ranks_number_is_named(job):
    assert [anomaly[:4] for anomaly in found(job, "numbers")] == [
        (40, "loss", "spike", 1),
        (50, "score", "nonfinite", 1),
    ]
