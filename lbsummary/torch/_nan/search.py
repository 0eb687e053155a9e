"""The probe that looks for this rank's first NaN or Inf."""

import functools
from collections.abc import Callable, Hashable, Sequence

from torch.optim import Optimizer

from ..._kernels import then
from ..._records import Record
from ..._session import Recorder
from .._compat import may_compile
from .._hooks import Sight
from .._layer_calls import Calls
from .._model import Layer, Model
from .._omissions import Omissions
from .._options import Options
from .._probes import Block, Probe
from .checks import Buffers, Checks
from .tracer import Tracer
from .verdicts import Sighting, Stage, Verdicts


class Search(Probe):
    """Checks each block and each optimizer step, until this rank has seen something that nothing later can precede."""

    subject = "a check for NaN"
    needs_all_layers = True

    def __init__(self, recorder: Recorder, options: Options, omissions: Omissions) -> None:
        self.verdicts = Verdicts(recorder, options.prefix, options.stop_on_nan)
        self._recorder, self._guard, self._buffers = recorder, omissions.guard(self.subject), Buffers()
        self._harmless: set[Hashable] = set()
        self._tracer: Tracer | None = None
        self._is_on, self._saw_a_layer = True, False

    def wants(self, is_recorded: bool) -> bool:
        return self._is_on

    def begin(self, block: Block) -> None:
        checks = Checks(self._harmless)
        checks.add_weights(block.model.holdings, Stage.BEFORE)
        self._tracer = Tracer(block.model, checks, self._buffers, self._guard)
        if not self._saw_a_layer and may_compile():
            self._tracer.hook_parameters(block.model.holdings)

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        return lambda _: Sight.CROSSINGS

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        if (tracer := self._tracer) is None:
            return ()
        return [Calls(*(functools.partial(call, layer) for call in (tracer.enter, tracer.leave, tracer.cross)))]

    def after_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        if not self._is_on:
            return
        holdings, checks = block.model.stepped_by(optimizer), Checks(self._harmless)
        if self._tracer is not None:  # A flush inside the block must not bring the effect without its cause.
            self._tracer.checks.add_gradients(holdings)
            self._report(block, self._tracer.checks)
        checks.add_weights(holdings, Stage.UPDATED)
        self.verdicts.optimizer_has_stepped |= bool(checks.made)
        self._report(block, checks)

    def finish(self, block: Block) -> None:
        if self._tracer is not None:
            self._tracer.check_unseen_buffers()
            self._tracer.checks.add_gradients(block.model.holdings)

    def end(self, block: Block, failed: bool) -> None:
        """Also after an exception, which a NaN may well have caused."""
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self._saw_a_layer = tracer.saw_a_layer
            while tracer.handles:
                tracer.handles.pop().remove()
            self._report(block, tracer.checks, failed)

    def _report(self, block: Block, checks: Checks, failed: bool = False) -> None:
        verdicts, position, is_scaled = self.verdicts, self.verdicts.position, block.is_scaled

        def to_record(sighting: Sighting | None) -> Record | None:
            if sighting is None:
                return None
            self._is_on &= sighting.stage.may_be_skipped
            return verdicts.to_record(sighting, position, is_scaled)

        if not self._recorder.closed:
            self._recorder.add(verdicts.key(block.step), then(checks.seal(failed), to_record))
