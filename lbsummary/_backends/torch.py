"""Torch tensors, DTensors among them. Torch is imported only once the user has passed one."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from .._kernels import Array, Soon, kernel_for_array, kernel_for_tensor, then
from .._stats import Histogram, Measurement, Moments, Need
from .interface import Shard

if TYPE_CHECKING:
    import torch


class TensorShard(Shard):
    """A plain tensor, which is measured where its kernel runs: on its own device, or on the host."""

    def __init__(self, tensor: torch.Tensor, owned: bool = True, position: str = "") -> None:
        self.tensor, self.owned, self.position = tensor, owned, position
        self.shape, self.type_name = tuple(tensor.shape), _type_name(tensor.dtype)

    def measure(self, need: Need) -> Soon[Measurement]:
        stored, zeros = _stored_elements(self.tensor)
        measured: Soon[Measurement]
        if (kernel := kernel_for_tensor(stored)) is not None:
            measured = kernel.measure(stored, need)
        else:
            array = _view(stored)
            measured = kernel_for_array(array).measure(array, need)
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


def takes(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def shards(value: Any) -> list[Shard]:
    return [local(value)]


def local(value: Any) -> TensorShard:
    if value.is_complex():
        raise TypeError(f"{value.dtype} is complex: pass its abs(), real or imag")
    if value.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if not is_dtensor(value):
        return TensorShard(local_tensor(value))
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(
            "a Partial DTensor holds unsummed terms, not its values: redistribute() it to Shard or Replicate first"
        )
    tensor, coordinate = local_tensor(value), value.device_mesh.get_coordinate()
    if coordinate is None:
        return TensorShard(tensor, owned=False)
    # Not is_shard(): FSDP2 over tensor parallelism uses a placement that splits, yet is no Shard.
    axes = [(index, placement.is_replicate()) for index, placement in zip(coordinate, value.placements, strict=True)]
    owned = all(index == 0 for index, copied in axes if copied)
    return TensorShard(tensor, owned, ",".join(str(index) for index, copied in axes if not copied))


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's numbers in a plain tensor, detached from autograd."""
    import torch

    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # to_local() would add a node to the autograd graph.
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    plain: torch.Tensor = tensor.detach()
    if plain.is_nested:
        return torch.cat([part.reshape(-1) for part in plain.unbind()])
    if plain.is_quantized:
        return plain.dequantize()
    return plain.resolve_neg() if plain.is_neg() else plain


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


def _view(tensor: torch.Tensor) -> Array:
    """A plain tensor on the host, where it is not copied."""
    import torch

    name = _type_name(tensor.dtype)
    try:
        tensor = tensor.cpu().to_dense()
        if tensor.is_floating_point() and tensor.element_size() <= 2 and tensor.dtype != torch.float16:
            patterns = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8).numpy()
            return Array(patterns.view(f"u{patterns.itemsize}"), name, _pattern_values(tensor.dtype, patterns.itemsize))
        return Array(tensor.numpy(), name)
    except RuntimeError as error:  # Inside torch.vmap, or a subclass without plain storage.
        raise TypeError(f"this tensor does not give its values ({error})") from error


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _pattern_values(dtype: torch.dtype, itemsize: int) -> NDArray[np.float32]:
    import torch

    patterns = np.arange(256**itemsize).astype(np.int16 if itemsize == 2 else np.uint8)
    return torch.from_numpy(patterns).view(dtype).float().numpy()
