"""The options of `watch`, checked."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._session.arguments import globs_of, tag_of, whole_number
from .._stats import Selection, selection_of


@dataclass
class Options:
    """The arguments of `watch`, which describes them."""

    every: int | None
    weights: bool
    gradients: bool
    activations: bool
    include: Sequence[str] | None
    find_nan: bool
    replicated: bool | None
    prefix: str
    stats: Any
    histogram_every: int | None
    updates: bool
    optimizer_state: bool
    overview: bool
    stop_on_nan: bool
    scaler: Any
    compiled: str
    spikes: bool
    activation_gradients: bool
    attention: bool
    ignore: Any
    is_for_a_trainer: bool = False  # Then the blocks are a callback's, and say only which passes count.

    def __post_init__(self) -> None:
        if self.every is not None:
            self.every = whole_number(self.every, "every", 1)
        if self.histogram_every is not None:
            self.histogram_every = whole_number(self.histogram_every, "histogram_every", 1)
        if self.include is not None:
            self.include = globs_of(self.include, "include")
        self.ignore = globs_of(self.ignore, "ignore")
        self.find_nan = self.find_nan or self.stop_on_nan
        self.replicated = None if self.replicated is None else bool(self.replicated)
        self.prefix, self.stats = prefix_of(self.prefix), selection_of(self.stats)
        if self.scaler is not None and not callable(getattr(self.scaler, "is_enabled", None)):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(self.scaler).__name__}")
        if self.compiled not in ("skip", "eager", "graph"):
            raise ValueError(f'compiled must be "skip", "eager" or "graph", not {self.compiled!r}')
        if self.compiled == "eager" and not hasattr(torch.compiler, "set_stance"):
            raise ValueError(f'compiled="eager" needs torch 2.6 or later, and this is {torch.__version__}')
        if self.compiled == "graph" and not hasattr(torch.library, "EffectType"):
            raise ValueError(f'compiled="graph" needs torch.library.EffectType, which torch {torch.__version__} lacks')

    def includes(self, *names: str) -> bool:
        return self.include is None or any(fnmatch.fnmatchcase(n, glob) for glob in self.include for n in names)

    def stats_at(self, step: int) -> Selection:
        stats: Selection = self.stats
        return stats.without_histogram() if step % (self.histogram_every or 1) else stats


def prefix_of(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")
    return prefix and tag_of(prefix)
