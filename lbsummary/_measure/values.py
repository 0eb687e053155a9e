"""Sends each value to where it is best measured: the host, or the accelerator that holds it."""

from collections.abc import Callable

import numpy as np

from .._histogram import Histogram
from .._measurement import Measurement, Need
from .._moments import Moments
from . import tensors
from .arrays import as_array
from .host import measure_array

Deferred = Callable[[], Measurement]


def measure(value: object, need: Need) -> Measurement:
    """Measure any value that `as_array` takes, waiting for its device if need be."""
    return resolved(measure_soon(value, need))


def resolved(measured: Measurement | Deferred) -> Measurement:
    return measured if isinstance(measured, Measurement) else measured()


def measure_soon(value: object, need: Need) -> Measurement | Deferred:
    """Never waits for an accelerator: what is measured there is fetched by calling the result."""
    if type(value) is float and need < Need.HISTOGRAM:
        return Measurement(Moments.of_number(value))
    if not tensors.is_tensor(value):
        return measure_array(as_array(value), need)
    stored, zeros = tensors.stored_elements(tensors.local_share(value).tensor)
    if not tensors.on_accelerator(stored):
        return _with_zeros(measure_array(as_array(stored), need), zeros, need)
    from .device import start_measuring

    fetch = start_measuring(stored, need)
    return lambda: _with_zeros(fetch(), zeros, need)


def _with_zeros(measured: Measurement, zeros: int, need: Need) -> Measurement:
    if not zeros:
        return measured
    implied = Measurement(Moments(zeros, least=0.0, greatest=0.0, zeros=zeros))
    if need == Need.HISTOGRAM:
        implied = implied._replace(histogram=Histogram(0, np.zeros(1, np.int64), np.full(1, zeros, np.int64)))
    return Measurement.merge([measured, implied])
