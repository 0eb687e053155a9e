"""The one place that decides which kernel measures a tensor, and whether a flush works in compiled loops."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import SummaryError
from .._stats import EMPTY_HISTOGRAM, Measurement, Moments
from .._stats.buckets import Buckets, join_bins, with_integers_apart
from .host import SMALL, HostKernel
from .interface import VARIABLE, Array, TensorKernel, warn_of_fallback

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
_NUMBA = f"{__package__}.numba"
AT_ONCE = 512  # Histograms in one compiled call. It bounds the call's memory, and the time that it shows no progress.
_MANY_HISTOGRAMS = 1000  # A program that records this many is likely to go on, and to win back the time to load Numba.
_SEVERAL_HISTOGRAMS = 16  # The same once a large tensor has loaded it.

_histograms: Iterator[int] = itertools.count(1)  # It stays at 0 once the loops have failed to load.
_batches: CompiledBatches | None = None
_squares: Callable[[int, int], float] | None = None
_step: int | None = None


def forced_kernel() -> str:
    """The name in LBSUMMARY_KERNEL, if any. Raises SummaryError if there is no such kernel, or it cannot load."""
    # This runs for each tensor, and get() takes 2 us to find that a variable is not set. So look in its dict first.
    if _ENCODED_VARIABLE not in getattr(os.environ, "_data", [_ENCODED_VARIABLE]):
        return ""
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in _KERNELS:
        raise SummaryError(f"{VARIABLE} must be one of {', '.join(_KERNELS)}, not {name!r}")
    if name and isinstance(cause := _load(name), str):
        raise SummaryError(f"{VARIABLE} asks for the {name} kernel, which cannot be loaded ({cause})")
    return name


def kernel_for_array(array: Array) -> HostKernel:
    """The kernel for an array on the host. A program that logs only a few small ones never loads Numba."""
    name = forced_kernel()
    kernel: HostKernel
    if name and not _KERNELS[name].takes_tensors:
        kernel = _load(name)
    else:
        gains = array.data.size > SMALL or (_batches is not None and _may_compile())
        kernel = _numba_kernel(name) if gains and not isinstance(_load("numba"), str) else _load("numpy")
    return kernel


def kernel_for_tensor(tensor: Tensor) -> TensorKernel | None:
    """None for a tensor that is to be measured on the host, as are those of MPS, which has no float64."""
    name = forced_kernel()
    on_host = not _KERNELS[name].takes_tensors if name else tensor.is_cpu or tensor.is_mps
    if on_host:
        return None
    kernel: TensorKernel = _load(name or _best_for(tensor.device.type))
    if kernel.device_type not in (None, tensor.device.type):
        raise SummaryError(
            f"{VARIABLE}={name} takes only {kernel.device_type} tensors here, and this one is on {tensor.device}. "
            "Triton takes CPU tensors if TRITON_INTERPRET=1 is set before Python starts, and else CUDA tensors. "
            f"Unset {VARIABLE} to measure each tensor where it is"
        )
    return kernel


def squares_loop() -> Callable[[int, int], float] | None:
    """A compiled sum of the squares of float32 on the host, by address and length. It never loads Numba for that."""
    global _squares
    if (name := forced_kernel()) not in ("", "numba"):
        return None
    if _squares is None and (name or _NUMBA in sys.modules) and not isinstance(_load("numba"), str):
        _squares = _numba_kernel(name).squares_loop()
    return _squares


def host_kernel_status() -> tuple[str, str]:
    """The name of the kernel for large arrays, and why Numba's is not in use, if it is not."""
    if forced_kernel() == "numpy":
        return "numpy", f"{VARIABLE}=numpy"
    cause = _load("numba")
    return ("numpy", cause) if isinstance(cause, str) else ("numba", "")


def note_step(step: int) -> None:
    """Say at which step something is recorded. With each new one, Numba may compile one more loop."""
    global _step
    last, _step = _step, step
    if last not in (step, None) and _NUMBA in sys.modules and not isinstance(kernel := _load("numba"), str):
        kernel.end_rest()


def start_copies() -> None:
    """Have the devices send their small results to the host, without waiting for them."""
    if (streams := sys.modules.get(f"{__package__}.streams")) is not None:
        streams.start_copies()


def note_histogram() -> None:
    """Count a recorded histogram, on whatever device. After enough, this compiles the loops that flushes use."""
    global _batches, _histograms
    if _batches is not None:
        return
    enough = _SEVERAL_HISTOGRAMS if _NUMBA in sys.modules else _MANY_HISTOGRAMS
    if next(_histograms) >= enough and (name := forced_kernel()) != "numpy" and _may_compile():
        try:
            _batches = _numba_kernel(name).prepare_batches()
        except Exception:  # NumPy gives the same results, and the record must not be lost.
            _histograms = itertools.repeat(0)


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
    return [
        Measurement(
            Moments.pooled([moments for moments, _ in group]),
            next(merged) if len(parts) > 1 else parts[0] if parts else EMPTY_HISTOGRAM,
        )
        for group, parts in zip(groups, filled, strict=True)
    ]


def join_each(measurements: Sequence[Measurement]) -> list[Buckets]:
    """The buckets of each measurement, none of whose histograms may be empty."""
    compiled = compiled_batches()
    parts = [(histogram, float(moments.least), float(moments.greatest)) for moments, histogram in measurements]
    joined = compiled.join(measurements) if compiled is not None and parts else [join_bins(*part) for part in parts]
    return [with_integers_apart(buckets, *part) for buckets, part in zip(joined, parts, strict=True)]


def _numba_kernel(forced: str) -> NumbaKernel:
    """Only a program that has asked for it waits until all is compiled."""
    kernel: NumbaKernel = _load("numba")
    return kernel if forced == "numba" else kernel.gradual


def _may_compile() -> bool:
    """Only the program's own threads may, and not once it is exiting."""
    return not threading.current_thread().name.startswith("lbsummary") and threading.main_thread().is_alive()


@functools.cache
def _best_for(device_type: str) -> str:
    for name in (name for name, row in _KERNELS.items() if row.best_on == device_type):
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
