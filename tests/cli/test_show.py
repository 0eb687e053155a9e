"""`lbsummary show`, on the files of several writers."""

import io
import math
import re
import shutil
import sys
import tracemalloc
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorboardX
from tensorboard.summary import Writer

from launching import run
from lbsummary import Summary
from lbsummary._base.display import width_of
from lbsummary._cli import main, terminal
from lbsummary._cli.show import command
from lbsummary._cli.show.series import Series

pytestmark = pytest.mark.filterwarnings("ignore:.* NaN and .* Inf")
RELEASES = Path(__file__).parents[1] / "releases"


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments):
        status, (out, err) = main(["show", *map(str, arguments)]), capsys.readouterr()
        assert max(map(width_of, out.split("\n"))) <= 80
        return status, re.sub(", written [-0-9]+ [:0-9]+", "", out), err

    return call


def log(folder, steps=range(8), function=float, tag="loss", **options):
    with Summary(folder, **options) as summary:
        for step in steps:
            summary.reduce_scalar(tag, function(step), step)
            summary.flush()


def log_layers(folder, factor, steps=range(20), stats=None, **options):
    """`factor(step)` multiplies the second of four activations."""
    values = np.random.default_rng(0).normal(size=400)
    with Summary(folder, **options) as summary:
        for step in steps:
            for layer in range(4):
                times = factor(step) if layer == 1 else 1
                summary.reduce_stats(f"m/activations/h.{layer}", values * times, step, stats=stats)


def latest(out, tag="loss"):
    return re.search(rf"^{tag} +(\d+) +(\S+)", out, re.MULTILINE).groups()


def test_a_run(show):
    log("run")
    with Summary("run") as summary:
        summary.reduce_scalar("损失\x1b[2J\n\x9b", 0.25, 3)
        summary.reduce_scalar("long/" * 18, -1e-30, 100)
        summary.report_text("note\x07", "text", 0)
    assert show("run") == (
        0,
        "run: step 100\n\n"
        "tag                                                       step   value\n"
        "loss                                                         7       7  ▁▂▃▄▅▆▇█\n"
        "损失\\x1b[2J\\n\\x9b                                            3    0.25  ▁\n"
        f"{'long/' * 16}\n  long/long/\n"
        "                                                           100  -1e-30  ▁\n\n"
        "Not numbers: note\\x07\n",
        "",
    )
    assert show("run", "--tags", "l?ss")[1].endswith("tag   step  value\nloss     7      7  ▁▂▃▄▅▆▇█\n")
    assert "No tag matches x*" in show("run", "--tags", "x*")[1]
    assert latest(show(next(RELEASES.glob("0.1.0/run/*")))[1], r"\S+")


def test_runs_stand_side_by_side(show):
    log("runs/a")
    log("runs/b", range(4), lambda step: -step)
    log("runs/b", range(2), tag="only b")
    assert show("runs")[1] == show("runs/a", "runs/b/")[1]
    assert show("runs")[1].split("\n\n")[1].split("\n") == [
        "        a                                    b",
        "tag     step  value                          step  value",
        "loss       7      7  ▁▂▃▄▅▆▇█                   3     -3  █▆▃▁",
        "only b            -                             1      1  ▁█",
        "",
    ]
    for number in range(9):
        shutil.copytree("runs/a", f"runs/a rather long name of a run {number}")
    assert show("runs")[1].count("▁▂▃▄▅▆▇█") == 10


def test_other_writers(show):
    values = np.random.default_rng(0).normal(1, 0.1, 100)
    with tensorboardX.SummaryWriter("x") as writer:
        for step in range(10):
            writer.add_scalar("loss", math.nan if step == 8 else 0, step)
            for layer in range(3):
                writer.add_histogram(f"gradients/{layer}", values * (1e4 if (layer, step) == (1, 5) else 1), step)
    status, out, _ = show("x")
    assert status == 1 and out.startswith(
        "Anomalies\n"
        "  step 5  exploding  gradients/1: 10,000 times its usual size\n"
        "  step 8  nonfinite  loss: NaN or Inf\n\n"
    )
    assert "▁▁▁▁▁▁▁▁!▁" in out and latest(out, r"gradients/2 \(mean\)") == ("9", f"{values.mean():.6g}")
    writer = Writer("tensors")  # TensorFlow 2's form.
    writer.add_scalar("loss", 0.5, 3)
    writer.close()
    assert latest(show("tensors")[1]) == ("3", "0.5")


@pytest.mark.parametrize("stats", [None, ["2norm"], ["rms", "p50"], ["min", "max"], ["absmax"], ["histogram"]])
def test_anomalies_from_any_statistics(show, stats):
    for kind, times in {"dead": 0, "vanishing": 1e-4, "exploding": 1e4, "nonfinite": math.nan, None: 1}.items():
        log_layers(str(kind), lambda step, times=times: times if step >= 12 else 1, stats=stats)
        status, out, _ = show(kind)
        if kind is None or (kind, stats) == ("nonfinite", ["histogram"]):  # A histogram is of the finite elements.
            assert status == 0 and "Anomalies" not in out
        else:
            assert status == 1 and re.match(rf"Anomalies\n  step 12  {kind}  m/activations/h.1: .*\n\n", out)


def test_a_mask_is_no_anomaly_and_many_layers_are_counted(show):
    with Summary("run") as summary:
        summary.reduce_stats("activations/mask", [0, -math.inf], 0)
        for layer in range(9):
            summary.reduce_stats(f"activations/{layer}", [1.0], 0)
    status, out, _ = show("run")
    assert status == 0 and "from 90 tags under activations/" in out and "/mean" not in out
    assert show("run", "--tags", "activations/3")[1].count("activations/3/") == 9


def test_resumed_runs(show):
    log_layers("run", lambda step: math.nan if step >= 12 else 1)
    log("run", range(1000), tag="not again")
    log("run", range(20), lambda step: math.inf if step > 15 else step)
    assert show("run")[0] == 1
    log_layers("run", lambda _: 1, range(11, 14), ["2norm"], resume_step=11)
    status, out, _ = show("run")
    assert status == 0 and latest(out) == latest(out, "not again") == ("10", "10") and "run: step 13" in out
    with tensorboardX.SummaryWriter("run", purge_step=5, filename_suffix=".x") as writer:
        writer.add_scalar("other", 1, 5)
    next(Path("run").glob("*.x")).rename("run/events.out.tfevents.9999999999.x")
    assert latest(show("run")[1]) == ("4", "4")


def test_a_restart_without_a_marker_replaces_later_points(show):
    log("run", range(300), lambda step: math.nan if step > 200 else step)
    log("run", range(150, 160))
    status, out, _ = show("run")
    assert status == 0 and latest(out) == ("159", "159") and "!" not in out


def test_torn_and_damaged_files(show):
    log("run")
    (path,) = Path("run").iterdir()
    whole = path.read_bytes()
    for cut in (1, 4, 20, 35):
        path.write_bytes(whole[:-cut])
        status, out, err = show("run")
        assert (status, latest(out), err) == (0, ("6", "6"), "")
    path.write_bytes(whole[:-60] + b"x" + whole[-59:])
    status, out, err = show("run")
    assert status == 0 and latest(out) == ("5", "5") and "damaged at byte" in err
    path.write_bytes(b"")
    assert show("run") == (0, "run: no points\n", "")


def test_what_is_no_run(show):
    log("run")
    Path("empty").mkdir()
    Path("notes").write_text("not the kind of thing that it reads")
    status, out, err = show("missing\x1b", "empty", "notes", "run")
    assert status == 2 and latest(out) == ("7", "7")
    assert err.splitlines() == [
        "lbsummary: missing\\x1b: No such file or directory",
        "lbsummary: empty: holds no event files",
        "lbsummary: notes: not an event file",
    ]
    assert show("nonesuch://a")[0] == 2


def test_a_url_with_many_files(show):
    url = f"memory://{uuid.uuid4().hex}"
    log(f"{url}/run", append=False)
    assert len(fsspec.filesystem("memory").find(url)) > 7
    assert show(url)[1].endswith("loss     7      7  ▁▂▃▄▅▆▇█\n")
    assert show(f"{url}/other")[::2] == (2, f"lbsummary: {url}/other: holds no event files\n")


def test_the_command_needs_no_torch_and_no_utf8(tmp_path):
    log(tmp_path / "run", tag="损失")
    code = "import sys; from lbsummary._cli import main; main(['show', 'run']); assert 'torch' not in sys.modules"
    out = run(tmp_path, "-c", code, env={"PYTHONIOENCODING": "ascii"}).out
    assert out.endswith("tag           step  value\n\\u635f\\u5931     7      7  _.-:=+*#\n")


def test_follow(show, monkeypatch):
    log("whole")
    whole, growing = next(Path("whole").iterdir()).read_bytes(), Path("run/events.out.tfevents.1")

    def write(data):
        growing.parent.mkdir(exist_ok=True)
        growing.write_bytes(data)

    def interrupt():
        raise KeyboardInterrupt

    changes = [
        lambda: write(whole[:-10]),
        lambda: None,
        lambda: write(whole),
        lambda: write(whole[:-60]),
        lambda: log("run", [], resume_step=2),
        lambda: log("run", [2], lambda _: math.nan),
        interrupt,
    ]
    monkeypatch.setattr(command, "sleep", lambda _: changes.pop(0)())
    status, out, _ = show("run", "--follow")
    assert status == 1 and out.startswith("Waiting for event files") and "\x1b" not in out
    assert re.findall(r"^loss +\d+ +(\S+)", out, re.MULTILINE) == ["6", "7", "5", "1", "nan"]


def test_a_long_log_shows_progress_and_takes_little_memory(show, monkeypatch):
    values = np.random.default_rng(0).normal(size=10_000)
    with Summary("run") as summary:
        for step in range(2500):
            summary.reduce_stats("weights/w", values, step)
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(terminal, "_DELAY", 0)
    tracemalloc.start()
    out = show("run")[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert latest(out, "weights/w/max") == ("2499", f"{values.max():.6g}")
    assert peak < next(Path("run").iterdir()).stat().st_size / 4
    assert screen.getvalue().startswith("\rrun: 0%") and screen.getvalue().endswith("\r\x1b[K")


def test_an_outline_is_the_means_of_equal_stretches():
    series = Series()
    for step in range(-8, 1016):
        series.add(step, step)
    assert series.outline(4) == np.arange(-8, 1016).reshape(4, -1).mean(1).tolist() and series.points == 1024
