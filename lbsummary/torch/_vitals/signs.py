"""The local signs: what a rank measures before any all-reduce, and where in the model it does."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.torch import is_dtensor, local_tensor, wraps_others
from ..._kernels import Soon, then, together
from ..._kernels.norms import GREATEST_ROUGH, Norm, fetched, rough_norm
from ..._overview.tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENTS, LOSS
from .. import _compat
from .._changes import spread
from .._model import Model, Role, class_of, is_container
from .._steps import Pass

_MOST_BOUNDARIES, _MOST_FOLLOWED = 16, 8  # Each sample is a launch.
_MOST_OWN_GRADIENTS = 6


class Source(enum.Enum):
    """Where samples are taken. Each sample is a number and its weight."""

    OUTPUT = "the norm of a boundary's output, and its size"
    LOSS = "a loss that the program has told, and its share of the job's"
    OUTPUT_GRADIENT = "the norm of that output's gradient, and its size"
    OWN_GRADIENT = "the norm of a weight's gradient before any all-reduce, and its size"


class Spot(NamedTuple):
    """The topic of the samples from one source, at one module or parameter."""

    source: Source
    place: str = ""

    def fold(self, notes: list[Any]) -> list[Any]:
        return notes


LOSS_NOTES = Spot(Source.LOSS)
_FIRST_OUTPUT = Spot(Source.OUTPUT)  # Of the boundaries that have run in a step.


class Plan(NamedTuple):
    """Where a model's samples are taken, in the order of the forward pass."""

    boundaries: tuple[str, ...]
    followed: tuple[str, ...]  # The boundaries whose outputs' gradients are taken too.
    weights: tuple[str, ...]


Samples = Sequence[tuple[float, float]]


class Sign(NamedTuple):
    """A kind of local sign. A new one is a new row, with a threshold in the rules."""

    name: str  # It is followed by the place, if there are several.
    source: Source
    places: Callable[[Plan], Sequence[str]]
    value: Callable[[Samples, float], float]  # From the step's samples and its loss scale.


def _norm(samples: Samples) -> float:
    norms = [norm for norm, _ in samples]
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _size(samples: Samples) -> float:
    return sum(size for _, size in samples)


def _root_mean_square(samples: Samples, _scale: float) -> float:
    return _norm(samples) / math.sqrt(_size(samples))


def _mean(samples: Samples, _scale: float) -> float:
    return sum(number for number, _ in samples) / len(samples)


def _unscaled_norm(samples: Samples, scale: float) -> float:
    return _norm(samples) / (scale or 1.0)


SIGNS = (  # In the order of computing.
    Sign(BATCH, Source.OUTPUT, lambda _: [""], lambda samples, _: 1 / _size(samples)),
    Sign(ACTIVATIONS + "/", Source.OUTPUT, lambda plan: plan.boundaries, _root_mean_square),
    Sign(LOSS, Source.LOSS, lambda _: [""], _mean),
    Sign(ACTIVATION_GRADIENTS + "/", Source.OUTPUT_GRADIENT, lambda plan: plan.followed[::-1], _unscaled_norm),
    Sign(GRADIENTS + "/", Source.OWN_GRADIENT, lambda plan: plan.weights[::-1], _unscaled_norm),
)


def plan_for(model: Model) -> Plan:
    boundaries = _boundaries_of(model)
    followed = [*spread(boundaries[:-2], _MOST_FOLLOWED - 2), *boundaries[-2:]]
    return Plan(tuple(boundaries), tuple(followed), tuple(_own_gradients_of(model)))


@functools.lru_cache(16)
def rows_of(plan: Plan) -> list[tuple[str, Sign, Spot]]:
    """Each sign of a model, with its name."""
    return [
        (sign.name + place if sign.name.endswith("/") else sign.name, sign, Spot(sign.source, place))
        for sign in SIGNS
        for place in sign.places(plan)
    ]


def take_sample(current: Pass, spot: Spot, tensor: Tensor) -> bool:
    """A tensor that cannot be read at little cost gives none. The other signs remain."""
    if _compat.is_transformed(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    with _compat.unobserved():
        values = tensor.detach() if type(tensor) is Tensor else local_tensor(tensor)
        if wraps_others(values) or not (values.numel() and values.is_floating_point()):
            return False
        current.note(spot, (rough_norm(values), values.numel()))
    return True


def signs_from(notes: Mapping[Any, list[Any]], plan: Plan, loss_scale: Norm) -> Soon[dict[str, float]]:
    """The signs that have samples."""
    spots = {spot: taken for spot, taken in notes.items() if isinstance(spot, Spot) and spot != LOSS_NOTES}
    if not spots and LOSS_NOTES not in notes:
        return {}
    with _compat.unobserved():
        numbers = fetched([loss_scale, *(norm for taken in spots.values() for norm, _ in taken)])
    sizes = {spot: [size for _, size in taken] for spot, taken in spots.items()}

    def to_signs(ready: Sequence[Any]) -> dict[str, float]:
        (scale, *norms), *losses = ready
        unread = iter(norms)
        samples = {spot: [(next(unread), size) for size in its] for spot, its in sizes.items()}
        outputs = (samples.get(Spot(Source.OUTPUT, name)) for name in plan.boundaries)
        samples[_FIRST_OUTPUT], samples[LOSS_NOTES] = next(filter(None, outputs), []), losses
        return {name: sign.value(samples[spot], scale) for name, sign, spot in rows_of(plan) if samples.get(spot)}

    return then(together([numbers, *(together(pair) for pair in notes.get(LOSS_NOTES, ()))]), to_signs)


def with_nan_of_strays(ready: Sequence[dict[str, float]]) -> dict[str, float]:
    """A program may pass over a batch because of its NaN. That must still be seen."""
    counted, strays = ready
    return counted | {name: value for name, value in strays.items() if math.isnan(value)}


def without_overflow(signs: dict[str, float]) -> dict[str, float]:
    """If the parameters' gradients are finite, a gradient on the way to them was only too large for a rough norm."""
    overflows = [name for name, value in signs.items() if value == math.inf]
    return signs | {name: GREATEST_ROUGH for name in overflows if name.startswith((ACTIVATION_GRADIENTS, GRADIENTS))}


def weighted_sum(losses: Samples) -> tuple[float, float]:
    """A rank's losses are averaged, and so are their weights."""
    if not losses:
        return 0.0, 0.0
    return sum(loss * weight for loss, weight in losses) / len(losses), _size(losses) / len(losses)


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
