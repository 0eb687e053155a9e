"""Records what an optimizer does to the parameters in one step, and what it remembers of them."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import then, together
from .._records.ratios import Ratio
from .._stats import Measurement
from ._holdings import Holding, Sharing
from ._options import Options
from ._scribe import Scribe, tolerance_for
from ._tensors import unobserved


class Updates:
    """Holds a copy of this rank's weights, but only while the optimizer runs."""

    def __init__(self, scribe: Scribe, options: Options) -> None:
        self._scribe, self._options = scribe, options
        self._before: dict[str, Tensor] = {}
        self._stepped: set[str] = set()  # Noted beforehand, as an optimizer may clear the gradients.
        self._updated: set[str] = set()
        self._remembered: set[str] = set()

    def before(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        for holding in holdings:
            # Where each rank has its own expert, an idle one is still a part of the whole.
            is_own = sharing.ranks > 1 and not sharing.claim_on(holding.parameter).is_copy
            if holding.parameter.grad is not None or is_own:
                self._stepped.add(holding.name)
        for holding in holdings if self._options.updates else ():
            name, tag = holding.name, f"updates/{holding.name}/ratio"
            if name in self._updated or name in self._before or not holding.parameter.requires_grad:
                continue
            if self._options.includes(name, holding.layer, f"updates/{name}", tag):
                with self._scribe.guard(tag), unobserved():
                    self._before[name] = _comparable(holding, sharing).clone()

    def after(self, optimizer: torch.optim.Optimizer, holdings: Sequence[Holding], sharing: Sharing) -> None:
        for holding in holdings:
            if (before := self._before.pop(holding.name, None)) is not None:
                with self._scribe.guard(f"updates/{holding.name}/ratio"), unobserved():
                    self._record_ratio(holding, sharing, before)
            if self._options.optimizer_state and holding.name not in self._remembered:
                self._record_state(holding, sharing, optimizer.state.get(holding.parameter, {}))

    def _record_ratio(self, holding: Holding, sharing: Sharing, before: Tensor) -> None:
        part, after, now = holding.weight(sharing), _comparable(holding, sharing), time.time()
        if holding.name not in self._stepped:
            return
        self._updated.add(holding.name)
        if not part.counts or not part.values.numel():
            return
        change = after.to(torch.promote_types(after.dtype, torch.float32)) - before
        measured = [self._scribe.measure(part._replace(values=values)) for values in (change, before)]
        piece, tolerance = part.piece, tolerance_for(part)

        def to_record(ready: Sequence[Measurement]) -> Ratio:
            return Ratio(now, {piece: (ready[0].moments.norm(), ready[1].moments.norm())}, tolerance)

        key = self._scribe.key("ratio", f"updates/{holding.name}/ratio")
        self._scribe.recorder.add(key, then(together(measured), to_record))

    def _record_state(self, holding: Holding, sharing: Sharing, states: dict[object, object]) -> None:
        if states and holding.name in self._stepped:
            self._remembered.add(holding.name)
            for name, state in states.items():
                tag = f"optimizer/{holding.name}/{name}"
                if not isinstance(state, Tensor) or name == "step" or (not state.dim() and holding.parameter.dim()):
                    continue  # Counters, and the like.
                if self._options.includes(holding.name, holding.layer, f"optimizer/{holding.name}", tag):
                    with self._scribe.guard(tag), unobserved():
                        if any(isinstance(other, Tensor) and other.dtype == torch.uint8 for other in states.values()):
                            raise ValueError("an 8-bit optimizer's state is stored in another form than its values")
                        self._scribe.stats(tag, holding.part_of(state, sharing))


def _comparable(holding: Holding, sharing: Sharing) -> Tensor:
    """The change of a complex weight is not that of its magnitudes."""
    values = holding.weight(sharing).values
    stored = holding.stored_weight()
    if stored is None or not stored.is_complex():
        return values
    return torch.view_as_real(getattr(stored, "_local_tensor", stored).detach().resolve_conj())
