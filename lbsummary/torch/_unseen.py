"""The warnings of layers whose calls a watcher could not see."""

from collections.abc import Collection, Sequence

from torch import nn

from .._base.notices import Notices
from . import _compat
from ._model import Layer, is_container
from ._probes import Scene


def warn_of_unseen_layers(
    scene: Scene, wanted: Sequence[Layer], ran: Collection[str], compiled: str, saw_a_graph: bool, notices: Notices
) -> None:
    """`wanted` are the layers that a probe has waited for in the step, and `ran` the names of those that came."""
    model = scene.model
    idle = [layer for layer in wanted if layer.is_innermost and layer.name not in ran]
    silent = [layer.name for layer in idle if not is_container(layer.module)]
    opaque = model.opaque + [layer.name for layer in model.layers if _has_run_fused(scene, layer, ran)]
    if compiled == "graph" and silent and not saw_a_graph and _compat.has_compiled():
        notices.warn_once(
            "graph",
            f'compiled="graph" has seen no compiled code run, and there are no activations within {silent[:6]}. '
            "A CUDA graph that you replay yourself calls no hooks, nor does code that was exported. If those "
            "layers only did not run, nothing is missing",
        )
    elif opaque or (silent and not model.sees_all and _compat.has_compiled()):
        doubt = "" if opaque else ". If those layers only did not run, nothing is missing"
        notices.warn_once(
            "compiled",
            "watch cannot see inside torch.compile, TorchScript or a fused TransformerEncoderLayer: weights and "
            "gradients are recorded, but there are no activations, and find_nan names no layer, within "
            f'{(opaque or silent)[:6]}. Pass compiled="graph" to see inside torch.compile, or '
            f'compiled="eager" to run the recorded steps without it{doubt}',
        )
    elif wanted and not ran:
        notices.warn_once("forward", f"watch saw no forward pass at step {scene.step.number}, so it has no activations")


def _has_run_fused(scene: Scene, layer: Layer, ran: Collection[str]) -> bool:
    """In an evaluation, torch's encoder layer may run as one kernel, which calls none of its children."""
    if not isinstance(layer.module, nn.TransformerEncoderLayer) or layer.name not in ran:
        return False
    child = scene.model.layer_at.get(layer.module.linear1)
    return child is not None and child.name not in ran
