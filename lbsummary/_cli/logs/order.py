"""The order in which a training step computes its tensors, as far as their tags tell."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..._overview.tags import (
    ACTIVATION_GRADIENTS,
    ACTIVATIONS,
    ATTENTION,
    GRADIENTS,
    WEIGHTS,
    by_number,
    is_alphabetical,
    owner_of,
    parts_of,
)

UPDATES, OPTIMIZER = "updates", "optimizer"
_LOSS, _OTHER = "loss", "other"
# Other scalars come before the updates, as the learning rate is among them.
_STAGES = (
    (WEIGHTS,),
    (ACTIVATIONS, ATTENTION),
    (_LOSS,),
    (ACTIVATION_GRADIENTS, GRADIENTS),
    (_OTHER,),
    (UPDATES, OPTIMIZER),
)
_STAGE_OF = {family: stage for stage, families in enumerate(_STAGES) for family in families}
_EVALUATION = re.compile(r"(?<![a-z])(eval|val|valid|validation|test)(?![a-z])")


class Role(NamedTuple):
    """The parts of a tag such as `eval/activations/blocks.3`. A tag that is not a layer's is all name."""

    prefix: str
    family: str
    name: str

    @property
    def is_layer(self) -> bool:
        return self.family not in (_LOSS, _OTHER)


@functools.cache
def role_of(source: str) -> Role:
    if parts := parts_of(source):
        return Role(*parts)
    return Role("", _LOSS if "loss" in source.lower() else _OTHER, source)


def in_order_of_computing(sources: Iterable[str]) -> list[str]:
    """Weights, activations forwards, the loss, gradients backwards, updates, and then an evaluation.

    `sources` are the tags of one step without their statistics, in the order of recording.
    """
    roles = {source: role_of(source) for source in sources}
    names: dict[tuple[str, str], list[str]] = {}
    for prefix, family, name in roles.values():
        names.setdefault((prefix, family), []).append(name)
    prefixes = list(dict.fromkeys(prefix for prefix, _ in names))
    keys: dict[Role, tuple[float, ...]] = {}
    for prefix, family in names:
        depths = {name: depth for depth, name in enumerate(_forwards(names.get((prefix, ACTIVATIONS), [])))}
        direction, depth = -1 if family in (GRADIENTS, ACTIVATION_GRADIENTS) else 1, -1.0
        for place, name in enumerate(_forwards(names[prefix, family])):
            depth = _depth(family, name, depths, otherwise=depth)
            is_evaluation = bool(_EVALUATION.search((name if family in (_LOSS, _OTHER) else prefix).lower()))
            position = (direction * number for number in (prefixes.index(prefix), depth, place))
            keys[Role(prefix, family, name)] = (is_evaluation, _STAGE_OF[family], *position)
    return sorted(roles, key=lambda source: keys[roles[source]])


def _forwards(names: list[str]) -> list[str]:
    """The order of recording, unless that is only the alphabet's, or runs backwards."""
    numbered = sorted(names, key=by_number)
    is_backwards = names == numbered[::-1] and len({re.sub(r"\d+", "", name) for name in names}) < len(names)
    return numbered if is_alphabetical(names) or is_backwards else names


def _depth(family: str, name: str, depths: dict[str, int], otherwise: float) -> float:
    """The place in the forward pass. A parameter whose layer has no activation goes with the one before it."""
    if family in (ACTIVATIONS, ACTIVATION_GRADIENTS):
        return depths.get(name, otherwise) + (0.5 if family == ACTIVATION_GRADIENTS and name in depths else 0)
    if family == GRADIENTS:
        return depths.get(owner_of(name), otherwise)
    if family == ATTENTION:  # Just before the module's last layer, which projects the result.
        module = name.rpartition("/")[0] + "."
        return max((depth - 0.5 for layer, depth in depths.items() if layer.startswith(module)), default=otherwise)
    return 1 if family == OPTIMIZER else 0
