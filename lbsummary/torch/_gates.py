"""Gates, by which a watcher sees the calls of a module.

A gate stands where `module.compile()` puts its code, so it runs around the module's hooks. Unlike a hook it is no part
of the model: a copy or a pickle leaves it out, TorchScript and torch.compile do not see it, and it turns off no fused
kernel.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from .._base import dynamo
from . import _compat

_USUAL_CALL = nn.Module.__call__


class Listener(Protocol):
    """Is told of the calls of the modules that it has gates on."""

    def enter(self, module: nn.Module, inputs: Any, is_compiled: bool) -> Any:
        """Whatever it returns other than None is given to `leave`.

        `inputs` are the arguments and the keyword arguments. With `is_compiled`, the call is one that torch.compile has
        left uncompiled, in code of which it compiles the rest.
        """

    def leave(self, entered: Any, output: Any, has_failed: bool) -> None: ...


class Gate:
    """The gate of one module, which all its listeners share."""

    __slots__ = ("compiled", "listeners", "module")

    def __init__(self, module: nn.Module, compiled: Any) -> None:
        self.module, self.compiled = module, compiled
        self.listeners: tuple[Listener, ...] = ()

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return (self.compiled or _compat.plain_call(self.module))(*arguments, **options)
        # Whoever copies a module's `__dict__`, as DataParallel does, gets its gate too, but must run its own code.
        caller = sys._getframe(1).f_locals.get("self", self.module)
        call = self.compiled or _compat.plain_call(caller)
        entered = _enter(self, caller, (arguments, options), _compat.is_in_compiled_region())
        if not entered:
            return call(*arguments, **options)
        try:
            output = call(*arguments, **options)
        except BaseException:
            _leave(entered, None, True)
            raise
        _leave(entered, output, False)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that copies its state in its own way, as a recurrent one does."""
        return type(None), ()


def _enter(gate: Gate, caller: nn.Module, inputs: Any, is_compiled: bool) -> list[tuple[Listener, Any]]:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    is_symbolic = nn.Module.__call__ is not _USUAL_CALL and _compat.is_fx_tracing()
    if is_traced or is_symbolic or (caller is not gate.module and not _compat.is_replica(caller)):
        return []
    entered = []
    try:
        for listener in gate.listeners:
            if (token := listener.enter(gate.module, inputs, is_compiled)) is not None:
                entered.append((listener, token))
    except BaseException:
        _leave(entered, None, True)
        raise
    return entered


def _leave(entered: list[tuple[Listener, Any]], output: Any, has_failed: bool) -> None:
    for listener, token in reversed(entered):
        listener.leave(token, output, has_failed)


def compiled_call(module: nn.Module) -> Any:
    """What `module.compile()` has made, or None."""
    call = _compat.outer_call(module)
    return call.compiled if type(call) is Gate else call


def compiled_calls_in(attributes: Iterable[dict[str, Any]]) -> list[Any]:
    """Those that some modules have, given the `vars` of each."""
    calls = [call.compiled if type(call) is Gate else call for call in _compat.outer_calls_in(attributes)]
    return [call for call in calls if call is not None]


class Gates:
    """The gates of one listener."""

    def __init__(self, listener: Listener) -> None:
        _compat.hide_outer_calls_from_torchscript()
        self._listener = listener
        self._covered: Collection[nn.Module] = ()

    def cover(self, modules: Collection[nn.Module]) -> None:
        """Have gates on just these. It costs nothing if it is given the same collection again."""
        if modules is self._covered:
            return
        before, self._covered = self._covered, modules
        for module in before:
            if module not in modules:
                self._take_off(module)
        for module in modules:
            self._put_on(module)

    def _put_on(self, module: nn.Module) -> None:
        gate = _compat.outer_call(module)
        if type(gate) is not Gate or gate.module is not module:
            gate = Gate(module, compiled_call(module))
            _compat.set_outer_call(module, gate)
        if self._listener not in gate.listeners:
            gate.listeners += (self._listener,)

    def _take_off(self, module: nn.Module) -> None:
        gate = _compat.outer_call(module)
        if type(gate) is Gate:
            gate.listeners = tuple(other for other in gate.listeners if other is not self._listener)
            if not gate.listeners:
                _compat.set_outer_call(module, gate.compiled)


dynamo.never_compile(_enter, _leave)
dynamo.pass_through(Gate.__call__, _compat.plain_call, _compat.is_in_compiled_region)
