"""Tells whether a gradient scaler is in use, whose gradients overflow as a matter of course."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch


def scaler_test(scaler: Any) -> Callable[[], bool]:
    """To be called at the first bad gradient. Unless the scaler is given, that searches for one, once."""
    return functools.cache(_any_scaler) if scaler is None else scaler.is_enabled


def _any_scaler() -> bool:
    """A scaler leaves no trace in the model or the graph."""
    return any(_is_scaling(found) for found in gc.get_objects())


def _is_scaling(found: Any) -> bool:
    if issubclass(type(found), torch.amp.GradScaler):
        return getattr(found, "_scale", None) is not None
    return type(found).__name__ == "DeepSpeedEngine" and bool(found.fp16_enabled())
