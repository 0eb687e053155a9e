"""The start of MPI. A failure in MPI_Init ends the process with no exception, so known causes are tested first."""

import importlib
import os
import sys
from typing import Any

from .._base.errors import SummaryError


class NoLibraryError(SummaryError):
    """The error that mpi4py cannot be loaded. The message is the cause."""


def load() -> Any:
    """The module `mpi4py.MPI`. This does not start MPI."""
    if "mpi4py.MPI" in sys.modules:
        return _import("mpi4py.MPI")
    options = _import("mpi4py").rc
    initialize, finalize = options.initialize, options.finalize
    options.initialize = False
    if finalize is None:
        options.finalize = initialize  # What mpi4py would have made of None.
    try:
        return _import("mpi4py.MPI")
    finally:
        options.initialize, options.finalize = initialize, finalize


def start() -> None:
    """Does what importing `mpi4py.MPI` does, unless the library would abort under this launcher."""
    if "mpi4py.MPI" in sys.modules:  # Whoever imported it decides when MPI starts.
        return
    options = _import("mpi4py").rc
    if "PMIX_RANK" not in os.environ or not options.initialize or "MPI4PY_RC_INITIALIZE" in os.environ:
        _import("mpi4py.MPI")
        return
    mpi = load()
    if mpi.Is_initialized() or lacks_pmix():
        return
    if options.threads:
        mpi.Init_thread(getattr(mpi, f"THREAD_{options.thread_level.upper()}"))
    else:
        mpi.Init()


def lacks_pmix() -> bool:
    """Whether the launcher offers only PMIx, and the loaded library is an MPICH that was built without it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or "PMIX_RANK" not in os.environ or "PMI_FD" in os.environ or "PMI_PORT" in os.environ:
        return False
    build = mpi.Get_library_version()
    return "MPICH configure:" in build and "pmi" not in build.lower()


def name() -> str:
    """That of the loaded library, with its version."""
    vendor, version = sys.modules["mpi4py.MPI"].get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise NoLibraryError(str(error).partition("\n")[0]) from error
