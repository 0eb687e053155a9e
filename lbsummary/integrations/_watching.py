"""`watch` for a loop that is not ours, where one hook begins a `watcher.step()` block and another ends it."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._base.notices import warn_now
from .._summary import Summary
from ..torch import Watcher, watch

_STILL_SCALED = "gradients are left out: a fused optimizer unscales them itself, so they can only be seen scaled"


class Watching:
    """One model's watcher, for the length of a training run."""

    def __init__(self, options: dict[str, Any]) -> None:
        try:
            inspect.signature(watch).bind(None, None, **options)
        except TypeError as error:  # Now, and not when the model and the data have been loaded.
            raise TypeError(f"the options are those of lbsummary.torch.watch, which {error}") from None
        self._options = options
        self._watcher: Watcher | None = None
        self._block: contextlib.AbstractContextManager[None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Watching, (self._options,)

    def start(self, model: nn.Module, summary: Summary, scaler: Any, scaled: bool = False) -> None:
        """`scaled` says that the gradients are never unscaled in place."""
        self.stop()
        options: dict[str, Any] = self._options | {"scaler": self._options.get("scaler") or scaler}
        if scaled and options.get("gradients", True):
            options["gradients"] = False
            if summary.rank == 0:
                warn_now(_STILL_SCALED)
        self._watcher = watch(model, summary, **options)

    def take_gradients(self, are_ready: bool) -> None:
        """While they are partial or scaled, a block ends without them."""
        if self._watcher is not None:
            self._watcher._options.gradients_are_ready = are_ready

    def leave_out_scaled_gradients(self) -> None:
        """Of a block that is still open, for a trainer that shows only now that it does not unscale them."""
        if self._watcher is not None and self._block is not None:
            self.take_gradients(False)
            if self._watcher._summary.rank == 0:
                self._watcher._notices.warn_once("scaled", _STILL_SCALED)

    def begin(self, step: int) -> None:
        """Does nothing while a block is open."""
        if self._watcher is not None and self._block is None:
            block = self._watcher.step(step)
            block.__enter__()
            self._block = block

    def use_masks(self, masks: Sequence[Tensor]) -> None:
        """For the open block. An activation counts where the one mask that fits it is true."""
        if self._watcher is not None:
            self._watcher._use_mask(*masks)

    def loss(self, loss: Any) -> None:
        """Tell this rank's loss, if a block is open and it is one number. A trainer may take other forms too."""
        if self._watcher is not None and self._block is not None:
            with contextlib.suppress(TypeError, ValueError):
                self._watcher.loss(loss)

    def end(self) -> None:
        """Records the gradients as they are now."""
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    def stop(self, error: BaseException | None = None) -> None:
        """An open block is left as by an exception, since its gradients are not whole."""
        block, watcher, self._block, self._watcher = self._block, self._watcher, None, None
        if block is not None:
            block.__exit__(GeneratorExit, GeneratorExit(), None)
        if watcher is not None:
            watcher.__exit__(None, error, None)
