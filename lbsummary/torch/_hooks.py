"""Module hooks that torch.compile and copies of the model do not notice."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class _Hook:
    def __init__(self, call: Callable[[Any, Any], None]) -> None:
        self._call = call

    def __call__(self, _module: nn.Module, first: Any, second: Any) -> None:
        # Traced into a compiled graph, it does nothing: it must not break the graph and so change the results.
        if not torch.compiler.is_compiling():
            self._call(first, second)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or saved during a step gets a builtin that takes any arguments and does nothing."""
        return getattr, ((), "__init__")


class Hooks(contextlib.ExitStack):
    """Hooks come and go under one key. With torch's own, which is new each time, each step would be compiled anew."""

    def __init__(self) -> None:
        super().__init__()
        self._key = -id(self)  # Those of torch are never negative.

    def before(self, module: nn.Module, call: Callable[[Any, Any], None]) -> None:
        """`call` gets the arguments and the keyword arguments."""
        self._put(module._forward_pre_hooks, _Hook(call))
        self._put(module._forward_pre_hooks_with_kwargs, True)

    def after(self, module: nn.Module, call: Callable[[Any, Any], None]) -> None:
        """`call` gets the arguments and the output, which is None after an exception."""
        self._put(module._forward_hooks, _Hook(call))
        self._put(module._forward_hooks_always_called, True)

    def take_off(self, root: nn.Module) -> None:
        """For the rest of the step. From a hook before `root`, this takes effect for the call under way."""
        for module in root.modules():
            module._forward_pre_hooks.pop(self._key, None)
            module._forward_hooks.pop(self._key, None)

    def _put(self, table: dict[int, Any], value: Any) -> None:
        table[self._key] = value
        self.callback(table.pop, self._key, None)
