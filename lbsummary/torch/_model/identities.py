"""Tells copies from shards where no wrapper does: parameters whose weights are equal on several ranks are copies."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..._backends.torch import measure_each
from ..._kernels import Later, Soon, then, together
from ..._stats import Measurement, Need
from .._omissions import LeftOutError
from .parameters import Holding, Sharing

_IN_DOUBT = "?"
_SETTLING_STEPS = 4  # A rank that updates by hand may take its first two steps for one, and so miss a look.
_Value = TypeVar("_Value")


class Identity(NamedTuple):
    """A checksum of a weight's statistics, which all its copies share."""

    mark: int
    is_telling: bool  # Shards may begin as one constant, so that says nothing of later steps.
    is_settled: bool


class Identities:
    """Those of one model's parameters. Each is fixed when training begins, so copies that drift apart stay copies."""

    def __init__(self) -> None:
        self._fixed: dict[str, Soon[Identity]] = {}
        self._pieces: dict[str, Soon[str]] = {}
        self._of_all: Soon[int | None] = None
        self._complete: Sequence[Holding] = ()  # The holdings, once all of them are fixed.

    def piece_of(self, name: str) -> Soon[str]:
        """What the parameter's copies share."""
        return self._pieces[name]

    def of_all(self) -> Soon[int | None]:
        """What copies of the whole model share. None if nothing tells yet."""
        return self._of_all

    def take(
        self, holdings: Sequence[Holding], sharing: Sharing, is_training: bool, looks_again: bool, age: int
    ) -> None:
        """Before an update. With `looks_again`, also of the weights that began as constants."""
        if holdings is self._complete and not looks_again:
            return
        weights: dict[str, Tensor] = {}
        for holding in holdings:
            fixed = self._fixed.get(holding.name)
            is_settled = isinstance(fixed, Identity) and fixed.is_settled
            if fixed is None or (looks_again and not is_settled):
                try:
                    weights[holding.name] = holding.weight(sharing).values
                except LeftOutError:
                    self._pieces[holding.name] = _IN_DOUBT
        for name, measured in zip(weights, measure_each(list(weights.values()), Need.MOMENTS), strict=True):
            identity = _remembered(then(together([self._fixed.get(name), measured, age]), _identity_of))
            self._pieces[name] = then(identity, _piece_of)
            if is_training:  # Until then, the program may yet broadcast or load its weights.
                self._fixed[name] = identity
        self._of_all = _remembered(then(together(list(self._pieces.values())), _checksum_of))
        self._complete = holdings if is_training else ()


def is_in_doubt(piece: str) -> bool:
    """Whether it is that of a constant weight, whose parts on other ranks may yet prove to be shards."""
    return piece.endswith(_IN_DOUBT)


def _remembered(soon: Soon[_Value]) -> Soon[_Value]:
    """Each step asks for it."""
    return Later(functools.cache(soon.fetch), 0) if isinstance(soon, Later) else soon


def _piece_of(identity: Identity) -> str:
    return str(identity.mark) if identity.is_telling else f"{identity.mark}{_IN_DOUBT}"


def _checksum_of(pieces: Sequence[str]) -> int | None:
    return None if all(map(is_in_doubt, pieces)) else zlib.crc32(" ".join(pieces).encode())


def _identity_of(ready: Sequence[Any]) -> Identity:
    earlier, measured, age = ready
    if isinstance(earlier, Identity) and earlier.is_settled:
        return earlier
    mark, is_telling = mark_of(measured), measured.moments.least != measured.moments.greatest
    if earlier is None:
        return Identity(mark, is_telling, is_settled=is_telling)
    is_telling |= earlier.is_telling or earlier.mark != mark  # Having been trained tells also of a single number.
    return Identity(mark, is_telling, is_settled=is_telling and age >= _SETTLING_STEPS)


def mark_of(measured: Measurement) -> int:
    """A checksum of a tensor's statistics. Kernels round a sum differently, so that counts to only five digits."""
    moments = measured.moments
    exact = moments.size, moments.least, moments.greatest, moments.zeros, moments.nonfinite
    return zlib.crc32(f"{exact} {moments.root_mean_square:.5g}".encode())
