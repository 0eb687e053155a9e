"""The backends turn a user's value into this rank's shards of it.

A new array library is a module here that fits `Backend`, and an entry in `_LIBRARIES`.
"""

from collections.abc import Sequence

from .._kernels import Array, resolved, together
from .._stats import Measurement, Need
from . import jax, torch
from .interface import Backend, Shard, Spread
from .lists import ListBackend

__all__ = ["Shard", "Spread", "as_array", "as_number", "local_shard", "measure", "shards_of", "spreads_in"]

_LIBRARIES: list[Backend] = [torch, jax]  # Beside NumPy, which takes whatever these do not.
_backend_of = ListBackend(_LIBRARIES).backend_of


def shards_of(value: object, magnitudes: bool = False) -> Sequence[Shard]:
    """This rank's shards of a value. A complex one is refused, unless its `magnitudes` are asked for."""
    return _backend_of(value).shards(value, magnitudes)


def local_shard(value: object, magnitudes: bool = False) -> Shard:
    """What this rank sees of a value, in one piece."""
    return _backend_of(value).local(value, magnitudes)


def spreads_in(value: object) -> Sequence[Spread]:
    """Where the shards lie, for each DTensor or JAX array in a value that other processes have a part in."""
    return () if type(value) is float else _backend_of(value).spreads(value)


def as_array(value: object) -> Array:
    """The same on the host, waiting for its device if need be."""
    return local_shard(value).fetched()


def as_number(value: object) -> int | float:
    """The one element of a value, waiting for its device if need be. An integer stays exact."""
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return value
    return as_array(value).number()


def measure(value: object, need: Need) -> Measurement:
    """The measurement of all this rank's shards, waiting for their device if need be."""
    return Measurement.merge(resolved(together([shard.measure(need) for shard in shards_of(value)])))
