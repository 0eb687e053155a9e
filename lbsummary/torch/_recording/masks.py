"""The masks of a step, which keep padding out of the activations."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._backends.torch import TensorShard
from ..._kernels import Soon, kernel_for_tensor, then, together
from ..._kernels.torch import hold
from ..._stats import Measurement, Need
from .._compat import base_of, is_recomputing
from .._layer_calls import Calls
from .._model import Layer, Output, tensors_in
from .._omissions import LeftOutError
from .._probes import Scene
from .._steps import Pass

_SOURCE, _TARGET = 0, 1  # The places of an encoder-decoder model's masks.
_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)
_FEATURES_LAST = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)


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


class Padding:
    """Finds the mask for each activation of one step, by its shape and by where in the model it is made."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        names = [layer.name for layer in scene.model.layers]
        self._encoders = tuple(f"{name}." for name in names if name.rpartition(".")[2] == "encoder")
        self._has_fitted = self._lacks_target = False
        self._widths: set[int] = set()
        self._channels_first: set[tuple[int, ...]] = set()  # The shapes that convolutions have given.
        self._first_entry: object = None
        self._side: int | None = None  # Whose text the model is working on, if that is known.
        # By address: the encoder's outputs, and what came of them.
        self._of_source: dict[int, weakref.ref[Tensor]] = {}

    def begin_pass(self, begun: Pass) -> None:
        if self._first_entry is None:
            self._first_entry = begun.entry
        if begun.entry is self._first_entry:  # Another micro-batch.
            self._side, self._of_source, self._lacks_target = None, {}, False

    def calls_for(self, layer: Layer) -> Calls:
        name = layer.name.rpartition(".")[2]
        if name == "encoder":
            return Calls(self._enter_encoder, self._leave_encoder)
        if name == "decoder" and self._encoders and hasattr(layer.module, "config"):
            return Calls(self._enter_decoder)
        return Calls()

    def doubt(self) -> str:
        """A warning, if a mask was given and padding is counted all the same."""
        masks = self._scene.masks
        if self._lacks_target:
            return "source and target have one length, and there is only one mask, so the target's padding is counted"
        if len(masks) == 1 and not self._has_fitted:
            return f"the mask's shape {tuple(masks[0].shape)} fits no activation, so padding is counted"
        return ""

    def keep_for(self, layer: Layer, name: str, output: Output, values: Tensor) -> Tensor | None:
        """Booleans over the leading axes, or None if all values count. Raises LeftOutError if that is in doubt."""
        if not self._scene.masks or self._is_channels_first(layer, values):
            return None
        keep = _fitting(self._scene.masks, values, functools.partial(self._side_of, layer, output), self._lacks_target)
        if keep is None or (keep.dim() == 1 and "experts." in name):  # There the tokens are sorted by expert.
            return None
        self._has_fitted = True
        if values.dim() > keep.dim():
            self._widths.add(values.shape[-1])
        elif values.dim() > 1 and values.shape[-1] in self._widths:  # A pooled output, as wide as the text is long.
            return None
        return keep

    def real_queries(self, layer: Layer, values: Tensor) -> Tensor | None:
        """The mask as (batch, query). It is shaped like the activations, which may have the position first."""
        masks = self._scene.masks
        layouts = [masks, [mask.T for mask in masks if mask.dim() == 2]]
        for layout in layouts if getattr(layer.module, "batch_first", True) else reversed(layouts):
            if (real := _fitting(layout, values, lambda: self._side, self._lacks_target)) is not None:
                return real
        return None

    def _is_channels_first(self, layer: Layer, values: Tensor) -> bool:
        if values.dim() == 3 and isinstance(layer.module, _CHANNELS_FIRST):
            self._channels_first.add(tuple(values.shape))
        return tuple(values.shape) in self._channels_first and not isinstance(layer.module, _FEATURES_LAST)

    def _enter_encoder(self, _arguments: Any) -> None:
        if not is_recomputing():
            self._side = _SOURCE

    def _leave_encoder(self, output: Any) -> None:
        if self._scene.masks and not is_recomputing():
            self._side = _TARGET
            for tensor in tensors_in(output):
                self._note_of_source(tensor)

    def _enter_decoder(self, arguments: Any) -> None:
        """A single mask is the source's, also if it fits what a decoder of Transformers is given."""
        masks = self._scene.masks
        by_position, by_name = arguments
        tokens = [*by_position[:1], by_name.get("input_ids"), by_name.get("inputs_embeds")]
        if len(masks) == 1 and any(isinstance(one, Tensor) and one.shape[:2] == masks[0].shape for one in tokens):
            self._lacks_target = True

    def _side_of(self, layer: Layer, output: Output) -> int | None:
        """After the encoder, only cross-attention's keys and values are the source's."""
        if is_recomputing() and layer.name.startswith(self._encoders):
            return _SOURCE
        if self._side != _TARGET or output.tensor is None:
            return self._side
        if not any(tensor is not None and self._is_of_source(tensor) for tensor in (output.tensor, output.source)):
            return _TARGET
        self._note_of_source(output.tensor)
        return _SOURCE

    def _note_of_source(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            base = base_of(tensor)
            self._of_source[tensor.untyped_storage().data_ptr()] = weakref.ref(tensor if base is None else base)

    def _is_of_source(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return False
        reference = self._of_source.get(tensor.untyped_storage().data_ptr())
        return reference is not None and reference() is not None


def _fitting(
    masks: Sequence[Tensor], values: Tensor, side: Callable[[], int | None], lacks_target: bool
) -> Tensor | None:
    """The mask that has the values' leading axes, as it is or flattened. Between two, the `side` decides."""
    shape, found = values.shape, []
    if values.layout != torch.strided:
        return None
    for mask in masks:
        if shape[: mask.dim()] == mask.shape:
            if len(shape) > mask.dim() + 1 > 2 and shape[mask.dim()] == mask.shape[-1]:
                return None  # As (batch, head, position, ...) with as many heads as positions.
            found.append(mask)
        elif shape[:1] == (mask.numel(),):
            found.append(mask.reshape(-1))
    if not found or (lacks_target and side() != _SOURCE):
        return None
    if len(found) == 1:
        chosen = found[0]
    elif len(found) == len(masks) == 2 and (known := side()) is not None:
        chosen = found[known]
    elif all(mask.is_cpu and torch.equal(mask, found[0]) for mask in found):
        chosen = found[0]
    else:
        raise LeftOutError(
            "several masks fit, and no module called `encoder` has run that would tell which one applies"
        )
    return chosen.to(values.device, non_blocking=chosen.is_cpu)


def measure_where(keep: Tensor, values: Tensor, need: Need) -> Soon[Measurement]:
    """Indexing would wait for a device. So there the others become NaN, and are taken off the count of those."""
    if values.is_cpu and kernel_for_tensor(values) is None and values.element_size() > 1:
        return TensorShard(values[keep]).measure(need)
    if not values.is_floating_point() or values.element_size() == 1:
        values = values.float() if values.element_size() < 4 or values.device.type == "mps" else values.double()
    others, each = ~keep, values.numel() // max(keep.numel(), 1)
    filled = values.masked_fill(others.reshape(*keep.shape, *[1] * (values.dim() - keep.dim())), torch.nan)

    def corrected(ready: Sequence[Any]) -> Measurement:
        (moments, histogram), masked = ready
        return Measurement(moments._replace(nans=moments.nans - each * int(masked)), histogram)

    return then(together([TensorShard(filled).measure(need), hold(others.sum())]), corrected)
