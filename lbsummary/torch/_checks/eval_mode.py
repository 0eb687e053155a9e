"""Eval mode: a model that was training is updated from passes that all ran wholly in eval().

It must have a layer that was training, and for which that matters: dropout, or a norm with running statistics.
"""

from collections.abc import Sequence

from torch import nn

from ..._overview.findings import EVAL_MODE
from ..._overview.tags import ACTIVATIONS
from .._model import Holding, Model
from .._probes import Scene
from .base import Check

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_EVIDENCE = (
    "the model was training, and is now trained in eval(), which changes this {}. Call train() after a validation"
)


class EvalMode(Check):
    kind = EVAL_MODE

    def __init__(self) -> None:
        self._model: Model | None = None
        self._sensitive: list[nn.Module] = []
        self._witness: nn.Module | None = None  # One of those that has been seen training.
        self._is_training = self._is_moved = False  # In the present step.

    def begin(self, scene: Scene) -> None:
        super().begin(scene)
        self._is_training = self._is_moved = False

    def begin_backward(self) -> None:
        model = self.scene.model
        if model is not self._model:
            self._model, self._sensitive = model, [module for module in model.nodes if _is_sensitive(module)]
        training = next((module for module in self._sensitive if module.training), None)
        if training is not None:
            self._witness, self._is_training = training, True
        elif self._witness is not None and not self._is_training:
            self._is_training = any(module.training for module in model.nodes if not list(module.children()))

    def after_update_by_hand(self, holdings: Sequence[Holding]) -> None:
        self._is_moved = True

    def end(self) -> None:
        step, nodes = self.scene.step, self.scene.model.nodes
        if self._is_training or self._witness is None or self._witness not in nodes or not step.has_backward:
            return
        passes = [one for one in step.passes if one.is_training and one.entry is not None and not one.is_stray]
        if (step.updaters or self._is_moved) and all(one.is_in_eval_mode for one in passes):
            name = f"{ACTIVATIONS}/{nodes[self._witness].name}"
            self.report(step.number, name, _EVIDENCE.format(type(self._witness).__name__))
            self.is_done = True


def _is_sensitive(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return bool(module.p)
    if isinstance(module, nn.MultiheadAttention):
        return bool(module.dropout)
    if isinstance(module, nn.RNNBase):
        return bool(module.dropout) and module.num_layers > 1
    return bool(vars(module).get("track_running_stats"))
