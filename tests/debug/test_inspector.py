"""TensorInspector and InspectorManager."""

import concurrent.futures
import io
import os
import pty
import select
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from launching import run
from lbsummary.debug import Checker, InspectorManager, TensorInspector, _prompts

ODD = np.array([-2, -0.0, 3, np.nan, np.inf, -np.inf], np.float32)
GRID = np.arange(6, dtype=np.int16).reshape(2, 3)
PROMPTS = """
from lbsummary.debug import *
from lbsummary.debug import _prompts
_prompts._PATIENCE = 5
inspector = TensorInspector([[1, 2], [3, -4]])
inspector.interactive_print("t")
print("found", inspector.check_value(Checker.NEGATIVE, interactive=True).tolist(), inspector.dump_to_file("t"))
"""


@pytest.fixture(autouse=True)
def manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    InspectorManager.get().reset()
    return InspectorManager.get()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (GRID.T, "int16, shape (3, 2)\n[[0, 3],\n [1, 4],\n [2, 5]]"),
        (np.float32(0.1), "float32, shape ()\n0.1"),
        (np.zeros((0, 2)), "float64, shape (0, 2)\n[]"),
        (torch.tensor([1.5, torch.nan]).bfloat16(), "bfloat16, shape (2,)\n[1.5, nan]"),
        (np.ma.masked_equal([1, 2], 2), "int64, shape (2,)\n[1, --]"),
        (np.arange(5000), "int64, shape (5000,)\n[   0,    1,    2, ..., 4997, 4998, 4999]"),
    ],
)
def test_to_string(capsys, value, text):
    assert TensorInspector(value).to_string() == text
    TensorInspector(value).print_string()
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.parametrize("shape", [(10**6, 10**6), (2,) * 30, (9,) * 7])
def test_a_huge_tensor_is_abbreviated(shape):
    text = TensorInspector(np.broadcast_to(1, shape)).to_string()
    assert "..." in text and len(text) < 20000


@pytest.mark.parametrize(
    ("checker", "floats", "integers"),
    [
        ("NEGATIVE", [0, 5], [0]),
        ("POSITIVE", [2, 4], [2]),
        ("ZERO", [1], [1]),
        ("NAN", [3], []),
        ("INF", [4, 5], []),
        ("POSITIVE_INF", [4], []),
        ("NEGATIVE_INF", [5], []),
        ("FINITE", [0, 1, 2, 3], [0, 1, 2]),
        ("NORMAL", [0, 1, 2], [0, 1, 2]),
        ("ABNORMAL", [3, 4, 5], []),
    ],
)
def test_checkers(checker, floats, integers):
    for value, expected in ((ODD, floats), (torch.tensor(ODD).bfloat16(), floats), ([-1, 0, 1], integers)):
        assert TensorInspector(value).check_value(Checker[checker]).tolist() == [[index] for index in expected]


def test_coordinates():
    assert TensorInspector(GRID.T).check_value(lambda x: x % 4 == 1).tolist() == [[1, 0], [2, 1]]
    assert TensorInspector(np.ma.masked_equal(GRID, 1)).check_value(lambda x: x % 4 == 1).tolist() == [[1, 2]]
    shapes = [TensorInspector(value).check_value(Checker.ZERO).shape for value in (0, 1, np.zeros((0, 3)))]
    assert shapes == [(1, 0), (0, 0), (0, 2)]
    with pytest.raises(ValueError, match="one answer for each element"):
        TensorInspector(GRID).check_value(lambda x: True)
    with pytest.raises(ValueError, match="read-only"):
        TensorInspector(GRID).check_value(lambda x: x.fill(0))


def test_the_print_prompt(manager, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("1,2\n2,0\nwhat\n1\ne\nd\nb\ns\nunread\n"))
    for _ in range(3):
        TensorInspector(GRID).interactive_print("fc\x1b1")
    out = capsys.readouterr().out
    answers = [
        "visit 1",
        "shape ()\n5",
        "[2, 0] is outside shape (2, 3)",
        "'what' is neither",
        "[3, 4, 5]",
        "[[0, 1, 2],",
        "visit 2",
    ]
    assert all(answer in out for answer in answers) and "visit 3" not in out and "\x1b" not in out
    assert np.array_equal(np.load("fc%1B1_1.npy"), GRID) and sys.stdin.read() == "unread\n"
    assert manager.interactive_print_skip_all and manager.interactive_print_tag_counter == {"fc\x1b1": 3}


def test_the_check_prompt(manager, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("x\np\nb\ns\nunread\n"))
    for _ in range(3):
        assert TensorInspector(GRID).check_value(lambda x: x > 3, interactive=True, tag="c").tolist() == [
            [1, 1],
            [1, 2],
        ]
    out = capsys.readouterr().out
    assert "'x' is not a command" in out and "[1, 1]\n[1, 2]" in out and out.count("2 of 6 values match") == 2
    assert manager.check_value_skip_all and not manager.interactive_print_skip_all
    manager.reset()
    assert not manager.check_value_skip_all and not manager.check_value_tag_counter


def test_prompts_through_a_pipe_return_at_its_end(tmp_path):
    out = run(tmp_path, "-c", PROMPTS, stdin="1,1\n").out
    assert "\n-4\n" in out and "found [[1, 1]] t_1.npy" in out


def test_under_open_mpi_prompts_give_up_on_an_input_that_never_ends(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.write(writing, b"1,1\n")
    waits = []

    def select_on_pipe(_readers, _writers, _others, timeout):
        waits.append(timeout)
        return select.select([reading], [], [], 0)

    fake_os = SimpleNamespace(environ={"OMPI_COMM_WORLD_RANK": "0"}, read=lambda _, count: os.read(reading, count))
    monkeypatch.setattr(_prompts, "os", fake_os)
    monkeypatch.setattr(_prompts, "select", SimpleNamespace(select=select_on_pipe))
    monkeypatch.setattr(_prompts, "_has_given_up", False)
    for _ in range(2):
        TensorInspector(GRID).interactive_print()
    os.close(reading), os.close(writing)
    assert "\n4\n" in capsys.readouterr().out and waits[-2:] == [_prompts._PATIENCE, 0]


def test_prompts_in_a_terminal():
    master, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", PROMPTS], stdin=terminal, stdout=terminal, stderr=terminal) as child:
        try:
            for awaited, typed in [
                ("all) > ", "9,9\n"),
                ("outside", "1,1\n"),
                ("-4", "b\n"),
                ("checks) > ", "\x04"),
                ("found", ""),
            ]:
                screen, deadline = "", time.monotonic() + 60
                while awaited not in screen:
                    assert select.select([master], [], [], max(deadline - time.monotonic(), 0))[0], screen
                    screen += os.read(master, 4096).decode()
                os.write(master, typed.encode())
            assert child.wait(60) == 0
        finally:
            child.kill()
            os.close(master), os.close(terminal)


@pytest.mark.mpi
def test_under_mpirun_only_rank_0_prompts_and_each_dumps_its_own(tmp_path):
    out = run(tmp_path, "-c", PROMPTS, launcher="mpirun", ranks=3, stdin="0,0\n1,1\n").out
    assert "\n-4\n" in out and out.count("Tensor 't'") == 1 and out.count("found") == 3
    assert sorted(os.listdir()) == [f"t_1_rank{rank}.npy" for rank in range(3)]


@pytest.mark.parametrize("value", [GRID.T, ODD[::-2], np.array(2.5), np.zeros((3, 0)), GRID > 2, GRID.astype(">f8")])
def test_dumps_load_as_they_were(value):
    loaded = np.load(TensorInspector(value).dump_to_file("t", "new/folder"))
    np.testing.assert_array_equal(loaded, value, strict=True)


def test_narrow_floats_widen():
    for dtype in (torch.bfloat16, torch.float8_e5m2):
        np.testing.assert_array_equal(
            np.load(TensorInspector(torch.tensor(ODD).to(dtype)).dump_to_file("t")), ODD, strict=True
        )


def test_any_tag_is_one_file_and_none_is_overwritten(manager, tmp_path):
    tags = ["enc/0", "enc%2F0", "../x", "/abs", "a\0b", "", "损失", "y" * 999, "y" * 998 + "z"]
    paths = [TensorInspector(index).dump_to_file(tag, tmp_path / "d") for index, tag in enumerate(tags)]
    assert paths[0].name == "enc%2F0_1.npy" and set(paths) == set((tmp_path / "d").iterdir())
    manager.reset()
    assert TensorInspector(99).dump_to_file("enc/0", tmp_path / "d").name == "enc%2F0_2.npy"
    assert [np.load(path) for path in paths] == list(range(len(tags)))


def test_a_dump_that_fails_leaves_nothing(tmp_path):
    text = """
import resource, numpy, lbsummary.debug
resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
lbsummary.debug.TensorInspector(numpy.zeros(9999)).dump_to_file("t")
"""
    assert "File too large" in run(tmp_path, "-c", text, check=False).err and os.listdir() == []


def test_counters_under_8_threads(manager):
    manager.interactive_print_skip_all = True

    def visit(_):
        inspector = TensorInspector(GRID)
        inspector.interactive_print("t")
        inspector.check_value(Checker.NAN, tag="t")
        return InspectorManager.get(), inspector.dump_to_file("t").name

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        managers, files = zip(*pool.map(visit, range(400)), strict=True)
    assert set(managers) == {manager} and set(files) == {f"t_{n}.npy" for n in range(1, 401)} == set(os.listdir())
    assert manager.interactive_print_tag_counter == manager.check_value_tag_counter == {"t": 400}
    assert manager.dump_to_file_tag_counter == {"t": 400}
