"""Blocks and probes, the two things that a watcher's parts share.

A *block* is one `with watcher.step(step):`, and a step may have several. A *probe* is one of the things that a watcher
does: the full record, the search for the first NaN, or the vital signs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ._hooks import Sight
from ._layer_calls import Calls
from ._model import Layer, Model, Output


@dataclass
class Block:
    """One `with watcher.step(step, prefix=prefix):`."""

    step: int
    prefix: str
    model: Model
    is_recorded: bool  # Whether the step gets a full record.
    scaler: Any  # The GradScaler that was named, or that has scaled a loss in one of the watcher's blocks.
    masks: list[torch.Tensor] = field(default_factory=list)  # Booleans. Each activation takes the one that fits it.
    mask_has_fitted: bool = False
    loss_scale: float | torch.Tensor = 1.0
    is_unscaled: bool = False  # Whether that scale has been taken out of the gradients.
    is_open: bool = True
    is_last: bool = False  # Whether the watcher or the log is being closed.

    def scaled(self, scaler: Any, scale: torch.Tensor | None) -> None:
        self.scaler = self.scaler or scaler
        if scale is not None:
            self.loss_scale = float(scale) if scale.is_cpu else scale

    def unscaled(self) -> None:
        self.is_unscaled = True

    @property
    def is_scaled(self) -> bool:
        """Whether the gradients overflow as a matter of course, in steps that are then skipped."""
        return self.scaler is not None and bool(self.scaler.is_enabled())


class Probe:
    """One of the things that a watcher does. Override what is needed. A failure in any method costs one warning."""

    subject: str  # What such a warning says is left out.
    needs_all_layers = False  # Whether to warn of layers that hooks do not see.

    def wants(self, is_recorded: bool) -> bool:
        """Whether it needs a block of this step."""
        return True

    def sight(self, model: Model) -> Callable[[Layer], Sight]:
        """What compiled code must send of each layer, for any step."""
        return lambda _: Sight.NOTHING

    def begin(self, block: Block) -> None:
        """Called only if it wants the block, as are the next four."""

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        return ()

    def on_tap(self, layer: Layer, output: Output) -> None:
        pass

    def finish(self, block: Block) -> None:
        """At the end of a block that did not raise."""

    def end(self, block: Block, failed: bool) -> None:
        """At the end of any block."""

    def before_closure(self, block: Block, optimizer: Optimizer) -> None:
        """`block` is the latest one, which may have ended."""

    def before_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        """Once the gradients are there, which with a closure is after each call of it."""

    def after_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        pass

    def before_flush(self, block: Block, closing: bool) -> None:
        pass

    def close_step(self, block: Block) -> None:
        """No further block of this step will come."""

    def remove(self) -> None:
        pass
