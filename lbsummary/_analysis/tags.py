"""What a tag says about its tensor."""

import re
from typing import NamedTuple

WEIGHTS, ACTIVATIONS, GRADIENTS = FAMILIES = ("weights", "activations", "gradients")  # In the order of a step.

# The first of these words decides, as a parameter may itself be called `weights`.
_PER_LAYER = re.compile(r"(.*?)(weights|activations|gradients|updates|optimizer)/(?!total_2norm$)(.+)", re.DOTALL)


class Tensor(NamedTuple):
    """The parts of a tag such as `eval/activations/blocks.3.relu`."""

    prefix: str
    family: str
    name: str

    @property
    def tag(self) -> str:
        return f"{self.prefix}{self.family}/{self.name}"

    @property
    def layer(self) -> str:
        """The module that made the activation, or that owns the parameter."""
        return self.name if self.family == ACTIVATIONS else self.name[: max(*map(self.name.rfind, "./"), 0)]


def tensor_of(tag: str) -> Tensor | None:
    """For a tag without its statistic. None unless it is a layer's weight, activation or gradient."""
    match = _PER_LAYER.fullmatch(tag)
    return Tensor(*match.groups()) if match and match[2] in FAMILIES else None


def group_of(tag: str) -> str | None:
    """What a tag shares with those of all other layers, such as `eval/activations/`. None if it is not a layer's."""
    match = _PER_LAYER.fullmatch(tag)
    return match and f"{match[1]}{match[2]}/"
