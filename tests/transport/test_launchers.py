"""Who makes up the job. mpirun and torchrun are real here; other launchers are simulated by their variables."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from launching import ENVIRONMENT, JOBS, LAUNCHERS, is_open_mpi, launcher_command, run
from lbsummary import DummySummary, Summary, SummaryError
from reading import Log

LOG_ONE = """
import sys
sys.modules["torch"] = None
import lbsummary
with lbsummary.Summary(sys.argv[1]) as summary:
    summary.sum_reduce_scalar("ranks", 1, 0)
"""
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
TERMINAL = SRUN | {"SLURM_PTY_PORT": "1"}
NO_LIBRARY = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}


def launch(folder, ranks, *command):
    """mpirun of something other than Python."""
    (folder / "one.py").write_text(LOG_ONE)
    line = [*launcher_command("mpirun", ranks)[:-1], *command]
    return subprocess.run(line, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_child_of_a_rank_logs_alone(tmp_path, launcher):
    run(tmp_path, JOBS / "children.py", launcher=launcher, ranks=2)
    for name in ("subprocess", "shell", "fork", "spawn"):
        (warning,) = json.loads((tmp_path / f"{name}.json").read_text())
        assert Log(tmp_path / name).scalar("ranks") == 1 and "started by rank 1 of 2" in warning
    assert [Log(tmp_path / name).scalar("ranks") for name in ("job", "world", "self0", "self1")] == [2, 2, 1, 1]


@pytest.mark.mpi
def test_programs_in_a_shell_script(tmp_path):
    python = shlex.quote(sys.executable)
    script = f"{python} one.py first$0; {python} one.py second$0; true"
    assert launch(tmp_path, 1, "sh", "-c", script, "1").stderr == ""
    assert [Log(tmp_path / name).scalar("ranks") for name in ("first1", "second1")] == [1, 1]
    finished = launch(tmp_path, 2, "sh", "-c", script, "2")
    assert Log(tmp_path / "first2").scalar("ranks") == 2
    if is_open_mpi():
        assert Log(tmp_path / "second2").scalar("ranks") == 2
    else:
        assert finished.stderr.count("used up the launcher's connection") == 2 and not (tmp_path / "second2").exists()


@pytest.mark.mpi
def test_a_python_wrapper_that_leaves_mpi_alone_hands_its_rank_on(tmp_path):
    wrapper = "import subprocess, sys; subprocess.run([sys.executable, 'one.py', 'log'], close_fds=False, check=True)"
    finished = launch(tmp_path, 2, sys.executable, "-c", wrapper)
    assert (finished.returncode, finished.stderr) == (0, "") and Log(tmp_path / "log").scalar("ranks") == 2


# Each case is the variables, this process's rank, and words of the error.
REFUSED = [
    ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}, 0, ["Horovod's Gloo launcher started 2", "horovodrun --mpi"]),
    ({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}, 1, ["Horovod's Gloo launcher started 2", "horovodrun --mpi"]),
    ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, 0, ["PALS's mpiexec started several", "library that goes with"]),
    ({"PALS_RANKID": "3", "PALS_LOCAL_SIZE": "1"}, 3, ["PALS_RANKID=3"]),
    ({"ALPS_APP_PE": "2"}, 2, ["aprun started several"]),
    ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "6"}, 1, ["jsrun started 6", "init_process_group"]),
    ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"}, 0, ["Flux started 2", "pmi=pmix"]),
    (SRUN, 0, ["srun started 4", "init_process_group", "--mpi=pmix"]),
    (SRUN | {"PMI_RANK": "0", "PMI_SIZE": "4"}, 0, ["--mpi=pmi2"]),
    (TERMINAL, 0, ["interactive shell of `srun --pty`"]),
    (TERMINAL | {"SLURM_PROCID": "1"}, 1, ["srun started 4"]),
    (TERMINAL | {"RANK": "0", "WORLD_SIZE": "2"}, 0, ["Call torch.distributed.init_process_group()"]),
]
ALONE = [
    {"FLUX_JOB_SIZE": "4", "SLURM_NTASKS": "4"},
    {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"},
    {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"},
    {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "1"},
]
EACH_CASE = """
import json, os, sys, warnings
warnings.simplefilter("error", UserWarning)
sys.modules["torch"] = None
if sys.argv[1] == "singleton":
    from mpi4py import MPI
import lbsummary
for variables in json.load(sys.stdin):
    os.environ.update(variables)
    try:
        lbsummary.Summary("log").close()
        message = ""
    except lbsummary.SummaryError as error:
        message = str(error)
    except lbsummary.SummaryWarning as warning:
        message = f"warned: {warning}"
    with lbsummary.Summary("own", "self") as own:
        print(json.dumps([lbsummary.DummySummary(comm="world").rank, own.world_size, message]))
    for name in variables:
        del os.environ[name]
"""


@pytest.mark.mpi
@pytest.mark.parametrize("library", ["singleton", "missing"])
def test_processes_that_nothing_connects_get_the_remedy_of_their_launcher(tmp_path, library):
    cases = json.dumps([*(variables for variables, _, _ in REFUSED), *ALONE])
    out = run(tmp_path, "-c", EACH_CASE, library, env=NO_LIBRARY if library == "missing" else {}, stdin=cases).out
    results = list(map(json.loads, out.splitlines()))
    assert results[len(REFUSED) :] == [[0, 1, ""]] * len(ALONE)
    for (_, rank, words), (told_rank, own_size, message) in zip(REFUSED, results, strict=False):
        assert (told_rank, own_size) == (rank, 1)
        assert not message.startswith("warned")
        assert all(word in message for word in (*words, 'comm="self"')), message
        assert "pip install" not in message and "does not match" not in message


def test_mpi_is_not_started_at_the_prompt_of_srun_pty(tmp_path):
    """With PMIx's variables and no server behind them, MPI_Init would end the process."""
    (tmp_path / "one.py").write_text(LOG_ONE)
    environment = os.environ | ENVIRONMENT | TERMINAL | {"PMIX_RANK": "0"}
    typed = f"{shlex.quote(sys.executable)} -X importtime one.py log; true\n"
    said = subprocess.run(
        ["sh"], input=typed, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
    )
    imported = [line.split()[-1] for line in said.stderr.splitlines() if line.startswith("import time:")]
    assert "interactive shell of `srun --pty`" in said.stderr and "lbsummary" in imported and "mpi4py" not in imported


@pytest.mark.mpi
def test_mpich_is_not_started_under_a_launcher_that_offers_only_pmix(tmp_path):
    if is_open_mpi():
        pytest.skip("needs MPICH's library")
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"}
    doctor = run(tmp_path, "-m", "lbsummary", "doctor", env=env, check=False)
    assert (doctor.status, doctor.err) == (1, "")
    assert "Open MPI's mpirun started 2" in doctor.out and "does not match the MPI library that" in doctor.out


MPI_BACKEND = """
import sys, types
from mpi4py import MPI

class ProcessGroup:
    rank, size = MPI.COMM_WORLD.Get_rank, MPI.COMM_WORLD.Get_size

sys.modules["torch"] = None
sys.modules["torch.distributed"] = types.SimpleNamespace(
    ProcessGroup=ProcessGroup, group=types.SimpleNamespace(WORLD=ProcessGroup()),
    is_available=lambda: True, is_initialized=lambda: True, get_backend=lambda group: "mpi",
)
import lbsummary
with lbsummary.Summary("log") as summary:
    summary.sum_reduce_scalar("ranks", 1, 0)
try:
    lbsummary.Summary("other", ProcessGroup())
except lbsummary.SummaryError as error:
    print(error)
"""


@pytest.mark.mpi
def test_a_torch_group_with_the_mpi_backend(tmp_path):
    """The group is a mock, as torch's wheels are built without that backend. The ranks are real."""
    out = run(tmp_path, "-c", MPI_BACKEND, launcher="mpirun", ranks=2).out
    assert Log(tmp_path / "log").scalar("ranks") == 2 and out.count("pass comm= an mpi4py communicator") == 2


def test_self_is_one_process_under_any_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "2"), monkeypatch.setenv("WORLD_SIZE", "4")
    with Summary(tmp_path, "self") as summary:
        assert (summary.rank, summary.world_size, summary.enabled) == (0, 1, True)
    assert (DummySummary(comm="self").world_size, DummySummary(comm="world").world_size) == (1, 4)
    with pytest.raises(SummaryError, match="init_process_group"):
        Summary(tmp_path, "world")
