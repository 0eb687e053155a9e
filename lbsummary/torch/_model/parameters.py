"""What this rank holds of each parameter, and how that relates to what the other ranks hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._backends import torch as tensors
from ..._records.tensors import tolerance_of
from .._omissions import LeftOutError

_LEAST_TOLERANCE = 1e-4
_Result = TypeVar("_Result")


class NotYetReducedError(LeftOutError):
    """The ranks have not added up their gradients yet."""

    def __init__(self, wrapper: str) -> None:
        super().__init__(f"{wrapper} had not reduced the gradients when the step ended")


class Scale(NamedTuple):
    """A loss scale. That of a device stays there, so that nothing waits for it."""

    factor: float | Tensor = 1.0

    @classmethod
    def of(cls, factor: Tensor) -> Scale:
        return cls(float(factor) if factor.is_cpu else factor)

    @property
    def is_one(self) -> bool:
        return not isinstance(self.factor, Tensor) and self.factor == 1


UNSCALED = Scale()


class Claim(NamedTuple):
    """What a data-parallel wrapper does with a plain parameter."""

    is_copy: bool
    group: int = 0  # The lowest of the ranks whose copies it keeps alike.
    is_ignored: bool = False  # Then each such group, or else each rank, has a parameter of its own.
    ranks: int = 1  # How many those are.

    def joined(self, other: Claim | None) -> Claim:
        """Experts that the model's DDP ignores may have a DDP of their own, over fewer ranks."""
        if other is None or other.is_ignored == self.is_ignored:
            return self
        return (other if self.is_ignored else self)._replace(is_ignored=True)


class Part(NamedTuple):
    """This rank's real values of a tensor."""

    values: Tensor
    piece: str | None  # None for a shard. Parts with the same piece are copies, and count once.
    counts: bool = True  # False where another rank answers for these values.
    is_presumed: bool = False  # No wrapper says whether it is a shard or a copy, so the weight's values must tell.
    keep: Tensor | None = None  # Booleans over the leading axes. The values count only where they are true.
    scale: Scale = UNSCALED  # The one that the values still hold.

    @property
    def tolerance(self) -> float:
        """How far its copies may differ. Where each rank computes them by itself, devices may round differently."""
        return tolerance_for(self.values.dtype)

    def unscaled(self) -> Part:
        if self.scale.is_one:
            return self
        wide, factor = self.values.to(torch.promote_types(self.values.dtype, torch.float32)), self.scale.factor
        if isinstance(factor, Tensor):
            factor = factor.to(wide.device)
        return self._replace(values=wide / factor, scale=UNSCALED)


@dataclass(frozen=True)
class Sharing:
    """The rules by which a model's tensors are shards or copies."""

    ranks: int  # Of the Summary.
    replicated: bool | None
    claims: Mapping[int, Claim]  # By the id of the parameter.
    is_parallel: bool  # Whether any of the model's parameters has a wrapper, or is a DTensor.

    def claim_on(self, parameter: Tensor) -> Claim:
        """In a parallel model, a plain parameter that no wrapper speaks of was left whole on every rank."""
        if self.replicated is not None:
            return Claim(self.replicated)
        return self.claims.get(id(parameter)) or Claim(self.is_parallel)

    @property
    def is_unknown(self) -> bool:
        """Whether neither a wrapper nor the program says if the ranks hold copies."""
        return self.replicated is None and not self.is_parallel

    def on_mesh(self, values: Tensor, mesh: Any, placements: Any) -> Part:
        position, owned = _or_left_out(tensors.place_on, mesh, placements)
        self._check_reach(math.prod(n for n, way in zip(mesh.shape, placements, strict=True) if not way.is_replicate()))
        if position is not None and mesh.size() > self.ranks:  # Its first holder may be no rank of this Summary.
            return Part(values, position)
        # A mesh of fewer ranks may hide data-parallel copies.
        return Part(values, None if mesh.size() == self.ranks or self.replicated is False else position, owned)

    def in_group(self, values: Tensor, rank: int, size: int) -> Part:
        """The shard of this rank in a group of that size, of which the job may have several."""
        self._check_reach(size)
        return Part(values, None if size == self.ranks else f"of {rank}")

    def _check_reach(self, shards: int) -> None:
        if shards > self.ranks:
            raise LeftOutError(f"there are shards on {shards} ranks, and this Summary has only {self.ranks}")


class Holding:
    """One parameter as this rank holds it: plain or a DTensor. A part that cannot be right raises LeftOutError."""

    is_sharded = False  # Whether a wrapper keeps its weight in shards.
    shows_its_gradient = True  # Whether `grad` is None just if it has none, and is what backward passes add to.
    knows_scale = False  # Whether its gradient's part tells the loss scale.

    def __init__(self, name: str, layer: str, owner: nn.Module, parameter: Tensor) -> None:
        self.name, self.layer, self._owner, self._parameter = name, layer, owner, parameter
        self._ordinary: tuple[Any, ...] | None = None  # The part of an ordinary gradient, but for its values.

    @property
    def parameter(self) -> Any:
        """What an optimizer has."""
        return self._parameter

    @property
    def ranks(self) -> int:
        """Over how many ranks its wrapper or mesh spreads it."""
        layout = _layout_of(self.parameter)
        return 1 if layout is None else int(layout.mesh.size())

    @property
    def layout(self) -> Any:
        """The mesh and placements that its layer computes with, or None."""
        return _layout_of(self.parameter)

    @property
    def gradient_token(self) -> Tensor | None:
        """None if there is no gradient. Otherwise a tensor that each backward pass changes or replaces."""
        return _gradient_of(self.parameter)

    def stored_weight(self) -> Tensor | None:
        """The weight's values, if they are there. Quicker than `weight`, for those who look for NaN."""
        return None if _packing_of(self.parameter, self._owner) else self.parameter

    def stored_gradient(self) -> Tensor | None:
        return _gradient_of(self.parameter)

    def weight(self, sharing: Sharing) -> Part:
        if packing := _packing_of(self.parameter, self._owner):
            raise LeftOutError(f"{packing} is stored in another form than its values")
        return self.part_of(self.parameter, sharing)

    def gradient(self, sharing: Sharing) -> Part | None:
        """`sharing` is always that of its own model."""
        if (gradient := self.stored_gradient()) is None:
            return None
        if not _is_ordinary(gradient):
            return self.part_of(gradient, sharing)
        if self._ordinary is None:  # Worked out once, as each step asks.
            self._ordinary = self.part_of(gradient, sharing)[1:]
        return Part(gradient, *self._ordinary)

    def part_of(self, tensor: Any, sharing: Sharing) -> Part:
        """Of a tensor that goes with the parameter, such as its gradient or an optimizer's state for it."""
        if tensors.is_dtensor(tensor):
            return sharing.on_mesh(real_values(tensor), tensor.device_mesh, tensor.placements)
        layout = _layout_of(self.parameter)
        if layout is None and (claim := sharing.claim_on(self.parameter)).is_copy:
            return Part(real_values(tensor), f"of {claim.group}" if claim.is_ignored else "")
        values = real_values(tensor)
        is_presumed = layout is None and sharing.is_unknown
        if sharing.ranks > 1 and not is_presumed and values.shape != tensors.local_tensor(self.parameter).shape:
            raise LeftOutError("a state that is not shaped like its sharded parameter cannot be told from a copy")
        if layout is not None:  # DDP over tensor parallelism keeps the local tensors of DTensors.
            return sharing.on_mesh(values, layout.mesh, layout.placements)
        return Part(values, None, is_presumed=is_presumed and sharing.ranks > 1)


@functools.cache
def tolerance_for(dtype: torch.dtype) -> float:
    return max(tolerance_of(str(dtype)), _LEAST_TOLERANCE)


def _gradient_of(parameter: Tensor) -> Tensor | None:
    """Megatron adds gradients up in `main_grad`, and may leave a dummy in `grad`."""
    main: Tensor | None = parameter.__dict__.get("main_grad")
    return parameter.grad if main is None else main


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it is nothing but dense floats in memory."""
    if type(tensor) is not Tensor or tensor.requires_grad or not tensor.is_floating_point():
        return False
    try:
        return tensor.data_ptr() > 8 * tensor.storage_offset()  # Without memory, the address is only the offset.
    except RuntimeError:  # A sparse tensor has none, nor has one inside torch.vmap.
        return False


def real_values(tensor: Tensor) -> Tensor:
    """This rank's elements, or their magnitudes if they are complex."""
    if tensor.is_meta:
        raise LeftOutError("a tensor on the meta device has no values")
    values = _or_left_out(tensors.local_tensor, tensor)
    if tensors.wraps_others(values):
        raise LeftOutError(f"a {type(values).__name__} is stored in another form than its values")
    return (values.coalesce() if values.is_sparse else values).abs() if values.is_complex() else values


def _or_left_out(read: Callable[..., _Result], *arguments: Any) -> _Result:
    try:
        return read(*arguments)
    except ValueError as error:  # The backend's way to say that a tensor has no values of its own.
        raise LeftOutError(str(error)) from None


def _layout_of(parameter: Tensor) -> Any:
    """A DTensor's mesh and placements, which DDP also notes on the local tensor that it trains."""
    return getattr(parameter, "_st_info", None) or getattr(parameter, "_spec", None)


def _packing_of(parameter: Any, owner: nn.Module) -> str:
    """A name for the parameter's type, if its storage holds quantised codes or another wrapper's whole buffer."""
    is_narrow = parameter.element_size() == 1 or not (parameter.is_floating_point() or parameter.is_complex())
    if type(parameter) is nn.Parameter and not is_narrow and not vars(parameter):
        return ""
    if getattr(parameter, "quant_state", None) is not None or (is_narrow and hasattr(parameter, "SCB")):
        return "a quantised parameter of bitsandbytes"
    if getattr(parameter, "_is_flat_param", False):
        return "a flat parameter whose FSDP wrapper is not found"
    if is_narrow and any(
        "scale" in name for name, _ in (*owner.named_parameters("", False), *owner.named_buffers("", False))
    ):
        return "a quantised parameter with a separate scale"
    if tensors.wraps_others(local := getattr(parameter, "_local_tensor", parameter)):
        return f"a {type(local).__name__}"
    return ""
