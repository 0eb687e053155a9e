"""Tells a rank from a process that a rank started, which inherits the launcher's variables but not its place.

Ancestors are read from Linux's /proc. Elsewhere there seem to be none.
"""

import contextlib
import os
import re
import select
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import launcher

_SELF = Path("/proc/self")
_MPI_LIBRARY = re.compile(rb"/libmpi[\w-]*\.so")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC.
# With one of these, MPI has another way to its launcher, and PMI_FD may be left over from an outer one.
_OTHER_WAYS = ("PMIX_RANK", "PALS_RANKID", "PMI_PORT", "PMI_CONTROL_PORT", "MV2_COMM_WORLD_RANK")

_forked_worlds: list[Any] = []


def came_by_fork(world: Any) -> bool:
    """Whether a default torch group or MPI.COMM_WORLD is a copy of the parent's, whose connections are not ours."""
    if any(world is inherited for inherited in _forked_worlds):
        return True
    # The hook below has missed a fork that came before this module was imported.
    return world is launcher.mpi_world() and _forked_before_import and ancestor_uses_mpi()


def ancestor_uses_mpi() -> bool:
    """Whether this rank's place in MPI is taken. A wrapper, such as a shell or a profiler, leaves it free."""
    return any(_uses_mpi(process) for process in _ancestors_in_rank())


def ancestor_is_python() -> bool:
    """Whether the launcher's Python program for this rank is another process."""
    return any(_program(process).startswith(("python", "pypy")) for process in _ancestors_in_rank())


def ancestor_is_interactive() -> bool:
    """Whether the launcher started a shell with no script, at whose prompt this program was typed."""
    return any(
        _program(process) in _SHELLS and all(word[:1] in (b"-", b"") for word in _words(process / "cmdline")[1:])
        for process in _ancestors_in_rank()
    )


def lost_pmi_socket() -> bool:
    """Whether the socket to a PMI launcher was closed on the way here, as `subprocess` does. MPI_Init would abort."""
    if (descriptor := _pmi_descriptor()) is None:
        return False
    try:
        # The number may have been taken since by a socket of this process's own, which would not be inheritable.
        return not (
            stat.S_ISSOCK(os.fstat(descriptor).st_mode) and (os.get_inheritable(descriptor) or _uses_mpi(_SELF))
        )
    except OSError:
        return True


def spent_pmi_socket() -> bool:
    """Whether a PMI launcher has hung up, as it does after the first program of a rank. MPI_Init would abort."""
    if (descriptor := _pmi_descriptor()) is None:
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(0))


def _pmi_descriptor() -> int | None:
    text = os.environ.get("PMI_FD", "")
    return int(text) if text.isdecimal() and not any(name in os.environ for name in _OTHER_WAYS) else None


def _ancestors_in_rank() -> Iterator[Path]:
    """The processes between this one and the launcher, the nearest first."""
    own = {name: os.environ[name] for name in launcher.IDENTITY if name in os.environ}
    process = _SELF
    while own and (status := _status(process)):
        process = Path("/proc", status[1])
        variables = dict(os.fsdecode(word).partition("=")[::2] for word in _words(process / "environ"))
        theirs = {name: variables[name] for name in launcher.IDENTITY if name in variables}
        # A rank may run MPICH's mpirun itself, and no variable tells that job from the outer one.
        if theirs != own or _program(process) == "hydra_pmi_proxy":
            return
        yield process


def _uses_mpi(process: Path) -> bool:
    """The library alone may only be preloaded. One that runs has shared memory, or has been imported by mpi4py."""
    maps = _read(process / "maps")
    return bool(_MPI_LIBRARY.search(maps)) and (b" rw-s " in maps or b"/mpi4py/MPI." in maps)


def _program(process: Path) -> str:
    return os.path.basename(os.path.realpath(process / "exe"))


def _status(process: Path) -> list[str]:
    """The fields after the program's name: state, parent, group, session, terminal, its group, flags and more."""
    return _read(process / "stat").rpartition(b")")[2].decode().split()


def _words(path: Path) -> list[bytes]:
    return _read(path).split(b"\0")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _note_fork() -> None:
    with contextlib.suppress(AttributeError):  # Another thread of the parent was still importing one of them.
        _forked_worlds.extend(world for world in (launcher.torch_world(), launcher.mpi_world()) if world is not None)


_forked_before_import = any(int(flags) & _FORKED_WITHOUT_EXEC for flags in _status(_SELF)[6:7])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
