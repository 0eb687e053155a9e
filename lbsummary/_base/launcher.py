"""What the environment says about the launcher that started this process."""

import os
import sys
from typing import Any, NamedTuple


class Launch(NamedTuple):
    launcher: str
    is_mpi: bool
    rank: int
    size: int
    size_variable: str


# Slurm's step variables come last, as a step may run mpirun or torchrun. A batch script's SLURM_NTASKS is no evidence.
_LAUNCHERS = (
    ("torchrun", False, "RANK", "WORLD_SIZE"),
    ("Open MPI's mpirun", True, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("a PMI launcher (MPICH's or Intel's mpirun, or srun)", True, "PMI_RANK", "PMI_SIZE"),
    ("MVAPICH's mpirun_rsh", True, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("srun", True, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_MPI_RANK_ONLY = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")  # From launchers that do not tell the size.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")


def launches() -> list[Launch]:
    """Every launcher that left its variables, the innermost first."""
    found = []
    for launcher, is_mpi, rank_variable, size_variable in _LAUNCHERS:
        size = _number(size_variable)
        if size is not None:
            found.append(Launch(launcher, is_mpi, _number(rank_variable) or 0, size, size_variable))
    return found


def parallel_launch() -> Launch | None:
    """The launcher that started several processes, if one did."""
    return next((launch for launch in launches() if launch.size > 1), None)


def started_by_mpi() -> bool:
    return any(name in os.environ for name in _MPI_RANK_ONLY) or any(
        launch.is_mpi and (launch.size > 1 or launch.launcher != "srun") for launch in launches()
    )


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
    told = [size for name in _LOCAL_SIZES if (size := _number(name))]
    if told:
        return max(told)
    return 1 if place_in_job()[1] == 1 and not started_by_mpi() else None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
