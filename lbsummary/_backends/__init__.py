"""Users' values in, shards out. A new array library is a module here and an entry in `_BACKENDS`."""

from collections.abc import Sequence

from .._kernels import Array, resolved, together
from .._stats import Measurement, Need
from . import jax, lists, numpy, torch
from .interface import Backend, Shard

__all__ = ["Shard", "as_array", "as_number", "local_shard", "measure", "shards_of"]

_BACKENDS: tuple[Backend, ...] = (torch, jax, lists, numpy)  # NumPy comes last, as it takes anything.


def shards_of(value: object) -> Sequence[Shard]:
    """This rank's shards of a value."""
    return _backend_of(value).shards(value)


def local_shard(value: object) -> Shard:
    """What this rank sees of a value, in one piece."""
    return _backend_of(value).local(value)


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


def _backend_of(value: object) -> Backend:
    for backend in _BACKENDS:
        if backend.takes(value):
            break
    return backend
