"""What each release stored must open in every later one. Never regenerate these files."""

import shutil

import numpy as np
import pytest

from launching import ROOT
from lbsummary import Summary
from lbsummary._cli import main
from lbsummary.debug import read_trace
from reading import Log, assert_stats

RELEASES = ROOT / "tests" / "releases"
VALUES = [[-1.5, 0], [0.25, 8]]


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir()))
def release(request):
    return RELEASES / request.param


def test_an_event_file_loads_and_can_be_resumed(release, tmp_path):
    shutil.copytree(release / "run", tmp_path / "run")
    with Summary(tmp_path / "run", resume_step=2) as summary:
        summary.reduce_scalar("loss", 9, 2)
    log = Log(tmp_path / "run")
    assert log.series("loss") == [(0, 0), (1, 1), (2, 9)]
    assert_stats(log, "w", VALUES)
    assert log.pixels("image").tolist() == [[0, 7]] and log.text("text") == "```\n__init__\n```"


def test_a_trace_opens(release):
    first, second = read_trace(release / "trace.jsonl")
    assert (first.layer_guid, first.layer_name, first.output_slot, first.data.tolist()) == (1, 'fc "é"', 2, VALUES)
    np.testing.assert_equal([second.min, *second.data], [np.nan, np.nan, np.inf, -np.inf])


def test_a_dump_opens(release, capsys):
    assert np.load(release / "dumps" / "enc%2F0_1.npy").tolist() == VALUES
    assert main(["inspect", str(release / "dumps")]) == 0 and "enc%2F0_1  float32  2x2" in capsys.readouterr().out


def test_a_resumed_log_of_many_files_opens(capsys):
    """SummaryWriter wrote it with `append=False`, beside a watched model whose ReLU died at step 4."""
    folder = RELEASES / "0.2.0" / "ported"
    log = Log(folder)
    assert log.series("loss") == [(0, 0), (1, 1), (2, 20)] and Log(folder / "fit" / "train").series("fit") == [(0, 3)]
    assert "activations/1" in log.text("_overview/anomalies") and log.pixels("_overview/activations").ndim == 3
    assert main(["show", str(folder)]) == 1 and "step 4  dead  activations/1" in capsys.readouterr().out


def test_a_stored_anomaly_keeps_its_rank_and_evidence(capsys):
    """examples/bad_batch.py wrote it, with `stats=["rms"]`."""
    assert main(["show", str(RELEASES / "0.3.0" / "bad_batch")]) == 1
    assert "step 57  spike  vitals/loss on rank 1: the loss jumped from" in capsys.readouterr().out


def test_a_stored_ending_keeps_its_notes(capsys):
    """A watched run forgot `zero_grad`, logged 1e40 and an expected NaN, and then raised."""
    assert main(["show", str(RELEASES / "0.4.0" / "crashed")]) == 1
    verdict = " ".join(capsys.readouterr().out.partition("\n\n")[0].split())
    assert "step 1 stale_gradients" in verdict and "crash OSError: cannot read shard 7" in verdict
    assert "The run has crashed. Warning: " in verdict and "nonfinite" not in verdict
