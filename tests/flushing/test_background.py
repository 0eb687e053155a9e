"""flush(wait=False), flush(read=) and flush_secs=: on real ranks, and in one process."""

import json
import os
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from pytest import approx

from launching import JOBS, LAUNCHERS, MPI, ROOT, run
from lbsummary import DummySummary, Summary, SummaryWarning
from lbsummary.torch import watch
from reading import Log, assert_stats
from waiting import until


@pytest.fixture(scope="module", params=LAUNCHERS)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("background")
    finished = run(folder, JOBS / "background.py", launcher=request.param, ranks=3, preload="torch")
    finished.launcher = request.param
    return finished


def facts(job, name, field):
    return [job.result(name, rank).get(field) for rank in range(3)]


def counted(job, name, tag="ranks"):
    return Log(job.folder / name).series(tag)


def test_unwaited_flushes_mix_with_waiting_ones(job):
    assert facts(job, "unwaited", "error") == [None] * 3
    assert counted(job, "unwaited") == [(step, 7) for step in range(300)]
    assert [len(said) for said in facts(job, "unwaited", "warnings")] == [1, 0, 0]


def test_values_are_read_back_in_float64(job):
    first, second = zip(*facts(job, "read", "values"), strict=True)
    own, other = approx(2 + 1 / 6, rel=1e-14), approx(2 + 2 / 3, rel=1e-14)
    assert first[0] == {"loss": own, "w/2norm": approx(5, rel=1e-14), "w/histogram": None, "absent": None}
    assert first[1:] == ({"loss": first[0]["loss"], "model1/loss": other}, {"loss": other})
    assert second == (None, {"loss": None}, {"loss": None})


def test_the_clock_writes_whole_points_while_rank_0_is_in_a_collective(job):
    assert facts(job, "clock", "error") == [None] * 3
    for name in ("clock_before_close", "clock"):
        assert dict(counted(job, name)) == dict.fromkeys(range(20), 7) and counted(job, name, "marker")[-1] == (19, 3)


def test_the_clock_must_be_on_every_rank(job):
    assert all("on every rank" in message for message in facts(job, "clock_on_one_rank", "message"))


def test_with_the_clock_a_failure_has_everything_written_at_once(job):
    assert facts(job, "clock_failure", "ranks") == [[2], [2], None]
    assert counted(job, "clock_failure") == [(0, 7)]


def test_flushing_at_different_paces_changes_no_point(job):
    assert counted(job, "paces")[-1] == (0, 7) and facts(job, "paces", "warnings") == [[]] * 3


@pytest.mark.parametrize("root_flushes", [False, True])
def test_records_after_a_caught_interrupt_are_counted(job, root_flushes):
    name = f"final{root_flushes}"
    assert counted(job, name, "final")[-1] == (1, 3) and facts(job, name, "warnings") == [[]] * 3


def test_two_summaries_may_be_closed_in_any_order(job):
    assert facts(job, "order", "error") == [None] * 3
    assert counted(job, "order_a") == counted(job, "order_b") == [(0, 7)]


def test_a_close_in_finally_does_not_hide_rank_0s_exception(job):
    assert facts(job, "finally", "error") == ["KeyError", "RankError", "RankError"]
    assert all("rank 0 left by an exception (KeyError" in message for message in facts(job, "finally", "message")[1:])
    assert counted(job, "finally") == [(0, 7)]


@pytest.mark.mpi
def test_ranks_that_exit_without_closing_at_different_times(tmp_path):
    assert "lbsummary" not in run(tmp_path, JOBS / "unclosed.py", launcher="mpirun", ranks=2, timeout=90).err
    assert Log(tmp_path / "backlog").series("ranks") == [(0, 3), (1, 3)]
    for name in ("first", "second"):
        assert Log(tmp_path / name).series("ranks") == [(0, 1), (1, 1)]


def test_a_stalled_device_is_bounded_and_named(job):
    assert facts(job, "device", "ranks") == [[1]] * 3
    assert all("rank 1 has waited for its device" in message for message in facts(job, "device", "message"))
    assert counted(job, "device") == [(0, 7)]


def test_a_stalled_disk_is_bounded_and_named(job):
    assert facts(job, "disk", "error") == ["KeyError", "RankError", "RankError"]
    assert all("rank 0 has waited for its disk" in message for message in facts(job, "disk", "message")[1:])
    assert "disk" in job.result("disk", 0)["warnings"][0]


def test_the_store_may_be_busy_or_frozen_and_no_thread_stays(job):
    if job.launcher == "mpirun":
        assert facts(job, "threads_end", "error") == [None] * 3
        return
    assert counted(job, "store_in_use") == [(step, 7) for step in range(20)]
    assert facts(job, "frozen_store", "error") == ["RankError"] * 3
    assert all("store does not answer" in message for message in facts(job, "frozen_store", "message"))


@pytest.mark.parametrize(
    ("launcher", "level"),
    [
        pytest.param("mpirun", [], marks=MPI.marks),
        pytest.param("mpirun", ["funneled"], marks=MPI.marks),
        ("torchrun", []),
    ],
)
def test_an_exit_at_any_moment_neither_loses_nor_doubles(tmp_path, launcher, level):
    trials = int(os.environ.get("SIGNAL_TRIALS", "40"))
    finished = run(tmp_path, JOBS / "signalled.py", trials, *level, launcher=launcher, ranks=3, timeout=100 + trials)
    assert facts(finished, "signalled", "error") == [None] * 3 and facts(finished, "signalled", "warnings") == [[]] * 3
    completed = [json.loads((tmp_path / f"completed.{rank}.json").read_text()) for rank in range(3)]
    for trial, counts in enumerate(zip(*completed, strict=True)):
        log = Log(tmp_path / "trials" / str(trial))
        series = log.series("ranks") if log.tags else []
        assert [step for step, _ in series] == list(range(len(series)))
        for rank, count in enumerate(counts):
            # The signal may fall between the call and the counting of it.
            digits = [int(value) >> 2 * rank & 3 for _, value in series]
            assert sum(digits) in (count, count + 1) and set(digits[: sum(digits)]) <= {1}
    for name in ("no_clock", "no_background") if level else ():
        assert all(
            "MPI_THREAD_FUNNELED" in text and "thread_level" in text for text in facts(finished, name, "message")
        )


def test_an_unwaited_flush_waits_for_no_disk_and_warns_later(summary, monkeypatch):
    released, pwrite = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: released.wait(30) and pwrite(*arguments))
    for step in range(3):
        summary.reduce_mean("s", step, step)
        summary.flush(wait=False)
    summary.reduce_mean("bad", np.nan, 0)
    assert Log(summary.logdir).tags == set()
    with pytest.warns(SummaryWarning, match="'bad' holds 1 NaN") as caught:
        summary.flush(wait=False)
        released.set()
        summary.flush()
    assert caught[0].filename == __file__ and Log(summary.logdir).series("s") == [(0, 0), (1, 1), (2, 2)]


def test_reading_needs_a_waiting_flush(summary, tmp_path):
    with Summary(tmp_path / "clock", flush_secs=5) as clocked:
        for call in (lambda: summary.flush(wait=False, read=["a"]), lambda: clocked.flush(read=["a"])):
            with pytest.raises(ValueError, match="read= needs"):
                call()
    with pytest.raises(TypeError, match="list of tags"):
        summary.flush(read="loss")
    assert summary.flush(read=[]) == {} and DummySummary().flush(read=["a"]) == {"a": None}


def test_the_clock_of_one_process(tmp_path):
    with Summary(tmp_path / "slow", flush_secs=1000) as slow, Summary(tmp_path / "quick", flush_secs=0.05) as quick:
        for summary in (slow, quick):
            summary.sum_reduce_scalar("s", 1, 0)
        slow.flush()
        assert Log(slow.logdir).series("s") == [(0, 1)]
        until(lambda: Log(quick.logdir).tags)
        for _ in range(2):
            quick.sum_reduce_scalar("s", 2, 0)
            quick.flush()
    assert Log(quick.logdir).series("s") == [(0, 1), (0, 3), (0, 5)]


def test_the_clock_does_not_cut_between_micro_batches(tmp_path):
    model = torch.nn.Linear(2, 1)
    with Summary(tmp_path, flush_secs=0.02) as summary, watch(model, summary, activations=False) as watcher:
        for _ in range(2):
            with watcher.step(0):
                model(torch.ones(2)).backward()
            time.sleep(0.2)
        torch.optim.SGD(model.parameters(), lr=0).step()
        until(lambda: Log(tmp_path).tags)
    assert_stats(Log(tmp_path), "gradients/weight", [2, 2])
    assert Log(tmp_path).scalar("gradients/total_2norm") == approx(12**0.5)


def test_a_summary_that_is_never_flushed_writes_the_steps_that_it_has_passed(summary):
    for step in range(3):
        summary.reduce_scalar("s", step, step)
    until(lambda: Log(summary.logdir).tags)
    assert Log(summary.logdir).series("s") == [(0, 0), (1, 1)]


def test_calls_of_one_key_take_no_more_room_without_a_flush(summary, written, monkeypatch):
    monkeypatch.setattr("lbsummary._flushing.pending.MOST_BYTES", 2**25)
    for _ in range(2000):
        summary.reduce_histogram("h", np.arange(2000), 0)
    assert written().histogram("h").num == 2000 * 2000


@pytest.mark.parametrize("harm", ["folder", "file", "replace", "truncate"])
def test_a_log_that_is_taken_away_goes_on_in_a_new_file(tmp_path, monkeypatch, harm):
    monkeypatch.chdir(tmp_path)
    with Summary("log") as summary, pytest.warns(SummaryWarning, match="later points go to a new file") as caught:
        monkeypatch.chdir("/")
        for step in range(4):
            summary.reduce_scalar("s", step, step)
            summary.flush()
            path = max((tmp_path / "log").iterdir())
            if step < 2 and harm == "folder":
                shutil.rmtree(path.parent)
            elif step < 2 and harm == "truncate":
                os.truncate(path, 0)
            elif step < 2:
                path.unlink()
                path.touch() if harm == "replace" else None
    assert len(caught) == 1 and Log(tmp_path / "log").series("s") == [(2, 2), (3, 3)]


def test_a_forked_data_loader_beside_background_flushing(tmp_path):
    with Summary(tmp_path, flush_secs=0.01) as summary:
        for epoch in range(3):
            loader = torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork", timeout=60)
            for item in loader:
                summary.reduce_scalar("s", item, 8 * epoch + int(item))
    assert Log(tmp_path).series("s") == [(step, step % 8) for step in range(24)]


@pytest.mark.mpi
def test_the_manuals_recipe_for_sigterm_works_when_a_rank_has_finished(tmp_path):
    (recipe,) = [code for code in (ROOT / "docs/clusters.md").read_text().split("```") if "signal.signal(" in code]
    run(tmp_path, JOBS / "terminated.py", recipe.removeprefix("python"), launcher="mpirun", ranks=2)
    assert Log(tmp_path / "log").scalar("pending") == 1
