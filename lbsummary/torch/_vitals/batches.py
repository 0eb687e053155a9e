"""The checksum of a rank's batch, by which rank 0 sees that data-parallel ranks have the same. No batch is sent."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._backends.torch import is_dtensor, wraps_others
from ..._kernels import Soon, then, together
from ..._kernels.norms import Norm, fetched
from .. import _compat
from .._model import tensors_in
from .._probes import Scene

_SAMPLE_SIZE, _PRIME = 4096, 2_654_435_761
_MOST_INPUTS, _MOST_PASSES = 16, 8


class Batch:
    """The inputs of one step's training passes. If any cannot be read, there is no checksum."""

    def __init__(self) -> None:
        self._sums: list[Norm] = []
        self._others: list[object] = []  # Shapes, and the arguments that are plain values.
        self._passes = 0
        self._is_readable = True

    def add(self, inputs: tuple[Sequence[Any], dict[str, Any]]) -> None:
        self._passes += 1
        if self._passes > _MOST_PASSES:
            return
        arguments, options = inputs
        tensors = tensors_in(inputs)
        self._is_readable &= len(tensors) <= _MOST_INPUTS and all(map(_is_plain, tensors))
        if self._is_readable:
            self._others += [value for value in (*arguments, *options.values()) if isinstance(value, int | float | str)]
            self._others += [tuple(tensor.shape) for tensor in tensors]
            with _compat.unobserved():
                self._sums += [_weighted_sum(tensor) for tensor in tensors if tensor.numel()]

    def checksum(self, scene: Scene) -> Soon[int | None]:
        """It covers the weights too, so only ranks with the same part of the model can share it."""
        if not (self._is_readable and self._sums):
            return None
        weights = scene.identities.of_all() if scene.model.sharing.is_unknown else 0
        with _compat.unobserved():
            sums = fetched(self._sums)
        known = scene.model.place, self._others

        def to_checksum(ready: Sequence[Any]) -> int | None:
            return None if ready[0] is None else zlib.crc32(ascii((known, list(ready))).encode())

        return then(together([weights, sums]), to_checksum)


def has_a_batch_of_its_own(scene: Scene) -> bool:
    """Whether this rank should get other data than the others. A tensor-parallel group's first speaks for it."""
    model = scene.model
    if scene.recorder.size == 1 or scene.own_prefix or model.sharing.replicated is False:
        return False
    if any(getattr(engine, "dp_world_size", None) != dist.get_world_size() for engine in model.engines):
        return False
    return model.tensor_parallel_group is None or model.tensor_parallel_group == dist.get_rank()


def _is_plain(tensor: Tensor) -> bool:
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    is_odd = is_float8 or tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return not (is_odd or is_dtensor(tensor) or wraps_others(tensor) or _compat.is_transformed(tensor))


def _weighted_sum(tensor: Tensor) -> Norm:
    """Of up to 4,096 elements. Each has a weight of its own, so their order counts."""
    values = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    count = values.numel()
    if count > _SAMPLE_SIZE:  # Scattered places, as a stride could hit the same column of each row.
        places = _places(count, values.device)
        values = values.view(-1)[places] if values.is_contiguous() else values.take(places)
    total = (values.reshape(-1) * _weights(values.device)[:count]).sum()
    return float(total) if total.is_cpu else total


@functools.lru_cache(64)
def _places(count: int, device: torch.device) -> Tensor:
    """Worked out on the device, since a copy to it may wait."""
    return torch.arange(_SAMPLE_SIZE, device=device) * _PRIME % count


@functools.cache
def _weights(device: torch.device) -> Tensor:
    return torch.arange(1, _SAMPLE_SIZE + 1, dtype=torch.float32, device=device).square().sin()
