"""The backend for torch tensors, DTensors among them. Torch is imported only once the user has passed one."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from .._base.internals import awaited, local_part
from .._base.internals import is_dtensor as is_dtensor
from .._kernels import Array, Soon, host_kernel, kernel_for_tensor, then
from .._stats import Histogram, Measurement, Moments, Need
from .interface import COMPLEX_REMEDY, Shard, Spread

if TYPE_CHECKING:
    import torch


class TensorShard(Shard):
    """A shard in a plain tensor, which is measured where its kernel runs: on its own device, or on the host."""

    def __init__(
        self, tensor: torch.Tensor, owned: bool = True, position: str = "", spread: Spread | None = None
    ) -> None:
        self.tensor, self.owned, self.position, self.spread = tensor, owned, position, spread
        self.shape, self.type_name = tuple(tensor.shape), _type_name(tensor.dtype)

    def measure(self, need: Need) -> Soon[Measurement]:
        stored, zeros = _stored_elements(self.tensor)
        measured: Soon[Measurement]
        if (kernel := kernel_for_tensor(stored)) is not None:
            measured = kernel.measure(stored, need)
        else:
            measured = host_kernel().measure(_view(stored), need)
        return then(measured, lambda result: _with_zeros(result, zeros, need)) if zeros else measured

    def on_host(self) -> Soon[Array]:
        if kernel_for_tensor(self.tensor) is None:
            return _view(self.tensor)
        from .._kernels.torch import hold

        return then(hold(self.tensor), _view)

    def head(self, rows: int) -> TensorShard:
        return TensorShard(self.tensor.to_dense()[:rows])

    def fetched(self) -> Array:
        return _view(self.tensor)

    def kept(self) -> Callable[[], Array]:
        """The tensor's memory moves when it is resized, so it is viewed anew each time."""
        once = super().kept()  # Also for a view, so that a tensor without values is refused now.
        is_viewed = self.tensor.is_cpu and self.tensor.layout == sys.modules["torch"].strided
        return self.fetched if is_viewed else once


def measure_each(tensors: Sequence[torch.Tensor], need: Need) -> list[Soon[Measurement]]:
    """Of plain tensors that are known together. Those of one device and type share their calls into a kernel."""
    found: dict[int, Soon[Measurement]] = {}
    alike: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    for place, tensor in enumerate(tensors):
        if tensor.layout == sys.modules["torch"].strided and (tensor.is_cpu or kernel_for_tensor(tensor)):
            alike.setdefault((tensor.device, tensor.dtype), {})[place] = tensor
        else:  # It is sparse, or has to be copied to the host.
            found[place] = TensorShard(tensor).measure(need)
    for by_place in alike.values():
        group = list(by_place.values())
        if (kernel := kernel_for_tensor(group[0])) is not None:
            found.update(zip(by_place, kernel.measure_each(group, need), strict=True))
        else:
            arrays = [_view(tensor) for tensor in group]
            found.update(zip(by_place, host_kernel().measure_each(arrays, need), strict=True))
    return [found[place] for place in range(len(tensors))]


def takes(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def shards(value: Any, magnitudes: bool = False) -> list[Shard]:
    return [local(value, magnitudes)]


def local(value: Any, magnitudes: bool = False) -> TensorShard:
    if value.is_complex() and not magnitudes:
        raise TypeError(f"{value.dtype} is complex: {COMPLEX_REMEDY}")
    if value.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if isinstance(value, getattr(sys.modules.get("torch.masked"), "MaskedTensor", ())):
        raise TypeError("a MaskedTensor is not read: pass tensor.get_data()[tensor.get_mask()]")
    if getattr(value, "quant_state", None) is not None or getattr(value, "SCB", None) is not None:
        raise ValueError("a tensor of bitsandbytes holds quantised codes, not its values: dequantize it first")
    if not is_dtensor(value):
        return TensorShard(_real(local_tensor(value)))
    position, owned = place_on(value.device_mesh, value.placements)
    return TensorShard(_real(local_tensor(value)), owned, position or "", _spread_of(value))


def spreads(value: Any) -> list[Spread]:
    return [_spread_of(value)] if is_dtensor(value) else []


def _spread_of(dtensor: Any) -> Spread:
    def holders() -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for coordinate, process in np.ndenumerate(np.array(dtensor.device_mesh.mesh.tolist())):
            found.setdefault(_position(coordinate, dtensor.placements), set()).add(int(process))
        return found

    def pieces() -> int:
        sizes = zip(dtensor.device_mesh.shape, dtensor.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate())

    distributed = sys.modules["torch"].distributed
    if not distributed.is_initialized():  # A program may log its final weights after destroy_process_group().
        mesh, coordinate = dtensor.device_mesh.mesh, dtensor.device_mesh.get_coordinate()
        process = -1 if coordinate is None else int(mesh[tuple(coordinate)])
        return Spread(process, sys.maxsize, holders, pieces)
    return Spread(distributed.get_rank(), distributed.get_world_size(), holders, pieces)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor itself, or its magnitudes if it is complex."""
    if not tensor.is_complex():
        return tensor
    import torch

    # A finite complex64's magnitude may overflow float32. But on a device, float64 is slow or missing.
    wide = torch.promote_types(tensor.dtype, torch.complex128 if tensor.is_cpu else torch.complex64)
    return (tensor.coalesce() if tensor.is_sparse else tensor).to(wide).abs()


def place_on(mesh: Any, placements: Any) -> tuple[str | None, bool]:
    """Which shard of a DTensor this rank holds, if it is on the mesh, and whether it is the first to hold it."""
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            "a Partial DTensor holds unsummed terms, not its values: redistribute() it to Shard or Replicate first"
        )
    if (coordinate := mesh.get_coordinate()) is None:
        return None, False
    copies = [index for index, placement in zip(coordinate, placements, strict=True) if placement.is_replicate()]
    return _position(coordinate, placements), not any(copies)


def _position(coordinate: Sequence[int], placements: Any) -> str:
    # Not is_shard(): FSDP2 over tensor parallelism uses a placement that splits, yet is no Shard.
    axes = zip(coordinate, placements, strict=True)
    return ",".join(str(index) for index, placement in axes if not placement.is_replicate())


def wraps_others(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass whose memory, if it has any, is not its values."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's numbers in a plain tensor, detached from autograd."""
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = awaited(local_part(tensor) if is_dtensor(tensor) else tensor)
    plain: torch.Tensor = tensor.detach()
    if plain.is_nested:
        return torch.cat([part.reshape(-1) for part in plain.unbind()])
    if plain.is_quantized:
        return plain.dequantize()
    if plain.layout == torch.strided and _is_freed(plain):
        raise ValueError("the tensor's storage is freed, as FSDP does with a gathered parameter")
    return plain.resolve_neg() if plain.is_neg() else plain


def _is_freed(tensor: torch.Tensor) -> bool:
    try:
        return not tensor.untyped_storage().nbytes() and tensor.numel() > 0 and not wraps_others(tensor)
    except RuntimeError:  # Inside torch.vmap there is no storage.
        return False


def _stored_elements(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A dense tensor of the stored elements, and the number of zeros that a sparse one leaves out."""
    if tensor.layout == sys.modules["torch"].strided or tensor.is_mkldnn:
        return tensor, 0
    stored = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return stored, tensor.numel() - stored.numel()


def _with_zeros(measured: Measurement, zeros: int, need: Need) -> Measurement:
    implied = Measurement(Moments(zeros, least=0.0, greatest=0.0, zeros=zeros))
    if need == Need.HISTOGRAM:
        implied = implied._replace(histogram=Histogram(0, np.zeros(1, np.int64), np.full(1, zeros, np.int64)))
    return Measurement.merge([measured, implied])


class _Exported:
    """A tensor for `np.from_dlpack`, without the checks of `Tensor.__dlpack__`, which take most of its time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_options: Any) -> Any:
        return sys.modules["torch"].to_dlpack(self._tensor)


def _view(tensor: torch.Tensor) -> Array:
    """A plain tensor on the host, where it is not copied."""
    import torch

    name = _type_name(tensor.dtype)
    try:
        if not (tensor.is_cpu and tensor.layout == torch.strided):
            tensor = tensor.cpu().to_dense()
        if wraps_others(tensor) or _is_freed(tensor):
            raise RuntimeError(f"a {type(tensor).__name__} without storage of its own")
        # Not Tensor.numpy(), after which the storage can never be resized: FSDP2 would fail to free it.
        if tensor.is_floating_point() and tensor.element_size() <= 2 and tensor.dtype != torch.float16:
            patterns = np.from_dlpack(tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8))
            return Array(patterns.view(f"u{patterns.itemsize}"), name, _pattern_values(tensor.dtype, patterns.itemsize))
        if tensor.dtype == torch.bool:  # NumPy 1.24 takes no bool this way.
            return Array(np.from_dlpack(tensor.view(torch.uint8)).view(bool), name)
        is_plain = type(tensor) is torch.Tensor
        return Array(np.from_dlpack(_Exported(tensor) if is_plain else tensor), name)
    except (RuntimeError, BufferError) as error:  # Inside torch.vmap, or of a type that packs several values.
        raise TypeError(f"this tensor does not give its values ({error})") from error


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _pattern_values(dtype: torch.dtype, itemsize: int) -> NDArray[np.float32]:
    import torch

    patterns = np.arange(256**itemsize).astype(np.int16 if itemsize == 2 else np.uint8)
    return torch.from_numpy(patterns).view(dtype).float().numpy()
