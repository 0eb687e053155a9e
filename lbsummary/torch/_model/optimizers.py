"""The optimizers that hold a model's parameters."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Hashable
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from .layers import Model
from .wrappers import instances_of, subclasses_of
from .zero import Engine

_RELAYS = ("accelerate.", "lightning", "pytorch_lightning.")  # Their optimizers only hand the call on.


class Optimizers:
    """Those that have stepped, and those that existed when it first mattered.

    One that has not stepped yet leaves no trace, but it tells whether the first steps are updated by hand. So the heap
    is searched for it, once.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Any, Collection[str]] = weakref.WeakKeyDictionary()
        self._has_searched = False

    def note(self, optimizer: Optimizer | Engine, names: Collection[str]) -> None:
        if not isinstance(optimizer, Engine):
            self._names[optimizer] = names

    def of(self, model: Model) -> dict[Hashable, Collection[str]]:
        """The names of the parameters that each one holds."""
        if not self._has_searched:
            self._has_searched = True
            for found in instances_of(subclasses_of(Optimizer)):
                if "param_groups" in vars(found) and (holdings := model.stepped_by(found)):
                    self.note(found, [holding.name for holding in holdings])
        known: dict[Hashable, Collection[str]] = {weakref.ref(one): names for one, names in self._names.items()}
        return known | {weakref.ref(engine): model.holding_named.keys() for engine in model.engines}


def identity_of(optimizer: Optimizer | Engine) -> Hashable:
    return optimizer.reference if isinstance(optimizer, Engine) else weakref.ref(optimizer)


def is_torchs_own(optimizer: Optimizer | Engine) -> bool:
    """Those apply the gradients that they get. Another's step may average them first, or only add them up."""
    return type(optimizer).__module__.startswith("torch.optim")


def count_of(optimizer: Optimizer | Engine) -> int:
    """The number of its earlier steps, or 0 if it does not count them."""
    if isinstance(optimizer, Engine):
        return int(optimizer.steps)
    inner: Any = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer keeps its state in another.
    tables = [*inner.state.values(), *inner.param_groups]
    counts = [table["step"] for table in tables if isinstance(table, dict) and "step" in table]
    return max((int(count) for count in counts if getattr(count, "ndim", 0) == 0), default=0)


def is_inside_another(optimizer: Optimizer) -> bool:
    """Whether its step was called by that of a wrapper such as Lookahead, which may have no hooks of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        outer = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if outer is not optimizer and hasattr(outer, "param_groups") and not type(outer).__module__.startswith(_RELAYS):
            return True
        frame = frame.f_back
    return False
