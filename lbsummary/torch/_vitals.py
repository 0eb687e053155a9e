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
from numpy.typing import NDArray
from torch import Tensor

from .._backends.torch import is_dtensor, local_tensor, wraps_others
from .._base import dynamo
from .._kernels import Soon, then, together
from .._kernels.norms import GREATEST_ROUGH, Norm, fetched, norms_of, rough_norm
from .._overview.tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENTS, LOSS
from .._records.vitals import ABSENT, VITALS, Layout, Leaders, Norms, Slot, Vitals
from . import _compat
from ._batches import Batch, has_a_batch_of_its_own
from ._changes import spread
from ._layer_calls import Calls, Sight
from ._model import Layer, Model, Output, Part, Role, class_of, is_container
from ._model.identities import is_in_doubt
from ._model.parameters import tolerance_for
from ._omissions import Guard
from ._probes import Probe, Scene
from ._steps import Pass, Reading, Writing

SUBJECT = "a vital sign"
_MOST_BOUNDARIES, _MOST_FOLLOWED = 16, 8  # Each sample is a launch.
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
_FIRST_OUTPUT = _Spot(Source.OUTPUT)  # Of the boundaries that have run in a step.


class _Plan(NamedTuple):
    """Where a model's samples are taken, in the order of the forward pass."""

    boundaries: tuple[str, ...]
    followed: tuple[str, ...]  # The boundaries whose outputs' gradients are taken too.
    weights: tuple[str, ...]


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
    Sign(BATCH, Source.OUTPUT, lambda _: [""], lambda samples, _: 1 / _size(samples)),
    Sign(ACTIVATIONS + "/", Source.OUTPUT, lambda plan: plan.boundaries, _root_mean_square),
    Sign(LOSS, Source.LOSS, lambda _: [""], _mean),
    Sign(ACTIVATION_GRADIENTS + "/", Source.OUTPUT_GRADIENT, lambda plan: plan.followed[::-1], _unscaled_norm),
    Sign(GRADIENTS + "/", Source.OWN_GRADIENT, lambda plan: plan.weights[::-1], _unscaled_norm),
)


class _Gradients(NamedTuple):
    """This rank's parts of some gradients, in columns. A loop over a model's thousands of parameters must be short."""

    names: list[str]
    norms: list[Norm]  # They still hold the loss scales.
    scales: list[Norm]
    pieces: list[Soon[str | None]]

    def extend(self, other: _Gradients, places: list[int]) -> None:
        self.names.extend([other.names[place] for place in places])
        self.norms.extend([other.norms[place] for place in places])
        self.scales.extend([other.scales[place] for place in places])
        self.pieces.extend([other.pieces[place] for place in places])


class _Selection(NamedTuple):
    """The gradients whose norms travel in one vector."""

    slot: Slot
    names: tuple[str, ...]
    places: list[int]
    marks: NDArray[np.int64]
    is_applied: bool


class _Vector(NamedTuple):
    slot: Slot
    names: tuple[str, ...]
    norms: Norms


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
        self._plan = _Plan((), (), ())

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

    def _plan_for(self, model: Model) -> _Plan:
        if model is not self._model:
            boundaries = _boundaries_of(model)
            followed = [*spread(boundaries[:-2], _MOST_FOLLOWED - 2), *boundaries[-2:]]
            self._model, self._plan = model, _Plan(tuple(boundaries), tuple(followed), tuple(_own_gradients_of(model)))
        return self._plan


class _StepSigns(Probe):
    subject = SUBJECT

    def __init__(self, vitals: VitalSigns, scene: Scene, plan: _Plan) -> None:
        self._vitals, self._scene, self._plan = vitals, scene, plan
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._dtypes: set[torch.dtype] = set()  # Of the gradients.
        self._batch = Batch() if has_a_batch_of_its_own(scene) else None
        parameters = {name: scene.model.holding_named[name].parameter for name in plan.weights}
        self._handles = [
            parameter.register_hook(functools.partial(self._take_gradient, _Spot(Source.OWN_GRADIENT, name), None))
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
        counted = {name: part for name, part in parts.items() if part.counts}
        values = [part.values for part in counted.values()]
        with _compat.unobserved():
            norms = norms_of(values)
        scales: list[Norm] = [part.scale.factor for part in counted.values()]
        pieces = [
            self._scene.piece_of(name, part) if part.is_presumed else part.piece for name, part in counted.items()
        ]
        reading.notes[VITALS] = _Gradients(list(counted), norms, scales, pieces)
        self._dtypes.update([tensor.dtype for tensor in values])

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
        if _take_sample(current, _Spot(Source.OUTPUT, name), output.tensor) and name in self._plan.followed:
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
            outputs = (samples.get(_Spot(Source.OUTPUT, name)) for name in plan.boundaries)
            samples[_FIRST_OUTPUT], samples[LOSS_NOTES] = next(filter(None, outputs), []), losses
            return {name: sign.value(samples[spot], scale) for name, sign, spot in _rows(plan) if samples.get(spot)}

        return then(together([numbers, *(together(pair) for pair in notes.get(LOSS_NOTES, ()))]), to_signs)

    def _norms_from(self, writing: Writing) -> Soon[list[_Vector]]:
        sent, moments = _to_be_sent(writing)
        if not sent.names:
            return []
        scales = {id(scale): scale for scale in sent.scales}
        with _compat.unobserved():
            numbers = fetched([*scales.values(), *sent.norms])
        names, scale_ids, applied = tuple(sent.names), list(map(id, sent.scales)), frozenset(writing.applied)
        rank, tolerance = self._scene.recorder.rank, max(map(tolerance_for, self._dtypes))

        def to_vectors(ready: Sequence[Any]) -> list[_Vector]:
            found, pieces = ready
            factors = dict(zip(scales, found, strict=False))
            norms = np.array(found[len(scales) :]) / np.array([factors[key] or 1.0 for key in scale_ids])
            return [
                _Vector(
                    one.slot, one.names, Norms.of_rank(norms[one.places], rank, one.marks, tolerance, one.is_applied)
                )
                for one in _selections(names, tuple(pieces), tuple(moments), applied)
            ]

        return then(together([numbers, together(sent.pieces)]), to_vectors)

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
            if vectors and all(np.isfinite(vector.norms.values).all() for vector in vectors):
                local = _without_overflow(local)
            layouts = {_layout_of(names): names for names in (sign_names, *(vector.names for vector in vectors))}
            latest, sent[key.tag] = sent.get(key.tag), _Sent(key.lap, key.step, set(layouts))
            # Records that wait for a device may be made after later ones, and rank 0 reads them by their steps.
            is_later = latest is not None and (latest.lap, latest.step) < (key.lap, key.step)
            known = latest.layouts if latest is not None and is_later else set()
            return blank._replace(
                loss=_weighted_sum(told),
                norms={vector.slot: vector.norms for vector in vectors},
                signs={_layout_of(sign_names): Leaders.of_rank([local.get(n, ABSENT) for n in sign_names], rank)},
                names={layout: names for layout, names in layouts.items() if layout not in known},
                batches={} if checksum is None else {checksum: (rank,)},
            )

        scene.add(key, then(together([signs, losses, norms, batch]), to_record))


@functools.lru_cache(16)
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
        values = tensor.detach() if type(tensor) is Tensor else local_tensor(tensor)
        if wraps_others(values) or not (values.numel() and values.is_floating_point()):
            return False
        current.note(spot, (rough_norm(values), values.numel()))
    return True


def _with_nan_of_strays(ready: Sequence[dict[str, float]]) -> dict[str, float]:
    """A program may pass over a batch because of its NaN. That must still be seen."""
    counted, strays = ready
    return counted | {name: value for name, value in strays.items() if math.isnan(value)}


def _without_overflow(signs: dict[str, float]) -> dict[str, float]:
    """If the parameters' gradients are finite, a gradient on the way to them was only too large for a rough norm."""
    overflows = [name for name, value in signs.items() if value == math.inf]
    return signs | {name: GREATEST_ROUGH for name in overflows if name.startswith((ACTIVATION_GRADIENTS, GRADIENTS))}


def _weighted_sum(losses: _Samples) -> tuple[float, float]:
    """A rank's losses are averaged, and so are their weights."""
    if not losses:
        return 0.0, 0.0
    return sum(loss * weight for loss, weight in losses) / len(losses), _size(losses) / len(losses)


def _to_be_sent(writing: Writing) -> tuple[_Gradients, list[int]]:
    """Each reading of each gradient, with its moment, which is 0 if it is final. A shard's first reading always is."""
    chosen, sent, moments = writing.gradients, _Gradients([], [], [], []), list[int]()
    for reading in writing.readings:
        if (read := reading.notes.get(VITALS)) is None:
            continue
        moment, names, pieces = int(reading.moment), read.names, read.pieces
        final = {name for name in reading.whole if chosen.get(name) == [reading]}
        places = [
            place
            for place, name in enumerate(names)
            if name in final or _is_sent(reading, chosen.get(name, []), is_shard=pieces[place] is None)
        ]
        moments += [0 if names[place] in final or pieces[place] is None else moment for place in places]
        sent.extend(read, places)
    return sent, moments


def _is_sent(reading: Reading, chosen: list[Reading], is_shard: bool) -> bool:
    return reading in (chosen[:1] if is_shard else chosen)


@functools.lru_cache(16)
def _selections(
    names: tuple[str, ...], pieces: tuple[str | None, ...], moments: tuple[int, ...], applied: frozenset[str]
) -> list[_Selection]:
    """A vector has one moment. Its norms are all those of shards, or of copies that must agree, or of other copies."""
    groups: dict[tuple[int, bool, bool], list[int]] = {}
    for place, (name, piece, moment) in enumerate(zip(names, pieces, moments, strict=True)):
        must_agree = piece is not None and name in applied and not is_in_doubt(piece)
        groups.setdefault((moment, piece is not None, must_agree), []).append(place)
    found = []
    for (moment, is_copy, must_agree), places in groups.items():
        its_names = tuple(names[place] for place in places)
        marks = np.array([_mark_of(names[place], pieces[place]) for place in places if is_copy], np.int64)
        slot = Slot(zlib.crc32(marks.tobytes()) if is_copy else None, _layout_of(its_names), moment)
        found.append(_Selection(slot, its_names, places, marks, must_agree))
    return found


def _mark_of(name: str, piece: str | None) -> int:
    """Of 63 bits, so that no two of a large model's collide."""
    text = ascii((name, piece)).encode()
    return zlib.crc32(text) << 31 ^ zlib.crc32(text[::-1])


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
