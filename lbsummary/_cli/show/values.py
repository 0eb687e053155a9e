"""The numbers in an event's values, in the forms of tensorboardX, torch, TensorFlow and TensorBoard's own writer."""

import enum
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboardX.proto import types_pb2 as types

_TYPES = {  # NumPy's name for each, and the field that holds it when it is not given as bytes.
    types.DT_FLOAT: ("<f4", "float_val"),
    types.DT_DOUBLE: ("<f8", "double_val"),
    types.DT_INT32: ("<i4", "int_val"),
    types.DT_INT64: ("<i8", "int64_val"),
}


class Kind(enum.Enum):
    SCALAR = enum.auto()
    HISTOGRAM = enum.auto()
    OTHER = enum.auto()


_PLUGINS = {"scalars": Kind.SCALAR, "histograms": Kind.HISTOGRAM}
_FIELDS = {"simple_value": Kind.SCALAR, "histo": Kind.HISTOGRAM}


def kind_of(first_value: Any) -> Kind:
    """Only a tag's first value need name its plugin."""
    by_plugin = _PLUGINS.get(first_value.metadata.plugin_data.plugin_name, Kind.OTHER)
    return _FIELDS.get(first_value.WhichOneof("value"), by_plugin)


def number_in(value: Any, kind: Kind) -> float | None:
    """A scalar, or a histogram's mean. None if the value holds neither."""
    field = value.WhichOneof("value")
    if kind is Kind.SCALAR:
        if field == "simple_value":
            return float(value.simple_value)
        return float(numbers[0]) if (numbers := _numbers(value.tensor)).size == 1 else None
    if kind is Kind.HISTOGRAM:
        count, total, _ = _sums(value)
        return total / count if count > 0 else None
    return None


def root_mean_square(value: Any) -> float:
    """Of a histogram that is not empty."""
    count, _, squares = _sums(value)
    return math.sqrt(abs(squares) / count) if count > 0 else 0.0


def _sums(value: Any) -> tuple[float, float, float]:
    """A histogram's count, sum and sum of squares. TensorFlow 2 keeps only buckets, whose middles must do."""
    if (histo := value.histo).num:
        return histo.num, histo.sum, histo.sum_squares
    numbers = _numbers(value.tensor)
    lows, highs, counts = numbers[: numbers.size // 3 * 3].astype(float).reshape(-1, 3).T
    with np.errstate(all="ignore"):
        middles = lows / 2 + highs / 2
        return float(counts.sum()), float((counts * middles).sum()), float((counts * middles**2).sum())


def _numbers(tensor: Any) -> NDArray[Any]:
    if tensor.dtype not in _TYPES:
        return np.empty(0)
    name, field = _TYPES[tensor.dtype]
    if content := tensor.tensor_content:
        return np.frombuffer(content, name, len(content) // np.dtype(name).itemsize)
    return np.array(getattr(tensor, field), name)
