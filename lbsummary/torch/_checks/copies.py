"""Has the ranks' weights compared at the steps of the default schedule, where no full record does that."""

import contextlib

from ..._overview.tags import WEIGHTS
from ..._records.tensors import LIST, UNSHOWN
from .._compat import unobserved
from .._model import Part
from .._omissions import LeftOutError, Omissions
from .._options import Options
from .._probes import Probe, Scene
from .._recording.step_recorder import Measured, StepRecorder
from .._steps import Writing


class WeightCopies(Probe):
    subject = "the comparison of the ranks' weights"

    def __init__(self, scene: Scene, omissions: Omissions, options: Options) -> None:
        self._scene, self._options, self._out = scene, options, StepRecorder(scene, omissions, options)
        self._measured: dict[str, Measured] | None = None

    def on_weights(self) -> None:
        if self._measured is not None or not self._scene.step.has_training:
            return
        model, options, parts = self._scene.model, self._options, dict[str, Part]()
        is_recorded = self._scene.is_recorded and options.weights
        for holding in model.holdings:
            if is_recorded and options.includes(holding.name, holding.layer, f"{WEIGHTS}/{holding.name}"):
                continue
            with contextlib.suppress(LeftOutError), unobserved():
                part = holding.weight(model.sharing)
                if part.piece is not None or part.is_presumed:
                    parts[holding.name] = part
        with self._out.measuring_together((part, False) for part in parts.values()):
            self._measured = {name: self._out.measure_parameter(name, part, False) for name, part in parts.items()}

    def write(self, writing: Writing) -> None:
        if self._measured and writing.is_first:
            for name, measured in self._measured.items():
                self._out.record(self._scene.key(UNSHOWN, f"{WEIGHTS}/{name}", writing), measured, if_apart=LIST)
