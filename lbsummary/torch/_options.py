"""The options of `watch`, checked."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._session.arguments import tag_of
from .._stats import Selection


@dataclass
class Options:
    every: int
    weights: bool
    gradients: bool
    activations: bool
    include: Sequence[str] | None
    find_nan: bool
    replicated: bool | None
    prefix: str
    stats: Selection
    histogram_every: int | None
    updates: bool
    optimizer_state: bool
    overview: bool
    stop_on_nan: bool
    scaler: Any
    eager: bool
    gradients_are_ready: bool = True  # A trainer's callback clears this while they are partial or scaled.

    @property
    def takes_gradients(self) -> bool:
        return self.gradients and self.gradients_are_ready

    def includes(self, *names: str) -> bool:
        return self.include is None or any(fnmatch.fnmatchcase(n, glob) for glob in self.include for n in names)

    def stats_at(self, step: int) -> Selection:
        return self.stats.without_histogram() if step % (self.histogram_every or 1) else self.stats


def globs_of(include: Any) -> list[str] | None:
    globs = [include] if isinstance(include, str) else None if include is None else list(include)
    if not all(isinstance(glob, str) for glob in globs or ()):
        raise TypeError(f"include must be a list of globs, not {include!r}")
    return globs


def prefix_of(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    return prefix and tag_of(prefix)


def scaler_of(scaler: Any) -> Any:
    if scaler is not None and not callable(getattr(scaler, "is_enabled", None)):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    return scaler


def is_eager(compiled: object) -> bool:
    if compiled not in ("skip", "eager"):
        raise ValueError(f'compiled must be "skip" or "eager", not {compiled!r}')
    if compiled == "eager" and not hasattr(torch.compiler, "set_stance"):
        raise ValueError(f'compiled="eager" needs torch 2.6 or later, and this is {torch.__version__}')
    return compiled == "eager"
