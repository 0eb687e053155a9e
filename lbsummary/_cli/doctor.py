"""`lbsummary doctor`: what a Summary would use here, and what to fix."""

import contextlib
import datetime
import importlib
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from .. import __version__
from .._base import ancestry, launcher
from .._base.display import printable
from .._base.errors import SummaryError
from .._kernels import forced_kernel, host_kernel_status
from .._session.opening import import_writer
from .._summary import Summary
from .._transport import choice, mpi_library, remedies
from .terminal import FINE, FOUND

_TIMEOUT = 60.0
_OTHER_FILES = 100  # What the store's host may have open besides the ranks' connections.
_LAUNCHER_FAMILIES = {"open mpi": "Open MPI", "openrte": "Open MPI", "hydra": "MPICH", "intel": "MPICH"}


class _Check(NamedTuple):
    """One line of the report, and what to fix if it is not fine."""

    subject: str
    state: str
    problem: str = ""


def doctor() -> int:
    """Print the report from rank 0. Another rank speaks only of its own problems."""
    launch = launcher.parallel_launch()
    checks = [_check_ranks(), _check_mpi()]
    rank, size = launcher.place_in_job()
    if rank == 0:
        checks.append(_check_writer())
    checks.append(_check_kernel())
    if rank == 0 and (launch is None or launch.launcher.kind is launcher.Kind.TORCH):
        checks += [_check_links(size), _check_files(size)]
    problems = [check for check in checks if check.problem]
    if rank == 0:
        lines = [f"lbsummary {__version__}, Python {platform.python_version()}"]
        lines += [f"{check.subject:<8}{check.state}" for check in checks]
        lines.append("")
        lines += [f"Problem ({check.subject}): {check.problem}" for check in problems]
        if not problems:
            lines.append("No problems found.")
    else:
        lines = [f"Problem on rank {rank} ({check.subject}): {check.problem}" for check in problems]
    sys.stdout.write("".join(printable(line) + "\n" for line in lines))
    return FOUND if problems else FINE


def _check_ranks() -> _Check:
    """Opens a real Summary, which shows that all ranks reach each other."""
    launch = launcher.parallel_launch()
    try:
        with _job(launch), tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The writer has a check of its own.
            with Summary(folder, timeout=_TIMEOUT) as summary:
                size = summary.world_size
    except (SummaryError, ImportError, OSError, RuntimeError, ValueError) as error:
        return _Check("ranks", "do not form one job", str(error))
    if launch is None:
        return _Check("ranks", "1 (a single process)" if size == 1 else f"{size}, all answering")
    if size == 1:
        return _Check("ranks", "1 (a child of a rank, which logs alone)")
    return _Check("ranks", f"{size}, all answering, started by {launch.launcher.name}")


@contextlib.contextmanager
def _job(launch: launcher.Launch | None) -> Iterator[None]:
    """Does what a program under torchrun does before it opens a Summary."""
    if launch is None or launch.launcher.kind is not launcher.Kind.TORCH or ancestry.ancestor_is_python():
        yield
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=_TIMEOUT))
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def _check_mpi() -> _Check:
    launch = launcher.parallel_launch()
    if launch is not None and launch.launcher.kind is launcher.Kind.TORCH:
        return _Check("MPI", "not needed under torchrun")
    try:
        mpi_library.load()
    except mpi_library.NoLibraryError as cause:
        if launch is not None:  # The check of the ranks has given the remedy that fits the launcher.
            return _Check("MPI", "no library")
        problem = f"mpi4py finds no MPI library ({cause}), so only one process or torch.distributed will work."
        return _Check("MPI", "no library", f"{problem} {remedies.MPI_REMEDY}")
    library, mpirun = mpi_library.name(), shutil.which("mpirun")
    if launch is None and mpi_library.lacks_pmix():
        return _Check("MPI", library, remedies.mismatch())
    is_under_mpirun = any(found.launcher.kind is launcher.Kind.MPI for found in launcher.launches())
    if launch is not None or is_under_mpirun or mpirun is None:
        return _Check("MPI", library)
    family = _family_of(mpirun)
    library_family = "Open MPI" if library.startswith("Open MPI") else "MPICH"
    if family in (None, library_family):
        return _Check("MPI", f"{library}, with {mpirun}")
    beside = os.path.join(os.path.dirname(sys.executable), "mpirun")
    has_own = os.path.exists(beside) and beside != mpirun
    remedy = f"Use {beside}." if has_own else f"Use the mpirun of {library}."
    return _Check("MPI", library, f"the launcher {mpirun} is {family}'s, and does not match the library. {remedy}")


def _family_of(mpirun: str) -> str | None:
    try:
        said = subprocess.run([mpirun, "--version"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    first_line = said.decode(errors="replace").strip().partition("\n")[0].lower()
    for word, family in _LAUNCHER_FAMILIES.items():
        if word in first_line:
            return family
    return None


def _check_writer() -> _Check:
    writer = import_writer()
    if isinstance(writer, str):
        return _Check("writer", "the dummy: nothing would be logged", writer)
    return _Check("writer", f"tensorboardX {_version_of('tensorboardX')}, protobuf {_version_of('google.protobuf')}")


def _version_of(module: str) -> str:
    return getattr(importlib.import_module(module), "__version__", "?")


def _check_links(ranks: int) -> _Check:
    large_job = f"a torchrun job of over {choice.LARGEST_SMALL_JOB} ranks"
    try:
        return _Check("links", f"pyzmq {_version_of('zmq')}, for {large_job}")
    except ImportError:
        advice = f"`pip install pyzmq` makes the flushes of {large_job} faster"
    if ranks > choice.LARGEST_SMALL_JOB:
        return _Check("links", "none", f"all records go through the torch.distributed store: {advice}.")
    return _Check("links", f"none; {advice}")


def _check_files(ranks: int) -> _Check:
    """The store's host, which is usually that of rank 0, keeps a file open for each connection."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _Check("files", "no limit on open files")
    most = choice.most_torch_ranks(max(limit - _OTHER_FILES, 0))
    state = f"{limit:,} may be open, enough for a torchrun job of about {most:,} ranks"
    if ranks == 1 or ranks <= most:
        return _Check("files", state)
    problem = f"with {ranks:,} ranks, the host of the torch.distributed store may run out of open files."
    return _Check("files", state, f"{problem} Raise `ulimit -n` there before torchrun starts.")


def _check_kernel() -> _Check:
    try:
        forced = forced_kernel()
        name, cause = host_kernel_status()
    except SummaryError as error:
        return _Check("kernel", "none", str(error))
    host = f"Numba {_version_of('numba')}" if name == "numba" else "NumPy"
    if forced:
        state = host if forced == name else f"{forced} for every torch tensor, and {host} for other arrays"
        return _Check("kernel", f"{state} (LBSUMMARY_KERNEL={forced})")
    advice = f"; `pip install numba` makes large tensors about ten times faster ({cause})" if cause else ""
    return _Check("kernel", host + advice)
