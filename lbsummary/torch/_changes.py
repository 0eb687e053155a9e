"""Finds out what a program has done to its weights and gradients by hand, of which nothing tells."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends.torch import local_tensor, wraps_others
from ._compat import unobserved, version_of
from ._model import Holding

_MOST_SAMPLES, _SAMPLE_SIZE = 8, 4096
_MOST_WITNESSES = 32
_Item = TypeVar("_Item")


class _Sample(NamedTuple):
    """The first elements of a weight. A write through `.data` or NumPy shows only in the values."""

    holding: Holding
    version: object
    values: Tensor

    def has_moved(self, may_wait: bool) -> bool:
        holding, before = self.holding, self.values
        if not before.is_cpu and not holding.is_sharded and self.version != version_of(holding.parameter):
            return True
        if not (before.is_cpu or may_wait):
            return False
        with unobserved():
            after = head_of(holding.stored_weight())
            is_alike = (after.shape, after.dtype, after.device) == (before.shape, before.dtype, before.device)
            return is_alike and not torch.allclose(after, before, 0, 0, equal_nan=True)


class Changes:
    """The state of a model as a step began, and as its last backward pass ended."""

    def __init__(self, holdings: list[Holding]) -> None:
        self._witnesses = spread(holdings, _MOST_WITNESSES)  # Of a backward pass that nothing else has shown.
        self._found = {id(token): weakref.ref(token) for token in _tokens(self._witnesses)}
        self._samples: list[_Sample] = []
        self._first_version: object = None  # That of the first gradient, if there was one.
        self._had_gradients = False
        self._marks: list[tuple[Holding, weakref.ref[Tensor], object]] = []

    def note_backward(self, holdings: Sequence[Holding], may_move: bool) -> None:
        """`may_move` says that an update by hand is likely, and worth more samples."""
        first = next(_tokens(holdings), None)
        self._had_gradients, self._first_version = first is not None, None if first is None else version_of(first)
        trained = (one for one in reversed(holdings) if one.gradient_token is not None)
        chosen = spread(list(trained), _MOST_SAMPLES) if may_move else list(itertools.islice(trained, 1))
        chosen = chosen or spread([one for one in holdings if one.parameter.requires_grad], _MOST_SAMPLES)
        with unobserved():
            self._samples = [
                _Sample(one, version_of(one.parameter), head_of(one.stored_weight()).clone()) for one in chosen
            ]

    def mark_gradients(self, holdings: Iterable[Holding]) -> None:
        """As a backward pass begins. Only a plain `grad` shows whether the pass adds to it."""
        plain = (one for one in holdings if type(one) is Holding and one.gradient_token is one.parameter.grad)
        gradients = ((one, one.gradient_token) for one in plain)
        self._marks = [(one, weakref.ref(token), version_of(token)) for one, token in gradients if token is not None]

    def take_untouched(self) -> set[str]:
        """As it ends: the marked parameters whose gradients it has left alone."""
        marks, self._marks = self._marks, []
        alive = ((one, token, version) for one, reference, version in marks if (token := reference()) is not None)
        return {
            one.name for one, token, version in alive if one.gradient_token is token and version_of(token) == version
        }

    def has_new_gradients(self) -> bool:
        found = self._found
        return any(id(token) not in found or found[id(token)]() is not token for token in _tokens(self._witnesses))

    def has_moved(self, may_wait: bool) -> bool:
        return any(sample.has_moved(may_wait) for sample in self._samples)

    def moved(self) -> list[Holding]:
        """Those of the samples that are known to have, without waiting for a device."""
        return [sample.holding for sample in self._samples if sample.has_moved(may_wait=False)]

    def is_cleared(self, holdings: Sequence[Holding], may_wait: bool) -> bool:
        if not self._had_gradients:
            return False
        if (first := next(_tokens(holdings), None)) is None:
            return True
        if not (first.is_cpu or may_wait):
            return version_of(first) != self._first_version and self.has_moved(may_wait=False)
        with unobserved():
            if any(head_of(token).any() for token in _tokens(holdings)):  # Mostly, the first one settles it.
                return False
            gradients = [values for token in _tokens(holdings) if (values := _values_of(token)).numel()]
            return bool(gradients) and not any(values.any() for values in gradients)


def spread(items: list[_Item], most: int) -> list[_Item]:
    """At most so many, evenly from the first to the last."""
    return items if len(items) <= most else [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]


def _tokens(holdings: Sequence[Holding]) -> Iterator[Tensor]:
    return (token for holding in holdings if (token := holding.gradient_token) is not None)


def _values_of(tensor: Tensor | None) -> Tensor:
    """This rank's elements, or none if they cannot be read."""
    if tensor is None or tensor.is_meta or wraps_others(values := local_tensor(tensor)):
        return torch.empty(0, device="cpu")
    return values.coalesce().values() if values.is_sparse else values.to_dense()


def head_of(tensor: Tensor | None) -> Tensor:
    """The first few thousand of those."""
    values = _values_of(tensor)
    rows = _SAMPLE_SIZE * len(values) // max(values.numel(), 1) + 1 if values.dim() else None
    return values if rows is None else values[:rows]
