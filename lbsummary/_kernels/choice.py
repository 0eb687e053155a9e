"""The one place that decides which kernel measures what."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from .._base.errors import SummaryError
from .._base.notices import Notices
from . import numpy as _  # noqa: F401  Now, as an import inside a call could swallow a signal handler's exception.
from .array import Array
from .host import SMALL, HostKernel

if TYPE_CHECKING:
    from torch import Tensor

    from .numba.batches import CompiledBatches
    from .torch import TorchKernel
    from .triton import TritonKernel

VARIABLE = "LBSUMMARY_KERNEL"
_ENCODED_VARIABLE = os.fsencode(VARIABLE) if os.supports_bytes_environ else VARIABLE
# Each kernel's class, in the module of the kernel's name.
_FOR_ARRAYS = {"numpy": "NumpyKernel", "numba": "NumbaKernel"}
_FOR_TENSORS = {"torch": "TorchKernel", "triton": "TritonKernel"}
_MANY_HISTOGRAMS = 1000  # A program that records this many is likely to go on, and to win back the time to load Numba.
_SEVERAL_HISTOGRAMS = 16  # The same once a large tensor has loaded it.

_histograms = itertools.count(1)
_batches: CompiledBatches | None = None


def forced_kernel() -> str:
    """The name in LBSUMMARY_KERNEL, if any. Raises SummaryError if there is no such kernel, or it cannot load."""
    if _ENCODED_VARIABLE not in getattr(os.environ, "_data", [_ENCODED_VARIABLE]):
        return ""  # This runs for each tensor, and get() would raise and catch two exceptions.
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in _FOR_ARRAYS and name not in _FOR_TENSORS:
        raise SummaryError(f"{VARIABLE} must be one of {', '.join(_FOR_ARRAYS | _FOR_TENSORS)}, not {name!r}")
    if name and isinstance(cause := _load(name), str):
        raise SummaryError(f"{VARIABLE} asks for the {name} kernel, which cannot be loaded ({cause})")
    return name


def kernel_for_array(array: Array) -> HostKernel:
    """Small arrays never load Numba, so a program that logs only a few of those compiles nothing."""
    name = forced_kernel()
    if name not in _FOR_ARRAYS:
        gains = array.data.size > SMALL or (_batches is not None and _may_compile())
        name = "numba" if gains and not isinstance(_load("numba"), str) else "numpy"
    kernel: HostKernel = _load(name)
    return kernel


def note_histogram() -> None:
    """One more is recorded, on whatever device. After enough, this call compiles the loops that flushes use."""
    global _batches
    if _batches is not None:
        return
    enough = _SEVERAL_HISTOGRAMS if f"{__package__}.numba" in sys.modules else _MANY_HISTOGRAMS
    if next(_histograms) >= enough and forced_kernel() != "numpy" and _may_compile():
        _batches = _prepare_batches()


def compiled_batches() -> CompiledBatches | None:
    """None until `note_histogram` has compiled them, so a flush never waits for an import or a compiler."""
    return None if _batches is None or forced_kernel() == "numpy" else _batches


def kernel_for_tensor(tensor: Tensor) -> TorchKernel | TritonKernel | None:
    """None for a tensor that is to be measured on the host, as are those of MPS, which has no float64."""
    name = forced_kernel()
    if name in _FOR_ARRAYS or (not name and (tensor.is_cpu or tensor.is_mps)):
        return None
    kernel: TorchKernel | TritonKernel = _load(name or _best_for(tensor.device.type))
    if name == "triton" and tensor.device.type != (takes := _load(name).device_type):
        raise SummaryError(
            f"{VARIABLE}=triton takes only {takes} tensors here, and this one is on {tensor.device}. It takes CPU "
            f"tensors if TRITON_INTERPRET=1 is set before Python starts, and else CUDA tensors. Unset {VARIABLE} to "
            "measure each tensor where it is"
        )
    return kernel


def warn_of_fallback(cause: str) -> None:
    """Printed where warnings are errors, as raising it would lose the record that is being made."""
    notices = Notices()
    with notices.delivered(may_raise=False):
        notices.warn(
            f"the Triton kernel cannot be used ({cause.strip()[:500]}). Torch's own operations measure GPU tensors "
            f"instead, with the same results but more slowly. {VARIABLE}=torch chooses them without this warning"
        )


def host_kernel_status() -> tuple[str, str]:
    """The name of the kernel for large arrays, and why Numba's is not in use, if it is not."""
    if forced_kernel() == "numpy":
        return "numpy", f"{VARIABLE}=numpy"
    cause = _load("numba")
    return ("numpy", cause) if isinstance(cause, str) else ("numba", "")


def _may_compile() -> bool:
    """Only the program's own threads may, and not once it is exiting."""
    return not threading.current_thread().name.startswith("lbsummary") and threading.main_thread().is_alive()


@functools.cache
def _prepare_batches() -> CompiledBatches | None:
    batches = None
    if not isinstance(kernel := _load("numba"), str):
        with contextlib.suppress(Exception):  # NumPy gives the same results, and the record must not be lost.
            batches = kernel.prepare_batches()
    return batches


@functools.cache
def _best_for(device_type: str) -> str:
    if device_type != "cuda":  # ROCm's devices are "cuda" too.
        return "torch"
    if isinstance(triton := _load("triton"), str):
        warn_of_fallback(triton)
        return "torch"
    return "triton" if triton.device_type == device_type else "torch"  # The interpreter cannot read a GPU's memory.


@functools.cache
def _load(name: str) -> Any:
    """The kernel, or the reason that it cannot be had."""
    try:
        return getattr(importlib.import_module(f".{name}", __package__), (_FOR_ARRAYS | _FOR_TENSORS)[name])()
    except Exception as error:  # A Numba that does not match NumPy raises all sorts of things.
        return f"{type(error).__name__}: {error}"
