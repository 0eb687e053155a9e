"""Tells a rank from a process that a rank started, which inherits the launcher's variables but not its place.

Such a child must neither join the job in the rank's stead, nor be aborted by MPI_Init. Ancestors are read from Linux's
/proc. Elsewhere there seem to be none.
"""

import contextlib
import os
import re
import select
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import launcher

_SELF = Path("/proc/self")
_MPI_LIBRARY = re.compile(rb"/libmpi[\w-]*\.so")
_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC.
# With one of these, MPI has another way to its launcher, and PMI_FD may be left over from an outer one.
_OTHER_WAYS = ("PMIX_RANK", "PALS_RANKID", "PMI_PORT", "PMI_CONTROL_PORT", "MV2_COMM_WORLD_RANK")

_forked_worlds: list[Any] = []


class _Status(NamedTuple):
    """What the kernel says of a process."""

    parent: Path
    is_fork: bool  # Whether it still runs the program that it was forked from.


def came_by_fork(world: Any) -> bool:
    """Whether a default torch group or MPI.COMM_WORLD is a copy of the parent's, whose connections are not ours."""
    if any(world is inherited for inherited in _forked_worlds):
        return True
    # `_note_fork` has missed a fork that came before this module was imported.
    is_fork = _status_at_import is not None and _status_at_import.is_fork
    return is_fork and world is launcher.mpi_world() and ancestor_uses_mpi()


def ancestor_uses_mpi() -> bool:
    """Whether this rank's place in MPI is taken. A wrapper, such as a shell or a profiler, leaves it free."""
    return any(_uses_mpi(process) for process in _ancestors_in_rank())


def ancestor_is_python() -> bool:
    """Whether the launcher's Python program for this rank is another process."""
    return any(_program(process).startswith(("python", "pypy")) for process in _ancestors_in_rank())


def lost_pmi_socket() -> bool:
    """Whether the socket to a PMI launcher was closed on the way here, as `subprocess` does. MPI_Init would abort."""
    descriptor = _pmi_descriptor()
    if descriptor is None:
        return False
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return True
    except OSError:
        return True
    # The number may have been taken since by a socket of this process's own, which would not be inheritable.
    return not (os.get_inheritable(descriptor) or _uses_mpi(_SELF))


def spent_pmi_socket() -> bool:
    """Whether a PMI launcher has hung up, as it does after the first child of a rank's script. MPI_Init would abort."""
    descriptor = _pmi_descriptor()
    if descriptor is None:
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(0))


def _pmi_descriptor() -> int | None:
    if any(name in os.environ for name in _OTHER_WAYS):
        return None
    text = os.environ.get("PMI_FD", "")
    return int(text) if text.isdecimal() else None


def _ancestors_in_rank() -> Iterator[Path]:
    """The processes between this one and the launcher, the nearest first."""
    own = _identity_in(os.environ)
    if not own:
        return
    process = _SELF
    while (status := _status(process)) is not None:
        process = status.parent
        # A rank may run MPICH's mpirun itself, and no variable tells that job from the outer one.
        if _identity_in(_environment(process)) != own or _program(process) == "hydra_pmi_proxy":
            return
        yield process


def _identity_in(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in launcher.IDENTITY if name in variables}


def _uses_mpi(process: Path) -> bool:
    """The library alone may only be preloaded. One that runs has shared memory, or has been imported by mpi4py."""
    maps = _read(process / "maps")
    return bool(_MPI_LIBRARY.search(maps)) and (b" rw-s " in maps or b"/mpi4py/MPI." in maps)


def _program(process: Path) -> str:
    return os.path.basename(os.path.realpath(process / "exe"))


def _environment(process: Path) -> dict[str, str]:
    variables = {}
    for entry in os.fsdecode(_read(process / "environ")).split("\0"):
        name, _, value = entry.partition("=")
        variables[name] = value
    return variables


def _status(process: Path) -> _Status | None:
    _, _, after_name = _read(process / "stat").rpartition(b")")
    if not after_name:
        return None
    _state, parent, _group, _session, _terminal, _foreground, flags, *_ = after_name.decode().split()
    return _Status(Path("/proc", parent), is_fork=bool(int(flags) & _FORKED_WITHOUT_EXEC))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _note_fork() -> None:
    with contextlib.suppress(AttributeError):  # Another thread of the parent was still importing one of them.
        _forked_worlds.extend(world for world in (launcher.torch_world(), launcher.mpi_world()) if world is not None)


_status_at_import = _status(_SELF)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
