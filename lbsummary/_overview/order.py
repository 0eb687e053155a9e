"""The order in which a training step computes its tensors, as far as their tags and the order of recording tell.

It is: weights, activations forwards, the loss, gradients backwards, other numbers, updates, and then an evaluation.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .tags import (
    ACTIVATION_GRADIENTS,
    ACTIVATIONS,
    ATTENTION,
    GRADIENTS,
    OPTIMIZER,
    TENSORS,
    UPDATES,
    WEIGHTS,
    Meaning,
    Tensor,
    block_of,
    by_number,
    is_alphabetical,
    meaning_of,
    tensor_of,
)

_LOSS_STAGE = 2
_STAGES = {WEIGHTS: 0, ACTIVATIONS: 1, ATTENTION: 1, ACTIVATION_GRADIENTS: 3, GRADIENTS: 3}
_STAGES |= {TENSORS: 4, UPDATES: 5, OPTIMIZER: 5}  # The learning rate comes before the updates.
_EVALUATION = re.compile(r"(?<![a-z])(eval|val|valid|validation|test)(?![a-z])")
_DIGITS = re.compile(r"\d+")


class Position(NamedTuple):
    """A sort key. The last three count down in the backward pass."""

    is_evaluation: bool
    stage: int
    model: int  # The number of the prefix, as that of a pipeline's stage.
    depth: float  # The place of the layer in the forward pass.
    place: float  # In its own family.


class Order:
    """The order of all the tensors that have been noted."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], _Names] = {}  # By prefix and family.
        self._models: dict[str, int] = {}
        self._depths: dict[tuple[str, str], dict[str, float]] = {}

    def note(self, prefix: str, family: str, names: Sequence[str], is_from_the_start: bool) -> None:
        """`names` are those of one step as they were recorded. They may lack the step's beginning."""
        known = self._names.get((prefix, family)) or self._names.setdefault((prefix, family), _Names())
        if all(name in known for name in names):
            return
        self._models.setdefault(prefix, len(self._models))
        known.extend(_forwards(names[::-1] if family == ACTIVATION_GRADIENTS else names), is_from_the_start)
        self._depths.clear()

    @property
    def prefixes(self) -> list[str]:
        return list(self._models)

    def places(self, prefix: str, family: str) -> Mapping[str, int]:
        """The family's names, forwards."""
        return self._names[prefix, family].places if (prefix, family) in self._names else {}

    def layer_place(self, tensor: Tensor) -> int | None:
        """That of its layer's output among the activations."""
        return self.places(tensor.prefix, ACTIVATIONS).get(tensor.layer)

    def position(self, tensor: Tensor) -> Position:
        """One that has not been noted comes last in its stage."""
        prefix, family, name = tensor
        is_evaluation = bool(_EVALUATION.search((prefix if tensor.is_of_a_layer else name).lower()))
        stage = _LOSS_STAGE if family == TENSORS and meaning_of(name) is Meaning.LOSS else _STAGES[family]
        direction = -1 if family in (GRADIENTS, ACTIVATION_GRADIENTS) else 1
        model = direction * self._models.get(prefix, len(self._models))
        if (place := self.places(prefix, family).get(name)) is None:
            return Position(is_evaluation, stage, model, math.inf, math.inf)
        depth = self._depths_of(prefix, family)[name]
        return Position(is_evaluation, stage, model, direction * depth, direction * place)

    def _depths_of(self, prefix: str, family: str) -> dict[str, float]:
        """A tensor whose layer has no activation goes with the one before it."""
        if (prefix, family) not in self._depths:
            depths = self._depths[prefix, family] = {}
            depth = -1.0
            for name in self.places(prefix, family):
                own = self._depth_of(Tensor(prefix, family, name))
                depths[name] = depth = depth if own is None else own
        return self._depths[prefix, family]

    def _depth_of(self, tensor: Tensor) -> float | None:
        if tensor.family in (ACTIVATIONS, GRADIENTS):
            return self.layer_place(tensor)
        if tensor.family == ACTIVATION_GRADIENTS:  # The backward pass comes to it before the layer's own gradients.
            place = self.layer_place(tensor)
            return None if place is None else place + 0.5
        if tensor.family == ATTENTION:  # Just before the module's last layer, which projects the result.
            layers = self.places(tensor.prefix, ACTIVATIONS)
            module = tensor.name.rpartition("/")[0] + "."
            return max((place - 0.5 for layer, place in layers.items() if layer.startswith(module)), default=None)
        return 1 if tensor.family == OPTIMIZER else 0


def in_order_of_computing(tags: Iterable[str]) -> list[str]:
    """`tags` are those of one step without their statistics, in the order of recording."""
    tensors = {tag: tensor_of(tag) for tag in tags}
    names: dict[tuple[str, str], list[str]] = {}
    for prefix, family, name in tensors.values():
        names.setdefault((prefix, family), []).append(name)
    order = Order()
    for (prefix, family), its_names in names.items():
        order.note(prefix, family, its_names, is_from_the_start=True)
    return sorted(tensors, key=lambda tag: order.position(tensors[tag]))


class _Names:
    """One family's names. One that appears late, or from another rank, finds its place beside those of its block."""

    def __init__(self) -> None:
        self._following: dict[str | None, str | None] = {None: None}
        self._last: str | None = None
        self._last_in_block: dict[str, str] = {}
        self._places: dict[str, int] | None = {}

    def __contains__(self, name: str) -> bool:
        return name in self._following

    def extend(self, names: Sequence[str], is_from_the_start: bool) -> None:
        previous = None if is_from_the_start else self._last
        passed: set[str] = set()
        for name in names:
            block = block_of(name)
            if name not in self:
                is_out_of_place = block_of(previous or "") != block and (block in passed or not is_from_the_start)
                self._insert(name, block, self._last_in_block.get(block, previous) if is_out_of_place else previous)
            previous = name
            passed.add(block)

    @property
    def places(self) -> dict[str, int]:
        if self._places is None:
            self._places, name = {}, self._following[None]
            while name is not None:
                self._places[name] = len(self._places)
                name = self._following[name]
        return self._places

    def _insert(self, name: str, block: str, previous: str | None) -> None:
        if block and self._last_in_block.get(block, previous) == previous:
            self._last_in_block[block] = name
        self._following[name] = self._following[previous]
        self._following[previous] = name
        if previous == self._last:
            self._last = name
        self._places = None


def _forwards(names: Sequence[str]) -> Sequence[str]:
    """The order of recording, unless that runs backwards, or is only the alphabet's, as after `jax.jit`."""
    numbered = sorted(names, key=by_number)
    has_series = len({_DIGITS.sub("", name) for name in names}) < len(names)
    is_backwards = has_series and list(names) == numbered[::-1]
    return numbered if is_backwards or is_alphabetical(names) else names
