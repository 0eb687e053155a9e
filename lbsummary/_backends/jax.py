"""The backend for JAX arrays. JAX is never imported here: the user has done so before passing one."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels import Array, resolved
from .._stats import Measurement, Need
from . import numpy
from .interface import COMPLEX_REMEDY, Shard, Spread


class _Piece(NamedTuple):
    """The part of an array that one device holds."""

    start: tuple[int, ...]
    data: Any


class DeviceShard(Shard):
    """A shard made of pieces on this process's devices. They come to the host one at a time, and only when needed.

    Of complex numbers, it gives the magnitudes.
    """

    def __init__(
        self, pieces: Sequence[_Piece], shape: tuple[int, ...], dtype: Any, owned: bool = True, position: str = ""
    ) -> None:
        self._pieces, self._dtype = pieces, dtype
        self.shape, self.owned, self.position = shape, owned, position
        self.type_name = _on_host(np.empty(0, dtype)).type_name  # Also refuses all but numbers.

    def measure(self, need: Need) -> Measurement:
        return Measurement.merge([resolved(_on_host(self._fetch(piece)).measure(need)) for piece in self._pieces])

    def on_host(self) -> Array:
        if len(self._pieces) == 1:
            return _on_host(self._fetch(self._pieces[0])).on_host()
        block = np.empty(self.shape, self._dtype)
        for piece in self._pieces:
            values = self._fetch(piece)
            block[tuple(slice(at, at + length) for at, length in zip(piece.start, values.shape, strict=True))] = values
        return _on_host(block).on_host()

    def head(self, rows: int) -> DeviceShard:
        pieces = [piece for piece in self._pieces if piece.start[0] < rows]
        return DeviceShard(pieces, (min(rows, self.shape[0]), *self.shape[1:]), self._dtype)

    def _fetch(self, piece: _Piece) -> NDArray[Any]:
        """JAX keeps a host copy for as long as the array that was asked for it, so a short-lived twin is asked."""
        data = piece.data
        values = np.asarray(sys.modules["jax"].make_array_from_single_device_arrays(data.shape, data.sharding, [data]))
        return values[: self.shape[0] - piece.start[0]] if self.shape else values


def _on_host(values: NDArray[Any]) -> numpy.HostShard:
    return numpy.local(values, magnitudes=True)


def takes(value: object) -> bool:
    array_type = getattr(sys.modules.get("jax"), "Array", None)
    return array_type is not None and (isinstance(value, array_type) or isinstance(_held_by(value), array_type))


def shards(value: Any, magnitudes: bool = False) -> list[Shard]:
    value = _checked(value, magnitudes)
    if value.is_fully_addressable:  # It is this rank's own, like a NumPy array, however its devices share it.
        return [local(value, magnitudes)]
    found: list[Shard] = [
        _block_of([shard], value.dtype, shard.replica_id == 0, _position(value, shard.index))
        for shard in _distinct_shards(value).values()
    ]
    for shard in found:
        shard.spread = _spread_of(value)
    return found or [DeviceShard([], (0,), value.dtype, owned=False)]


def spreads(value: Any) -> list[Spread]:
    value = _checked(value, magnitudes=True)
    return [] if value.is_fully_addressable else [_spread_of(value)]


def local(value: Any, magnitudes: bool = False) -> DeviceShard:
    value = _checked(value, magnitudes)
    if value.is_fully_addressable and len(value.sharding.device_set) == 1:
        return DeviceShard([_Piece((0,) * value.ndim, value)], value.shape, value.dtype)
    seen = _distinct_shards(value)
    if not seen:
        return DeviceShard([], (0,), value.dtype, owned=False)
    if sum(shard.data.size for shard in seen.values()) == value.size:
        return _block_of(list(seen.values()), value.dtype, owned=seen[min(seen)].replica_id == 0)
    own = [shard for shard in seen.values() if shard.replica_id == 0]
    return _block_of(own or list(seen.values()), value.dtype, owned=bool(own))


def _spread_of(value: Any) -> Spread:
    def holders() -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for device, index in value.sharding.devices_indices_map(value.shape).items():
            found.setdefault(_position(value, index), set()).add(device.process_index)
        return found

    jax = sys.modules["jax"]
    return Spread(jax.process_index(), jax.process_count(), holders, lambda: len(holders()))


def _position(value: Any, index: Sequence[slice]) -> str:
    return "" if value.is_fully_replicated else str(tuple(axis.start or 0 for axis in index))


def _held_by(value: Any) -> Any:
    """The array in a holder such as a Flax parameter, or None."""
    return value.__jax_array__() if hasattr(type(value), "__jax_array__") else None


def _checked(value: Any, magnitudes: bool) -> Any:
    jax = sys.modules["jax"]
    if not isinstance(value, jax.Array):
        value = _held_by(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "a JAX tracer has no values: return the array from the transformed function, or record it through "
            "jax.debug.callback"
        )
    if not isinstance(value.dtype, np.dtype):
        raise TypeError(f"expected real numbers, got values of type {value.dtype}")
    if value.dtype.kind == "c" and not magnitudes:
        raise TypeError(f"{value.dtype} is complex: {COMPLEX_REMEDY}")
    if value.is_deleted():
        raise ValueError("this JAX array has been deleted, or donated to a computation")
    if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
        raise ValueError("an unreduced JAX array holds unsummed terms, not its values: reshard() it first")
    return value


def _distinct_shards(value: Any) -> dict[tuple[int, ...], Any]:
    """This process's shards by their start. Of several copies, the one with the least number stays."""
    return {_start_of(shard): shard for shard in sorted(value.addressable_shards, key=lambda shard: -shard.replica_id)}


def _start_of(shard: Any) -> tuple[int, ...]:
    return tuple(axis.start or 0 for axis in shard.index)


def _block_of(parts: Sequence[Any], dtype: Any, owned: bool, position: str = "") -> DeviceShard:
    """JAX's shards, side by side: what other processes hold between them is left out."""
    places = []  # For each axis, from a shard's start in the array to its start in the block.
    shape = []
    for axis in range(parts[0].data.ndim):
        lengths = dict(sorted((_start_of(part)[axis], part.data.shape[axis]) for part in parts))
        places.append(dict(zip(lengths, itertools.accumulate(lengths.values(), initial=0), strict=False)))
        shape.append(sum(lengths.values()))
    if math.prod(map(len, places)) != len(parts):
        raise ValueError("this process's shards of the JAX array do not form one block: pass each shard's data")
    pieces = []
    for part in parts:
        start_in_block = tuple(places[axis][start] for axis, start in enumerate(_start_of(part)))
        pieces.append(_Piece(start_in_block, part.data))
    return DeviceShard(pieces, tuple(shape), dtype, owned, position)
