"""Real ranks that are killed, crash or hang: what their log holds, and what it and the console say."""

import math
import re
import signal

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from launching import JOBS, LAUNCHERS, WITHOUT_TORCH, run
from lbsummary import Summary
from lbsummary._cli import main
from reading import Log, read_runs

JOB = JOBS / "survival.py"
WRITER = """
import os, signal, time, lbsummary
writer = lbsummary.SummaryWriter("log")
for step in range(60):
    writer.add_scalar("loss", step, step)
time.sleep(1)
os.kill(os.getpid(), signal.SIGTERM)
"""


def launch(folder, launcher, *arguments, ranks=3):
    preload = None if launcher == "mpirun" else "torch.distributed"
    return run(folder, JOB, *arguments, launcher=launcher, ranks=ranks, check=False, timeout=120, preload=preload)


def shown(folder, capsys):
    """The exit status of `show`, and its verdict in one line."""
    status = main(["show", str(folder)])
    return status, " ".join(capsys.readouterr().out.split("\n\n")[0].split())


def said(job):
    return re.findall(r"^lbsummary: (step .*)", job.err, re.MULTILINE)


def test_a_writer_that_is_killed_a_second_after_its_last_call_has_lost_nothing(tmp_path):
    assert run(tmp_path, "-c", WRITER, env=WITHOUT_TORCH, check=False).status == -signal.SIGTERM
    assert Log(tmp_path / "log").series("loss") == [(step, step) for step in range(60)]
    assert b"lbsummary" not in next((tmp_path / "log").iterdir()).read_bytes()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_killed_job_keeps_the_steps_that_all_ranks_have_passed(tmp_path, launcher, capsys):
    job = launch(tmp_path, launcher, "killed")
    assert job.status != 0 and not said(job)
    for name, steps in [("never", 59), ("seldom", 59), ("one", 60)]:
        assert Log(tmp_path / name).series("loss") == [(step, 2) for step in range(steps)], job.err
    assert Log(tmp_path / "one").series("mine") == [(step, step) for step in range(50, 55)]
    status, verdict = shown(tmp_path / "never", capsys)
    assert status == 0 and verdict.endswith("The run has not ended: it is still going, or was killed.")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_nan_survives_the_crash_of_its_rank_while_the_others_wait_in_a_collective(tmp_path, launcher, capsys):
    job = run(
        tmp_path, *["-m", "mpi4py"] * (launcher == "mpirun"), JOB, "crashed", launcher=launcher, ranks=2, check=False
    )
    step, value = Log(tmp_path / "log").series("loss")[-1]
    assert job.status != 0 and step == 60 and math.isnan(value)
    crash = r"step 60 +crash +on rank 1: OSError: cannot read ftp://127.0.0.1:1/data, at survival.py:\d+ in crashed"
    assert re.fullmatch(crash, said(job)[0])
    status, verdict = shown(tmp_path / "log", capsys)
    assert status == 1 and re.search(crash, verdict) and "The run has crashed." in verdict
    assert b"hunter2" not in next((tmp_path / "log").iterdir()).read_bytes()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_hang_is_named_and_stored_unless_the_job_goes_on(tmp_path, launcher, capsys):
    job = launch(tmp_path, launcher, "hung")
    hang = (
        r"step 20 +hang +on rank 2: no rank has recorded for 3 s. "
        r"Rank 2 is at survival.py:\d+ in next_batch; ranks 0-1 are at \w+.py:\d+ in [\w<>]+"
    )
    assert len(said(job)) == 2 and all(re.fullmatch(hang, line) for line in said(job)), job.err
    status, verdict = shown(tmp_path / "log", capsys)
    assert status == 1 and re.search(hang, verdict) and "it hangs, or was killed as it hung" in verdict
    assert Log(tmp_path / "log").series("loss") == [(step, 2) for step in range(21)]
    status, verdict = shown(tmp_path / "goes_on", capsys)
    assert status == 0 and verdict.startswith("No anomalies.") and verdict.endswith("ended in good order.")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(("victim", "words"), [(1, "Rank 1 does not answer"), (0, "rank 0 has not answered for 3 s")])
def test_a_frozen_rank_is_named(tmp_path, launcher, victim, words):
    job = launch(tmp_path, launcher, "frozen", victim)
    assert f"hang  on rank {victim}: " in said(job)[0] and words in said(job)[0], job.err


@pytest.mark.mpi
def test_a_flush_changes_no_value_and_warnings_are_stored(tmp_path, capsys):
    job = launch(tmp_path, "mpirun", "warned", ranks=2)
    assert job.status == 0, job.err
    series = read_runs(tmp_path)["log"]
    assert [(point.step, point.value) for point in series["epoch"].points][-1] == (2, 2)
    assert dict(Log(tmp_path / "log").series("epoch")) == {0: 2, 1: 2, 2: 2}
    assert Log(tmp_path / "log").series("restarts") == [(0, 4), (1, 4), (0, 3), (1, 3)]
    timer = Log(tmp_path / "timer")
    assert all(timer.series(tag)[-1][1] >= 0.2 for tag in timer.tags if tag.endswith(("/min", "/max")))
    assert {"work/min", "work/max"} <= timer.tags
    status, verdict = shown(tmp_path / "log", capsys)
    assert status == 0 and "ended in good order. Warning: 'restarts' goes back to step 0" in verdict


@pytest.mark.mpi
def test_an_anomaly_before_the_step_of_a_resume_stands(tmp_path, capsys):
    job = launch(tmp_path, "mpirun", "resumed")
    assert job.status == 0, job.err
    status, verdict = shown(tmp_path / "log", capsys)
    assert status == 1 and "straggler load on rank 1" in verdict and "nonfinite" not in verdict
    card = Log(tmp_path / "log").text("_overview/anomalies").partition("<!--")[0]
    assert "straggler" in card and "nonfinite" not in card and "No anomalies" not in card


def test_the_markers_of_a_resume_hold_no_number(tmp_path):
    for first, resume_step in [(0, None), (6, 5)]:
        with Summary(tmp_path, resume_step=resume_step) as summary:
            for step in range(first, 8):
                summary.reduce_stats("x", [1.0, 2.0], step, stats=["mean", "histogram"])
    events = LegacyEventFileLoader(str(max(tmp_path.iterdir()))).Load()
    values = [value for event in events for value in event.summary.value]
    assert [value.simple_value for value in values if value.HasField("simple_value")] == [1.5] * 2
    assert len(values) == 2 * 2 + 2 and not any(value.HasField("tensor") for value in values)
