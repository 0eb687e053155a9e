"""A real process, and a disk, a folder or a memory that fails it."""

import textwrap

import pytest

from launching import run
from lbsummary import Summary, SummaryError
from reading import Log, tensorboard

PRELUDE = """
import os, resource, sys, time, warnings
import numpy as np
sys.modules["torch"] = None
from lbsummary import *
def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
def train(summary, steps):
    for step in steps:
        summary.reduce_scalar("s", step, step)
        summary.flush()
"""


def script(folder, text, **options):
    return run(folder, "-c", PRELUDE + textwrap.dedent(text), **options)


@pytest.mark.parametrize("limit", [0, 20, 333])
def test_events_are_held_until_space_returns(tmp_path, limit):
    finished = script(
        tmp_path,
        f"""
        warnings.simplefilter("always")
        limit_files({limit})
        with Summary("log") as summary:
            train(summary, range(50))
            limit_files(resource.RLIM_INFINITY)
            train(summary, range(50, 60))
        """,
    )
    assert finished.err.count("events are held") == 1 and "File too large" in finished.err
    assert Log(tmp_path / "log").series("s") == [(step, step) for step in range(60)]


def test_close_raises_if_events_are_left(tmp_path):
    finished = script(tmp_path, 'limit_files(333)\nwith Summary("log") as s: train(s, range(50))', check=False)
    assert "SummaryError" in finished.err and "bytes of events are lost" in finished.err
    series = Log(tmp_path / "log").series("s")
    assert 3 < len(series) < 50 and series == [(step, step) for step in range(len(series))]


def test_a_full_disk_does_not_mask_the_users_exception(tmp_path):
    text = 'limit_files(0)\nwith Summary("log") as s:\n  train(s, [0])\n  raise KeyError("mine")'
    finished = script(tmp_path, text, check=False)
    assert finished.err.endswith("KeyError: 'mine'\n") and "During handling" not in finished.err


def test_limits_refuse_under_a_cap_on_memory(tmp_path):
    finished = script(
        tmp_path,
        """
        def refused(call):
            try:
                call()
            except (ValueError, SummaryError) as error:
                print(str(error)[-250:])

        def cap(more):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))

        summary, text = Summary("log"), "x" * 2**24
        train(summary, [0])
        cap(2**27)
        refused(lambda: summary.reduce_scalar("t" * 1025, 1, 0))
        refused(lambda: summary.reduce_image("i", np.broadcast_to(0.0, (2**13, 2**13 + 1)), 0))
        refused(lambda: summary.report_image("i", "png", np.broadcast_to(0.0, 2**40), (1, 2**20, 2**20), 0))
        refused(lambda: summary.report_text("t", text + "x", 0))
        cap(2**30 + 2**27)
        refused(lambda: [summary.report_text("t", text, step) for step in range(999)])
        cap(2**31 + 2**29)
        limit_files(1000)
        summary.flush()
        refused(lambda: [(summary.report_text("t", text, step), summary.flush()) for step in range(999, 1999)])
        os._exit(sys.stdout.flush() or 0)
        """,
    )
    limits = ["1,024 characters", "(64 Mi)", "(64 Mi)", "(16 MiB)", "1 GiB pending", "1 GiB of held events"]
    assert all(limit in line for limit, line in zip(limits, finished.out.splitlines(), strict=True))
    assert Log(tmp_path / "log").series("s") == [(0, 0)]


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "raise KeyError"])
def test_a_forked_child_writes_nothing_and_the_parent_everything(tmp_path, ending):
    script(
        tmp_path,
        f"""
        summary = Summary("log")
        summary.reduce_scalar("s", 1, 1)
        if os.fork() == 0:
            train(summary, [7])
            sys.exit()
        os.wait()
        del summary
        {ending}
        """,
        check=False,
    )
    assert Log(tmp_path / "log").series("s") == [(1, 1)]


def test_a_multiprocessing_worker_may_leave_its_own_summary_open(tmp_path):
    script(
        tmp_path,
        """
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=lambda: Summary("log").reduce_scalar("s", 1, 1))
        worker.start(), worker.join(60)
        """,
    )
    assert Log(tmp_path / "log").series("s") == [(1, 1)]


def test_later_runs_sort_last_and_overwrite_nothing(tmp_path):
    (tmp_path / "events.out.tfevents.4000000000.zebra").touch()  # From a host whose clock is ahead.
    for step in range(12):
        with Summary(tmp_path) as summary:
            summary.reduce_scalar("s", step, step)
    assert len(list(tmp_path.iterdir())) == 13 and min(tmp_path.iterdir()).name.endswith("zebra")
    assert Log(tmp_path).series("s") == [(step, step) for step in range(12)]


def test_a_url_is_refused_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SummaryError, match="is a URL"):
        Summary(type(tmp_path)("gs://bucket/run"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_resume_in_a_running_tensorboard(tmp_path, load_fast):
    def train(folder, run_number, steps, resume_step, evaluations):
        with Summary(tmp_path / folder, resume_step=resume_step) as summary:
            for step in steps:
                summary.reduce_scalar("loss", run_number, step)
                if step in evaluations:
                    summary.reduce_stats("rare", [run_number], step)
                    summary.report_text("note", str(run_number), step)
                    summary.reduce_image("image", [[run_number]], step)
                summary.flush()

    for folder in ("once", "twice"):
        train(folder, 1, range(10), None, (2, 6, 9))
        train(folder, 2, range(5, 9), 5, (8,))
    train("twice", 3, [8], 7, ())
    expected = {"once": ([1] * 5 + [2] * 4, [2, 8]), "twice": ([1] * 5 + [2] * 2 + [3], [2])}
    with tensorboard(tmp_path, load_fast) as get:
        for folder, (losses, rare) in expected.items():
            get("scalars/scalars", lambda points, want=losses: [p[2] for p in points] == want, run=folder, tag="loss")
            assert [point[1] for point in get("scalars/scalars", run=folder, tag="rare/mean")] == rare
            assert [point[1] for point in get("histograms/histograms", run=folder, tag="rare/histogram")] == rare
            assert [point["step"] for point in get("text/text", run=folder, tag="note")] == rare
            assert [point["step"] for point in get("images/images", run=folder, tag="image")] == rare
