"""Finds out which processes make up the job."""

import importlib
import os
import sys
from typing import Any

from .._base import launcher
from .._base.errors import SummaryError
from .base import Transport

MPI_REMEDY = "Load your site's MPI (`module load ...`), or `pip install mpich` on a machine that has none."


def default_comm() -> Any:
    """The communicator that `comm=None` stands for, which is None for a single process."""
    comm, launch = launcher.torch_world(), launcher.parallel_launch()
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ  # MPI's variables would then be those of torchrun itself.
    if comm is None and launcher.started_by_mpi() and not under_torchrun:
        try:
            importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            if launch is not None or not launcher.launches():
                cause = str(error).partition("\n")[0]
                raise SummaryError(
                    f"an MPI launcher started this process, but mpi4py finds no MPI library ({cause}). {MPI_REMEDY}"
                ) from error
    if comm is None:
        comm = launcher.mpi_world()
    if launch is not None and (comm is None or place_in(comm)[1] == 1):
        raise SummaryError(_explain_lone_rank(launch, comm))
    return comm


def place_in(comm: Any) -> tuple[int, int]:
    """This process's rank in `comm`, and its size. Communicates nothing."""
    if comm is None or _is_named(comm, "world"):
        return launcher.place_in_job()
    if _is_named(comm, "self"):
        return 0, 1
    if _is_mpi(comm):
        if launcher.mpi_world() is None:
            raise SummaryError("MPI is not initialised, or is finalised already")
        if not comm:
            raise ValueError("comm is MPI.COMM_NULL: this process is not a member")
        return comm.Get_rank(), comm.Get_size()
    if _is_process_group(comm):
        return comm.rank(), comm.size()
    raise TypeError(
        "comm must be an mpi4py intracommunicator or a torch.distributed process group that this process belongs to, "
        f"not {comm!r}"
    )


def open_transport(comm: Any) -> Transport:
    if comm is None or _is_named(comm, "world"):
        comm = default_comm()
    if comm is None or place_in(comm)[1] == 1:
        return Transport()
    if _is_mpi(comm):
        from .mpi import MpiTransport

        return MpiTransport(comm)
    from .store import StoreTransport

    return StoreTransport(comm)


def _is_named(comm: Any, name: str) -> bool:
    return isinstance(comm, str) and comm == name


def _is_mpi(comm: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(comm, mpi.Comm) and not isinstance(comm, mpi.Intercomm)


def _is_process_group(comm: Any) -> bool:
    return isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))


def _explain_lone_rank(launch: launcher.Launch, comm: Any) -> str:
    if _is_process_group(comm):
        remedy = "The default torch.distributed group has one member: initialise it with the whole job, or pass comm=."
    elif not launch.is_mpi:
        remedy = "Call torch.distributed.init_process_group() before Summary(...)."
    elif comm is None:
        remedy = "MPI is not running: construct the Summary between MPI.Init() and MPI.Finalize()."
    else:
        library = sys.modules["mpi4py.MPI"].get_vendor()[0]
        remedy = (
            f"The launcher does not match the MPI library that mpi4py loaded ({library}): "
            "use the mpirun that came with that library, or load the launcher's library."
        )
    return (
        f"{launch.launcher} started {launch.size} processes ({launch.size_variable}={launch.size}), but this one "
        f"sees a world of 1, so each would write a log of its own. {remedy}"
    )
