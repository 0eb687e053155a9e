"""The norm of each parameter's gradient, and the vectors in which the norms travel."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._kernels import Soon, then, together
from ..._kernels.norms import Norm, fetched, norms_of
from ..._records.vitals import VITALS, Layout, Norms, Slot
from .. import _compat
from .._model import Part
from .._model.identities import is_in_doubt
from .._model.parameters import tolerance_for
from .._probes import Scene
from .._steps import Reading, Writing


class _Gradients(NamedTuple):
    """This rank's parts of some gradients, in columns. A loop over a model's thousands of parameters must be short."""

    names: list[str]
    norms: list[Norm]  # They still hold the loss scales.
    scales: list[Norm]
    pieces: list[Soon[str | None]]

    def extend(self, other: _Gradients, places: list[int]) -> None:
        self.names.extend([other.names[place] for place in places])
        self.norms.extend([other.norms[place] for place in places])
        self.scales.extend([other.scales[place] for place in places])
        self.pieces.extend([other.pieces[place] for place in places])


class _Selection(NamedTuple):
    """The gradients whose norms travel in one vector."""

    slot: Slot
    names: tuple[str, ...]
    places: list[int]
    marks: NDArray[np.int64]
    is_applied: bool


class Vector(NamedTuple):
    """Some parameters' names, and their norms."""

    slot: Slot
    names: tuple[str, ...]
    norms: Norms


class GradientNorms:
    """Those of one step."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._dtypes: set[torch.dtype] = set()

    def take(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        counted = {name: part for name, part in parts.items() if part.counts}
        values = [part.values for part in counted.values()]
        with _compat.unobserved():
            norms = norms_of(values)
        scales: list[Norm] = [part.scale.factor for part in counted.values()]
        pieces = [
            self._scene.piece_of(name, part) if part.is_presumed else part.piece for name, part in counted.items()
        ]
        reading.notes[VITALS] = _Gradients(list(counted), norms, scales, pieces)
        self._dtypes.update([tensor.dtype for tensor in values])

    def vectors(self, writing: Writing) -> Soon[list[Vector]]:
        sent, moments = _to_be_sent(writing)
        if not sent.names:
            return []
        scales = {id(scale): scale for scale in sent.scales}
        with _compat.unobserved():
            numbers = fetched([*scales.values(), *sent.norms])
        names, scale_ids, applied = tuple(sent.names), list(map(id, sent.scales)), frozenset(writing.applied)
        rank, tolerance = self._scene.recorder.rank, max(map(tolerance_for, self._dtypes))

        def to_vectors(ready: Sequence[Any]) -> list[Vector]:
            found, pieces = ready
            factors = dict(zip(scales, found, strict=False))
            norms = np.array(found[len(scales) :]) / np.array([factors[key] or 1.0 for key in scale_ids])
            selections = _selections(names, tuple(pieces), tuple(moments), applied)
            return [
                Vector(slot, its_names, Norms.of_rank(norms[places], rank, marks, tolerance, is_applied))
                for slot, its_names, places, marks, is_applied in selections
            ]

        return then(together([numbers, together(sent.pieces)]), to_vectors)


def _to_be_sent(writing: Writing) -> tuple[_Gradients, list[int]]:
    """Each reading of each gradient, with its moment, which is 0 if it is final. A shard's first reading always is."""
    chosen, sent, moments = writing.gradients, _Gradients([], [], [], []), list[int]()
    for reading in writing.readings:
        if (read := reading.notes.get(VITALS)) is None:
            continue
        moment, names, pieces = int(reading.moment), read.names, read.pieces
        final = {name for name in reading.whole if chosen.get(name) == [reading]}
        places = [
            place
            for place, name in enumerate(names)
            if name in final or _is_sent(reading, chosen.get(name, []), is_shard=pieces[place] is None)
        ]
        moments += [0 if names[place] in final or pieces[place] is None else moment for place in places]
        sent.extend(read, places)
    return sent, moments


def _is_sent(reading: Reading, chosen: list[Reading], is_shard: bool) -> bool:
    return reading in (chosen[:1] if is_shard else chosen)


@functools.lru_cache(16)
def _selections(
    names: tuple[str, ...], pieces: tuple[str | None, ...], moments: tuple[int, ...], applied: frozenset[str]
) -> list[_Selection]:
    """A vector has one moment. Its norms are all those of shards, or of copies that must agree, or of other copies."""
    groups: dict[tuple[int, bool, bool], list[int]] = {}
    for place, (name, piece, moment) in enumerate(zip(names, pieces, moments, strict=True)):
        must_agree = piece is not None and name in applied and not is_in_doubt(piece)
        groups.setdefault((moment, piece is not None, must_agree), []).append(place)
    found = []
    for (moment, is_copy, must_agree), places in groups.items():
        its_names = tuple(names[place] for place in places)
        marks = np.array([_mark_of(names[place], pieces[place]) for place in places if is_copy], np.int64)
        slot = Slot(zlib.crc32(marks.tobytes()) if is_copy else None, layout_of(its_names), moment)
        found.append(_Selection(slot, its_names, places, marks, must_agree))
    return found


def _mark_of(name: str, piece: str | None) -> int:
    """Of 63 bits, so that no two of a large model's collide."""
    text = ascii((name, piece)).encode()
    return zlib.crc32(text) << 31 ^ zlib.crc32(text[::-1])


@functools.lru_cache(64)
def layout_of(names: tuple[str, ...]) -> Layout:
    return zlib.crc32(ascii(names).encode())
