"""What version 0.1.0 stored must open in every later one. Never regenerate these files."""

import shutil

import numpy as np

from launching import ROOT
from lbsummary import Summary
from lbsummary._cli import main
from lbsummary.debug import read_trace
from reading import Log, assert_stats

RELEASE = ROOT / "tests" / "releases" / "0.1.0"
VALUES = [[-1.5, 0], [0.25, 8]]


def test_an_event_file_loads_and_can_be_resumed(tmp_path):
    shutil.copytree(RELEASE / "run", tmp_path / "run")
    with Summary(tmp_path / "run", resume_step=2) as summary:
        summary.reduce_scalar("loss", 9, 2)
    log = Log(tmp_path / "run")
    assert log.series("loss") == [(0, 0), (1, 1), (2, 9)]
    assert_stats(log, "w", VALUES)
    assert log.pixels("image").tolist() == [[0, 7]] and log.text("text") == "```\n__init__\n```"


def test_a_trace_opens():
    first, second = read_trace(RELEASE / "trace.jsonl")
    assert (first.layer_guid, first.layer_name, first.output_slot, first.data.tolist()) == (1, 'fc "é"', 2, VALUES)
    np.testing.assert_equal([second.min, *second.data], [np.nan, np.nan, np.inf, -np.inf])


def test_a_dump_opens(capsys):
    assert np.load(RELEASE / "dumps" / "enc%2F0_1.npy").tolist() == VALUES
    assert main(["inspect", str(RELEASE / "dumps")]) == 0 and "enc%2F0_1  float32  2x2" in capsys.readouterr().out
