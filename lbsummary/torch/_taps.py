"""`tap`, by which a model hands a watcher a tensor that is no module's output."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from . import _compat
from ._hooks import Hook

_Tensor = TypeVar("_Tensor", bound=Tensor)

listeners: list[Callable[[nn.Module, str, Tensor], None]] = []  # Of the blocks under way that get a full record.


def tap(module: nn.Module, name: str, tensor: _Tensor) -> _Tensor:
    """Record a tensor as `activations/<module>.<name>`, if a watcher of the module records this step. Returns it.

    Call it in a `forward` or in a hook. The tensor may hold integers. In compiled code it needs `compiled="graph"`.
    """
    if not (isinstance(module, nn.Module) and isinstance(name, str) and name and isinstance(tensor, Tensor)):
        found = ", ".join(type(value).__name__ for value in (module, name, tensor))
        raise TypeError(f"tap() takes a module, a name that is not empty, and a tensor, not {found}")
    if torch.compiler.is_compiling():
        for hook in _compat.hook_tables(module)[1].values():
            if isinstance(hook, Hook):
                hook.trace_tap(f".{name}", tensor)
    elif not torch.jit.is_tracing():  # type: ignore[attr-defined]
        for listener in listeners[:]:
            listener(module, f".{name}", tensor)
    return tensor
