"""The greatest logit and the entropy of attention, from the arguments of `scaled_dot_product_attention`.

Fused kernels never store the logits, so they are computed again, a few queries at a time.
"""

from __future__ import annotations

import functools
import math
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._backends.torch import is_dtensor
from .._compat import is_recomputing, is_transformed, unobserved
from .._layer_calls import Calls
from .._model import Layer, Part, real_values
from .._omissions import LeftOutError
from .._steps import Writing
from .quantities import Quantity
from .step_recorder import Measured, StepRecorder, folded, merged

_MOST_LOGITS = 2**22  # At a time.
_FORBIDDEN = -9000.0  # An additive mask hides a position with -10,000 or less, which bfloat16 rounds to -9,984.
_ATTEND = nn.functional.scaled_dot_product_attention
_FUSED_IN_EVALUATION = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class _Listener(TorchFunctionMode):
    """While it is entered, it sees this thread's calls of torch's functions, under whatever name."""

    def __init__(self, on_call: Callable[..., None]) -> None:
        super().__init__()
        self.running: list[Layer] = []
        self._on_call = on_call

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            if func is _ATTEND:
                func = self._attend
            elif func is nn.functional.multi_head_attention_forward:  # A mode is off inside the functions that it sees.
                names = func.__globals__ | {_ATTEND.__name__: self._attend}
                func = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__)
        return func(*args, **(kwargs or {}))

    def _attend(self, *arguments: Any, **options: Any) -> Any:
        output = _ATTEND(*arguments, **options)
        self._on_call(self.running[-1], arguments, options)
        return output


class _Series(NamedTuple):
    """The topic of one scalar's measurements."""

    call: str
    tag: str

    def fold(self, notes: list[Any]) -> list[Any]:
        return folded(notes)


class Attention(Quantity):
    """`max_logit` and `entropy` for each module that calls `scaled_dot_product_attention`."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._saw_a_call = False
        self._listeners: dict[int, _Listener] = {}  # By thread.
        self._compiled = out.scene.model.compiled_modules()

    def calls_for(self, layer: Layer) -> Calls:
        """A mode would make compiled code compile again, and would turn off the fused kernels."""
        inside = list(layer.module.modules())
        if self.out.options.compiled == "graph" or layer.is_compiled or not self._compiled.isdisjoint(inside):
            return Calls()
        fusable: list[nn.Module] = [module for module in inside if isinstance(module, _FUSED_IN_EVALUATION)]
        return Calls(functools.partial(self._enter, layer, fusable), functools.partial(self._leave, layer))

    def end_block(self, has_failed: bool) -> None:
        if not has_failed:
            self._warn_if_unseen()

    def write(self, writing: Writing) -> None:
        self._warn_if_unseen()
        for series, parts in writing.notes().items():
            if type(series) is _Series:
                self.out.record(self.out.scene.key(*series, writing, is_own=True), Measured(merged(parts)))

    def _warn_if_unseen(self) -> None:
        scene = self.out.scene
        if not self._saw_a_call and scene.recorder.rank == 0 and scene.step.has_training and not scene.is_aside:
            cause = (
                "no call of scaled_dot_product_attention was seen. Other kernels are not seen, and compiled code only "
                'with compiled="eager". In Transformers, load the model with attn_implementation="sdpa"'
            )
            self.out.leave_out(f"{self.folder}/*", LeftOutError(cause))

    def _enter(self, layer: Layer, fusable: list[nn.Module], _arguments: Any) -> None:
        if (listener := self._listeners.get(thread := threading.get_ident())) is None:
            listener = self._listeners[thread] = _Listener(self._record)
        if not listener.running:
            if (
                is_recomputing()
                or self.out.scene.current_pass() is None
                or not all(module.training for module in fusable)
            ):
                return
            listener.__enter__()  # type: ignore[no-untyped-call]
        listener.running.append(layer)

    def _leave(self, layer: Layer, _output: Any) -> None:
        listener = self._listeners.get(threading.get_ident())
        if listener is not None and listener.running and listener.running[-1] is layer:
            listener.running.pop()
            if not listener.running:
                listener.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _record(self, layer: Layer, arguments: Any, options: Any) -> None:
        self._saw_a_call, out, tag = True, self.out, f"{self.folder}/{layer.name}"
        if is_recomputing() or not out.options.includes(layer.name, tag, f"{tag}/max_logit", f"{tag}/entropy"):
            return
        if (current := out.scene.current_pass()) is None:
            return
        with out.guard(tag), unobserved(), torch.no_grad():
            greatest, entropies, counts = _of_each_query(*arguments, **options)
            if (real := out.padding.real_queries(layer, counts)) is not None:
                counts = counts & real.reshape(*real.shape, *[1] * (counts.dim() - real.dim()))
            for call, name, values in (("max", "max_logit", greatest), ("mean", "entropy", entropies)):
                current.note(_Series(call, f"{tag}/{name}"), out.measure(Part(values, None, keep=counts)))


def _of_each_query(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, ...]:
    """The greatest logit, the entropy, and whether any position is allowed, each as (batch, query, head)."""
    query, key, mask = _plain(query), _plain(key), None if attn_mask is None else _plain(attn_mask)
    wide, (queries, width), keys = torch.promote_types(query.dtype, torch.float32), query.shape[-2:], key.shape[-2]
    key = key.to(wide).mT * (1 / math.sqrt(width) if scale is None else scale)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    lead = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])  # type: ignore[no-untyped-call]
    greatest, entropies = (query.new_zeros((*lead, queries), dtype=wide) for _ in range(2))
    counts = torch.zeros_like(greatest, dtype=torch.bool)
    rows = max(_MOST_LOGITS // max(math.prod(lead) * keys, 1), 1)
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, queries if keys else 0, rows):
            some = slice(start, start + rows)
            logits = query[..., some, :].to(wide) @ key
            allowed = logits.new_ones(logits.shape[-2:], dtype=torch.bool)
            allowed = allowed.tril(start) if is_causal else allowed
            if mask is not None:
                part = mask.expand(*mask.shape[:-2], queries, keys)[..., some, :]
                allowed = allowed & (part if part.dtype == torch.bool else ~(part <= _FORBIDDEN))
                logits = logits if part.dtype == torch.bool else logits + part
            logits = logits.masked_fill(~allowed, -math.inf)
            greatest[..., some], counts[..., some] = logits.amax(-1), allowed.any(-1)
            entropies[..., some] = torch.special.entr(logits.softmax(-1)).sum(-1)
    return tuple(one.movedim(-1, 1) if len(lead) > 1 else one for one in (greatest, entropies, counts))


def _plain(tensor: Any) -> Tensor:
    """Ranks may split the batch and the heads. Copies change neither a maximum nor a mean."""
    is_split = is_dtensor(tensor) and any(getattr(way, "dim", -1) >= tensor.dim() - 2 for way in tensor.placements)
    if is_split or tensor.is_nested or is_transformed(tensor) or type(tensor).__name__ == "CausalBias":
        raise LeftOutError("attention is not read from nested, vmapped or sequence-sharded tensors, or a CausalBias")
    if is_dtensor(tensor) and any(way.is_partial() for way in tensor.placements):
        raise LeftOutError("a Partial DTensor holds unsummed terms")
    return real_values(tensor)
