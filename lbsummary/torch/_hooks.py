"""Module hooks that torch.compile and copies of the model do not notice."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._model import Layer

Call = Callable[[Any, Any], None]


class _Hook:
    """Between blocks it holds nothing of the model."""

    def __init__(self) -> None:
        self.aim()

    def aim(self, call: Call = lambda *_: None, on_copy: Callable[[dict[int, Any]], None] = lambda _: None) -> None:
        self._call, self._on_copy = call, on_copy

    def __call__(self, _module: nn.Module, first: Any, second: Any) -> None:
        # Traced into a compiled graph, it does nothing: it must not break the graph and so change the results.
        if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
            self._call(first, second)

    def __deepcopy__(self, copies: dict[int, Any]) -> Any:
        self._on_copy(copies)
        return ().__init__  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or saved during a step gets a builtin that takes any arguments and does nothing."""
        return getattr, ((), "__init__")


class Hooks(contextlib.ExitStack):
    """Hooks come and go under one key. With torch's own, which is new each time, each step would be compiled anew."""

    def __init__(self) -> None:
        super().__init__()
        self._key = -id(self)  # Those of torch are never negative.
        # For the same reason each module keeps its two hooks: an older torch.compile knows them by identity.
        self._kept: weakref.WeakKeyDictionary[nn.Module, tuple[_Hook, _Hook]] = weakref.WeakKeyDictionary()

    def attach(self, layer: Layer, before: Call | None, after: Call | None) -> None:
        """`before` gets the arguments and the keyword arguments.

        `after` gets the arguments and the output, which is None after an exception.
        """
        module = layer.module
        if layer.is_compiled and vars(module).get("_compiled_call_impl") is not None:
            self._surround(module, before, after)
            return
        first, last = self._kept.get(module) or self._kept.setdefault(module, (_Hook(), _Hook()))
        if before is not None:
            self._put_hook(module._forward_pre_hooks, first, before)
            self._put(module._forward_pre_hooks_with_kwargs, True)
        if after is not None:
            self._put_hook(module._forward_hooks, last, after)
            self._put(module._forward_hooks_always_called, True)

    def take_off(self, root: nn.Module) -> None:
        """For the rest of the step. From a hook before `root`, this takes effect for the call under way."""
        for module in root.modules():
            module._forward_pre_hooks.pop(self._key, None)
            module._forward_hooks.pop(self._key, None)

    def _surround(self, module: Any, before: Call | None, after: Call | None) -> None:
        """After `module.compile()`, the module's own hooks run inside the compiled code."""
        compiled = module._compiled_call_impl

        def call(*arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*arguments, **options)
            output = None
            if before is not None:
                before(arguments, options)
            try:
                return (output := compiled(*arguments, **options))
            finally:
                if after is not None:
                    after(arguments, output)

        def restore() -> None:
            if module._compiled_call_impl is call:
                module._compiled_call_impl = compiled

        module._compiled_call_impl = call
        self.callback(restore)

    def _put_hook(self, table: dict[int, Any], hook: _Hook, call: Call) -> None:
        def on_copy(copies: dict[int, Any]) -> None:
            """Even an idle hook would keep the copy from being scripted, and from its fused kernels."""
            self.callback(copies.get(id(table), {}).pop, self._key, None)

        hook.aim(call, on_copy)
        self.callback(hook.aim)
        self._put(table, hook)

    def _put(self, table: dict[int, Any], value: Any) -> None:
        table[self._key] = value
        self.callback(table.pop, self._key, None)
