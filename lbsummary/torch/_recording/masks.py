"""The mask of a block, which keeps padding out of the activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends.torch import TensorShard
from ..._kernels import Soon, kernel_for_tensor, then, together
from ..._kernels.torch import hold
from ..._stats import Measurement, Need


def checked_mask(mask: Any) -> Tensor:
    """As a tensor. Its values are checked only on the host, where that waits for nothing."""
    try:
        tensor = torch.as_tensor(mask).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"mask must be a tensor or an array, not {type(mask).__name__}") from error
    if not tensor.dim():
        raise ValueError("mask must have the leading axes of the activations, such as (batch, position)")
    if tensor.is_cpu and tensor.dtype.is_signed and bool((tensor < 0).any()):
        raise ValueError("mask has negative values, as an additive mask does: pass one that is true for real tokens")
    return tensor


def fitting(masks: Sequence[Tensor], values: Tensor) -> Tensor | None:
    """The one mask that has the values' leading axes, as it is or flattened. None if that is in doubt."""
    shape, found = values.shape, []
    for mask in masks if values.layout == torch.strided else ():
        if shape[: mask.dim()] == mask.shape:
            if len(shape) > mask.dim() + 1 > 2 and shape[mask.dim()] == mask.shape[-1]:
                return None  # As (batch, head, position, ...) with as many heads as positions.
            found.append(mask)
        elif shape[:1] == (mask.numel(),):
            found.append(mask.reshape(-1))
    return found[0].to(values.device, non_blocking=found[0].is_cpu) if len(found) == 1 else None


def measure_where(keep: Tensor, values: Tensor, need: Need) -> Soon[Measurement]:
    """Indexing would wait for a device. So there the others become NaN, and are taken off the count of those."""
    if values.is_cpu and kernel_for_tensor(values) is None and values.element_size() > 1:
        return TensorShard(values[keep]).measure(need)
    if not values.is_floating_point() or values.element_size() == 1:
        values = values.float() if values.element_size() < 4 or values.device.type == "mps" else values.double()
    others, each = ~keep, values.numel() // max(keep.numel(), 1)
    filled = values.masked_fill(others.reshape(*keep.shape, *[1] * (values.dim() - keep.dim())), torch.nan)

    def corrected(ready: Sequence[Any]) -> Measurement:
        measured: Measurement = ready[0]
        return measured._replace(moments=measured.moments._replace(nans=measured.moments.nans - each * int(ready[1])))

    return then(together([TensorShard(filled).measure(need), hold(others.sum())]), corrected)
