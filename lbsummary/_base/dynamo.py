"""Keeps torch.compile out of our code, which it would cut into many graphs. Nothing here imports torch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .internals import warn_of_loss

_Function = TypeVar("_Function", bound=Callable[..., Any])
_unannounced: list[Callable[..., Any]] = []


def untraced(function: _Function) -> _Function:
    """A call from compiled code breaks the graph once, and then runs as plain Python."""
    vars(function)["_torchdynamo_disable"] = True
    never_compile(function)
    return function


def never_compile(*functions: Callable[..., Any]) -> None:
    """Neither these functions nor what they call become graphs of their own, from the next `announce()` on."""
    _unannounced.extend(functions)


def announce() -> None:
    """Tell torch, if it is loaded. Unlike a wrapper from torch.compiler.disable, that costs a call nothing."""
    frames: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if not (_unannounced and hasattr(frames, "set_code_exec_strategy")):  # Torch has it from 2.7 on.
        return
    try:
        skip = frames._FrameAction.SKIP
        while _unannounced:
            frames.set_code_exec_strategy(_unannounced.pop().__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError) as error:  # All of this is private.
        _unannounced.clear()
        warn_of_loss(f"torch lacks what lbsummary uses ({error}), so a call in compiled code may cost more graphs")
