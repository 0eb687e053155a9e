"""The probe that looks for this rank's first NaN or Inf."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch.optim import Optimizer

from ..._kernels import then
from ..._records import Record
from ..._session import Recorder
from .._compat import may_compile
from .._layer_calls import Calls, Sight
from .._model import Holding, Layer, Model, Part
from .._omissions import Omissions
from .._options import Options
from .._probes import Probe, Scene
from .._steps import Moment, Reading, Writing
from .checks import Buffers, Checks
from .tracer import Tracer
from .verdicts import Sighting, Stage, Verdicts

_SUBJECT = "a check for NaN"


class Search:
    """Checks each step, until this rank has seen something that nothing later can precede."""

    def __init__(self, recorder: Recorder, options: Options, omissions: Omissions) -> None:
        self.verdicts = Verdicts(recorder, options.prefix, options.stop_on_nan)
        self.guard, self.buffers = omissions.guard(_SUBJECT), Buffers()
        self.harmless: set[Hashable] = set()
        self.is_on, self.saw_a_layer = True, False

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        return lambda _: Sight.CROSSINGS

    def sees_each_step(self) -> bool:
        return True

    def probes_for(self, scene: Scene) -> Sequence[Probe]:
        return [_StepSearch(self, scene)] if self.is_on else []

    def finish(self) -> None:
        pass


class _StepSearch(Probe):
    """The checks of one step. What they show is reported at once, without waiting for the step to be written."""

    subject = _SUBJECT
    needs_all_layers = True

    def __init__(self, search: Search, scene: Scene) -> None:
        self._search, self._scene = search, scene
        checks = Checks(search.harmless)
        checks.add_weights(scene.model.holdings, Stage.BEFORE)
        self._tracer = Tracer(scene.model, checks, search.buffers, search.guard)
        if not search.saw_a_layer and may_compile():
            self._tracer.hook_parameters(scene.model.holdings)

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        tracer = self._tracer
        return [Calls(*(functools.partial(call, layer) for call in (tracer.enter, tracer.leave, tracer.cross)))]

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        if reading.moment is not Moment.AFTER_UPDATE_BY_HAND:
            self._tracer.check_unseen_buffers()
            self._tracer.checks.add_gradients([self._scene.model.holding_named[name] for name in parts])

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        self._report(self._tracer.checks)
        checks = Checks(self._search.harmless)
        checks.add_weights(holdings, Stage.UPDATED)
        self._search.verdicts.optimizer_has_stepped |= bool(checks.made)
        self._report(checks)

    def pause(self, has_failed: bool) -> None:
        """Also after an exception, which a NaN may well have caused."""
        if not (has_failed or self._scene.step.has_backward):
            self._tracer.check_unseen_buffers()
        self._report(self._tracer.checks, has_failed)

    def write(self, writing: Writing) -> None:
        self._report(self._tracer.checks)

    def end(self) -> None:
        self._report(self._tracer.checks)
        self._search.saw_a_layer = self._tracer.saw_a_layer
        while self._tracer.handles:
            self._tracer.handles.pop().remove()

    def _report(self, checks: Checks, has_failed: bool = False) -> None:
        search, scene = self._search, self._scene
        verdicts, number, is_scaled = search.verdicts, scene.step.number, scene.is_scaled
        position = verdicts.position_of(number)

        def to_record(sighting: Sighting | None) -> Record | None:
            if sighting is None:
                return None
            search.is_on &= sighting.stage.may_be_skipped
            return verdicts.to_record(sighting, position, is_scaled)

        if not scene.recorder.closed:
            scene.recorder.add_placed([(verdicts.key(number), then(checks.seal(has_failed), to_record))])
