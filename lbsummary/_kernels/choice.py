"""The one place that decides which kernel measures what."""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

from .._base.errors import SummaryError
from .._base.notices import Notices
from . import numpy as _  # noqa: F401  Now, as an import inside a call could swallow a signal handler's exception.
from .array import Array
from .host import SMALL, HostKernel

if TYPE_CHECKING:
    from torch import Tensor

    from .torch import TorchKernel
    from .triton import TritonKernel

VARIABLE = "LBSUMMARY_KERNEL"
# Each kernel's class, in the module of the kernel's name.
_FOR_ARRAYS = {"numpy": "NumpyKernel", "numba": "NumbaKernel"}
_FOR_TENSORS = {"torch": "TorchKernel", "triton": "TritonKernel"}
_HOST_DEVICES = ("cpu", "mps")  # MPS has no float64, so its tensors are measured on the host.


def forced_kernel() -> str:
    """The name in LBSUMMARY_KERNEL, if any. Raises SummaryError if there is no such kernel, or it cannot load."""
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in _FOR_ARRAYS and name not in _FOR_TENSORS:
        raise SummaryError(f"{VARIABLE} must be one of {', '.join(_FOR_ARRAYS | _FOR_TENSORS)}, not {name!r}")
    if name and isinstance(cause := _load(name), str):
        raise SummaryError(f"{VARIABLE} asks for the {name} kernel, which cannot be loaded ({cause})")
    return name


def kernel_for_array(array: Array) -> HostKernel:
    """Small arrays never load Numba, so a program that logs only those compiles nothing."""
    name = forced_kernel()
    if name not in _FOR_ARRAYS:
        name = "numpy" if array.data.size <= SMALL or isinstance(_load("numba"), str) else "numba"
    kernel: HostKernel = _load(name)
    return kernel


def kernel_for_tensor(tensor: Tensor) -> TorchKernel | TritonKernel | None:
    """None for a tensor that is to be measured on the host."""
    name = forced_kernel()
    if name in _FOR_ARRAYS or (not name and tensor.device.type in _HOST_DEVICES):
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
