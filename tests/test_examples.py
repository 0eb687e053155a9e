"""The examples, and the code in the README and the docs."""

import re
import shlex

import pytest

from launching import ROOT, WITHOUT_TORCH, run
from lbsummary._cli import main
from reading import Log, tensorboard

EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs" / "guide.md"


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def on_two_torch_ranks(folder, name):
    return run(folder, EXAMPLES / name, launcher="torchrun", ranks=2, preload="torch._dynamo")


@pytest.mark.mpi
def test_the_demo_learns_and_tensorboard_serves_it(tmp_path):
    finished = run(tmp_path, "-m", "mpi4py", EXAMPLES / "digits.py", launcher="mpirun", ranks=2, env=WITHOUT_TORCH)
    assert "Warning" not in finished.err
    with tensorboard(tmp_path / "runs", "true") as get:
        accuracy = get("scalars/scalars", lambda points: len(points) == 31, run="digits", tag="test/accuracy")
        assert accuracy[0][2] < 0.6 and accuracy[-1][2] > 0.95
        assert len(get("scalars/scalars", run="digits", tag="rank1/step_seconds")) == 301
        buckets = get("histograms/histograms", run="digits", tag="weights/fc1/weight/histogram")[-1][2]
        assert sum(count for _, _, count in buckets) == 64 * 512
        assert get("images/images", run="digits", tag="test/misclassified")[-1]["step"] == 300
        assert get("images/images", run="digits", tag="_overview/gradients")[-1]["step"] == 300


@pytest.mark.mpi
def test_the_heat_equation_does_not_depend_on_the_ranks(tmp_path):
    logs = []
    for ranks in (1, 4):
        options = ["--shape", 11, 15, "--every", 20, "--logdir", ranks]
        program = ["-m", "mpi4py", EXAMPLES / "heat.py", *options]
        finished = run(tmp_path, *program, launcher="mpirun", ranks=ranks, env=WITHOUT_TORCH)
        logs.append(log := Log(tmp_path / str(ranks)))
        steps, residuals = zip(*log.series("residual"), strict=True)
        assert residuals[-1] <= 1e-3 * residuals[0] < residuals[-2] and f"after {steps[-1]} steps" in finished.out
        assert f"Rank {log.series('busy_seconds/max_rank')[-1][1]:.0f} was the slowest" in finished.out
    assert logs[0].series("heat")[-1] == pytest.approx(logs[1].series("heat")[-1])
    assert (logs[0].pixels("temperature") == logs[1].pixels("temperature")).all()


@pytest.mark.mpi
def test_training_with_mpi4py(tmp_path):
    finished = run(tmp_path, "-m", "mpi4py", EXAMPLES / "mpi4py_training.py", launcher="mpirun", ranks=2)
    log = Log(tmp_path / "runs/mpi4py")
    assert "Warning" not in finished.err and log.series("vitals/loss")[-1][1] < 0.05
    assert len(log.series("vitals/gradient_2norm")) == 300 and log.histogram("gradients/0.weight/histogram").num == 32


def test_overflow(tmp_path):
    out = run(tmp_path, EXAMPLES / "overflow.py").out
    assert "Finding(name='square', kind='data inf')" in out and "rounding: square" in out
    assert "First difference: square: largest error inf" in out


def test_fsdp2(tmp_path):
    assert "SummaryWarning" not in on_two_torch_ranks(tmp_path, "fsdp2.py").err
    log = Log(tmp_path / "runs/fsdp2")
    assert log.series("train/loss")[-1][1] < 0.5 and log.histogram("weights/fc1.weight/histogram").num == 64 * 128


def test_a_bad_batch(tmp_path):
    assert "SummaryWarning" not in on_two_torch_ranks(tmp_path, "bad_batch.py").err
    shown = run(tmp_path, "-m", "lbsummary", "show", "runs/bad_batch", check=False)
    assert shown.status == 1 and "Anomalies\n  step 57  spike  vitals/loss on rank 1: the loss jumped" in shown.out


def test_the_overview_of_a_jax_model(tmp_path):
    err = run(tmp_path, EXAMPLES / "jax_overview.py", env=WITHOUT_TORCH).err
    assert "lbsummary: step 40  exploding  activations/Dense_7:" in err and "1 anomaly stands" in err


def test_nan_hunt(tmp_path):
    out = on_two_torch_ranks(tmp_path, "nan_hunt.py").out
    assert "NonFinite(step=6, rank=1, module='unit', phase='forward')" in out


def test_accelerate(tmp_path):
    assert "SummaryWarning" not in on_two_torch_ranks(tmp_path, "accelerate_loop.py").err
    log = Log(tmp_path / "runs/accelerate")
    assert log.series("loss")[-1][1] < 0.05 and log.histogram("activations/1/histogram").num == 2 * 2 * 16 * 32
    assert log.series("gradients/total_2norm") == [
        (step, pytest.approx(norm, 1e-5)) for step, norm in log.series("grad_norm")[::10]
    ]


def test_transformers(tmp_path):
    assert "SummaryWarning" not in run(tmp_path, EXAMPLES / "transformers_trainer.py", env={"HF_HUB_OFFLINE": "1"}).err
    log = Log(*(tmp_path / "runs/transformers/runs").iterdir())
    assert log.series("train/loss")[-1][1] < 2 and len(log.series("gradients/total_2norm")) == 6


def test_lightning(tmp_path):
    assert "SummaryWarning" not in run(tmp_path, EXAMPLES / "lightning_logger.py").err
    log = Log(tmp_path / "runs/lightning/version_0")
    assert log.series("loss")[-1][1] < 0.05 and log.histogram("activations/net.1/histogram").num == 2 * 32 * 32


def test_the_readme_shows_the_first_example():
    assert code_in(PAGES[0])[0] == (EXAMPLES / "first.py").read_text()


@pytest.mark.mpi
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_in(page) and page != GUIDE], ids=lambda page: page.name
)
def test_the_code_in_a_page_runs(tmp_path, page):
    """A page's blocks are one program."""
    (tmp_path / "page.py").write_text("\n".join(code_in(page)))
    launcher, env = ("torchrun", {}) if page.name == "pytorch.md" else ("mpirun", WITHOUT_TORCH)
    finished = run(tmp_path, "page.py", launcher=launcher, ranks=2, env=env)
    assert "SummaryWarning" not in finished.err and len(list(tmp_path.iterdir())) > 1


@pytest.mark.mpi
def test_the_guide_shows_what_its_program_gives(tmp_path, capsys, monkeypatch):
    """Only the names, as the figures depend on the machine and on Python's version."""
    (tmp_path / "guide.py").write_text("\n".join(code_in(GUIDE)))
    finished = run(tmp_path, "-m", "mpi4py", "guide.py", launcher="mpirun", ranks=2, check=False)
    assert finished.status and "hang  on rank 1" in finished.err and "Empty" in finished.err, finished.err
    assert finished.out.splitlines()[0] in GUIDE.read_text()
    monkeypatch.chdir(tmp_path)
    shown = re.findall(r"^\$ lbsummary (.*)\n(?:Anomalies\n|\.\.\.\ntag .*\n)?(.*)", GUIDE.read_text(), re.MULTILINE)
    assert len(shown) == 8
    for command, first in shown:
        main(shlex.split(command))
        assert re.search(r"(?<=  )[a-z]+  .*?:|step 0, .*?:|activation\S+", first)[0] in capsys.readouterr().out
