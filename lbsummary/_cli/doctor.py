"""`lbsummary doctor`: what a Summary would use here, and what to fix."""

import contextlib
import datetime
import importlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import __version__
from .._base import launcher
from .._base.display import printable
from .._base.errors import SummaryError
from .._kernels import forced_kernel, host_kernel_status
from .._session.session import import_writer
from .._summary import Summary
from .._transport import MPI_REMEDY, default_comm
from .terminal import FINE, FOUND

_TIMEOUT = 60.0
_LAUNCHER_FAMILIES = {"open mpi": "Open MPI", "openrte": "Open MPI", "hydra": "MPICH", "intel": "MPICH"}


class _Check(NamedTuple):
    subject: str
    state: str
    problem: str = ""


def doctor() -> int:
    """Rank 0 reports; another rank speaks only of its own problems."""
    ranks = _check_ranks()
    rank = launcher.place_in_job()[0]
    checks = [ranks, _check_mpi(), *([_check_writer()] if rank == 0 else []), _check_kernel()]
    problems = [check for check in checks if check.problem]
    if rank == 0:
        lines = [f"lbsummary {__version__}, Python {platform.python_version()}"]
        lines += [f"{check.subject:<8}{check.state}" for check in checks]
        lines += [
            "",
            *([f"Problem ({check.subject}): {check.problem}" for check in problems] or ["No problems found."]),
        ]
    else:
        lines = [f"Problem on rank {rank} ({check.subject}): {check.problem}" for check in problems]
    sys.stdout.write("".join(printable(line) + "\n" for line in lines))
    return FOUND if problems else FINE


def _check_ranks() -> _Check:
    """Opens a real Summary, which shows that all ranks reach each other."""
    launch = launcher.parallel_launch()
    try:
        with _job(launch) as comm, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The writer has a check of its own.
            with Summary(folder, comm, timeout=_TIMEOUT) as summary:
                size = summary.world_size
    except (SummaryError, ImportError, OSError, RuntimeError, ValueError) as error:
        return _Check("ranks", "do not form one job", str(error))
    if size == 1:
        return _Check("ranks", "1 (a single process)")
    return _Check("ranks", f"{size}, all answering" + (f", started by {launch.launcher}" if launch else ""))


@contextlib.contextmanager
def _job(launch: launcher.Launch | None) -> Iterator[Any]:
    if launch is None or launch.is_mpi:
        yield default_comm()
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=_TIMEOUT))
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def _check_mpi() -> _Check:
    launch = launcher.parallel_launch()
    if launch is not None and not launch.is_mpi:
        return _Check("MPI", "not needed under torchrun")
    try:
        if "mpi4py.MPI" not in sys.modules:
            importlib.import_module("mpi4py").rc.initialize = False
        name, version = importlib.import_module("mpi4py.MPI").get_vendor()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        problem = f"mpi4py finds no MPI library ({cause}), so only one process or torchrun will work. {MPI_REMEDY}"
        return _Check("MPI", "no library", problem)
    library = f"{name} {'.'.join(map(str, version))}"
    mpirun = shutil.which("mpirun")
    if launcher.started_by_mpi() or mpirun is None:
        return _Check("MPI", library)
    family = _family_of(mpirun)
    if family is None or (family == "Open MPI") == (name == "Open MPI"):
        return _Check("MPI", f"{library}, with {mpirun}")
    beside = os.path.join(os.path.dirname(sys.executable), "mpirun")
    remedy = f"Use {beside}." if os.path.exists(beside) and beside != mpirun else f"Use the mpirun of {library}."
    return _Check("MPI", library, f"the launcher {mpirun} is {family}'s, and does not match the library. {remedy}")


def _family_of(mpirun: str) -> str | None:
    try:
        said = subprocess.run([mpirun, "--version"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = said.decode(errors="replace").strip().partition("\n")[0].lower()
    return next((family for word, family in _LAUNCHER_FAMILIES.items() if word in first_line), None)


def _check_writer() -> _Check:
    writer = import_writer()
    if isinstance(writer, str):
        return _Check("writer", "the dummy: nothing would be logged", writer)
    versions = (getattr(sys.modules[name], "__version__", "?") for name in ("tensorboardX", "google.protobuf"))
    return _Check("writer", "tensorboardX {}, protobuf {}".format(*versions))


def _check_kernel() -> _Check:
    try:
        forced, (name, cause) = forced_kernel(), host_kernel_status()
    except SummaryError as error:
        return _Check("kernel", "none", str(error))
    host = f"Numba {sys.modules['numba'].__version__}" if name == "numba" else "NumPy"
    if forced:
        state = host if forced == name else f"{forced} for every torch tensor, and {host} for other arrays"
        return _Check("kernel", f"{state} (LBSUMMARY_KERNEL={forced})")
    advice = f"; `pip install numba` makes large tensors about ten times faster ({cause})" if cause else ""
    return _Check("kernel", host + advice)
