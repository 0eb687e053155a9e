"""`tap`, by which a model hands a watcher a tensor that is no module's output."""

import weakref
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from . import _compat

_Tensor = TypeVar("_Tensor", bound=Tensor)


class Listener(Protocol):
    """Gets the taps outside compiled code, of any model."""

    def tap(self, module: nn.Module, suffix: str, tensor: Tensor) -> None: ...


class TracedHook:
    """A module's hook that gets its taps while torch.compile traces them."""

    def trace_tap(self, suffix: str, tensor: Tensor) -> None:
        pass


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def tap(module: nn.Module, name: str, tensor: _Tensor) -> _Tensor:
    """Record a tensor as `activations/<module>.<name>`, if a watcher of the module records this step. Returns it.

    Call it in a `forward` or in a hook. The tensor may hold integers. In compiled code it needs `compiled="graph"`.
    """
    if not (isinstance(module, nn.Module) and isinstance(name, str) and name and isinstance(tensor, Tensor)):
        found = ", ".join(type(value).__name__ for value in (module, name, tensor))
        raise TypeError(f"tap() takes a module, a name that is not empty, and a tensor, not {found}")
    if torch.compiler.is_compiling():
        _, after_forward, *_ = _compat.hook_tables(module)
        for hook in after_forward.values():
            if isinstance(hook, TracedHook):
                hook.trace_tap(f".{name}", tensor)
    elif not torch.jit.is_tracing():  # type: ignore[attr-defined]
        for listener in list(listeners):
            listener.tap(module, f".{name}", tensor)
    return tensor
