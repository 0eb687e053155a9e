"""The exact checks of a training loop. Each has a module, whose docstring states its rule.

They wait for no rank and no device. A new one is a `Check` that is listed here.
"""

from collections.abc import Callable, Sequence

from .._layer_calls import Sight
from .._model import Layer, Model
from .._omissions import Omissions
from .._options import Options
from .._probes import Probe, Scene
from .base import Check
from .copies import WeightCopies
from .detached import Detached
from .eval_mode import EvalMode
from .reset import Reset
from .stale_gradients import StaleGradients
from .stuck import NoUpdates, ZeroRate

CHECKS: tuple[type[Check], ...] = (StaleGradients, EvalMode, Detached, ZeroRate, NoUpdates, Reset)


class Checks:
    """The instrument that makes them all, for each prefix."""

    def __init__(self, options: Options, omissions: Omissions) -> None:
        self._options, self._omissions = options, omissions
        self._checks: dict[str, list[Check]] = {}

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        return lambda _: Sight.NOTHING

    def sees_each_step(self) -> bool:
        return False

    def probes_for(self, scene: Scene) -> Sequence[Probe]:
        if scene.prefix not in self._checks:
            self._checks[scene.prefix] = [check() for check in CHECKS]
        checks = [check for check in self._checks[scene.prefix] if not check.is_done]
        for check in checks:
            check.begin(scene)
        if scene.is_compared and scene.recorder.size > 1:
            return [*checks, WeightCopies(scene, self._omissions, self._options)]
        return checks

    def finish(self) -> None:
        self._checks.clear()
