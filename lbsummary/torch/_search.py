"""This rank's part in finding the job's first NaN or Inf."""

import sys
from collections.abc import Hashable

import torch

from .._kernels import then
from .._records import Record
from .._session import Recorder
from ._buffers import Buffers
from ._checks import Checks
from ._judge import Sighting, Stage
from ._model import Model
from ._omissions import Omissions
from ._options import Options
from ._scalers import scaler_test
from ._snapshot import stepped_by
from ._tracer import Tracer
from ._verdicts import Verdicts


class Search:
    """Checks each block and each optimizer step, until this rank has seen something that nothing later can precede."""

    def __init__(self, recorder: Recorder, options: Options, omissions: Omissions) -> None:
        self.is_on = True
        self.tracer: Tracer | None = None
        self.verdicts = Verdicts(recorder, options.prefix, options.stop_on_nan, scaler_test(options.scaler))
        self.guard = omissions.guard("a check for NaN")
        self._recorder, self._buffers = recorder, Buffers()
        self._harmless: set[Hashable] = set()
        self._model: Model | None = None
        self._saw_a_layer = False

    def begin(self, model: Model) -> None:
        self._model = model
        with self.guard:
            checks, holdings = Checks(self._harmless), model.holdings()
            checks.add_weights(holdings, Stage.BEFORE)
            self.tracer = Tracer(model, checks, self._buffers, self.guard)
            if not self._saw_a_layer and "torch._dynamo" in sys.modules:
                self.tracer.hook_parameters(holdings)

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.is_on or self._model is None:
            return
        with self.guard:
            holdings, checks = stepped_by(optimizer, self._model.holdings()), Checks(self._harmless)
            if self.tracer is not None:  # A flush inside the block must not bring the effect without its cause.
                self.tracer.checks.add_gradients(holdings)
                self._report(self.tracer.checks)
            checks.add_weights(holdings, Stage.UPDATED)
            self.verdicts.optimizer_has_stepped |= bool(checks.made)
            self._report(checks)

    def end(self, failed: bool) -> None:
        """Also after an exception, which a NaN may well have caused."""
        tracer, self.tracer = self.tracer, None
        if tracer is None or self._model is None:
            return
        self._saw_a_layer = tracer.saw_a_layer
        while tracer.handles:
            tracer.handles.pop().remove()
        with self.guard:
            if not failed:
                tracer.check_unseen_buffers()
                tracer.checks.add_gradients(self._model.holdings())
        with self.guard:
            self._report(tracer.checks, failed)

    def _report(self, checks: Checks, failed: bool = False) -> None:
        verdicts = self.verdicts
        step, previous_step = verdicts.step, verdicts.previous_step
        if step is None or self._recorder.closed:
            return

        def to_record(sighting: Sighting | None) -> Record | None:
            if sighting is None:
                return None
            self.is_on &= sighting.stage.may_be_skipped
            return verdicts.to_record(sighting, step, previous_step)

        self._recorder.add(verdicts.key(step), then(checks.seal(failed), to_record))
