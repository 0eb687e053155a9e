"""The probe that takes the vital signs of every step. It never waits for a device.

After the all-reduce every rank has the same gradients, so the parameters' norms can name a layer, but no rank. For that
there are *local signs*, which `SIGNS` lists.
"""

from __future__ import annotations

import enum
import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.torch import is_dtensor, local_tensor, wraps_others
from .._base import dynamo
from .._kernels import Soon, then, together
from .._kernels.norms import Norm, fetched, norms_of
from .._overview.tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENTS, LOSS
from .._records.vitals import ABSENT, VITALS, Layout, Leaders, Norms, Slot, Vitals
from . import _compat
from ._batches import Batch, has_a_batch_of_its_own
from ._changes import spread
from ._layer_calls import Calls, Sight
from ._model import Layer, Model, Output, Part, Role, class_of, is_container
from ._model.identities import is_in_doubt
from ._omissions import Guard
from ._probes import Probe, Scene
from ._steps import Pass, Reading, Writing, are_applied

SUBJECT = "a vital sign"
_MOST_BOUNDARIES = 16
_MOST_OWN_GRADIENTS = 6
_MOST_CALLS = 4  # Of one boundary before a backward pass, as a recurrent cell may run thousands of times.


class Source(enum.Enum):
    """Where samples are taken. Each sample is a number and its weight."""

    OUTPUT = "the norm of a boundary's output, and its size"
    LOSS = "a loss that the program has told, and its share of the job's"
    OUTPUT_GRADIENT = "the norm of that output's gradient, and its size"
    OWN_GRADIENT = "the norm of a weight's gradient before any all-reduce, and its size"


class _Spot(NamedTuple):
    """The topic of the samples from one source, at one module or parameter."""

    source: Source
    place: str = ""

    def fold(self, notes: list[Any]) -> list[Any]:
        return notes


LOSS_NOTES = _Spot(Source.LOSS)


class _Plan(NamedTuple):
    """Where a model's samples are taken, in the order of the forward pass."""

    boundaries: list[str]
    weights: list[str]


_Samples = Sequence[tuple[float, float]]


class Sign(NamedTuple):
    """A kind of local sign. A new one is a new row, with a threshold in the rules."""

    name: str  # It is followed by the place, if there are several.
    source: Source
    places: Callable[[_Plan], Sequence[str]]
    value: Callable[[_Samples, float], float]  # From the step's samples and its loss scale.


def _norm(samples: _Samples) -> float:
    norms = [norm for norm, _ in samples]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _size(samples: _Samples) -> float:
    return sum(size for _, size in samples)


def _root_mean_square(samples: _Samples, _scale: float) -> float:
    return _norm(samples) / math.sqrt(_size(samples))


def _mean(samples: _Samples, _scale: float) -> float:
    return sum(number for number, _ in samples) / len(samples)


def _unscaled_norm(samples: _Samples, scale: float) -> float:
    return _norm(samples) / (scale or 1.0)


SIGNS = (  # In the order of computing.
    Sign(BATCH, Source.OUTPUT, lambda plan: plan.boundaries[:1], lambda samples, _: 1 / _size(samples)),
    Sign(ACTIVATIONS + "/", Source.OUTPUT, lambda plan: plan.boundaries, _root_mean_square),
    Sign(LOSS, Source.LOSS, lambda _: [""], _mean),
    Sign(ACTIVATION_GRADIENTS + "/", Source.OUTPUT_GRADIENT, lambda plan: plan.boundaries[::-1], _unscaled_norm),
    Sign(GRADIENTS + "/", Source.OWN_GRADIENT, lambda plan: plan.weights[::-1], _unscaled_norm),
)


class _Gradient(NamedTuple):
    """The norm of this rank's part of a gradient, which still holds the loss scale."""

    norm: Norm
    scale: Norm
    piece: Soon[str | None]
    tolerance: float


class _Row(NamedTuple):
    """One reading of one gradient that is sent."""

    name: str
    moment: int  # 0 if it is the only one.
    is_applied: bool
    gradient: _Gradient


class _Group(NamedTuple):
    """What the norms in one vector have in common."""

    moment: int
    is_copy: bool
    is_applied: bool


_Member = tuple[str, float, str | None, float]  # A gradient's name, norm, piece and tolerance.


class _Vector(NamedTuple):
    slot: Slot
    names: tuple[str, ...]
    norms: Norms


class VitalSigns:
    """Records one `Vitals` for each step and prefix."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.sent_layouts: dict[str, set[Layout]] = {}  # By tag: those whose names rank 0 has from the last step.
        self._model: Model | None = None
        self._plan = _Plan([], [])

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        boundaries = self._plan_for(model).boundaries
        return lambda layer: Sight.OUTPUTS | Sight.GRADIENTS if layer.name in boundaries else Sight.NOTHING

    def sees_each_step(self) -> bool:
        return True

    def probes_for(self, scene: Scene) -> Sequence[Probe]:
        return [_StepSigns(self, scene, self._plan_for(scene.model))]

    def finish(self) -> None:
        pass

    def _plan_for(self, model: Model) -> _Plan:
        if model is not self._model:
            self._model, self._plan = model, _Plan(_boundaries_of(model), _own_gradients_of(model))
        return self._plan


class _StepSigns(Probe):
    subject = SUBJECT

    def __init__(self, vitals: VitalSigns, scene: Scene, plan: _Plan) -> None:
        self._vitals, self._scene, self._plan = vitals, scene, plan
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._batch = Batch() if has_a_batch_of_its_own(scene) else None
        parameters = {name: scene.model.holding_named[name].parameter for name in plan.weights}
        self._handles = [
            parameter.register_hook(functools.partial(self._take_gradient, _Spot(Source.OWN_GRADIENT, name), None))
            for name, parameter in parameters.items()
            if parameter.requires_grad
        ]

    def begin_pass(self, begun: Pass | None, inputs: Any) -> None:
        earlier = self._scene.step.passes[-2:-1]
        if any(one.is_finished or one.has_failed or not one.is_training for one in earlier):
            self._calls.clear()
        if self._batch is not None and begun is not None and begun.is_training:
            self._batch.add(inputs)

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        if layer.name not in self._plan.boundaries:
            return ()
        return [Calls(output=functools.partial(self._take_output, layer.name))]

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        counted = {name: part for name, part in parts.items() if part.counts}
        with _compat.unobserved():
            norms = norms_of([part.values for part in counted.values()], exact=True)
        reading.notes[VITALS] = {
            name: _Gradient(norm, part.scale.factor, self._scene.piece_of(name, part), part.tolerance)
            for (name, part), norm in zip(counted.items(), norms, strict=True)
        }

    def write(self, writing: Writing) -> None:
        if not (writing.passes or writing.strays or writing.gradients):
            return
        scene, samples, strays = self._scene, writing.notes(), writing._replace(passes=writing.strays).notes()
        local = then(together([self._signs_from(samples), self._signs_from(strays)]), _with_nan_of_strays)
        losses = together([together(pair) for pair in samples.get(LOSS_NOTES, ())])
        if not scene.own_prefix:
            self._send(writing, local, losses, self._norms_from(writing), is_own=False)
            return
        self._send(writing, local, losses, [], is_own=True)
        self._send(writing, {}, (), self._norms_from(writing), is_own=False)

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
        if _take_sample(current, _Spot(Source.OUTPUT, name), output.tensor):
            output.follow(functools.partial(self._take_gradient, _Spot(Source.OUTPUT_GRADIENT, name), current))

    def _take_gradient(self, spot: _Spot, of_pass: Pass | None, gradient: Tensor | None) -> None:
        if gradient is not None and not torch.compiler.is_compiling():
            with self._vitals.guard:
                if (current := of_pass or self._scene.current_pass()) is not None:
                    _take_sample(current, spot, gradient)

    def _signs_from(self, notes: Mapping[Any, list[Any]]) -> Soon[dict[str, float]]:
        """The signs that have samples."""
        spots = {spot: taken for spot, taken in notes.items() if isinstance(spot, _Spot) and spot != LOSS_NOTES}
        if not spots and LOSS_NOTES not in notes:
            return {}
        with _compat.unobserved():
            numbers = fetched([self._scene.scale.factor, *(norm for taken in spots.values() for norm, _ in taken)])
        sizes = {spot: [size for _, size in taken] for spot, taken in spots.items()}
        plan = self._plan

        def to_signs(ready: Sequence[Any]) -> dict[str, float]:
            (scale, *norms), *losses = ready
            unread = iter(norms)
            samples = {spot: [(next(unread), size) for size in its] for spot, its in sizes.items()}
            samples[LOSS_NOTES] = losses
            return {name: sign.value(samples[spot], scale) for name, sign, spot in _rows(plan) if samples.get(spot)}

        return then(together([numbers, *(together(pair) for pair in notes.get(LOSS_NOTES, ()))]), to_signs)

    def _norms_from(self, writing: Writing) -> Soon[list[_Vector]]:
        rows: list[_Row] = []
        for name, readings in writing.gradients.items():
            is_applied = are_applied(readings, name)
            for reading in readings:
                if (gradient := reading.notes.get(VITALS, {}).get(name)) is None:
                    continue
                is_final = gradient.piece is None or (len(readings) == 1 and name in reading.whole)
                rows.append(_Row(name, 0 if is_final else int(reading.moment), is_applied, gradient))
                if is_final:
                    break
        scales = {id(row.gradient.scale): row.gradient.scale for row in rows}
        with _compat.unobserved():
            numbers = fetched([*scales.values(), *(row.gradient.norm for row in rows)])
        rank = self._scene.recorder.rank

        def to_vectors(ready: Sequence[Any]) -> list[_Vector]:
            found, *pieces = ready
            factors = dict(zip(scales, found, strict=False))
            groups: dict[_Group, list[_Member]] = {}
            for row, norm, piece in zip(rows, found[len(scales) :], pieces, strict=True):
                is_copy = piece is not None
                group = _Group(row.moment, is_copy, is_applied=is_copy and row.is_applied and not is_in_doubt(piece))
                unscaled = norm / (factors[id(row.gradient.scale)] or 1.0)
                groups.setdefault(group, []).append((row.name, unscaled, piece, row.gradient.tolerance))
            return [_vector_of(group, members, rank) for group, members in groups.items()]

        return then(together([numbers, *(row.gradient.piece for row in rows)]), to_vectors)

    def _send(self, writing: Writing, signs: Soon[Any], losses: Soon[Any], norms: Soon[Any], is_own: bool) -> None:
        scene, sent = self._scene, self._vitals.sent_layouts
        key, rank = scene.key(VITALS, VITALS, writing, is_own), scene.recorder.rank
        blank = Vitals(scene.step.wall_time, (0.0, 0.0), {}, not writing.errors, {}, {}, scene.is_scaled, {})
        sign_names = tuple(name for name, _, _ in _rows(self._plan))
        batch = self._batch.checksum(scene) if self._batch is not None and writing.is_first else None

        def to_record(ready: Sequence[Any]) -> Vitals | None:
            local, told, vectors, checksum = ready
            if not (local or vectors):
                return None
            layouts = {_layout_of(names): names for names in (sign_names, *(vector.names for vector in vectors))}
            known, sent[key.tag] = sent.get(key.tag, set()), set(layouts)
            return blank._replace(
                loss=_weighted_sum(told),
                norms={vector.slot: vector.norms for vector in vectors},
                signs={_layout_of(sign_names): Leaders.of_rank([local.get(n, ABSENT) for n in sign_names], rank)},
                names={layout: names for layout, names in layouts.items() if layout not in known},
                batches={} if checksum is None else {checksum: (rank,)},
            )

        scene.add(key, then(together([signs, losses, norms, batch]), to_record))


def _rows(plan: _Plan) -> list[tuple[str, Sign, _Spot]]:
    """Each sign of a model, with its name."""
    return [
        (sign.name + place if sign.name.endswith("/") else sign.name, sign, _Spot(sign.source, place))
        for sign in SIGNS
        for place in sign.places(plan)
    ]


def _take_sample(current: Pass, spot: _Spot, tensor: Tensor) -> bool:
    """A tensor that cannot be read at little cost gives none. The other signs remain."""
    if _compat.is_transformed(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    with _compat.unobserved():
        values = local_tensor(tensor) if is_dtensor(tensor) else tensor.detach()
        if wraps_others(values) or not (values.numel() and values.is_floating_point()):
            return False
        current.note(spot, (norms_of([values], exact=False)[0], values.numel()))
    return True


def _with_nan_of_strays(ready: Sequence[dict[str, float]]) -> dict[str, float]:
    """A program may pass over a batch because of its NaN. That must still be seen."""
    counted, strays = ready
    return counted | {name: value for name, value in strays.items() if math.isnan(value)}


def _weighted_sum(losses: _Samples) -> tuple[float, float]:
    """A rank's losses are averaged, and so are their weights."""
    if not losses:
        return 0.0, 0.0
    return sum(loss * weight for loss, weight in losses) / len(losses), _size(losses) / len(losses)


def _vector_of(group: _Group, members: list[_Member], rank: int) -> _Vector:
    names, norms, pieces, tolerances = zip(*members, strict=True)
    marks = _marks_of(names, pieces)
    slot = Slot(zlib.crc32(marks.tobytes()) if group.is_copy else None, _layout_of(names), group.moment)
    return _Vector(slot, names, Norms.of_rank(np.array(norms), rank, marks, max(tolerances), group.is_applied))


@functools.lru_cache(64)
def _marks_of(names: tuple[str, ...], pieces: tuple[str | None, ...]) -> Any:
    """Of 63 bits, so that no two of a large model's collide."""
    copies = [ascii(pair).encode() for pair in zip(names, pieces, strict=True) if pair[1] is not None]
    return np.array([zlib.crc32(text) << 31 ^ zlib.crc32(text[::-1]) for text in copies], np.int64)


@functools.lru_cache(64)
def _layout_of(names: tuple[str, ...]) -> Layout:
    return zlib.crc32(ascii(names).encode())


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
        if is_wanted and not is_inside and not is_container(layer.module):
            found.append(layer.name)
    found = spread(found, _MOST_BOUNDARIES)
    from_outside = [layer.name for layer in model.layer_at.values() if layer.output_name is None]
    return found + [name for name in from_outside if name not in found][:1]


def _own_gradients_of(model: Model) -> list[str]:
    """A few weights whose hooks see this rank's own gradient, as they do under DDP, also in compiled code."""
    if model.sharing.ranks == 1:
        return []
    plain = [one for one in model.holdings if not (one.is_sharded or is_dtensor(one.parameter))]
    names = [one.name for one in plain if one.parameter.requires_grad and one.parameter.dim() > 1]
    return spread(names, _MOST_OWN_GRADIENTS)


dynamo.never_compile(_StepSigns._take_gradient)
