"""Starts real ranks, always with a timeout."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
MPIRUN = str(Path(sys.executable).with_name("mpirun"))
MPI = pytest.param("mpirun", marks=pytest.mark.mpi)
LAUNCHERS = [MPI, "torchrun"]
LINKED = "linked"  # torchrun, with the transport of a large job.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Hundreds of processes would each compile the package.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": os.pathsep.join([str(JOBS), str(ROOT / "tests"), str(ROOT)]),
}
WITHOUT_TORCH = {"PYTHONPATH": os.pathsep.join([str(JOBS / "without_torch"), ENVIRONMENT["PYTHONPATH"]])}


@dataclass
class Finished:
    status: int
    out: str
    err: str
    folder: Path

    def result(self, name, rank):
        """What `rank` passed to `job.tell`."""
        path = self.folder / f"{name}.{rank}.json"
        assert path.exists(), f"rank {rank} told nothing of {name}:\n{self.out}\n{self.err}"
        return json.loads(path.read_text())


@functools.cache
def is_open_mpi():
    return "Open MPI" in subprocess.run([MPIRUN, "--version"], capture_output=True, text=True, timeout=30).stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher_command(launcher, ranks, preload=None):
    if launcher == "mpirun":
        return [MPIRUN, *(["--allow-run-as-root", "--oversubscribe"] * is_open_mpi()), "-n", str(ranks), sys.executable]
    if launcher in ("torchrun", LINKED):
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        program = [str(JOBS / "forking_torchrun.py"), preload] if preload else ["-m", "torch.distributed.run"]
        return [sys.executable, *program, *address, "--nproc-per-node", str(ranks)]
    return [sys.executable]


def run(folder, *arguments, launcher=None, ranks=1, env=None, timeout=400, check=True, stdin="", preload=None):
    """Run Python with these arguments in `folder`.

    With a module to `preload`, torchrun forks its ranks. They skip Python's exit, so a test of endings gives none.
    """
    command = [*launcher_command(launcher, ranks, preload), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | ENVIRONMENT | (env or {}) | ({"JOB_IS_LARGE": "1"} if launcher == LINKED else {})
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # A launcher then ends its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            pytest.fail("{} hung:\n{}\n{}".format(command, *process.communicate(timeout=10)))
    assert not check or process.returncode == 0, f"{out}\n{err}"
    return Finished(process.returncode, out, err, Path(folder))
