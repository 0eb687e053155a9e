"""What the environment says about the launcher that started this process."""

import enum
import os
import sys
from typing import Any, NamedTuple

from .internals import jax_place


class Kind(enum.Enum):
    """The kind of a launcher says how its processes can reach each other."""

    TORCH = enum.auto()
    HOROVOD = enum.auto()
    JAX = enum.auto()
    MPI = enum.auto()
    SCHEDULER = enum.auto()  # Starts any program, and may or may not connect it to MPI.


class Launcher(NamedTuple):
    """A program that starts a job's processes, and the variables that it sets in each."""

    name: str
    kind: Kind
    rank_variable: str
    size_variable: str | None = None  # None where the launcher does not tell the size.
    local_size_variable: str | None = None


class Launch(NamedTuple):
    """The place that one launcher has given this process."""

    launcher: Launcher
    rank: int
    size: int  # For a launcher that does not tell it, the least that it can be.
    evidence: str

    @property
    def may_be_mpi(self) -> bool:
        return self.launcher.kind in (Kind.MPI, Kind.SCHEDULER)


# A batch script's SLURM_NTASKS is no evidence of several processes, so this is the variable of a step.
SRUN = Launcher("srun", Kind.SCHEDULER, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
# The schedulers come last, as each of their tasks may run one of the other launchers.
_LAUNCHERS = (
    Launcher("torchrun (or a launcher like it)", Kind.TORCH, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    Launcher("Horovod's Gloo launcher", Kind.HOROVOD, "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    Launcher(
        "Open MPI's mpirun", Kind.MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    Launcher("a PMI launcher (such as MPICH's or Intel's mpirun)", Kind.MPI, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    Launcher(
        "MVAPICH's mpirun_rsh", Kind.MPI, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"
    ),
    Launcher("jsrun", Kind.SCHEDULER, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    Launcher("Flux", Kind.SCHEDULER, "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    SRUN,
    Launcher("PALS's mpiexec", Kind.SCHEDULER, "PALS_RANKID", None, "PALS_LOCAL_SIZE"),
    Launcher("aprun", Kind.SCHEDULER, "ALPS_APP_PE"),
    Launcher("a PMIx launcher", Kind.MPI, "PMIX_RANK"),
    Launcher("a PMI launcher", Kind.MPI, "PMI_RANK"),
    Launcher("a PMI launcher", Kind.MPI, "PMI_ID", None, "MPI_LOCALNRANKS"),
)
_JAX = Launcher("jax.distributed", Kind.JAX, "")

# Two processes that agree in all of these belong to the same rank of the same job.
IDENTITY = (
    *(name for launcher in _LAUNCHERS for name in (launcher.rank_variable, launcher.size_variable) if name),
    *("PMIX_NAMESPACE", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"),
)


def launches() -> list[Launch]:
    """Every launcher that left its variables, the innermost first."""
    found = [launch for launcher in _LAUNCHERS if (launch := _launch_by(launcher))]
    if (place := jax_place()) is not None:
        rank, size = place
        found.append(Launch(_JAX, rank, size, f"num_processes={size}"))
    return found


def parallel_launch() -> Launch | None:
    """The launcher that started several processes, if one did."""
    return next((launch for launch in launches() if launch.size > 1), None)


def may_have_mpi_peers() -> bool:
    """Whether a launcher that can serve MPI started several processes, or does not say how many."""
    found = [launch for launch in launches() if launch.may_be_mpi]
    if any(launch.size > 1 for launch in found):
        return True
    # A launcher that tells the size also sets the variables of those that do not. But a step of Slurm may run them.
    sized = {launch.launcher for launch in found if launch.launcher.size_variable}
    if sized == {SRUN}:
        return len(found) > 1 and not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm")
    return bool(found) and not sized


def torch_world() -> Any:
    """The default torch.distributed group, if there is one. Imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.group.WORLD
    return None


def mpi_world() -> Any:
    """MPI.COMM_WORLD, if MPI is loaded and running. Imports nothing."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def place_in_job() -> tuple[int, int]:
    """This process's rank and the job's size, without communicating or starting MPI."""
    if (group := torch_world()) is not None and group.size() > 1:
        return group.rank(), group.size()
    if (comm := mpi_world()) is not None and comm.Get_size() > 1:
        return comm.Get_rank(), comm.Get_size()
    launch = parallel_launch()
    return (0, 1) if launch is None else (launch.rank, launch.size)


def ranks_on_this_host() -> int | None:
    """None in a job of several ranks whose launcher does not say."""
    told = [count for launcher in _LAUNCHERS if (count := _number(launcher.local_size_variable))]
    if told:
        return max(told)
    _, size = place_in_job()
    if size == 1 and not may_have_mpi_peers():
        return 1
    return None


def _launch_by(launcher: Launcher) -> Launch | None:
    rank, size = _number(launcher.rank_variable), _number(launcher.size_variable)
    if launcher.size_variable is not None:
        if size is None:
            return None
        # Batch scripts export a scheduler's size by hand; only its tasks have a rank too.
        if rank is None and launcher.kind is Kind.SCHEDULER and launcher is not SRUN:
            return None
        return Launch(launcher, rank or 0, size, f"{launcher.size_variable}={size}")
    if rank is None:
        return None
    local_size = _number(launcher.local_size_variable)
    if local_size is not None and local_size > rank:
        return Launch(launcher, rank, local_size, f"{launcher.local_size_variable}={local_size}")
    return Launch(launcher, rank, rank + 1, f"{launcher.rank_variable}={rank}")


def _number(name: str | None) -> int | None:
    text = os.environ.get(name, "") if name else ""
    return int(text) if text.isdecimal() else None
