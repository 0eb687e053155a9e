"""One recorded step under one prefix: its blocks, and the optimizers that step inside or after them."""

from collections.abc import Sequence
from typing import Any

import torch

from ._holdings import Holding, Sharing
from ._lockstep import Lockstep
from ._model import Model
from ._options import Options
from ._outputs import Outputs
from ._parameters import Parameters
from ._report import Report
from ._scribe import Scribe
from ._updates import Updates


class Snapshot:
    """Lives until a block of another step begins."""

    def __init__(self, scribe: Scribe, options: Options, lockstep: Lockstep, is_aside: bool) -> None:
        """A step `is_aside` if it has a prefix of its own. The gradients that it finds may be those of the training."""
        self.scribe, self.is_aside = scribe, is_aside
        self.parameters, self._updates = Parameters(scribe, options, lockstep), Updates(scribe, options)
        self.saw_optimizer = False
        self._options = options
        self._found_gradients: list[Any] | None = None
        self._has_backward = not is_aside
        self._in_block = False
        self._model: Model
        self.outputs: Outputs

    def begin(self, model: Model) -> None:
        holdings = model.holdings()
        self._model, self._in_block = model, True
        self.outputs = Outputs(self.scribe, self._options, holdings)
        self._found_gradients = None if self._has_backward else _gradient_marks(holdings)

    def finish(self) -> Report:
        """At the end of a block that did not raise."""
        self._record(*self._look())
        self.parameters.record_total()
        self.parameters.send_fingerprints()
        return Report(self.outputs.blobs, self.parameters.blobs)

    def end(self) -> None:
        self._in_block = False
        while self.outputs.handles:
            self.outputs.handles.pop().remove()

    def before_closure(self, optimizer: torch.optim.Optimizer) -> None:
        """With gradients at hand, an optimizer may move the weights before it runs its closure, as SAM does."""
        holdings, sharing = self._look(optimizer)
        holdings = [holding for holding in holdings if holding.parameter.grad is not None]
        if self._in_block:
            self.parameters.record(holdings, sharing, gradients=False)
        if self._has_backward:
            self._updates.before(holdings, sharing)

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Once the gradients are there, which with a closure is after its first call."""
        holdings, sharing = self._look(optimizer)
        if self._in_block:
            self._record(holdings, sharing)
        if self._has_backward:
            self.saw_optimizer |= bool(holdings)
            self.parameters.mark_applied(holdings)
            self._updates.before(holdings, sharing)

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._has_backward and (self._options.updates or self._options.optimizer_state):
            self._updates.after(optimizer, *self._look(optimizer))

    def close(self) -> None:
        self.parameters.close()
        self.scribe.commit()

    def _record(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        self._has_backward = self._has_backward or self._found_gradients != _gradient_marks(self._model.holdings())
        self.parameters.record(holdings, sharing, gradients=self._has_backward)

    def _look(self, optimizer: torch.optim.Optimizer | None = None) -> tuple[list[Holding], Sharing]:
        holdings = self._model.holdings()
        sharing = self._model.sharing(holdings, self.scribe.recorder.size, self._options.replicated)
        return holdings if optimizer is None else stepped_by(optimizer, holdings), sharing


def stepped_by(optimizer: torch.optim.Optimizer, holdings: list[Holding]) -> list[Holding]:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [holding for holding in holdings if id(holding.parameter) in stepped]


def _gradient_marks(holdings: Sequence[Holding]) -> list[Any]:
    """They change with each backward pass, which adds to a gradient in place or makes a new one."""
    gradients = [holding.parameter.grad for holding in holdings]
    return [
        (id(gradient), gradient._version, getattr(gradient, "_local_tensor", gradient)._version)
        for gradient in gradients
        if gradient is not None
    ] or [None]
