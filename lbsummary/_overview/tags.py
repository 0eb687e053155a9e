"""What tags say about their tensors, and the order in which a model computes those."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .._stats.statistics import is_offered

# In the order of a step. The last family holds all tensors that are no layer's.
FAMILIES = ("weights", "attention", "activations", "activation_gradients", "gradients", "tensors")
WEIGHTS, ATTENTION, ACTIVATIONS, ACTIVATION_GRADIENTS, GRADIENTS, TENSORS = FAMILIES
FORWARD = (WEIGHTS, ATTENTION, ACTIVATIONS)

LOSS, GRADIENT_NORM = "vitals/loss", "vitals/gradient_2norm"
BATCH = "batch"  # The vital sign that is 1 over the size of the first output.

# The first of these words decides, as a parameter may itself be called `weights`. It must be a word of its own, as
# `loss_weights/aux` is no layer's.
_PER_LAYER = re.compile(
    r"(.*?)(?<!\w)(weights|activations|activation_gradients|gradients|updates|optimizer"
    r"|attention(?=/[^/]+/(?:max_logit|entropy)$))/(?!total_2norm$)(.+)",
    re.DOTALL,
)
_NUMBER = re.compile(r"(\d{1,30})")
_BLOCK = re.compile(r".*?\b\d+\.")


class Tensor(NamedTuple):
    """The parts of a tag such as `eval/activations/blocks.3.relu`."""

    prefix: str
    family: str
    name: str

    @property
    def tag(self) -> str:
        return f"{self.prefix}{self.family}/{self.name}" if self.is_of_a_layer else self.name

    @property
    def is_of_a_layer(self) -> bool:
        return self.family != TENSORS

    @property
    def layer(self) -> str:
        """The module that made the activation, or that owns the parameter."""
        return self.name if self.family in (ACTIVATIONS, ACTIVATION_GRADIENTS) else owner_of(self.name)


def owner_of(parameter: str) -> str:
    """The name of the module that has a parameter."""
    return parameter[: max(*map(parameter.rfind, "./"), 0)]


def tensor_of(tag: str, known_prefix: str = "") -> Tensor | None:
    """For a tag without its statistic. None unless it is in one of a layer's families.

    `known_prefix` is that of the watcher that wrote the tag, which may end in the middle of a word.
    """
    match = _PER_LAYER.fullmatch(tag[len(known_prefix) :])
    if not match or match[2] not in FAMILIES or (match[2] == ATTENTION and tag.endswith("entropy")):
        return None
    return Tensor(known_prefix + match[1], match[2], match[3])


def parts_of(tag: str) -> tuple[str, str, str] | None:
    """The prefix, the folder and the name, such as `eval/`, `updates` and `fc.weight`. None if it is not a layer's."""
    match = _PER_LAYER.fullmatch(tag)
    return match and (match[1], match[2], match[3])


def group_of(tag: str) -> str | None:
    """What a tag shares with those of all other layers, such as `eval/activations/`. None if it is not a layer's."""
    match = _PER_LAYER.fullmatch(tag)
    return match and f"{match[1]}{match[2]}/"


def is_a_loss(tag: str) -> bool:
    """Whether a scalar is checked for spikes. A loss's scale and its weight jump on purpose."""
    return "loss" in (lower := tag.lower()) and "scale" not in lower and "weight" not in lower


def split_statistic(tag: str) -> tuple[str, str]:
    """The tensor's tag and the statistic's name, which is empty if the tag does not end in one."""
    tensor, _, statistic = tag.rpartition("/")
    return (tensor, statistic) if tensor and is_offered(statistic) else (tag, "")


def block_of(name: str) -> str:
    """The outermost numbered module that a name lies in, such as `encoder.layers.3.`, or nothing."""
    return match[0] if (match := _BLOCK.match(name + ".")) else ""


def is_alphabetical(names: Iterable[str]) -> bool:
    """Whether names or paths are as `jax.jit` sorts them, which says nothing of the order of computing."""
    paths = [name.split("/") for name in names]
    return paths == sorted(paths)


def by_number(name: str) -> list[Any]:
    """A sort key under which `Dense_7` comes before `Dense_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))]


class Order:
    """Names in the order in which they were recorded. One that appears late, or from another rank, finds its place."""

    def __init__(self) -> None:
        self._following: dict[str | None, str | None] = {None: None}
        self._last: str | None = None
        self._last_in_block: dict[str, str] = {}
        self._places: dict[str, int] | None = {}

    def extend(self, names: Collection[str], from_the_start: bool) -> None:
        """`names` are those of one step, in order. Without `from_the_start`, their beginning may be missing."""
        names = sorted(names, key=by_number) if is_alphabetical(names) else names
        previous = None if from_the_start else self._last
        passed: set[str] = set()
        for name in names:
            block = block_of(name)
            if name not in self._following:
                is_out_of_place = block_of(previous or "") != block and (block in passed or not from_the_start)
                self._insert(name, block, self._last_in_block.get(block, previous) if is_out_of_place else previous)
            previous = name
            passed.add(block)

    @property
    def places(self) -> dict[str, int]:
        if self._places is None:
            self._places, name = {}, self._following[None]
            while name is not None:
                self._places[name], name = len(self._places), self._following[name]
        return self._places

    def _insert(self, name: str, block: str, previous: str | None) -> None:
        if block and self._last_in_block.get(block, previous) == previous:
            self._last_in_block[block] = name
        self._following[name], self._following[previous] = self._following[previous], name
        if previous == self._last:
            self._last = name
        self._places = None
