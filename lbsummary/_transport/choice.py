"""The choice of a transport, from which processes make up the job."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from .._base import ancestry, launcher
from .._base.errors import SummaryError
from .._base.launcher import Kind, Launch
from .._base.notices import warn_now
from . import mpi_library, remedies
from .base import Transport

LARGEST_SMALL_JOB = 64  # Up to so many ranks, the group's store carries all messages, and no port is opened.


class _Default(str):
    """A name for `comm` that the user has not typed."""


SELF_BY_DEFAULT = _Default("self")


def is_said_self(comm: Any) -> bool:
    """Whether the user has passed comm="self", and so knows that the log shows only this process."""
    return _is_named(comm, "self") and not isinstance(comm, _Default)


def members_of(comm: Any, size: int) -> Sequence[int]:
    """For each of the `size` ranks of `comm`, its rank in the whole job."""
    if size > 1 and _is_mpi(comm):
        mpi = sys.modules["mpi4py.MPI"]
        own, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
        members = tuple(mpi.Group.Translate_ranks(own, range(size), world))
        own.Free()
        world.Free()
        return members
    if size > 1 and _is_process_group(comm) and comm is not launcher.torch_world():
        return tuple(sys.modules["torch.distributed"].get_process_group_ranks(comm))
    return range(size)


def open_transport(comm: Any) -> Transport:
    """`comm` is what the user gave: None or "world", "self", a communicator or a process group."""
    if comm is None or _is_named(comm, "world"):
        comm = _default_comm()
    if _size_of(comm) == 1:
        return Transport()
    if _is_process_group(comm) and sys.modules["torch.distributed"].get_backend(comm) == "mpi":
        comm = _communicator_behind(comm)
    if _is_mpi(comm):
        from .mpi import MpiTransport

        return MpiTransport(comm)
    from .linked import LinkedTransport
    from .store import StoreTransport

    return LinkedTransport(comm) if comm.size() > LARGEST_SMALL_JOB else StoreTransport(comm)


def most_torch_ranks(connections: int) -> int:
    """The size up to which every job fits a store that takes so many connections."""
    small_job = connections // 3  # Torch opens one for each rank, and in a small job we open two more.
    return small_job if small_job < LARGEST_SMALL_JOB else connections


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
        'comm must be "world", "self", an mpi4py intracommunicator or a torch.distributed process group that this '
        f"process belongs to, not {comm!r}"
    )


def _size_of(comm: Any) -> int:
    _, size = place_in(comm)
    return size


def _default_comm() -> Any:
    """The whole job, or "self" for a process that is no rank of one. Raises where ranks cannot reach each other."""
    launch, group = launcher.parallel_launch(), launcher.torch_world()
    world = launcher.mpi_world() if group is None else group
    if world is not None and ancestry.came_by_fork(world):
        return _alone()
    if world is not None and _size_of(world) > 1:
        return world
    if group is not None:
        return _refuse_unless_single(launch, remedies.GROUP_OF_ONE)
    # Under torchrun, MPI's variables are those of torchrun itself.
    if launcher.may_have_mpi_peers() and "TORCHELASTIC_RUN_ID" not in os.environ:
        return _join_mpi(launch)
    return _without_peers(launch)


def _join_mpi(launch: Launch | None) -> Any:
    if launch is not None and remedies.in_srun_terminal(launch):
        return _without_peers(launch)  # At a shell's prompt, MPI_Init would wait for tasks that never come.
    if ancestry.ancestor_uses_mpi() or ancestry.lost_pmi_socket():
        return _alone()
    if ancestry.spent_pmi_socket() and "mpi4py.MPI" not in sys.modules:
        return _refuse_unless_single(launch, remedies.SECOND_PROGRAM)
    try:
        mpi_library.start()
    except mpi_library.NoLibraryError as error:
        if launch is None and not any(found.launcher.size_variable for found in launcher.launches()):
            problem = f"an MPI launcher started this process, but mpi4py finds no MPI library ({error})"
            raise SummaryError(f'{problem}. {remedies.MPI_REMEDY} For one process, pass comm="self".') from error
        return _without_peers(launch, str(error))
    if (world := launcher.mpi_world()) is not None and world.Get_size() > 1:
        return world
    if launch is None and world is None and mpi_library.lacks_pmix():
        raise SummaryError(f'{remedies.mismatch()} For one process, pass comm="self".')
    return _without_peers(launch)


def _without_peers(launch: Launch | None, missing_library: str = "") -> str:
    if launch is None:
        return "self"
    if launch.launcher.kind not in (Kind.MPI, Kind.JAX) and ancestry.ancestor_is_python():
        return _alone()
    raise SummaryError(remedies.lone_rank(launch, remedies.for_launch(launch, missing_library)))


def _refuse_unless_single(launch: Launch | None, remedy: str) -> str:
    if launch is not None:
        raise SummaryError(remedies.lone_rank(launch, remedy))
    return "self"


def _alone() -> str:
    """For a rank's child. Every rank may have one that was meant to stand in for it, so this is never silent."""
    rank, size = launcher.place_in_job()
    if size > 1:
        warn_now(remedies.child_of_rank(rank, size))
    return "self"


def _communicator_behind(group: Any) -> Any:
    """A group with the `mpi` backend has no store to carry messages, but the default one is MPI.COMM_WORLD."""
    problem = "a torch.distributed group with the mpi backend has no store for lbsummary to use"
    if group is not launcher.torch_world():
        raise SummaryError(f"{problem}: pass comm= an mpi4py communicator of the same ranks")
    try:
        mpi_library.load()
    except mpi_library.NoLibraryError as error:
        raise SummaryError(f"{problem}, and mpi4py finds no MPI library ({error}): build it against torch's") from error
    if (world := launcher.mpi_world()) is None or place_in(world) != place_in(group):
        raise SummaryError(
            f"{problem}, and mpi4py has loaded another MPI library ({mpi_library.name()}) than torch: build mpi4py "
            "against torch's, or pass comm= an MPI communicator or a gloo group"
        )
    return world


def _is_named(comm: Any, name: str) -> bool:
    return isinstance(comm, str) and comm == name


def _is_mpi(comm: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(comm, mpi.Comm) and not isinstance(comm, mpi.Intercomm)


def _is_process_group(comm: Any) -> bool:
    return isinstance(comm, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))
