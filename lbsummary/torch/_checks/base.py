"""What a check is, and how it reports a mistake."""

from __future__ import annotations

import time
import weakref
from typing import NamedTuple

from torch import Tensor

from ..._kernels import Soon, then
from ..._records.mistakes import MISTAKE, Mistake
from .._compat import version_of
from .._model import Holding
from .._probes import Probe, Scene


class Check(Probe):
    """A probe that lasts from step to step."""

    subject = "a check of the training loop"
    kind: str
    scene: Scene
    is_done = False  # Then it gets no further steps.

    def begin(self, scene: Scene) -> None:
        self.scene = scene

    def report(self, since: int, name: str, evidence: str, is_true: Soon[bool] = True) -> None:
        """`name` is a tag without the prefix. A device may still be working out whether it `is_true`."""
        mistake = Mistake(time.time(), self.kind, since, name, evidence, (self.scene.recorder.rank,))
        self._send(then(is_true, lambda answer: mistake if answer else None))

    def withdraw(self, name: str) -> None:
        self._send(Mistake(time.time(), self.kind, 0, name, "", (self.scene.recorder.rank,), stands=False))

    def _send(self, mistake: Soon[Mistake | None]) -> None:
        if mistake is not None:
            scene = self.scene
            key = scene.recorder.key(MISTAKE, scene.prefix + self.kind, scene.step.number)
            scene.recorder.add_placed([(key, mistake)])


class GradientMark(NamedTuple):
    """A parameter's gradient as it was at one moment. It keeps no memory alive."""

    holding: Holding
    gradient: weakref.ref[Tensor]
    version: object

    @classmethod
    def of(cls, holding: Holding) -> GradientMark | None:
        """None unless the parameter has a gradient that only backward passes and the program change."""
        gradient: Tensor | None = holding.parameter.grad
        if gradient is None or not holding.shows_its_gradient or gradient is not holding.gradient_token:
            return None
        return cls(holding, weakref.ref(gradient), version_of(gradient))

    @property
    def is_there(self) -> bool:
        """Whether the parameter still has that tensor."""
        gradient = self.gradient()
        return gradient is not None and self.holding.parameter.grad is gradient

    @property
    def is_unchanged(self) -> bool:
        gradient = self.gradient()
        return gradient is not None and self.is_there and version_of(gradient) == self.version


def is_zero(setting: object) -> bool:
    """For an optimizer's rate or count. One on a device is not read."""
    if isinstance(setting, Tensor):
        return setting.is_cpu and not setting.any()
    return setting == 0
