"""Checks the buffers that modules update as they run, such as BatchNorm's running variance."""

from collections.abc import Iterator

from torch import Tensor, nn

from ._checks import Check, Checks, Harm
from ._judge import Stage
from ._model import Model

_LARGE = 2**16  # Such a buffer is mostly a mask or a table, and is read again only if torch says that it has changed.


class Buffers:
    """One that is not finite when it is first seen is meant to be so, as a quantisation observer's range is."""

    def __init__(self) -> None:
        self._marks: dict[tuple[str, str], tuple[int, int]] = {}

    def check_new(self, model: Model, checks: Checks) -> list[nn.Module]:
        """Returns the modules whose buffers may change in this block."""
        owners, found = [], []
        for module, node in model.nodes.items():
            buffers = list(_float_buffers(module)) if module._buffers else ()
            if buffers and module.training:
                owners.append(module)
            for name, buffer in buffers:
                if (label := (node.name, name)) not in self._marks:
                    self._marks[label] = _mark_of(buffer)
                    phase = "weights" if name.startswith("running_") else "start"
                    found.append((buffer, Check(Stage.BEFORE, 0, node.name, phase, label=label)))
        checks.add(found)
        return owners

    def changed(
        self, module: nn.Module, layer: str, position: int, scope: tuple[int, ...]
    ) -> list[tuple[Tensor, Check]]:
        found = []
        for name, buffer in _float_buffers(module):
            label, mark = (layer, name), _mark_of(buffer)
            if label in self._marks and (buffer.numel() <= _LARGE or self._marks[label] != mark):
                self._marks[label] = mark
                found.append((buffer, Check(Stage.FORWARD, position, layer, "forward", None, scope, Harm.DONE, label)))
        return found


def _float_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module._buffers.items():
        if buffer is not None and not issubclass(type(buffer), nn.UninitializedBuffer) and buffer.is_floating_point():
            yield name, buffer


def _mark_of(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), -1 if buffer.is_inference() else buffer._version
