"""The points in events, in the forms of tensorboardX, torch, TensorFlow and TensorBoard's own writer."""

import enum
import fnmatch
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboardX.proto.tensor_pb2 import TensorProto

from ..._overview.observations import HISTOGRAM
from ..._overview.tags import split_statistic

# A scalar, a histogram's mean and root mean square, or anything else.
Value = float | tuple[float, float] | None

_BFLOAT16 = 14
_TYPES = {  # By TensorFlow's number: NumPy's name, and the field that holds the elements unless they come as bytes.
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
    _BFLOAT16: ("<u2", "half_val"),
    17: ("<u2", "int_val"),
    19: ("<f2", "half_val"),
    22: ("<u4", "uint32_val"),
    23: ("<u8", "uint64_val"),
}
_UNSIGNED_KEYS, _INT64_KEY = (b"\x82\x01", b"\x8a\x01"), b"\x52"  # How those fields begin in protobuf's wire format.


class Kind(enum.Enum):
    """What a tag holds."""

    SCALAR = enum.auto()
    HISTOGRAM = enum.auto()
    OTHER = enum.auto()


_PLUGINS = {"scalars": Kind.SCALAR, "histograms": Kind.HISTOGRAM}
_FIELDS = {"simple_value": Kind.SCALAR, "histo": Kind.HISTOGRAM}


def kind_of(first_value: Any) -> Kind:
    """The kind of a tag, by its first value, as the later ones need not name their plugin."""
    by_plugin = _PLUGINS.get(first_value.metadata.plugin_data.plugin_name, Kind.OTHER)
    return _FIELDS.get(first_value.WhichOneof("value"), by_plugin)


def source_of(tag: str, kind: Kind) -> tuple[str, str]:
    """The tag of the tensor that a tag describes, and the statistic's name. That is empty for a plain scalar."""
    source, statistic = split_statistic(tag)
    if kind is Kind.HISTOGRAM and statistic != HISTOGRAM:  # Other writers put a histogram under the tensor's own tag.
        return tag, HISTOGRAM
    return source, statistic


def is_chosen(tag: str, globs: Sequence[str]) -> bool:
    """Whether `--tags` takes in a tag. A tensor's tag stands for all its statistics."""
    names = (tag, tag.rpartition("/")[0])
    return not globs or any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in names)


def value_of(value: Any, kind: Kind) -> Value:
    """The numbers in a `Summary.Value`. None if it does not hold what its tag's kind calls for."""
    if kind is Kind.SCALAR:
        if (number := value.simple_value) or value.HasField("simple_value"):  # The first test is the quicker.
            return float(number)
        return float(numbers[0]) if (numbers := _numbers(value.tensor)).size == 1 else None
    if kind is Kind.HISTOGRAM:
        count, total, squares = _sums(value)
        return (total / count, math.sqrt(abs(squares) / count)) if count > 0 else None
    return None


def is_finite(value: Value) -> bool:
    """Whether it holds no NaN and no Inf."""
    numbers = value if isinstance(value, tuple) else [value]
    return all(math.isfinite(number) for number in numbers if isinstance(number, float))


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
        numbers = np.frombuffer(content, name, len(content) // np.dtype(name).itemsize)
    elif field == "half_val":  # It holds bit patterns.
        numbers = np.array(tensor.half_val).astype("<u2").view(name)
    else:
        numbers = np.array(getattr(tensor, field) if hasattr(tensor, field) else _unsigned(tensor)).astype(name)
    return (numbers.astype("<u4") << 16).view("<f4") if tensor.dtype == _BFLOAT16 else numbers


def _unsigned(tensor: Any) -> Any:
    """tensorboardX's proto lacks the fields of uint32 and uint64, so their bytes are read as that of int64."""
    whole = tensor.SerializeToString()
    tensor.DiscardUnknownFields()
    unknown = whole[tensor.ByteSize() :]
    return TensorProto.FromString(_INT64_KEY + unknown[2:]).int64_val if unknown.startswith(_UNSIGNED_KEYS) else []
