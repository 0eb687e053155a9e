"""Hooks on modules, optimizers and gradient scalers, which torch.compile and copies of the model do not notice."""

import contextlib
import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _compat
from ._model import Layer, subclasses_of

Call = Callable[..., None]
_OptimizerHook = Callable[[torch.optim.Optimizer, Any, Any], Any]
_RELAYS = ("accelerate.", "lightning", "pytorch_lightning.")  # Their optimizers only hand the call on.
_REPORTS = ("scale", "unscale_")


class Sight(enum.Flag):
    """What compiled code must send of a layer."""

    NOTHING = 0
    OUTPUTS = enum.auto()
    GRADIENTS = enum.auto()  # Of the outputs and taps that it sends.
    CROSSINGS = enum.auto()  # All that goes in and out, forwards and backwards.

    @classmethod
    def union(cls, sights: Iterable["Sight"]) -> "Sight":
        return functools.reduce(cls.__or__, sights, cls.NOTHING)


class Event:
    """What compiled code says of the tensors that it sends. A graph can hold a string, but no member of an Enum."""

    OUTPUT, TAP, GRADIENT = "output", "tap", "gradient"
    # The crossings. The last three are gradients: at the outputs, from the layer's own code, and from its caller's.
    ENTER, LEAVE, ARRIVING, LEAVING, LEAVING_CALLER = "enter", "leave", "arriving", "leaving", "leaving caller"


class Hook:
    """A module's hook, which can be given another call. Between blocks it holds nothing of the model."""

    def __init__(self) -> None:
        self.aim()

    def aim(self, call: Call = lambda *_: None, on_copy: Callable[[dict[int, Any]], None] = lambda _: None) -> None:
        self.call, self._on_copy = call, on_copy

    def __call__(self, _module: nn.Module, *values: Any) -> None:
        # Traced into a compiled graph, it does nothing: it must not break the graph and so change the results.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined]
            self.call(*values)

    def trace_tap(self, suffix: str, tensor: Tensor) -> None:
        """Called while torch.compile traces a `tap` on the module."""

    def __deepcopy__(self, copies: dict[int, Any]) -> Any:
        self._on_copy(copies)
        return ().__init__  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or saved during a step gets a builtin that takes any arguments and does nothing."""
        return getattr, ((), "__init__")


class ModuleHooks(contextlib.ExitStack):
    """The hooks of one block. They come and go under one key, or else each step would be compiled anew."""

    def __init__(self) -> None:
        super().__init__()
        self._key = -id(self)  # Those of torch are never negative.
        # For the same reason each module keeps its two hooks: an older torch.compile knows them by identity.
        self._kept: weakref.WeakKeyDictionary[nn.Module, tuple[Hook, Hook]] = weakref.WeakKeyDictionary()

    def attach(self, layer: Layer, before: Call | None, after: Call | None, inside: Call) -> None:
        """The first two get the arguments and the keyword arguments.

        `after` also gets the output, which is None after an exception. `inside` is for hooks in compiled code.
        """
        module = layer.module
        if layer.is_compiled and _compat.compiled_call(module) is not None:
            self._surround(module, before, after)
            return
        hooks = self._kept.get(module) or self._kept.setdefault(module, (Hook(), Hook()))
        tables = hooks_before, hooks_after, keywords_before, keywords_after, always_called = _compat.hook_tables(module)
        self.callback(self._detach, tables, hooks)
        if before is not None:
            hooks[0].aim(before, functools.partial(self._clear_copy, hooks_before))
            hooks_before[self._key], keywords_before[self._key] = hooks[0], True
        if after is not None:
            hooks[1].aim(after, functools.partial(self._clear_copy, hooks_after))
            hooks_after[self._key], keywords_after[self._key], always_called[self._key] = hooks[1], True, True

    def take_off(self, root: nn.Module) -> bool:
        """For the rest of the step, if it can. From a hook before `root`, this takes effect for the call under way."""
        for module in root.modules():
            for table in _compat.hook_tables(module)[:2]:
                table.pop(self._key, None)
        return True

    def install(self, layers: Sequence[Layer], sight_of: Callable[[Layer], Sight]) -> None:
        """Prepare the layers that are new, for hooks that last."""

    def remove(self) -> None:
        """Take those off."""

    def _surround(self, module: Any, before: Call | None, after: Call | None) -> None:
        """After `module.compile()`, the module's own hooks run inside the compiled code."""
        compiled = _compat.compiled_call(module)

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
                    after(arguments, options, output)

        def restore() -> None:
            if _compat.compiled_call(module) is call:
                _compat.set_compiled_call(module, compiled)

        _compat.set_compiled_call(module, call)
        self.callback(restore)

    def _detach(self, tables: Sequence[dict[int, Any]], hooks: Sequence[Hook]) -> None:
        for table in tables:
            table.pop(self._key, None)
        for hook in hooks:
            hook.aim()

    def _clear_copy(self, table: dict[int, Any], copies: dict[int, Any]) -> None:
        """Even an idle hook would keep a copy of the module from being scripted, and from its fused kernels."""
        self.callback(copies.get(id(table), {}).pop, self._key, None)


class OptimizerHooks:
    """Hooks on the steps of all optimizers.

    They stay on: an optimizer may step outside the block, and a compiled one must not see them come and go. Torch holds
    the methods weakly, so that a watcher that is dropped without `remove()` does not keep its model alive.
    """

    _registered: ClassVar[list["OptimizerHooks"]] = []

    def __init__(self, before: _OptimizerHook, after: _OptimizerHook) -> None:
        self._method = weakref.WeakMethod(before)
        self._handles = [
            register_optimizer_step_pre_hook(_weakly(before)),
            register_optimizer_step_post_hook(_weakly(after)),
        ]
        for hooks in [hooks for hooks in self._registered if hooks._method() is None]:
            hooks.remove()  # Not in a finaliser, which could run while torch goes through its hooks.
        self._registered.append(self)

    def remove(self) -> None:
        self._registered.remove(self)
        for handle in self._handles:
            handle.remove()


def _weakly(method: _OptimizerHook) -> _OptimizerHook:
    reference = weakref.WeakMethod(method)

    def hook(optimizer: torch.optim.Optimizer, arguments: Any, options: Any) -> Any:
        if torch.compiler.is_compiling() or (alive := reference()) is None:
            return None
        return alive(optimizer, arguments, options)

    return hook


def is_inside_another_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step was called by that of a wrapper such as Lookahead, which may have no hooks of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        outer = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if outer is not optimizer and hasattr(outer, "param_groups") and not type(outer).__module__.startswith(_RELAYS):
            return True
        frame = frame.f_back
    return False


class _Followed:
    """An optimizer's closure, with a call after it. Some optimizers give it arguments, or read its attributes."""

    def __init__(self, closure: Callable[..., Any], follow: Callable[[], None]) -> None:
        self.__wrapped__, self._follow = closure, follow

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        loss = self.__wrapped__(*arguments, **options)
        self._follow()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def with_closure_followed(arguments: Any, options: Any, follow: Callable[[], None]) -> tuple[Any, Any] | None:
    """The arguments of an optimizer's step(), of which the first is the optimizer; None if they hold no closure."""
    closure = options.get("closure", next(iter(arguments[1:]), None))
    if not callable(closure) or isinstance(closure, nn.Module):
        return None
    if "closure" in options:
        return arguments, options | {"closure": _Followed(closure, follow)}
    return (arguments[0], _Followed(closure, follow), *arguments[2:]), options


class ScalerListener(Protocol):
    """Is told what gradient scalers do."""

    def scaled(self, scaler: Any, scale: Tensor | None) -> None: ...

    def unscaled(self) -> None: ...


_scaler_listeners: list[ScalerListener] = []
_scaler_lock = threading.Lock()


@contextlib.contextmanager
def scalers_reported(listener: ScalerListener) -> Iterator[None]:
    """In this block, `listener` is told of each GradScaler that scales a loss or unscales gradients.

    A scaler has no hooks, and leaves no trace in the model or the graph. So its public methods are wrapped meanwhile.
    """
    methods = [(cls, name) for cls in subclasses_of(torch.amp.GradScaler) for name in _REPORTS if name in vars(cls)]
    with _scaler_lock:
        for cls, name in () if _scaler_listeners else methods:
            setattr(cls, name, _reporting(vars(cls)[name], name))
        _scaler_listeners.append(listener)
    try:
        yield
    finally:
        with _scaler_lock:
            _scaler_listeners.remove(listener)
            for cls, name in () if _scaler_listeners else methods:
                setattr(cls, name, getattr(vars(cls)[name], "unreported", vars(cls)[name]))


@functools.cache  # torch.compile knows a function by its identity.
def _reporting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def reporting(scaler: Any, *arguments: Any, **options: Any) -> Any:
        result = method(scaler, *arguments, **options)
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            for listener in _scaler_listeners[:]:
                if name == "unscale_":
                    listener.unscaled()
                else:  # get_scale() would wait for the device.
                    one = torch.ones((), dtype=torch.float32, device=result.device) if type(result) is Tensor else None
                    listener.scaled(scaler, None if one is None else method(scaler, one))
        return result

    reporting.unreported = method  # type: ignore[attr-defined]
    return reporting
