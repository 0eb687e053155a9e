"""`watch` for a loop that is not ours, where one hook begins a `watcher.step()` block and another ends it."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._summary import Summary
from ..torch import Watcher, watch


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

    def start(
        self, model: nn.Module, summary: Summary, only_surrounds: Callable[[nn.Module], bool] | None = None
    ) -> None:
        """`only_surrounds` tells a call of a module that only surrounds the passes."""
        self.stop()
        self._watcher = watcher = watch(model, summary, **self._options)
        watcher._options.is_for_a_trainer = True
        if watcher._runner is not None:
            watcher._runner.leave_to_blocks()
            watcher._runner.only_surrounds = only_surrounds or watcher._runner.only_surrounds

    def begin(self, step: int, masks: Sequence[Tensor] = ()) -> None:
        """An activation counts where the mask that fits it is true."""
        self.end()
        if self._watcher is not None:
            block = self._watcher.step(step, tuple(masks))
            block.__enter__()
            self._block = block

    def loss(self, loss: Any, weight: Any = 1.0) -> None:
        """Tell this rank's loss, if a block is open and it is one number. A trainer may take other forms too."""
        if self._watcher is not None and self._block is not None:
            with contextlib.suppress(TypeError, ValueError):
                self._watcher._weighted_loss(loss, weight)

    def end(self) -> None:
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
