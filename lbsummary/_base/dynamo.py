"""Keeps torch.compile out of our code, which it would cut into many graphs. Nothing here imports torch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .internals import warn_of_loss

_Function = TypeVar("_Function", bound=Callable[..., Any])
_unannounced: list[Callable[..., Any]] = []
_unannounced_frames: list[Callable[..., Any]] = []


def untraced(function: _Function) -> _Function:
    """A call from compiled code breaks the graph once, and then runs as plain Python."""
    vars(function)["_torchdynamo_disable"] = True
    never_compile(function)
    return function


def never_compile(*functions: Callable[..., Any]) -> None:
    """Neither these functions nor what they call become graphs of their own, from the next `announce()` on."""
    _unannounced.extend(functions)


def pass_through(*functions: Callable[..., Any]) -> None:
    """These functions become no graphs of their own, but what they call may."""
    _unannounced_frames.extend(functions)


def call_uncompiled(function: Callable[..., None], *arguments: Any) -> None:
    """In compiled code, the call breaks the graph."""
    compiler = sys.modules["torch"].compiler
    if compiler.is_compiling():
        function = compiler.disable(function)
    function(*arguments)


def announce() -> None:
    """Tell torch, if it is loaded. Unlike a wrapper from torch.compiler.disable, that costs a call nothing."""
    frames: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is None or not (_unannounced or _unannounced_frames):
        return
    try:
        if not hasattr(frames, "set_code_exec_strategy"):  # Torch has it from 2.7 on.
            while _unannounced_frames:
                frames.skip_code(_unannounced_frames.pop().__code__)
            return
        skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        for functions, inside in ((_unannounced, skip), (_unannounced_frames, usual)):
            while functions:
                frames.set_code_exec_strategy(functions.pop().__code__, frames._FrameExecStrategy(skip, inside))
    except (AttributeError, TypeError) as error:  # All of this is private.
        _unannounced.clear()
        _unannounced_frames.clear()
        warn_of_loss(f"torch lacks what lbsummary uses ({error}), so a call in compiled code may cost more graphs")
