"""Which of a model's modules have gates at each moment. A gate costs time, so most steps have only a few."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from . import _compat
from ._gates import Gates, Listener
from ._model import Model
from ._probes import Instrument, Scene


class _Cover(NamedTuple):
    """The modules that have gates in a step, and what they were chosen for."""

    modules: set[nn.Module]
    suspects: frozenset[str]
    entries: int  # Their number, which only grows.


class Coverage:
    """Between steps, only the *entries* have gates: the modules that the program calls itself."""

    def __init__(self, listener: Listener) -> None:
        self.has_trained = False
        self._gates = Gates(listener)
        self._entries: set[nn.Module] = set()
        self._covers: dict[bool, _Cover] = {}  # By whether they take in all layers.

    def note_model(self, model: Model) -> None:
        self._entries = model.entries | {module for module in self._entries if module in model.layer_at}
        self._covers = {}

    def note_entry(self, module: nn.Module) -> None:
        self._entries.add(module)

    def cover_all(self, model: Model) -> None:
        self._gates.cover(model.layer_at.keys() | self._entries)

    def cover_step(self, scene: Scene, instruments: Sequence[Instrument]) -> None:
        model, needs_all = scene.model, scene.is_recorded or self._keeps_all()
        known = self._covers.get(needs_all)
        if known is None or known.suspects != scene.suspects or known.entries != len(self._entries):
            sights = [one.sight(model) for one in instruments if one.sees_each_step()]
            wanted = {
                module
                for module, layer in model.layer_at.items()
                if needs_all or layer.name in scene.suspects or any(sight(layer) for sight in sights)
            }
            known = self._covers[needs_all] = _Cover(wanted | self._entries, scene.suspects, len(self._entries))
        self._gates.cover(known.modules)

    def cover_entries(self) -> None:
        if not self._keeps_all():
            self._gates.cover(self._entries)

    def remove(self) -> None:
        self._gates.cover(())

    def _keeps_all(self) -> bool:
        """Until training has begun, the program may call any module. And gates that come and go could make
        torch.compile compile a module again, if that has hooks.
        """
        return not self.has_trained or _compat.has_compiled()
