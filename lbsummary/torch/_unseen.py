"""Seeing nothing is never silent. Rank 0 says what a block should have shown, and why it did not."""

import sys
from collections.abc import Collection

from torch import nn

from .._base.notices import Notices
from ._model import Layer, Model
from ._options import Options
from ._snapshot import Snapshot

_KINDS = ("weights", "gradients", "activations", "updates", "optimizer")


def warn_of_parameters(notices: Notices, model: Model, snapshot: Snapshot, options: Options) -> None:
    holdings = model.holdings()
    if options.include is not None and notices.is_new("include"):
        names = [
            name for layer in model.layers for name in dict.fromkeys((layer.output_name or layer.name, layer.name))
        ]
        names += [holding.name for holding in holdings]
        tags = [f"{kind}/{name}" for kind in _KINDS for name in names] + [f"updates/{name}/ratio" for name in names]
        if not options.includes(*names, *tags) and not any(glob.startswith("optimizer/") for glob in options.include):
            notices.warn(f"include={options.include} matches no name; the model has {names[:6]} ...")
    is_trained = any(holding.parameter.requires_grad for holding in holdings) and not snapshot.is_aside
    if options.takes_gradients and is_trained and not snapshot.parameters.has_gradients:
        step = snapshot.scribe.step
        notices.warn_once("gradients", f"watch saw no gradients at step {step}: call backward() inside watcher.step()")


def warn_of_layers(notices: Notices, model: Model, hooked: list[Layer], ran: Collection[str], step: int) -> None:
    idle = [layer for layer in hooked if layer.is_innermost and layer.name not in ran]
    silent = [layer.name for layer in idle if type(layer.module).forward is not nn.Module.forward]  # No container.
    if model.opaque or (silent and not model.runs_eagerly and _has_compiled()):
        doubt = "" if model.opaque else ". If those layers only did not run, nothing is missing"
        notices.warn_once(
            "compiled",
            "watch cannot see inside torch.compile, TorchScript or a fused TransformerEncoderLayer: weights and "
            "gradients are recorded, but there are no activations, and find_nan names no layer, within "
            f'{(model.opaque or silent)[:6]}. With compiled="eager", the recorded steps are not compiled{doubt}',
        )
    elif hooked and not ran:
        notices.warn_once("forward", f"watch saw no forward pass at step {step}: call the model inside watcher.step()")


def warn_of_optimizer(notices: Notices) -> None:
    notices.warn_once(
        "optimizer",
        "updates= and optimizer_state= have recorded nothing: no torch.optim.Optimizer was seen to step the model's "
        "parameters. Its step() may be compiled, or it may step copies of them, as DeepSpeed's do",
    )


def _has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process, perhaps of a function that calls the model."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0
