"""The shards that FSDP keeps, whatever it has put into the modules at the moment.

All of this reads its private state. A name that is gone costs the parameters that need it, with a warning.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._backends.torch import is_dtensor
from .. import _compat
from .._omissions import LeftOutError
from .parameters import Holding, NotYetReducedError, Part, Sharing, real_values
from .wrappers import Kind, Wrappers, is_distributed

_Maker = Callable[[str, str, nn.Module], Holding]
_Found = list[tuple[nn.Module, str, _Maker]]
# By module and name: how to make the holding. The names of a tied parameter share one maker.
Managed = dict[nn.Module, dict[str, _Maker]]


def managed_parameters(wrappers: Wrappers, modules: Iterable[nn.Module]) -> Managed:
    """The parameters that a wrapper keeps outside their modules. FSDP has the last word on its DTensors."""
    if not is_distributed():
        return {}
    found: Managed = {}
    for module, name, maker in (*_of_ddp_over_tensors(wrappers, modules), *_of_fsdp2(), *_of_fsdp1(wrappers)):
        found.setdefault(module, {})[name] = maker
    return found


class Fsdp2Holding(Holding):
    """A parameter under FSDP2. Between the passes its module holds a gathered copy, perhaps in a narrower type."""

    is_sharded = True

    def __init__(self, group: Any, state: Any, name: str, layer: str, owner: nn.Module) -> None:
        super().__init__(name, layer, owner, state.sharded_param)
        self._group, self._state = group, state

    @property
    def parameter(self) -> Any:
        return self._state.sharded_param

    @property
    def layout(self) -> Any:
        """That of the gathered parameter, if it is still a DTensor."""
        return getattr(self._state, "_unsharded_dtensor_spec", None) or getattr(self._state, "_tp_spec", None)

    def stored_gradient(self) -> Tensor | None:
        """After `set_is_last_backward(False)`, FSDP does not wait for its reduce-scatter, so this stream must."""
        if self._state.grad_offload_event is not None:  # Only a wait on the host could tell that the copy is there.
            return None
        if (event := self._group._post_reduce_event) is not None:
            torch.get_device_module(self._group.device).current_stream().wait_event(event)
        return super().stored_gradient()

    def gradient(self, sharing: Sharing) -> Part | None:
        gathered = getattr(self._state, "_unsharded_param", None)
        awaits_replicas = self._group._partial_reduce_output if self.parameter.requires_grad else None
        unreduced = (self._state.unsharded_accumulated_grad, getattr(gathered, "grad", None), awaits_replicas)
        if any(pending is not None for pending in (*unreduced, self._state.grad_offload_event)):
            raise NotYetReducedError("FSDP")
        return super().gradient(sharing)


class FlatHolding(Holding):
    """One of the parameters that FSDP1 has laid end to end, padded and cut into shards."""

    is_sharded = True
    shows_its_gradient = False

    def __init__(self, handle: Any, index: int, name: str, layer: str, owner: nn.Module) -> None:
        self._handle, self._flat = handle, handle.flat_param
        self._is_original = self._flat._params is not None
        super().__init__(name, layer, owner, self._flat._params[index] if self._is_original else self._flat)
        place = self._flat._shard_param_infos[index]
        self._start, self._length = place.offset_in_shard or 0, place.numel_in_shard or 0
        self._layout = self._flat._param_extensions[index]

    @property
    def layout(self) -> Any:
        return self._layout

    @property
    def ranks(self) -> int:
        return dist.get_world_size()

    def stored_weight(self) -> Tensor | None:
        return self._own_weights if self._flat.is_floating_point() else None

    def stored_gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        if gradient is None or not self._is_reduced:
            return None
        return gradient if self._is_original else self._cut(gradient)

    def weight(self, sharing: Sharing) -> Part:
        if hasattr(self._owner, "quant_state"):
            raise LeftOutError("a quantised parameter of bitsandbytes is stored in another form than its values")
        return self._part(self._own_weights, sharing)

    def gradient(self, sharing: Sharing) -> Part | None:
        if not self._is_reduced:
            raise NotYetReducedError("FSDP")
        if (gradient := self.stored_gradient()) is not None:
            return self._part(gradient, sharing)
        return None if self._length or self._flat.grad is None else Part(torch.empty(0), None, counts=False)

    def part_of(self, tensor: Tensor, sharing: Sharing) -> Part:
        if tensor.numel() != (self._length if self._is_original else self._flat._sharded_size.numel()):
            raise LeftOutError("a state that is not shaped like its sharded parameter cannot be told from a copy")
        return self._part(tensor if self._is_original else self._cut(tensor), sharing)

    @property
    def _own_weights(self) -> Tensor:
        """Until the first forward pass, the flat parameter is the shard itself."""
        return self._cut(getattr(self._flat, "_local_shard", self._flat))

    @property
    def _is_reduced(self) -> bool:
        gradient = self._flat.grad
        return gradient is None or bool(gradient.shape == self._flat._sharded_size)

    def _cut(self, shard: Tensor) -> Tensor:
        return shard.detach()[self._start : self._start + self._length]

    def _part(self, values: Tensor, sharing: Sharing) -> Part:
        handle, values = self._handle, real_values(values)
        part = sharing.in_group(values, *((handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)))
        if self.layout is None or part.piece is None:
            return part
        inner = sharing.on_mesh(values, self.layout.mesh, self.layout.placements)
        coordinate = self.layout.mesh.get_coordinate()
        return inner._replace(piece=f"{part.piece} {inner.piece or coordinate}")


def is_placeholder(parameter: Any) -> bool:
    """Whether it is a lazy module's, before its first call. On torch 2.4, any DTensor passes isinstance()."""
    return issubclass(type(parameter), nn.UninitializedParameter)


def is_flat_and_known(parameter: Any, managed: Managed) -> bool:
    """Whether it is FSDP1's buffer for parameters that have holdings of their own."""
    is_flat = getattr(parameter, "_is_flat_param", False)
    return is_flat and all(info.module in managed for info in parameter._param_infos)


@_compat.private("under FSDP2, gradients that are not reduced yet are not noticed", list)
def _of_fsdp2() -> _Found:
    if (registry := sys.modules.get("torch.distributed._composable_state")) is None:
        return []
    found: _Found = []
    for entry in list(registry._module_state_mapping.values()):
        state = entry() if isinstance(entry, weakref.ref) else entry
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group, parameter in ((some, one) for some in groups if some is not None for one in some.fsdp_params):
            info, maker = parameter._module_info, functools.partial(Fsdp2Holding, group, parameter)
            places = (info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)
            found += [(module, name, maker) for module, name in places]
    return found


@_compat.private("parameters under FSDP1 are left out", list)
def _of_fsdp1(wrappers: Wrappers) -> _Found:
    makers: dict[tuple[nn.Module, str], _Maker] = {}
    for handle in filter(None, (vars(wrapper).get("_handle") for wrapper in wrappers.of_kind(Kind.FSDP1))):
        for index, info in enumerate(handle.flat_param._param_infos):
            makers[info.module, info.param_name] = functools.partial(FlatHolding, handle, index)
        for tied in handle.flat_param._shared_param_infos:
            makers[tied.module, tied.param_name] = makers[tied.prim_module, tied.prim_param_name]
    return [(module, name, maker) for (module, name), maker in makers.items()]


def _of_ddp_over_tensors(wrappers: Wrappers, modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, _Maker]]:
    """Over tensor parallelism, DDP and `replicate` train local tensors, and leave DTensors of them in their place."""
    trained = (one for ddp in wrappers.of_kind(Kind.DDP) for one in getattr(ddp, "_module_parameters", ()))
    if not any(hasattr(parameter, "_st_info") for parameter in trained):
        return
    for module in modules:
        attributes: dict[str, Any] = dict(module.named_parameters("", False, False)) | vars(module)
        for name, value in attributes.items():
            if is_dtensor(value) and value.grad_fn is not None:
                (source, _), *_ = value.grad_fn.next_functions
                value = getattr(source, "variable", None)
            if hasattr(value, "_st_info") or is_dtensor(value):
                yield module, name, functools.partial(Holding, parameter=value)
