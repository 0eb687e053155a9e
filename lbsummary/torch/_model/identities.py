"""Tells copies from shards where no wrapper does: parameters whose weights are equal on several ranks are copies."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._backends.torch import measure_each
from ..._kernels import Later, Soon, then, together
from ..._stats import Measurement, Need
from .._omissions import LeftOutError
from .parameters import Holding, Sharing


class Identity(NamedTuple):
    """A checksum of a weight's statistics, which all its copies share."""

    mark: int
    is_telling: bool  # Shards may begin as one constant, so that says nothing of later steps.


class Identities:
    """Those of one model's parameters. Each is fixed when training begins, so copies that drift apart stay copies."""

    def __init__(self) -> None:
        self._fixed: dict[str, Soon[Identity]] = {}
        self._present: dict[str, Soon[Identity]] = {}

    def of(self, name: str) -> Soon[Identity]:
        return self._present[name]

    def take(self, holdings: Sequence[Holding], sharing: Sharing, is_training: bool, looks_again: bool) -> None:
        """Before an update. With `looks_again`, also of the weights that were constant so far."""
        weights: dict[str, Tensor] = {}
        for holding in holdings:
            fixed = self._fixed.get(holding.name)
            is_settled = isinstance(fixed, Identity) and fixed.is_telling
            if fixed is None or (looks_again and not is_settled):
                try:
                    weights[holding.name] = holding.weight(sharing).values
                except LeftOutError:
                    self._present[holding.name] = Identity(0, True)
        for name, measured in zip(weights, measure_each(list(weights.values()), Need.MOMENTS), strict=True):
            identity = then(together([self._fixed.get(name), measured]), _first_telling)
            if isinstance(identity, Later):  # Each step asks for it.
                identity = Later(functools.cache(identity.fetch), 0)
            self._present[name] = identity
            if is_training:  # Until then, the program may yet broadcast or load its weights.
                self._fixed[name] = identity


def _first_telling(ready: Sequence[Any]) -> Identity:
    earlier: Identity | None = ready[0]
    measured: Measurement = ready[1]
    if earlier is not None and earlier.is_telling:
        return earlier
    return Identity(mark_of(measured), measured.moments.least != measured.moments.greatest)


def mark_of(measured: Measurement) -> int:
    """A checksum of a tensor's statistics. Kernels round a sum differently, so that counts to only five digits."""
    moments = measured.moments
    exact = moments.size, moments.least, moments.greatest, moments.zeros, moments.nonfinite
    return zlib.crc32(f"{exact} {moments.root_mean_square:.5g}".encode())
