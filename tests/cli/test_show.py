"""`lbsummary show`, on the files of several writers."""

import io
import json
import math
import random
import re
import shutil
import struct
import sys
import tracemalloc
import uuid
from pathlib import Path

import fsspec
import ml_dtypes
import numpy as np
import pytest
import tensorboardX
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary import Writer
from tensorboard.util.tensor_util import make_ndarray

from launching import run
from lbsummary import Summary, SummaryWriter
from lbsummary._base.display import width_of
from lbsummary._cli import main, terminal
from lbsummary._cli.logs import run as reader
from lbsummary._cli.logs import show as command
from lbsummary._cli.logs.contents import Series
from lbsummary._cli.logs.places import Place
from lbsummary._events.framing import _checksum, framed
from reading import read_runs, tensorboard, without_ending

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
        "No anomalies. Checked at 9 steps: 3 scalars for NaN and Inf, 1 loss curve for\n  spikes.\n"
        "The run has ended in good order.\n\n"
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
    assert show("runs")[1].split("\n\n")[3].split("\n") == [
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
        if kind is None:
            assert status == 0 and "Anomalies" not in out
        else:
            assert status == 1 and re.match(
                rf"Anomalies\n  step 12  {kind}  m/activations/h.1: .*\nThe run has ended in good order.\n", out
            )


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
    assert status == 0 and latest(out) == ("159", "159") and "!" not in out.replace("!verdict", "")


def test_a_later_run_with_other_tags_or_steps_replaces_no_anomaly(show):
    log("run", range(30), lambda step: math.nan if step == 20 else step)
    log("run", range(30), tag="accuracy")
    log("run", range(30, 40))
    assert show("run")[0] == 1


def test_torn_and_damaged_files(show):
    log("run")
    (path,) = Path("run").iterdir()
    whole = without_ending(path.read_bytes())
    for cut in (1, 4, 20, 35):
        path.write_bytes(whole[:-cut])
        status, out, err = show("run")
        assert (status, latest(out), err) == (0, ("6", "6"), "")
    path.write_bytes(whole[:-60] + b"x" + whole[-59:])
    status, out, err = show("run")
    assert status == 2 and latest(out) == ("5", "5") and "damaged at byte" in err and out.startswith("No verdict")
    path.write_bytes(b"")
    assert show("run") == (2, "No verdict: the run has no points.\n\nrun: no points\n", "")


def test_damage_is_never_fine(show):
    log("run", function=lambda step: math.nan if step == 5 else 1)
    (path,) = Path("run").iterdir()
    whole = path.read_bytes()
    for place, expected in ((0, 2), (whole.index(b"loss") + 200, 2), (len(whole) - 10, 1)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        status, out, err = show("run")
        assert status == expected and "is damaged" in out and "damaged at byte" in err
    endless = struct.pack("<Q", 2**62)
    path.write_bytes(endless + _checksum(endless) + whole)
    assert show("run")[::2] == (
        2,
        f"lbsummary: run: {path.name}: damaged at byte 0; the last {len(whole) + 12:,} bytes are not read\n",
    )
    path.unlink()
    log("run")
    path.symlink_to("gone")
    assert show("run")[::2] == (2, f"lbsummary: {path}: No such file or directory\n")


def test_a_verdict_for_each_run(show):
    log_layers("runs/healthy", lambda _: 1, stats=["histogram"])
    with SummaryWriter("runs/lines") as writer:
        writer.add_scalars("fit", {"a": 1}, 0)
    with Summary("runs/words") as summary:
        summary.report_text("note", "text", 0)
    status, out, _ = show("runs")
    assert status == 0 and out.split("\n\n")[:3] == [
        "healthy: No anomalies. Checked at 20 steps: the size of 4 tensors.\nhealthy: The run has ended in good order.",
        "lines/fit/a: No anomalies. Checked at 1 step: 1 scalar for NaN and Inf.",
        "words: No anomalies. The run has no numbers to check.\nwords: The run has ended in good order.",
    ]
    write_card("runs/cards", "No anomalies.")
    status, out, _ = show("runs")
    assert status == 2 and out.startswith("cards: No verdict: the run has no points.")


def write_card(folder, text):
    tensor = TensorProto(dtype="DT_STRING", string_val=[text.encode()])
    card = point(0, "_overview/anomalies", tensor=tensor, metadata={"plugin_data": {"plugin_name": "text"}})
    write_events(f"{folder}/events.out.tfevents.1", [card])


def test_a_stored_list_may_be_hostile(show):
    def stored(row, version=1):
        write_card("run", f'text\n\n<!-- lbsummary {version} {{"author": "a", "anomalies": [{row}]}} -->')
        return show("run")

    log("run")
    status, out, _ = stored(json.dumps([-(2**63), "a\x1b", "\x1b[2J\n损" * 99, 2**62, "e\x07\udc80"]))
    assert status == 1 and r"\x1b[2J\n" in out and out.replace("\n", "").isprintable()
    rows = [f'[{step}, "a", "b", {rank}, ""]' for step, rank in (("1e999", 0), ("1e300", 0), ("NaN", 0), (0, "1e99"))]
    for status, out, err in [*map(stored, [*rows, "[" * 10**5, "[1]"]), stored("", version=99)]:
        assert status == 2 and out.startswith("No verdict") and "list of anomalies at step 0 is damaged" in err


def test_a_link_does_not_hide_its_run(show):
    log("runs/run", function=lambda _: math.nan), log("runs/zz"), log("elsewhere")
    for link, target in {"latest": "run", "outside": "../elsewhere", "run/loop": ".."}.items():
        Path("runs", link).symlink_to(target)
    status, out, _ = show("runs")
    assert status == 1 and "Anomalies in run\n" in out
    assert re.findall(r"^(\S+): step 7", out, re.MULTILINE) == ["outside", "run", "zz"]


@pytest.mark.parametrize("window", [4096, 0])
def test_writers_that_take_turns_do_not_replace_each_other(show, monkeypatch, window):
    def write(folder, *files):
        for number, points in enumerate(files):
            events = [Event(file_version="brain.Event:2")]
            for time, step, value in points:
                marker = Event(step=step, session_log=SessionLog(status=SessionLog.START))
                events.append(marker if value is None else point(step, "loss", simple_value=value))
                events[-1].wall_time = time
            write_events(f"{folder}/events.out.tfevents.{number}", events)
        followed.read()
        status, out, _ = show(folder)
        return status, {step: value for _, step, value in points_read(folder) if value == value}, latest(out)

    monkeypatch.setattr(reader, "_WINDOW_POINTS", window)
    followed = command.Runs(["turns"], follow=True)
    first, second = [(1, 0, 1), (3, 1, 1), (5, 2, 1), (7, 3, math.nan)], [(2, 0, 2), (4, 1, 2), (4.5, 2, 2)]
    assert write("turns", first[:3], second[:1]) == (0, {0: 2, 1: 1, 2: 1}, ("2", "1"))
    assert write("turns", first, second) == (1, {0: 2, 1: 2, 2: 1}, ("3", "nan"))
    assert write("turns", first, [*second, (8, 3, 2), (9, 4, 2)]) == (1, {0: 2, 1: 2, 2: 1, 4: 2}, ("4", "2"))
    assert followed.status() == 1 and latest(followed.page()) == ("4", "2")
    assert write("restarted", first, second, [(10, 2, 3)]) == (0, {0: 2, 1: 2, 2: 3}, ("2", "3"))
    assert write("marked", first, [(6, 1, None), (6, 1, None)]) == (1, {0: 1}, ("3", "nan"))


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
    whole, growing = without_ending(next(Path("whole").iterdir()).read_bytes()), Path("run/events.out.tfevents.1")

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


def write_events(path, events):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_bytes(b"".join(framed(event.SerializeToString()) for event in events))


def point(step, tag, **value):
    return Event(step=step, wall_time=1, summary={"value": [{"tag": tag, **value}]})


@pytest.mark.parametrize("as_bytes", [False, True])
def test_tensor_scalars_of_every_type(show, as_bytes):
    cases = {
        "HALF": (np.float16(np.nan), "half_val"),
        "BFLOAT16": (ml_dtypes.bfloat16(-2.5), "half_val"),
        "FLOAT": (np.float32(0.25), "float_val"),
        "DOUBLE": (np.float64(1e300), "double_val"),
        "BOOL": (np.True_, "bool_val"),
    }
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        limits, field = np.iinfo(name), f"{name}_val" if name in ("int64", "uint32", "uint64") else "int_val"
        cases[name.upper()] = np.dtype(name).type(limits.min or limits.max), field
    events = []
    for name, (value, field) in cases.items():
        listed = {field: [int(value.view(np.uint16)) if field == "half_val" else value.item()]}
        tensor = TensorProto(dtype=f"DT_{name}", **({"tensor_content": value.tobytes()} if as_bytes else listed))
        if name not in ("BFLOAT16", "UINT32", "UINT64"):  # TensorBoard reads these only with TensorFlow's help.
            np.testing.assert_equal(make_ndarray(tensor), value)
        events.append(point(3, name, tensor=tensor, metadata={"plugin_data": {"plugin_name": "scalars"}}))
    write_events("run/events.out.tfevents.1", events)
    status, out, _ = show("run")
    assert status == 1 and "step 3  nonfinite  HALF" in out
    assert {name: latest(out, name)[1] for name in cases} == {name: f"{float(cases[name][0]):.6g}" for name in cases}


def write_a_random_run(folder, seed):
    """Each point has a value of its own. Steps repeat and go back, for one tag or for all, with markers or without."""
    chance, steps, values = random.Random(seed), dict.fromkeys("abc", 0), iter(range(10**6))
    for number in range(chance.randint(1, 4)):
        events = [Event(file_version="brain.Event:2")] if seed % 10 else []
        for _ in range(chance.randint(1, 60)):
            tag, luck = chance.choice("aaabbc"), chance.random()
            if luck < 0.04:
                step = max(steps[tag] - chance.randint(0, 8), 0)
                events.append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
                steps = dict.fromkeys(steps, step) if chance.random() < 0.5 else steps
            else:
                steps[tag] = max(steps[tag] + (chance.randint(-9, 0) if luck < 0.12 else chance.randint(1, 2)), 0)
                events.append(point(steps[tag], tag, simple_value=next(values)))
        write_events(folder / f"events.out.tfevents.{number}", events)
    write_events(folder / "events.out.tfevents.9", [point(1000, "end", simple_value=0)])


def points_read(folder):
    place = Place(str(folder))
    ((name, files),) = place.runs().items()
    one = reader.Run(name, place)
    try:
        steps = list(one.read(files, terminal.Progress()))
    except reader.OutOfOrder:
        steps = list(one.read(files, terminal.Progress()))
    steps += one.window()
    assert [step for step, _ in steps] == sorted({step for step, _ in steps})
    return {(tag, step, value) for step, points in steps for tag, value in points.items()}


def test_the_points_are_those_that_both_of_tensorboards_loaders_keep(tmp_path, monkeypatch):
    names = [str(seed) for seed in range(60)]
    for name in names:
        write_a_random_run(tmp_path / name, int(name))
    by_python, by_rust = read_runs(tmp_path), {}
    with tensorboard(tmp_path, "true") as get:
        tags = get("scalars/tags", lambda runs: sum("end" in tags for tags in runs.values()) == len(names))
        for name in names:
            series = {tag: get("scalars/scalars", run=name, tag=tag) for tag in tags[name]}
            by_rust[name] = {(tag, step, value) for tag in series for _, step, value in series[tag]}
    for window in (4096, 40, 0):
        monkeypatch.setattr(reader, "_WINDOW_POINTS", window)
        for name in names:
            kept = {(tag, p.step, p.value.item()) for tag, series in by_python[name].items() for p in series.points}
            assert points_read(tmp_path / name) == kept & by_rust[name], name


@pytest.mark.parametrize("window", [4096, 0])
def test_the_page_does_not_depend_on_how_the_steps_lie(show, monkeypatch, window):
    monkeypatch.setattr(reader, "_WINDOW_POINTS", window)
    events = [
        point(step, f"activations/{layer}/{name}", simple_value=size * (1e4 if layer >= 2 and step >= 20 else 1))
        for step in range(30)
        for layer in range(6)
        for name, size in (("mean", 0.1), ("stdev", 1))
    ]
    events += [point(30, "loss", simple_value=math.nan)]
    by_tag = sorted(events, key=lambda event: event.summary.value[0].tag)
    layouts = {"steps": [events], "tags": [by_tag], "files": [by_tag[:90], by_tag[90:]]}
    layouts["restarted"] = [[point(step, "loss", simple_value=math.inf) for step in range(30, 99)], events]
    pages = set()
    for name, files in layouts.items():
        for number, part in enumerate(files):
            write_events(f"{name}/run/events.out.tfevents.{number}", part)
        status, out, _ = show(f"{name}/run")
        pages.add((status, out.replace(f"{name}/run", "run")))
    ((status, out),) = pages
    assert status == 1 and "step 20  exploding  activations/2" in out and "step 30  nonfinite  loss" in out


def test_another_writers_first_purge_step_replaces_only_the_tags_that_go_on(show):
    with tensorboardX.SummaryWriter("run", filename_suffix=".a") as writer:
        for step in range(10):
            writer.add_scalar("loss", math.nan if step > 6 else 1, step)
            writer.add_scalar("old", 2, step)
    with tensorboardX.SummaryWriter("run", purge_step=5, filename_suffix=".b") as writer:
        writer.add_scalar("loss", 3, 5)
    status, out, _ = show("run")
    assert (status, latest(out), latest(out, "old")) == (0, ("5", "3"), ("9", "2"))
    assert read_runs("run")["."]["old"].points[-1].step == 9


@pytest.mark.parametrize("window", [4096, 0])
def test_following_a_run_ends_on_the_page_of_a_fresh_reading(tmp_path, monkeypatch, window):
    monkeypatch.setattr(reader, "_WINDOW_POINTS", window)
    for seed in range(15):
        write_a_random_run(folder := tmp_path / str(seed), seed)
        whole, chance = {path: path.read_bytes() for path in sorted(folder.iterdir())}, random.Random(seed)
        followed, fresh = command.Runs([str(folder)], follow=True), command.Runs([str(folder)])
        for path in whole:
            path.write_bytes(b"")
        for path in chance.sample(list(whole), len(whole)):
            for size in (chance.randrange(len(whole[path])), None):
                path.write_bytes(whole[path][:size])
                followed.read()
        fresh.read()
        assert followed.page() == fresh.page(), seed


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("growth", [10, 1e10])
def test_an_outline_shows_the_onset_of_growth_over_many_decades(show, sign, growth):
    values = [sign * (1 + 0.1 * (step % 2)) * growth ** max(step - 9, 0) for step in range(24)]
    scalars = {"plugin_data": {"plugin_name": "scalars"}}
    tensors = [TensorProto(dtype="DT_DOUBLE", double_val=[value]) for value in values]
    write_events(
        "run/events.out.tfevents.1", [point(n, "u", tensor=t, metadata=scalars) for n, t in enumerate(tensors)]
    )
    outline = show("run")[1].split()[-1]
    calm, far = "▁█"[::sign]
    assert outline[:10] == calm * 10 and calm not in outline[10:] and outline[-1] == far and len(set(outline)) == 8


def test_only_a_wide_span_is_drawn_by_its_logarithm(show):
    log("run", function=lambda step: 10.0**-step, tag="residual")
    log("run", function=lambda step: step or 1e-30, tag="ramp")
    log("run", function=lambda step: step - 3 or 1e-30, tag="crossing")
    log("run", function=lambda step: (-100.0) ** max(step - 3, 0), tag="swinging")
    outlines = {line.split()[0]: line.split()[-1] for line in show("run")[1].splitlines()[-4:]}
    assert outlines == {"residual": "█▇▆▅▃▂▁▁", "ramp": "▁▂▃▄▅▆▇█", "crossing": "▁▂▃▄▅▆▇█", "swinging": "▄▄▄▄▃▆▁█"}
