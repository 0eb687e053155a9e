"""The mask of a block, which keeps padding out of the activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._backends.torch import TensorShard
from ..._kernels import Soon, kernel_for_tensor, then, together
from ..._kernels.torch import hold
from ..._stats import Measurement, Need


def checked_masks(mask: Any) -> list[Tensor]:
    """Of None, one mask, or a tuple of several."""
    is_several = isinstance(mask, tuple) and all(getattr(one, "ndim", 0) for one in mask)
    return [_checked(one) for one in (mask if is_several else [mask]) if one is not None]


def _checked(mask: Any) -> Tensor:
    """Its values are checked only on the host, where that waits for nothing."""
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


def fits_the_target_too(masks: Sequence[Tensor], arguments: Any) -> bool:
    """Whether a single mask, which is mostly the source's, fits what a decoder of Transformers is given."""
    tokens = [*arguments[0][:1], *(arguments[1].get(name) for name in ("input_ids", "inputs_embeds"))]
    return len(masks) == 1 and any(isinstance(one, Tensor) and one.shape[:2] == masks[0].shape for one in tokens)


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
