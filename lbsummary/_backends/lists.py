"""Lists that hold JAX arrays or torch tensors.

NumPy would gather those, take every rank's copy for a shard, and leave a tensor's storage unable to be resized.
"""

import sys
from typing import Any

import numpy as np

from .._kernels import Array
from . import jax, numpy, torch
from .interface import Backend, Shard

_MOST_AXES = 64  # NumPy's limit, at which it also refuses a list that holds itself.


def takes(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, numpy.LISTS) or not ("jax" in sys.modules or "torch" in sys.modules):
        return False
    if depth > _MOST_AXES or all(issubclass(kind, float | int | np.generic) for kind in set(map(type, value))):
        return False
    return any(jax.takes(item) or torch.takes(item) or takes(item, depth + 1) for item in value)


def shards(value: Any) -> list[Shard]:
    _shape_of(value)
    return [shard for item in value for shard in _backend_of(item).shards(item)]


def local(value: Any) -> numpy.HostShard:
    parts = [_backend_of(item).local(item) for item in value]
    stacked = numpy.local([_with_mask(part.fetched()) for part in parts]).on_host()
    return numpy.HostShard(stacked, any(part.owned for part in parts))


def _backend_of(item: Any) -> Backend:
    backends: tuple[Backend, ...] = (torch, jax, sys.modules[__name__], numpy)
    return next(backend for backend in backends if backend.takes(item))


def _shape_of(value: Any) -> tuple[int, ...]:
    if not isinstance(value, numpy.LISTS):
        return tuple(np.shape(value))
    shapes = set(map(_shape_of, value))
    if len(shapes) > 1:
        raise ValueError(numpy.RAGGED)
    return (len(value), *next(iter(shapes), ()))


def _with_mask(array: Array) -> Any:
    values = array.widen()
    return values if array.mask is None else np.ma.array(values, mask=array.mask)
