"""Parameters under DeepSpeed, whose ZeRO keeps a partition of each gradient on each rank, in buffers of its own.

Those buffers hold a step's gradients from its last backward pass until the engine's step, and before and after that
partial sums, zeros or old values. The engine has no hooks, so some of its methods are wrapped to tell.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Container
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _compat
from .._omissions import LeftOutError
from .parameters import Holding, NotYetReducedError, Part, Scale, Sharing, real_values

_NO_GRADIENTS = "gradients under DeepSpeed are left out"
RUNS, REDUCES, STEPS = "runs", "reduces", "steps"  # What the engine does in the methods that are wrapped.


class Engine:
    """What is known of the gradients in one of DeepSpeed's engines. It stands in for an optimizer and a scaler."""

    def __init__(self, engine: Any, is_stepping: bool) -> None:
        """After a backward pass, or as the engine is about to apply the gradients."""
        self.reference, self.steps, optimizer = weakref.ref(engine), engine.global_steps, engine.optimizer
        self._token = torch.empty(0)
        self.places: dict[int, tuple[int, int]] | None = None  # Of the fragments, by the id of their parameter.
        is_reducing = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        self.are_whole: bool = is_stepping or (is_reducing and engine.is_gradient_accumulation_boundary())
        self.kind = "ZenFlow" if getattr(engine, "zenflow", None) else type(optimizer).__name__
        self.kind = "DeepCompile" if getattr(engine, "is_deepcompile_active", bool)() else self.kind
        self.has_buffers = bool(engine.zero_optimization_stage()) or self.kind in _READERS
        scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
        scaler = scaler or getattr(engine, "torch_autocast_z0_gradscaler", None)
        self._is_scaled = bool(scaler or engine.fp16_enabled())
        # The other optimizers have a `loss_scale` too, but the engine does not multiply the loss by it.
        is_applied = self.has_buffers or hasattr(optimizer, "scale_if_loss")
        self.scale = float(scaler.get_scale() if scaler else (is_applied and getattr(optimizer, "loss_scale", 1)) or 1)

    @property
    def token(self) -> Tensor | None:
        """None once the gradients have been applied, or dropped for an overflow."""
        engine = self.reference()
        return self._token if engine is not None and engine.global_steps == self.steps else None

    @property
    def optimizer(self) -> Any:
        return getattr(self.reference(), "optimizer", None)

    @property
    def parameters(self) -> Container[Tensor]:
        return getattr(self.reference(), "param_names", {})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.parameters}]

    def is_enabled(self) -> bool:
        return self._is_scaled


_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()  # The latest to act is the last.


def engine_of(parameter: Tensor) -> Engine | None:
    if not _engines:
        return None
    return next((known for known in reversed(list(_engines.values())) if parameter in known.parameters), None)


class DeepSpeedHolding(Holding):
    """A parameter of which each rank has a copy, as up to ZeRO 2. Its gradient is where its engine keeps it."""

    shows_its_gradient = False
    knows_scale = True

    @property
    def ranks(self) -> int:
        return dist.get_world_size()

    @property
    def gradient_token(self) -> Tensor | None:
        engine = engine_of(self.parameter)
        if engine is not None and not engine.has_buffers:
            return super().gradient_token
        return engine.token if engine is not None and self.parameter.requires_grad else None

    def stored_gradient(self) -> Tensor | None:
        with contextlib.suppress(LeftOutError):
            return self._kept(engine)[0] if (engine := engine_of(self.parameter)) else None
        return None

    def gradient(self, sharing: Sharing) -> Part | None:
        if (engine := engine_of(self.parameter)) is None:
            return None
        values, group = self._kept(engine)
        if values is None:
            return None
        part = sharing.in_group(real_values(values), *_place_in(group)) if group else self.part_of(values, sharing)
        return part._replace(scale=Scale(engine.scale))

    def _kept(self, engine: Engine) -> tuple[Tensor | None, Any]:
        """This rank's values of the gradient, and the process group over which it is partitioned, if it is."""
        if not (engine.has_buffers and self.parameter.requires_grad):
            return self.parameter.grad, None
        if engine.kind not in _READERS:
            raise LeftOutError(f"DeepSpeed's {engine.kind} keeps the gradients where watch cannot read them")
        if getattr(self.parameter, "use_muon", False):
            raise LeftOutError("DeepSpeed's Muon puts its updates in the place of the gradients")
        if not (hasattr(self.parameter, "_hp_mapping") or hasattr(self.parameter, "_z3_optimizer")):
            raise LeftOutError("ZeRO does not reduce the gradient of a parameter that its optimizer lacks: freeze it")
        if engine.token is None:
            return None, None
        if not engine.are_whole:
            raise NotYetReducedError("DeepSpeed")
        return _READERS[engine.kind](engine, self.parameter)


class Zero3Holding(DeepSpeedHolding):
    """A parameter under ZeRO 3. It is an empty placeholder, with this rank's padded partition attached."""

    is_sharded = True

    def stored_weight(self) -> Tensor:
        return _unpadded(self.parameter.ds_tensor, self.parameter)

    def weight(self, sharing: Sharing) -> Part:
        partition = self.parameter.ds_tensor
        if partition.numel() != partition.ds_numel or hasattr(partition, "ds_quant_scale"):
            raise LeftOutError("DeepSpeed's ZeRO stage 3 keeps the weights on a disk, or quantised")
        return sharing.in_group(real_values(self.stored_weight()), *_place_in(self.parameter.ds_process_group))


def holding_class(parameter: Tensor, is_in_engine: bool) -> type[Holding]:
    if hasattr(parameter, "ds_tensor"):
        return Zero3Holding
    return DeepSpeedHolding if hasattr(parameter, "_hp_mapping") or is_in_engine else Holding


def _place_in(group: Any) -> tuple[int, int]:
    return dist.get_rank(group), dist.get_world_size(group)


def _unpadded(partition: Tensor, parameter: Any) -> Tensor:
    return partition[: max(parameter.ds_numel - dist.get_rank(parameter.ds_process_group) * partition.numel(), 0)]


def _unreadable() -> NoReturn:
    raise LeftOutError("this version of DeepSpeed keeps the gradients where watch cannot read them")


@_compat.private(_NO_GRADIENTS, _unreadable)
def _fragment(engine: Engine, parameter: Any) -> tuple[Tensor, Any]:
    """Stages 1 and 2 lay the gradients end to end and cut them, so of most parameters a rank has all or nothing."""
    optimizer = engine.optimizer
    if optimizer.cpu_offload:
        optimizer._wait_for_offload_copies()  # As its own step does first.
    fragments = optimizer.offload_gradient_dict if optimizer.cpu_offload else optimizer.averaged_gradients
    if engine.places is None:  # Not by the parameter's `_hp_mapping`, which is wrong with round_robin_gradients.
        places: dict[Any, Any] = {}
        for group, owned in enumerate(optimizer.params_in_partition):
            real = [n for n, one in enumerate(fragments[group]) if one.numel() and not hasattr(one, "_zero_padding")]
            places |= {id(one): (group, real[n]) for n, one in enumerate(one for one in owned if one.numel())}
        engine.places = places
    if id(parameter) not in engine.places:
        return torch.empty(0), optimizer.dp_process_group
    group, place = engine.places[id(parameter)]
    return fragments[group][place], optimizer.dp_process_group


@_compat.private(_NO_GRADIENTS, _unreadable)
def _wide_fragment(engine: Engine, parameter: Any) -> tuple[Tensor, Any]:
    """The same, where bfloat16 gradients are added up in float32."""
    optimizer = engine.optimizer
    if (mapping := parameter._hp_mapping) is None:
        return torch.empty(0), optimizer.dp_process_group
    partition, place = optimizer.fp32_groups_gradient_flat_partition, mapping.hp_fragment_address
    return partition[mapping.param_group_index].narrow(0, place.start, place.numel), optimizer.dp_process_group


@_compat.private(_NO_GRADIENTS, _unreadable)
def _partition(engine: Engine, parameter: Any) -> tuple[Tensor, Any]:
    """Not by `safe_get_local_grad`, which makes a copy on the device, and may read it from a disk."""
    partitions = engine.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    return _unpadded(partitions[parameter.ds_id], parameter), parameter.ds_process_group


# By the exact class of the engine's optimizer. Those that are derived from these keep their gradients in other ways.
_READERS = {
    "DeepSpeedZeroOptimizer": _fragment,
    "BF16_Optimizer": _wide_fragment,
    "DeepSpeedZeroOptimizer_Stage3": _partition,
}


@_compat.private(_NO_GRADIENTS, list)
def engine_methods() -> list[tuple[Any, str, str]]:
    """The engine's class with each method that must be wrapped, if DeepSpeed is loaded."""
    cls: Any = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if cls is None:
        return []
    methods = {"forward": RUNS, "backward": RUNS, "_backward_epilogue": REDUCES, "_take_model_step": STEPS}
    return [(cls, name, event) for name, event in methods.items() if getattr(cls, name)]


@_compat.private(_NO_GRADIENTS, lambda: None)
def look_at(engine: Any, is_stepping: bool) -> Engine | None:
    """Note where the engine's gradients are, after a backward pass or before its step."""
    _engines.pop(engine, None)
    known = _engines[engine] = Engine(engine, is_stepping)
    return known


@_compat.private(_NO_GRADIENTS, lambda: None)
def scaler_of(engine: Any) -> Engine | None:
    """The engine's loss scale as it is now."""
    return Engine(engine, is_stepping=False)
