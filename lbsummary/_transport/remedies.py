"""Why the processes of a job do not see each other, and what to do about it."""

import os
import sys

from .._base import launcher
from .._base.launcher import Kind, Launch
from . import mpi_library

MPI_REMEDY = "Load your site's MPI (`module load ...`), or `pip install mpich` on a machine that has none."
GROUP_OF_ONE = "The default torch.distributed group has one member: initialise it with the whole job, or pass comm=."
SECOND_PROGRAM = "An earlier program of this rank has used up the launcher's connection: launch each program by itself."

_CALL_TORCH = "call torch.distributed.init_process_group() before Summary(...)"
_WITHOUT_MPI = {
    Kind.TORCH: "Call torch.distributed.init_process_group() before Summary(...).",
    Kind.HOROVOD: f"lbsummary cannot use Horovod's own connections: launch with `horovodrun --mpi`, or {_CALL_TORCH}.",
    Kind.JAX: "lbsummary cannot use JAX's own connections: start the processes with mpirun, so that they have MPI.",
}
_MPI_OF_SCHEDULERS = {
    "srun": "pass srun the option for your library: --mpi=pmix for Open MPI, --mpi=pmi2 for MPICH (see --mpi=list)",
    "Flux": "load a library that Flux can start (Open MPI 5 needs `flux run -o pmi=pmix`)",
}


def lone_rank(launch: Launch, remedy: str) -> str:
    """The whole message for a process that has peers, but sees none."""
    if in_srun_terminal(launch):
        return (
            f"this process seems to run in the interactive shell of `srun --pty`, whose step has {launch.size} tasks "
            '(SLURM_STEP_NUM_TASKS), so that no other task runs it. Pass comm="self" to log from this process alone, '
            "or start the ranks with a launcher of their own. If all tasks do run it, leave out --pty, or import "
            "mpi4py.MPI first."
        )
    is_size_known = launch.launcher.size_variable is not None or launch.launcher.kind is Kind.JAX
    count = launch.size if is_size_known else "several"
    return (
        f"{launch.launcher.name} started {count} processes ({launch.evidence}), but this one sees a world of 1, so "
        f'each would write a log of its own. {remedy} To log from one process alone, pass comm="self", and a logdir '
        "that no other process uses."
    )


def for_launch(launch: Launch, missing_library: str) -> str:
    """What would connect this launcher's processes. `missing_library` is why mpi4py did not load, if it did not."""
    if not launch.may_be_mpi:
        return _WITHOUT_MPI[launch.launcher.kind]
    if scheduler := _scheduler_of(launch):
        return _for_scheduler(scheduler, missing_library)
    if missing_library:
        return f"mpi4py finds no MPI library ({missing_library}). {MPI_REMEDY}"
    if launcher.mpi_world() is None and not mpi_library.lacks_pmix():
        return "MPI is not running: construct the Summary between MPI.Init() and MPI.Finalize()."
    return mismatch()


def mismatch() -> str:
    beside = os.path.join(os.path.dirname(sys.executable), "mpirun")
    example = f" ({beside})" if os.path.exists(beside) and "MPI4PY_LIBMPI" not in os.environ else ""
    return (
        f"The launcher does not match the MPI library that mpi4py loaded ({mpi_library.name()}): use the mpirun that "
        f"came with that library{example}, or load the launcher's library, and uninstall any wheel that shadows it."
    )


def in_srun_terminal(launch: Launch) -> bool:
    """`srun --pty` gives its terminal to task 0. A step started from there inherits the variable, on all its tasks."""
    return "SLURM_PTY_PORT" in os.environ and launch.rank == 0 and _scheduler_of(launch) == "srun"


def child_of_rank(rank: int, size: int) -> str:
    return (
        f"this process was started by rank {rank} of {size} and cannot take that rank's place, so it logs alone. "
        'Pass comm="self" if that is meant. If it is to be the rank, let the launcher start it, or a shell script.'
    )


def _scheduler_of(launch: Launch) -> str:
    """The scheduler whose own task this is. It may set PMI's variables too, just as an mpirun does."""
    if launch.launcher.kind is Kind.SCHEDULER:
        return launch.launcher.name
    if launch.launcher.rank_variable != "PMI_RANK" or "MPI_LOCALNRANKS" in os.environ:  # Only mpirun sets the latter.
        return ""
    for other in launcher.launches():
        if other.launcher.kind is Kind.SCHEDULER and other.rank == launch.rank and other.size > 1:
            return other.launcher.name
    return ""


def _for_scheduler(name: str, missing_library: str) -> str:
    step = _MPI_OF_SCHEDULERS.get(name, f"use the library that goes with {name}")
    if missing_library:
        cause = f"no torch.distributed group is initialised, and mpi4py finds no MPI library ({missing_library})"
        step = f"load your site's MPI (`module load ...`) and {step}"
    elif launcher.mpi_world() is None and not mpi_library.lacks_pmix():
        cause = "neither torch.distributed nor MPI is running"
        step = "construct the Summary after MPI.Init()"
    else:
        cause = f"no torch.distributed group is initialised, and {mpi_library.name()} does not find the other tasks"
    return f"Nothing connects the tasks: {cause}. With PyTorch, {_CALL_TORCH}. With MPI, {step}."
