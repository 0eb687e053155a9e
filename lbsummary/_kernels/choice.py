"""The one place that decides which kernel measures a tensor, and whether a flush works in compiled loops."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import SummaryError
from .._stats import Histogram, Measurement, Moments
from .._stats.buckets import Buckets, join_bins, with_integers_apart
from .gradual import GradualKernel
from .host import HostKernel
from .interface import VARIABLE, TensorKernel, warn_of_fallback
from .payoff import FLUSHING, Job, Ledger

if TYPE_CHECKING:
    from torch import Tensor

    from .numba.kernel import CompiledBatches, NumbaKernel


class _Row(NamedTuple):
    """One kernel. Its class lies in the module of the kernel's name, which is imported on first use."""

    class_name: str
    takes_tensors: bool = False  # Whether it is a TensorKernel. The others are HostKernels.
    best_on: str | None = None  # The type of device on which it is preferred to the portable kernel.


_KERNELS = {
    "numpy": _Row("NumpyKernel"),
    "numba": _Row("NumbaKernel"),
    "torch": _Row("TorchKernel", takes_tensors=True),
    "triton": _Row("TritonKernel", takes_tensors=True, best_on="cuda"),  # ROCm's devices are "cuda" too.
}
_ENCODED_VARIABLE = os.fsencode(VARIABLE) if os.supports_bytes_environ else VARIABLE
AT_ONCE = 512  # Histograms in one compiled call. It bounds the call's memory, and the time that it shows no progress.


def _load_numba() -> NumbaKernel | str:
    kernel_or_cause: NumbaKernel | str = _load("numba")
    return kernel_or_cause


_ledger = Ledger(_load_numba)
_gradual = GradualKernel(_ledger)
_batches: CompiledBatches | None = None


def forced_kernel() -> str:
    """The name in LBSUMMARY_KERNEL, if any. Raises SummaryError if there is no such kernel, or it cannot load."""
    # This runs for each tensor, and get() takes microseconds. So look in its dict, if it has one.
    variables = getattr(os.environ, "_data", None)
    value = os.environ.get(VARIABLE) if variables is None else variables.get(_ENCODED_VARIABLE)
    return _checked_name(value) if value else ""


@functools.cache
def _checked_name(value: str | bytes) -> str:
    name = os.fsdecode(value).strip().lower()
    if name and name not in _KERNELS:
        raise SummaryError(f"{VARIABLE} must be one of {', '.join(_KERNELS)}, not {name!r}")
    if name and isinstance(cause := _load(name), str):
        raise SummaryError(f"{VARIABLE} asks for the {name} kernel, which cannot be loaded ({cause})")
    return name


def host_kernel() -> HostKernel:
    """The kernel for arrays on the host."""
    name = forced_kernel()
    if not name or _KERNELS[name].takes_tensors:
        return _gradual
    kernel: HostKernel = _load(name)
    return kernel


def kernel_for_tensor(tensor: Tensor) -> TensorKernel | None:
    """None for a tensor that is to be measured on the host, as are those of MPS, which has no float64."""
    name = forced_kernel()
    if name and not _KERNELS[name].takes_tensors:
        return None
    if not name and (tensor.is_cpu or tensor.is_mps):
        return None
    kernel: TensorKernel = _load(name or _best_for(tensor.device.type))
    if kernel.device_type not in (None, tensor.device.type):
        raise SummaryError(
            f"{VARIABLE}={name} takes only {kernel.device_type} tensors here, and this one is on {tensor.device}. "
            "Triton takes CPU tensors if TRITON_INTERPRET=1 is set before Python starts, and else CUDA tensors. "
            f"Unset {VARIABLE} to measure each tensor where it is"
        )
    return kernel


def kernel_for_squares(job: Job, length: int) -> NumbaKernel | None:
    """The kernel that adds up the squares of a torch tensor on the host, or None if torch's operations are to."""
    name = forced_kernel()
    if name and _KERNELS[name].takes_tensors:
        return None
    return _numba_for(name, job, length)


def host_kernel_status() -> tuple[str, str]:
    """The name of the kernel for large arrays, and why Numba's is not in use, if it is not."""
    if forced_kernel() == "numpy":
        return "numpy", f"{VARIABLE}=numpy"
    cause = _load("numba")
    return ("numpy", cause) if isinstance(cause, str) else ("numba", "")


def start_copies() -> None:
    """Have the devices send their small results to the host, without waiting for them."""
    if (streams := sys.modules.get(f"{__package__}.streams")) is not None:
        streams.start_copies()


def note_histogram() -> None:
    """Count a recorded histogram, on whatever device. Once that pays, this compiles the loops that flushes use."""
    global _batches
    if _batches is None and (kernel := _numba_for(forced_kernel(), Job(FLUSHING))) is not None:
        _batches = kernel.batches()


def compiled_batches() -> CompiledBatches | None:
    """None until `note_histogram` has compiled them, so a flush never waits for an import or a compiler."""
    return None if _batches is None or forced_kernel() == "numpy" else _batches


def merge_each(groups: Sequence[Sequence[Measurement]]) -> list[Measurement]:
    """`Measurement.merge` of each group."""
    compiled = compiled_batches()
    if compiled is None:
        return [Measurement.merge(group) for group in groups]
    filled = [[histogram for _, histogram in group if histogram] for group in groups]
    several = [parts for parts in filled if len(parts) > 1]
    merged = (one for at in range(0, len(several), AT_ONCE) for one in compiled.merge(several[at : at + AT_ONCE]))
    results = []
    for group, parts in zip(groups, filled, strict=True):
        histogram = next(merged) if len(parts) > 1 else Histogram.merge(parts)
        results.append(Measurement(Moments.pooled([moments for moments, _ in group]), histogram))
    return results


def join_each(measurements: Sequence[Measurement]) -> list[Buckets]:
    """The buckets of each measurement, none of whose histograms may be empty."""
    compiled = compiled_batches()
    parts = [(histogram, float(moments.least), float(moments.greatest)) for moments, histogram in measurements]
    joined = compiled.join(measurements) if compiled is not None and parts else [join_bins(*part) for part in parts]
    return [with_integers_apart(buckets, *part) for buckets, part in zip(joined, parts, strict=True)]


def _numba_for(forced: str, job: Job, elements: int = 0) -> NumbaKernel | None:
    """Numba's kernel, if it is forced or compiling this job has come to pay. Else the caller does without."""
    if forced == "numpy":
        return None
    if forced == "numba":
        kernel: NumbaKernel = _load(forced)
        return kernel
    return _ledger.kernel_for(job, job.work.loss(elements))


@functools.cache
def _best_for(device_type: str) -> str:
    for name, row in _KERNELS.items():
        if row.best_on != device_type:
            continue
        if isinstance(kernel := _load(name), str):
            warn_of_fallback(name, kernel)
        elif kernel.device_type == device_type:  # Triton's interpreter cannot read a GPU's memory.
            return name
    return "torch"


@functools.cache
def _load(name: str) -> Any:
    """The kernel, or the reason that it cannot be had."""
    try:
        return getattr(importlib.import_module(f".{name}", __package__), _KERNELS[name].class_name)()
    except Exception as error:  # A Numba that does not match NumPy raises all sorts of things.
        return f"{type(error).__name__}: {error}"
