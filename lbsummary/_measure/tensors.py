"""What there is to know about torch tensors, without importing torch for those who do not use it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

_HOST_DEVICES = ("cpu", "mps")  # MPS has no float64, so its tensors are measured on the host.


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, getattr(module, "Tensor", ()))


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def on_accelerator(tensor: torch.Tensor) -> bool:
    return tensor.device.type not in _HOST_DEVICES


class Share(NamedTuple):
    """The part of a tensor that this rank holds."""

    tensor: torch.Tensor
    owned: bool = True  # False where another rank of the mesh answers for the same elements.
    position: str = ""  # Which shard this is, along the mesh dimensions that split the tensor.


def local_share(value: Any) -> Share:
    """Raises TypeError or ValueError unless the tensor holds real values."""
    if value.is_complex():
        raise TypeError(f"{value.dtype} is complex: pass its abs(), real or imag")
    if value.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if not is_dtensor(value):
        return Share(local_tensor(value))
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(
            "a Partial DTensor holds unsummed terms, not its values: redistribute() it to Shard or Replicate first"
        )
    local, coordinate = local_tensor(value), value.device_mesh.get_coordinate()
    if coordinate is None:
        return Share(local, owned=False)
    # Not is_shard(): FSDP2 over tensor parallelism uses a placement that splits, yet is no Shard.
    axes = [(index, placement.is_replicate()) for index, placement in zip(coordinate, value.placements, strict=True)]
    owned = all(index == 0 for index, copied in axes if copied)
    return Share(local, owned, ",".join(str(index) for index, copied in axes if not copied))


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


def wait_for(device: torch.device) -> None:
    """A copy to the host waits only for the current stream, and the work may have been queued on another."""
    synchronize = getattr(getattr(sys.modules["torch"], device.type, None), "synchronize", None)
    if synchronize is not None:
        synchronize(device)


def hold(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Keep the present values on their device. The returned function brings them to the host."""
    kept = tensor.clone()

    def fetch() -> torch.Tensor:
        wait_for(kept.device)
        return kept.cpu()

    return fetch


def stored_elements(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A dense tensor of the stored elements, and the number of zeros that a sparse one leaves out."""
    if tensor.layout == sys.modules["torch"].strided or tensor.is_mkldnn:
        return tensor, 0
    stored = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return stored, tensor.numel() - stored.numel()


def to_numpy(tensor: torch.Tensor) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
    """A view of a plain tensor. For a type that NumPy lacks: its bit patterns, and the value of each pattern."""
    import torch

    tensor = tensor.cpu().to_dense()
    if tensor.is_floating_point() and tensor.element_size() <= 2 and tensor.dtype != torch.float16:
        patterns = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8).numpy()
        return patterns.view(f"u{patterns.itemsize}"), _pattern_values(tensor.dtype, patterns.itemsize)
    return tensor.numpy(), None


@functools.cache
def _pattern_values(dtype: torch.dtype, itemsize: int) -> NDArray[np.float32]:
    import torch

    patterns = np.arange(256**itemsize).astype(np.int16 if itemsize == 2 else np.uint8)
    return torch.from_numpy(patterns).view(dtype).float().numpy()
