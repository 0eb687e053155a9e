"""Hooks on the steps of all optimizers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_Hook = Callable[[torch.optim.Optimizer, Any, Any], Any]
_registered: list["OptimizerHooks"] = []


class OptimizerHooks:
    """They stay on: an optimizer may step outside the block, and a compiled one must not see them come and go.

    Torch holds the methods weakly, so that a watcher that is dropped without `remove()` does not keep its model alive.
    """

    def __init__(self, before: _Hook, after: _Hook) -> None:
        self._method = weakref.WeakMethod(before)
        self._handles = [
            register_optimizer_step_pre_hook(_weakly(before)),
            register_optimizer_step_post_hook(_weakly(after)),
        ]
        for hooks in [hooks for hooks in _registered if hooks._method() is None]:
            hooks.remove()  # Not in a finaliser, which could run while torch goes through its hooks.
        _registered.append(self)

    def remove(self) -> None:
        _registered.remove(self)
        for handle in self._handles:
            handle.remove()


def _weakly(method: _Hook) -> _Hook:
    reference = weakref.WeakMethod(method)

    def hook(optimizer: torch.optim.Optimizer, arguments: Any, options: Any) -> Any:
        if torch.compiler.is_compiling() or (alive := reference()) is None:
            return None
        return alive(optimizer, arguments, options)

    return hook
