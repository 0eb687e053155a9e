"""`lbsummary inspect` and `diff`. The doctor is tested with the environments that it examines."""

import io
import os
import re
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from launching import ENVIRONMENT, run
from lbsummary import Summary
from lbsummary._cli import main, terminal
from lbsummary.debug import InspectorManager, TensorInspector, debug_tensor


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def trace(path, **layers):
    for name, value in layers.items():
        debug_tensor(value, name.rstrip("_"), file=path)


def test_inspect(cli):
    np.save("a.npy", np.float32([[0, 0, 0], [2, 8, 8]]))
    np.savez("b.npz", empty=np.zeros((0, 2)), 损失=np.array(7))
    trace("t", **{"x\x1b[2J": [[1, 3], [np.inf, np.nan]]})
    assert cli("inspect", "a.npy", "b.npz", "t") == (
        1,
        "tensor        type     shape   min  max  mean    stdev  zeros  nan  inf  histogram           first NaN/Inf\n"
        "a.npy         float32  2x3       0    8     3  3.94968  50.0%    0    0  |█  ▂▂          ▆|\n"
        "b.npz: empty  float64  0x2       -    -     -        -      -    0    0\n"
        "b.npz: 损失   int64    scalar    7    7     7        0   0.0%    0    0  |       █        |\n"
        "t: x\\x1b[2J   float64  2x2       1    3     2  1.41421   0.0%    1    1  |█              █|  inf at [1, 0]\n"
        "\nFirst NaN or Inf: inf at [1, 0] in t: x\\x1b[2J. The statistics are those of the finite values.\n",
        "",
    )
    assert cli("inspect", "a.npy")[0] == 0


def test_a_large_file_is_mapped_and_shows_progress(cli, monkeypatch):
    values = np.ones((2**12, 2**12), np.float32)
    values[4000, 7] = np.nan
    np.save("big.npy", values)
    cli("inspect", "big.npy")
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(terminal, "_DELAY", 0)
    tracemalloc.start()
    status, out, _ = cli("inspect", "big.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 1 and "nan at [4000, 7]" in out and peak < values.nbytes / 4
    assert screen.getvalue().startswith("\rbig.npy: 0%") and screen.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("gone.npy", lambda path: None, "No such file"),
        ("o.npy", lambda path: np.save(path, np.array([{}])), "object array"),
        ("o.npz", lambda path: np.savez(path, x=np.array([{}])), "'x': holds an object array"),
        ("c.npy", lambda path: np.save(path, [1j]), "complex"),
        (
            "cut.npy",
            lambda path: (np.save(path, np.ones(99)), Path(path).write_bytes(Path(path).read_bytes()[:200])),
            "cut off",
        ),
        ("z.npz", lambda path: Path(path).write_bytes(b"PK\x03\x04..."), "zip"),
        ("p.npy", lambda path: Path(path).write_bytes(b"\x80\x04K\x01."), "not a NumPy file"),
        ("two.npy", lambda path: save_all(path, [1], [2]), "136 bytes after its array"),
        ("two.npz", lambda path: Path(path).write_bytes(archive(x=[1]) + archive(y=[2])), "appended to"),
        ("twice.npz", lambda path: save_twice(path), "appended to"),
        ("no_suffix", lambda path: save_all(path, [1]), "ends in .npy or .npz"),
        ("log", lambda path: Path(path).write_text("only text\n"), "holds no"),
        ("t", lambda path: Path(path).write_text('\n{"layerGuid": 1, "lay'), "line 2: the record is cut off"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(cli, name, make, cause):
    make(name)
    np.save("good.npy", [1])
    for command in ("inspect", "diff"):
        status, out, err = cli(command, name, "good.npy")
        assert status == 2 and err.startswith(f"lbsummary: {name}") and cause in err and err.count("\n") == 1
        assert ("good.npy" in out) == (command == "inspect")


def test_diff_of_traces(cli):
    trace("a", same=[np.nan, np.inf], old=[1], fc=[[1, 2], [3, 4]], wide=[1, 2], fc_=[2**62])
    trace("b", same=[np.nan, np.inf], wide=[[1, 2]], fc=[[1.25, 2], [2.5, 4]], fc_=[2**62 + 1], new=[0])
    assert cli("diff", "a", "b")[:2] == (
        1,
        "First difference: fc: largest error 0.5 at [1, 0] (3 against 2.5); 2 of 4 values differ\n\n"
        "layer         difference\n"
        "old           only in a\n"
        "fc            largest error 0.5 at [1, 0] (3 against 2.5); 2 of 4 values differ\n"
        "wide          shapes differ: (2,) against (1, 2)\n"
        f"fc (visit 2)  largest error 1 at [0] ({2**62} against {2**62 + 1}); 1 of 1 values differ\n"
        "new           only in b\n\n"
        "3 of 4 layers in both runs differ (rtol 0, atol 0); 1 only in a; 1 only in b.\n",
    )
    assert cli("diff", "a", "a")[:2] == (0, "No difference in 5 layers (rtol 0, atol 0).\n")


@pytest.mark.parametrize(
    ("other", "options", "status"),
    [
        (101, ["--atol", "1"], 0),
        (101, ["--atol", ".9"], 1),
        (101, ["--rtol", ".01"], 0),
        (np.inf, ["--rtol", "9"], 1),
        (np.nan, ["--atol", "inf"], 1),
    ],
)
def test_tolerances(cli, other, options, status):
    trace("a", x=100), trace("b", x=other)
    assert cli("diff", "a", "b", *options)[0] == status


def test_folders_of_dumps_part_in_the_order_of_writing(cli):
    for folder, values in (("a", [1, 2, 3]), ("b", [1, 5, 9])):
        InspectorManager.get().reset()
        for tag, value in zip(("z", "y", "x"), values, strict=True):
            TensorInspector([0, value]).dump_to_file(tag, folder)
    assert cli("diff", "a", "b")[1].startswith("First difference: y_1: largest error 3 at [1]")


def test_what_precedes_or_follows_the_damage_is_still_shown(cli):
    trace("a", x=1, y=1), trace("b", x=2, y=1)
    Path("b").write_text(Path("b").read_text()[:-9])
    status, out, err = cli("diff", "a", "b")
    assert status == 2 and out.startswith("First difference: x: largest error 1") and "cut off" in err
    np.savez("c.npz", names=["a"], values=[np.nan])
    status, out, err = cli("inspect", "c.npz")
    assert status == 2 and "nan at [0] in values" in out and "'names'" in err


def test_unmatched_dumps_hold_no_descriptors(tmp_path):
    for folder, count in (("a", 200), ("b", 1)):
        (tmp_path / folder).mkdir()
        for index in range(count):
            np.save(tmp_path / folder / f"x_{index}.npy", [1])
    program = "from resource import *; setrlimit(RLIMIT_NOFILE, (64, 64)); from lbsummary._cli import main; main()"
    assert "199 only in a" in run(tmp_path, "-c", program, "diff", "a", "b", check=False).out


def rows_of(out):
    """Each row's label, with its least and greatest value."""
    cells = [re.split(r" {2,}", line) for line in out.partition("\n\n")[0].splitlines()[1:]]
    return {row[0]: (row[3], row[4]) for row in cells}


def save_all(path, *arrays):
    with open(path, "wb") as file:
        for array in arrays:
            np.save(file, array)


def archive(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def save_twice(path):
    np.savez(path, x=[1])
    with zipfile.ZipFile(path, "a") as file, pytest.warns(UserWarning, match="Duplicate"):
        file.writestr("x.npy", file.read("x.npy"))


def mixed_folder(name, last):
    (folder := Path(name)).mkdir()
    np.save(folder / "a.npy", np.array([(1, (2, 3), "x")], [("n", "i4"), ("xy", "f4", 2), ("label", "U1")]))
    (folder / "broken.npy").write_bytes(b"\x93NUMPY\x01")
    save_all(folder / "b.NPY", [4, 5])
    np.savez(folder / "c.npz", z=[1j], w=[6], o=np.array([{}]))
    save_all(folder / "no_suffix", [7])
    trace(folder / "t.jsonl", fc=[8, last])
    (folder / "notes.txt").write_text("text")
    (folder / "inner").mkdir()


def test_all_of_a_folder_is_read_or_named(cli):
    mixed_folder("f", 9), mixed_folder("g", 10)
    status, out, err = cli("inspect", "f")
    assert status == 2 and rows_of(out) == {
        "a: n": ("1", "1"),
        "a: xy": ("2", "3"),
        "b": ("4", "5"),
        "c: w": ("6", "6"),
        "t: fc": ("8", "9"),
    }
    unread = ["a.npy: 'label'", "broken.npy", "c.npz: 'z'", "c.npz: 'o'", "notes.txt: not read", "inner: not read"]
    unread.append("no_suffix: not read")
    assert all(f"f/{name}" in err for name in unread) and err.count("\n") == len(unread)
    status, out, err = cli("diff", "f", "g")
    assert status == 2 and out.startswith("First difference: t: fc: largest error 1 at [1]") and "1 of the 5" in out
    assert err.count("\n") == 2 * len(unread)


def test_files_that_are_no_tensors_do_not_fail_a_folder(cli):
    TensorInspector([1]).dump_to_file("x", "f")
    Path("f/README").write_text("text")
    for arguments in (("inspect", "f"), ("diff", "f", "f")):
        status, _, err = cli(*arguments)
        assert status == 0 and "f/README: not read" in err


def test_arm_nn_writes_a_file_for_each_layer(cli):
    Path("armnn").mkdir()
    line = (
        '{{ "layerGuid": 1, "layerName": "{}", "outputSlot": 0, "shape": [2], "min": 1, "max": 1, "data": [1, {}] }}\n'
    )
    Path("armnn/conv_1.numpy").write_text(line.format("conv/1", 2))
    Path("armnn/relu.numpy").write_text(line.format("relu", "nan"))
    status, out, err = cli("inspect", "armnn")
    assert (status, err) == (1, "") and rows_of(out)["conv/1"] == ("1", "2") and "nan at [1] in relu" in out
    trace("t", **{"conv/1": [1, 2], "relu": [1, np.nan]})
    assert cli("diff", "armnn", "t")[:2] == (0, "No difference in 2 layers (rtol 0, atol 0).\n")


def test_any_shape_and_order_is_mapped(cli):
    columns = np.asfortranarray([[3, 4], [np.inf, 5]])
    for name, array in {"columns": columns, "rows": columns.copy("C"), "empty": np.zeros((0, 2)), "one": 6}.items():
        np.save(name, array)
    status, out, err = cli("inspect", "columns.npy", "empty.npy", "one.npy")
    assert (status, err) == (1, "") and "inf at [1, 0] in columns.npy" in out
    assert rows_of(out) == {"columns.npy": ("3", "5"), "empty.npy": ("-", "-"), "one.npy": ("6", "6")}
    assert cli("diff", "columns.npy", "rows.npy")[0] == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("buffering", [1, -1])
def test_a_full_disk_is_status_2(cli, monkeypatch, buffering):
    np.save("a.npy", [1])
    with Summary("run") as summary:
        summary.reduce_scalar("loss", 1, 0)
    on_logs = ("show run", "show run --follow", "diff run run")
    for command in (*on_logs, "inspect a.npy", "diff a.npy a.npy", "doctor", "--help"):
        with open("/dev/full", "w", buffering) as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            status, _, err = cli(*command.split())
        assert (status, err) == (2, "lbsummary: cannot write to standard output: No space left on device\n"), command


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_streams_that_cannot_be_written_to_leave_no_traceback(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    endings = ["a.npy >&-", "a.npy >/dev/full", "a.npy >/dev/full 2>&1", "gone.npy 2>&-"]
    script = "; ".join(f'"$0" -m lbsummary inspect {ending}; echo $?' for ending in endings)
    options = {"cwd": tmp_path, "env": os.environ | ENVIRONMENT, "capture_output": True, "text": True}
    finished = subprocess.run(["sh", "-c", script, sys.executable], timeout=120, **options)
    assert finished.stdout.split() == ["2"] * 4
    assert [line.rpartition(": ")[2] for line in finished.stderr.splitlines()] == [
        "it is closed",
        "No space left on device",
    ]


def test_a_bad_argument_stays_text(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("doctor", "\x1b[2J")
    assert "unrecognized arguments: \\x1b[2J" in capsys.readouterr().err
