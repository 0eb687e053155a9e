"""What optimizers, gradient scalers, clipping and DeepSpeed's engines do, told to all watchers of the process.

Only optimizers have hooks. The others leave no trace in the model or its graph, so their functions are wrapped for as
long as anybody listens.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._base import dynamo
from . import _compat
from ._model import Engine, Scale, subclasses_of, zero

_Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Listener(Protocol):
    """Is told of all that happens in the process, and picks out what concerns its own model."""

    def before_closure(self, optimizer: Optimizer, is_call: bool) -> None:
        """An optimizer is given a closure, and later calls it."""

    def after_closure(self, optimizer: Optimizer, has_failed: bool) -> None: ...

    def before_update(self, optimizer: Optimizer | Engine) -> None: ...

    def after_update(self, optimizer: Optimizer | Engine) -> None: ...

    def after_scaler(self, scaler: Any, optimizer: Optimizer, is_skipped: bool) -> None:
        """The scaler has unscaled the optimizer's gradients, or has skipped its step."""

    def before_clipping(self, gradients: Sequence[Tensor] | nn.Module) -> None: ...

    def before_shadowing(self, ddp: nn.Module) -> None:
        """The other ranks take a step for which this one has no input."""

    def before_engine(self, engine: Any) -> None:
        """One of DeepSpeed's engines is about to run a pass."""


class Scaling(NamedTuple):
    """The loss scale of a backward pass."""

    scaler: Any
    scale: Scale
    backward_pass: int


class _Process:
    """What has been seen. Compiled code cannot tell the listeners, but it can set an attribute here."""

    clips_in_compiled_code = False
    updates_in_compiled_code = False
    scaling: Scaling | None = None
    updates = 0


process = _Process()
_listeners: list[weakref.ref[Listener]] = []  # A WeakSet takes longer to walk than most events take.
_originals: dict[tuple[Any, str], Any] = {}
_handles: list[RemovableHandle] = []
_lock = threading.RLock()


def listen(listener: Listener) -> None:
    """Call it again whenever a library may have been imported since."""
    with _lock:
        if weakref.ref(listener) not in _listeners:
            _listeners.append(weakref.ref(listener))
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before_optimizer))
            _handles.append(register_optimizer_step_post_hook(_after_optimizer))
        for owner, name, wrapper in _wrappers():
            if (owner, name) not in _originals:
                _originals[owner, name] = original = getattr(owner, name)
                setattr(owner, name, _wrapped(wrapper, original))


def stop_listening(listener: Listener) -> None:
    with _lock:
        _listeners[:] = [reference for reference in _listeners if reference() not in (None, listener)]
        if _listeners:
            return
        while _handles:
            _handles.pop().remove()
        for (owner, name), original in list(_originals.items()):
            if getattr(getattr(owner, name), "__wrapped__", None) is original:  # Else another has wrapped ours.
                setattr(owner, name, _originals.pop((owner, name)))
        vars(process).clear()


def present_scaling() -> Scaling | None:
    """That of the backward pass under way. A checkpoint's nested pass has a later number."""
    scaling = process.scaling
    return scaling if scaling is not None and _compat.backward_pass() >= scaling.backward_pass else None


def _wrappers() -> Iterator[tuple[Any, str, _Wrapper]]:
    for scaler in subclasses_of(torch.amp.GradScaler):
        for name, wrapper in (("scale", _scaling), ("unscale_", _unscaling), ("step", _scaled_stepping)):
            if name in vars(scaler):
                yield scaler, name, wrapper
    for owner, name in _compat.clipping_places():
        yield owner, name, _clipping
    if (fsdp := getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)) is not None:
        yield fsdp, "clip_grad_norm_", _clipping
    for owner, name in _compat.shadowing_places():
        yield owner, name, _shadowing
    for owner, name, event in zero.engine_methods():
        yield owner, name, _ENGINE_WRAPPERS[event]


@functools.cache  # torch.compile knows a function by its identity.
def _wrapped(wrapper: _Wrapper, original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(wrapper(original))


def _tell(event: Callable[..., None], *arguments: Any) -> None:
    """`event` is a method of `Listener`."""
    for reference in _listeners.copy():
        if (listener := reference()) is not None:
            getattr(listener, event.__name__)(*arguments)


def _before_optimizer(optimizer: Optimizer, arguments: Any, options: Any) -> Any:
    """The first of the `arguments` is the optimizer."""
    if torch.compiler.is_compiling():
        process.updates_in_compiled_code = True
        return None
    process.updates += 1
    closure = options.get("closure", next(iter(arguments[1:]), None))
    if not callable(closure) or isinstance(closure, nn.Module):
        _tell(Listener.before_update, optimizer)
        return None
    _tell(Listener.before_closure, optimizer, False)
    if "closure" in options:
        return arguments, options | {"closure": _Closure(closure, optimizer)}
    return (arguments[0], _Closure(closure, optimizer), *arguments[2:]), options


def _after_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _tell(Listener.after_update, optimizer)


class _Closure:
    """An optimizer's closure, which tells of its calls. Some optimizers give it arguments, or read its attributes."""

    def __init__(self, closure: Callable[..., Any], optimizer: Optimizer) -> None:
        self.__wrapped__, self._optimizer = closure, optimizer

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        _tell(Listener.before_closure, self._optimizer, True)
        try:
            loss = self.__wrapped__(*arguments, **options)
        except BaseException:
            _tell(Listener.after_closure, self._optimizer, True)
            raise
        _tell(Listener.after_closure, self._optimizer, False)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _scaling(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(scaler: Any, *arguments: Any, **options: Any) -> Any:
        scaled = original(scaler, *arguments, **options)
        if scaler.is_enabled():
            dynamo.call_uncompiled(_follow_scaled, original, scaler, scaled)
        return scaled

    return scale


def _follow_scaled(scale: Callable[..., Any], scaler: Any, scaled: Any) -> None:
    """The factor counts for the backward pass that starts from this loss, and for no other model's."""
    for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if isinstance(loss, Tensor) and loss.grad_fn is not None:
            with _compat.unobserved():  # get_scale() would wait for the device.
                factor = scale(scaler, torch.ones((), dtype=torch.float32, device=loss.device))
            loss.grad_fn.register_prehook(functools.partial(_begin_scaled, scaler, Scale.of(factor)))


def _begin_scaled(scaler: Any, scale: Scale, _gradients: Any) -> None:
    process.scaling = Scaling(scaler, scale, _compat.backward_pass())
    _compat.after_backward(functools.partial(setattr, process, "scaling", None))


def _unscaling(original: Callable[..., Any]) -> Callable[..., Any]:
    def unscale_(scaler: Any, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        result = original(scaler, optimizer, *arguments, **options)
        if scaler.is_enabled():
            dynamo.call_uncompiled(_tell, Listener.after_scaler, scaler, optimizer, False)
        return result

    return unscale_


def _scaled_stepping(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(scaler: Any, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(scaler, optimizer, *arguments, **options)
        updates = process.updates
        result = original(scaler, optimizer, *arguments, **options)
        if process.updates == updates and scaler.is_enabled():
            process.updates += 1  # A subclass's step may have called this one.
            _tell(Listener.after_scaler, scaler, optimizer, True)
        return result

    return step


def _clipping(original: Callable[..., Any]) -> Callable[..., Any]:
    def before_clipping(subject: Any, *arguments: Any, **options: Any) -> Any:
        """`subject` is FSDP's wrapper, or a list whose first item is the list of gradients."""
        if torch.compiler.is_compiling():
            process.clips_in_compiled_code = True
        else:
            _tell(Listener.before_clipping, subject if isinstance(subject, nn.Module) else subject[0])
        return original(subject, *arguments, **options)

    return before_clipping


def _shadowing(original: Callable[..., Any]) -> Callable[..., Any]:
    def take_part(ddp: nn.Module) -> Any:
        _tell(Listener.before_shadowing, ddp)
        return original(ddp)

    return take_part


def _engine_running(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(engine: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            _tell(Listener.before_engine, engine)
        return original(engine, *arguments, **options)

    return run


def _engine_reducing(original: Callable[..., Any]) -> Callable[..., Any]:
    def end_backward(engine: Any, *arguments: Any, **options: Any) -> Any:
        result = original(engine, *arguments, **options)
        zero.look_at(engine, is_stepping=False)
        return result

    return end_backward


def _engine_stepping(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(engine: Any, *arguments: Any, **options: Any) -> Any:
        if (known := zero.look_at(engine, is_stepping=True)) is None:
            return original(engine, *arguments, **options)
        _tell(Listener.before_update, known)
        result = original(engine, *arguments, **options)
        _tell(Listener.after_update, known)
        return result

    return step


_ENGINE_WRAPPERS = {zero.RUNS: _engine_running, zero.REDUCES: _engine_reducing, zero.STEPS: _engine_stepping}
dynamo.never_compile(_tell, _follow_scaled, _begin_scaled)
