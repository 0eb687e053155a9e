"""The probe that takes the vital signs of every step, and sends them as one record."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._base import dynamo
from ..._kernels import Soon, then, together
from ..._records.vitals import ABSENT, VITALS, Layout, Leaders, Vitals
from .. import _compat
from .._layer_calls import Calls, Sight
from .._model import Layer, Model, Output, Part
from .._omissions import Guard
from .._probes import Probe, Scene
from .._steps import Pass, Reading, Writing
from .batches import Batch, has_a_batch_of_its_own
from .norms import GradientNorms, layout_of
from .signs import (
    LOSS_NOTES,
    Plan,
    Source,
    Spot,
    plan_for,
    rows_of,
    signs_from,
    take_sample,
    weighted_sum,
    with_nan_of_strays,
    without_overflow,
)

SUBJECT = "a vital sign"
_MOST_CALLS = 4  # Of one boundary before a backward pass, as a recurrent cell may run thousands of times.


class _Sent(NamedTuple):
    """The layouts whose names rank 0 has once it has read a step."""

    lap: int
    step: int
    layouts: set[Layout]


class VitalSigns:
    """Records one `Vitals` for each step and prefix."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.sent_layouts: dict[str, _Sent] = {}  # By tag.
        self._model: Model | None = None
        self._plan = Plan((), (), ())

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        plan = self._plan_for(model)
        sights = dict.fromkeys(plan.boundaries, Sight.OUTPUTS)
        sights |= dict.fromkeys(plan.followed, Sight.OUTPUTS | Sight.GRADIENTS)
        return lambda layer: sights.get(layer.name, Sight.NOTHING)

    def sees_each_step(self) -> bool:
        return True

    def probes_for(self, scene: Scene) -> Sequence[Probe]:
        return [_StepSigns(self, scene, self._plan_for(scene.model))]

    def finish(self) -> None:
        pass

    def _plan_for(self, model: Model) -> Plan:
        if model is not self._model:
            self._model, self._plan = model, plan_for(model)
        return self._plan


class _StepSigns(Probe):
    subject = SUBJECT

    def __init__(self, vitals: VitalSigns, scene: Scene, plan: Plan) -> None:
        self._vitals, self._scene, self._plan = vitals, scene, plan
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._norms = GradientNorms(scene)
        self._batch = Batch() if has_a_batch_of_its_own(scene) else None
        parameters = {name: scene.model.holding_named[name].parameter for name in plan.weights}
        self._handles = [
            parameter.register_hook(functools.partial(self._take_gradient, Spot(Source.OWN_GRADIENT, name), None))
            for name, parameter in parameters.items()
            if parameter.requires_grad
        ]

    def begin_pass(self, begun: Pass | None, inputs: Any) -> None:
        before = self._scene.step.pass_before_last
        if before is not None and (before.is_finished or before.has_failed or not before.is_training):
            self._calls.clear()
        if self._batch is not None and begun is not None and begun.is_training:
            self._batch.add(inputs)

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        if layer.name not in self._plan.boundaries:
            return ()
        return [Calls(output=functools.partial(self._take_output, layer.name))]

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        self._norms.take(reading, parts)

    def write(self, writing: Writing) -> None:
        if not (writing.passes or writing.strays or writing.gradients):
            return
        scene, samples, strays = self._scene, writing.notes(), writing._replace(passes=writing.strays).notes()
        signs = [signs_from(notes, self._plan, scene.scale.factor) for notes in (samples, strays)]
        local = then(together(signs), with_nan_of_strays)
        losses = together([together(pair) for pair in samples.get(LOSS_NOTES, ())])
        if not scene.own_prefix:
            self._send(writing, local, losses, self._norms.vectors(writing), is_own=False)
            return
        self._send(writing, local, losses, [], is_own=True)
        self._send(writing, {}, (), self._norms.vectors(writing), is_own=False)

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _take_output(self, name: str, output: Output) -> None:
        if output.suffix or output.tensor is None or _compat.is_recomputing():
            return
        if (current := self._scene.current_pass()) is None:
            return
        self._calls[name, current.is_in_eval_mode] += 1
        if self._calls[name, current.is_in_eval_mode] > _MOST_CALLS or not output.tensor.dim():
            return
        if take_sample(current, Spot(Source.OUTPUT, name), output.tensor) and name in self._plan.followed:
            output.follow(functools.partial(self._take_gradient, Spot(Source.OUTPUT_GRADIENT, name), current))

    def _take_gradient(self, spot: Spot, of_pass: Pass | None, gradient: Tensor | None) -> None:
        if gradient is not None and not torch.compiler.is_compiling():
            with self._vitals.guard:
                if (current := of_pass or self._scene.current_pass()) is not None:
                    take_sample(current, spot, gradient)

    def _send(self, writing: Writing, signs: Soon[Any], losses: Soon[Any], norms: Soon[Any], is_own: bool) -> None:
        scene, sent = self._scene, self._vitals.sent_layouts
        key, rank = scene.key(VITALS, VITALS, writing, is_own), scene.recorder.rank
        blank = Vitals(scene.step.wall_time, (0.0, 0.0), {}, not writing.errors, {}, {}, scene.is_scaled, {})
        sign_names = tuple(name for name, _, _ in rows_of(self._plan))
        batch = self._batch.checksum(scene) if self._batch is not None and writing.is_first else None

        def to_record(ready: Sequence[Any]) -> Vitals | None:
            local, told, vectors, checksum = ready
            if not (local or vectors):
                return None
            if vectors and all(np.isfinite(vector.norms.values).all() for vector in vectors):
                local = without_overflow(local)
            layouts = {layout_of(names): names for names in (sign_names, *(vector.names for vector in vectors))}
            latest, sent[key.tag] = sent.get(key.tag), _Sent(key.lap, key.step, set(layouts))
            # Records that wait for a device may be made after later ones, and rank 0 reads them by their steps.
            is_later = latest is not None and (latest.lap, latest.step) < (key.lap, key.step)
            known = latest.layouts if latest is not None and is_later else set()
            return blank._replace(
                loss=weighted_sum(told),
                norms={vector.slot: vector.norms for vector in vectors},
                signs={layout_of(sign_names): Leaders.of_rank([local.get(n, ABSENT) for n in sign_names], rank)},
                names={layout: names for layout, names in layouts.items() if layout not in known},
                batches={} if checksum is None else {checksum: (rank,)},
            )

        scene.add(key, then(together([signs, losses, norms, batch]), to_record))


dynamo.never_compile(_StepSigns._take_gradient)
