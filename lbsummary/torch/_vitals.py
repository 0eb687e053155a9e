"""The probe that takes the vital signs of every step. It never waits for a device.

After the all-reduce every rank has the same gradients, so the parameters' norms can name a layer, but no rank. For that
there are *local signs*: the loss, the outputs at a few boundaries between modules, the gradients of those outputs, and
the gradients of a few parameters as this rank's backward pass delivers them.
"""

from __future__ import annotations

import functools
import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._backends.torch import is_dtensor, local_tensor, wraps_others
from .._base import dynamo
from .._kernels import Soon, then, together
from .._kernels.norms import Norm, fetched, norms_of
from .._overview.tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENTS, LOSS
from .._records import Key
from .._records.vitals import ABSENT, VITALS, Layout, Leaders, Vitals
from .._session import Recorder
from . import _compat
from ._hooks import Sight
from ._layer_calls import Calls
from ._model import GradientMarks, Holding, Layer, Model, Output, Role, class_of, instances_of, subclasses_of
from ._omissions import Guard, LeftOutError
from ._options import Options
from ._probes import Block, Probe

_MOST_BOUNDARIES = 16
_MOST_OWN_GRADIENTS = 6
_MOST_CALLS = 4  # Of one boundary in one block, as a recurrent cell may run thousands of times.

_Item = TypeVar("_Item")


@dataclass
class _Step:
    """What is known so far of one step under one prefix."""

    key: Key
    wall_time: float = field(default_factory=time.time)
    losses: list[Soon[float]] = field(default_factory=list)
    signs: list[tuple[str, int, Norm]] = field(default_factory=list)  # With the number of elements, for an output.
    norms: dict[str, Norm] = field(default_factory=dict)  # By parameter.
    pieces: dict[str, str | None] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)  # The loss scales that are known to be in those norms.
    applied: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)
    marks: GradientMarks | None = None  # For as long as it is not known whether the gradients are whole.
    is_partial: bool = False
    is_sent: bool = False  # As a draft, which a flush makes final.
    is_flushed: bool = False


class VitalSigns(Probe):
    """Records one `Vitals` for each step and prefix."""

    subject = "a vital sign"

    def __init__(self, recorder: Recorder, options: Options, guard: Guard) -> None:
        self._recorder, self._options, self._guard = recorder, options, guard
        self._steps: dict[str, _Step] = {}  # Of the present step number, by prefix.
        self._known_layouts: dict[str, set[Layout]] = {}  # By prefix: those whose names an earlier step has sent.
        self._sent_layouts: dict[str, set[Layout]] = {}
        self._accumulates: bool | None = None  # Whether gradients add up over several blocks. None until that is known.
        self._has_optimizer: bool | None = None
        self._model: Model | None = None
        self._boundaries: list[str] = []
        self._own_gradients: list[str] = []
        # Of the block under way:
        self._step: _Step | None = None
        self._found: GradientMarks | None = None  # The training's gradients, as a block with a prefix finds them.
        self._calls: Counter[str] = Counter()
        self._handles: list[RemovableHandle] = []

    def add_loss(self, loss: Soon[float]) -> None:
        if self._step is not None:
            self._step.losses.append(loss)

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        boundaries = _boundaries_of(model)
        return lambda layer: Sight.OUTPUTS | Sight.GRADIENTS if layer.name in boundaries else Sight.NOTHING

    def begin(self, block: Block) -> None:
        model, prefix = block.model, block.prefix
        if model is not self._model:
            self._model, self._boundaries, self._own_gradients = model, _boundaries_of(model), _own_gradients_of(model)
        if prefix not in self._steps:
            self._steps[prefix] = _Step(self._recorder.key(VITALS, prefix + self._options.prefix + VITALS, block.step))
        step = self._step = self._steps[prefix]
        self._accumulates = True if self._is_carried(step, model) else self._accumulates
        self._found, self._calls = GradientMarks(model.holdings) if prefix else None, Counter()
        for holding in model.holdings:
            if holding.name in self._own_gradients and holding.parameter.requires_grad:
                hook = functools.partial(self._take_gradient, step, f"{GRADIENTS}/{holding.name}")
                self._handles.append(holding.parameter.register_hook(hook))

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        if self._step is None or layer.name not in self._boundaries:
            return ()
        return [Calls(output=functools.partial(self._take_output, self._step, layer.name))]

    def finish(self, block: Block) -> None:
        self._take_norms(block, block.model.holdings)

    def end(self, block: Block, failed: bool) -> None:
        step, self._step, self._found = self._step, None, None
        while self._handles:
            self._handles.pop().remove()
        if step is None:
            return
        step.is_sent, step.is_partial = False, failed and not step.applied
        if step.norms and not (step.applied or failed or self._options.gradients_are_ready):
            if self._has_optimizer is None:
                self._has_optimizer = any(map(block.model.stepped_by, _optimizers()))
            if self._has_optimizer:
                step.marks = GradientMarks([one for one in block.model.holdings if one.gradient_token is not None][:1])
                if self._accumulates is not False:
                    return  # An optimizer will show that they are whole, or the next block that they are not.
        self._send(block, step)

    def before_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        if not (holdings := block.model.stepped_by(optimizer)):
            return
        self._has_optimizer, self._accumulates = True, bool(self._accumulates)
        self._take_norms(block, holdings)
        for step in [step for step in self._steps.values() if step.norms]:
            step.applied.update(holding.name for holding in holdings if holding.name in step.norms)
            step.marks = None
            if not (step.is_sent or block.is_open):
                self._send(block, step)

    def before_flush(self, block: Block, closing: bool) -> None:
        if closing:
            self.close_step(block)
        for step in self._steps.values():
            step.is_flushed |= step.is_sent

    def close_step(self, block: Block) -> None:
        steps, self._steps = self._steps, {}
        for step in steps.values():
            if self._is_carried(step, block.model) and (self._accumulates or not block.is_last):
                self._accumulates = step.is_partial = True
                step.is_sent &= step.is_flushed
            elif step.marks is not None:
                self._accumulates = bool(self._accumulates)
            if not step.is_sent:
                self._send(block, step)
            self._known_layouts[step.key.tag] = self._sent_layouts.get(step.key.tag, set())
        self._recorder.commit([step.key for step in steps.values()])

    def _is_carried(self, step: _Step, model: Model) -> bool:
        """Whether its gradients are still there and have not been applied, so that they are a part of later ones."""
        return step.marks is not None and any(map(step.marks.is_unchanged, model.holdings))

    def _take_output(self, step: _Step, name: str, output: Output) -> None:
        if output.suffix or output.tensor is None or self._calls[name] >= _MOST_CALLS or _compat.is_recomputing():
            return
        self._calls[name] += 1
        if output.tensor.dim() and self._take_sign(step, f"{ACTIVATIONS}/{name}", output.tensor, per_element=True):
            output.follow(functools.partial(self._take_gradient, step, f"{ACTIVATION_GRADIENTS}/{name}"))

    def _take_gradient(self, step: _Step, name: str, gradient: Tensor | None) -> None:
        with self._guard:
            if gradient is not None and not torch.compiler.is_compiling():
                self._take_sign(step, name, gradient, per_element=False)

    def _take_sign(self, step: _Step, name: str, tensor: Tensor, per_element: bool) -> bool:
        """A tensor that cannot be read at little cost gives no sign. The others remain."""
        if _compat.is_transformed(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
            return False
        with _compat.unobserved():
            values = local_tensor(tensor) if is_dtensor(tensor) else tensor.detach()
            if wraps_others(values) or not (values.numel() and values.is_floating_point()):
                return False
            step.signs.append((name, values.numel() * per_element, norms_of([values], exact=False)[0]))
        return True

    def _take_norms(self, block: Block, holdings: Sequence[Holding]) -> None:
        step, sharing, values = self._step, block.model.sharing, {}
        if step is None or self._options.gradients_are_ready is False:
            return
        if self._found is not None and not self._found.have_grown(block.model.holdings):
            return
        with _compat.unobserved():
            for holding in [holding for holding in holdings if holding.name not in step.applied]:
                try:
                    part = holding.gradient(sharing)
                except LeftOutError:  # The full record warns of it.
                    step.missing.add(holding.name)
                    continue
                step.missing.discard(holding.name)
                if part is not None and part.counts:
                    step.pieces[holding.name], values[holding.name] = part.piece, part.values
                    step.scales[holding.name] = part.scale
            step.norms.update(zip(values, norms_of(list(values.values()), exact=True), strict=True))

    def _send(self, block: Block, step: _Step) -> None:
        step.is_sent = True
        if not (step.losses or step.signs or step.norms):
            return
        sign_names = (
            BATCH,
            *(f"{ACTIVATIONS}/{name}" for name in dict.fromkeys(self._boundaries)),
            LOSS,
            *(f"{ACTIVATION_GRADIENTS}/{name}" for name in reversed(self._boundaries)),
            *(f"{GRADIENTS}/{name}" for name in reversed(self._own_gradients)),
        )
        signs, groups = [sign[:2] for sign in step.signs], dict[str | None, tuple[str, ...]]()
        for piece in set(step.pieces.values()):
            groups[piece] = tuple(name for name, its in step.pieces.items() if its == piece)
        layouts = {_layout_of(names): names for names in (sign_names, *groups.values())}
        known, self._sent_layouts[step.key.tag] = self._known_layouts.get(step.key.tag, set()), set(layouts)
        blank = Vitals(
            step.wall_time, (0.0, 0), {}, not (step.is_partial or step.missing), {}, {}, 1.0, block.is_scaled
        )
        scales, rank, is_unscaled = {n: step.scales[n] for n in step.norms}, self._recorder.rank, block.is_unscaled

        def to_record(ready: Sequence[Any]) -> Vitals:
            (scale, *numbers), *losses = ready
            local = _signs_from(signs, numbers[: len(signs)], scale)
            norms = {name: norm / scales[name] for name, norm in zip(scales, numbers[len(signs) :], strict=True)}
            if losses:
                local[LOSS] = sum(losses) / len(losses)
            return blank._replace(
                loss=(local.get(LOSS, 0.0), int(bool(losses))),
                norms={
                    (piece, _layout_of(names)): np.array([norms[n] for n in names]) for piece, names in groups.items()
                },
                signs={_layout_of(sign_names): Leaders.of_rank([local.get(n, ABSENT) for n in sign_names], rank)},
                names={layout: names for layout, names in layouts.items() if layout not in known},
                scale=1.0 if is_unscaled else scale,
            )

        with _compat.unobserved():
            numbers = fetched([block.loss_scale, *(sign[2] for sign in step.signs), *step.norms.values()])
        self._recorder.add(step.key, then(together([numbers, *step.losses]), to_record), draft=True)


def _signs_from(signs: Sequence[tuple[str, int]], norms: Sequence[float], scale: float) -> dict[str, float]:
    """Over all calls in the step: an output's root mean square, and a gradient's norm without the loss scale."""
    totals: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for (name, count), norm in zip(signs, norms, strict=True):
        earlier = totals.get(name, 0.0)
        totals[name] = math.nan if math.isnan(earlier + norm) else math.hypot(earlier, norm)
        counts[name] += count
    batch = {BATCH: 1 / counts[signs[0][0]]} if signs and signs[0][1] else {}
    return batch | {name: total / (math.sqrt(counts[name]) or scale or 1.0) for name, total in totals.items()}


def _boundaries_of(model: Model) -> list[str]:
    """A few modules from one end of the model to the other: its numbered blocks, and the layers beside those.

    torch's own layers without weights are passed over, as they rarely go wrong by themselves.
    """
    owners = {holding.name.rpartition(".")[0] for holding in model.holdings}
    found: list[str] = []
    for layer in model.layers:
        is_block = layer.name.rpartition(".")[2].isdecimal() and layer.role is not Role.LEAF
        is_torchs = class_of(layer.module).__module__.startswith("torch.")
        is_wanted = is_block or layer.is_compiled or layer.role is Role.ATTENTION
        is_wanted |= layer.role is Role.LEAF and (layer.name in owners or len(model.layers) == 1 or not is_torchs)
        is_inside = bool(found) and layer.name.startswith(f"{found[-1]}.")
        if is_wanted and not is_inside and type(layer.module).forward is not nn.Module.forward:
            found.append(layer.name)
    found = _spread(found, _MOST_BOUNDARIES)
    return found + [layer.name for layer in model.compiled_from_outside() if layer.name not in found][:1]


def _own_gradients_of(model: Model) -> list[str]:
    """A few weights whose hooks see this rank's own gradient, as they do under DDP, also in compiled code."""
    if model.sharing.ranks == 1:
        return []
    plain = [one for one in model.holdings if not (one.is_sharded or is_dtensor(one.parameter))]
    names = [one.name for one in plain if one.parameter.requires_grad and one.parameter.dim() > 1]
    return _spread(names, _MOST_OWN_GRADIENTS)


def _spread(items: list[_Item], most: int) -> list[_Item]:
    """At most so many, evenly from the first to the last."""
    return items if len(items) <= most else [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]


def _optimizers() -> list[Optimizer]:
    return [found for found in instances_of(subclasses_of(Optimizer)) if hasattr(found, "param_groups")]


@functools.lru_cache(64)
def _layout_of(names: tuple[str, ...]) -> Layout:
    return zlib.crc32(ascii(names).encode())


dynamo.never_compile(VitalSigns._take_gradient)
