"""Layer traces have one line of strict JSON for each tensor, with the keys of Arm NN's debug layer.

The reader also takes what Arm NN itself prints.
"""

import contextlib
import fcntl
import io
import json
import math
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._backends import as_array, measure
from .._base.display import printable
from .._kernels import Array
from .._session.arguments import whole_number
from .._stats import Need

_BLOCK = 2**14
_NONFINITE_WORD = re.compile(r"nan|-?inf")
_one_line_at_a_time = threading.RLock()
_MOST_AXES = 64
_KEYS = ("layerGuid", "layerName", "outputSlot", "shape", "min", "max", "data")
_NONFINITE = {"nan": math.nan, "-nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_IS_RECORD = re.compile(r'\{\s*"layerGuid"|"(?:layerGuid|outputSlot)"\s*:')
_START = re.compile(r'\{\s*"(?:' + "|".join(_KEYS) + ')"')
_ARM_NN_NAME = re.compile(r'(\{\s*"layerGuid":\s*\d+,\s*"layerName":\s*)"(.*?)"(,\s*"outputSlot":)')
_STRING_OR_BARE_WORD = re.compile(r'("(?:[^"\\]|\\.)*"?)|(-?(?:nan|inf))\b(?:\(\w*\))?')
_TOO_DEEP = re.compile(r"(?:\[\s*){" + str(_MOST_AXES + 1) + "}")

Value = TypeVar("Value")


def debug_tensor(
    value: Value, layer_name: str, *, guid: int = 0, slot: int = 0, file: str | os.PathLike[str] | IO[str] | None = None
) -> Value:
    """Append one JSON line to a path or text stream (by default, standard output), and return `value` itself.

    The line is strict JSON for any name: NaN and Inf are the strings "nan", "inf" and "-inf". Values read back exactly,
    and memory does not grow with the tensor. At a path, a line is whole or absent, even with several writers.
    """
    if not isinstance(layer_name, str):
        raise TypeError(f"layer_name must be a string, not {type(layer_name).__name__}")
    array = as_array(value)
    moments = measure(array, Need.RANGE).moments
    integral = array.pattern_values is None and array.data.dtype.kind != "f"
    least, greatest = _end_in_json(moments.minimum(), integral), _end_in_json(moments.maximum(), integral)
    head = (
        f'{{"layerGuid": {_identifier(guid, "guid")}, "layerName": {json.dumps(layer_name)}, '
        f'"outputSlot": {_identifier(slot, "slot")}, "shape": {list(array.shape)}, '
        f'"min": {least}, "max": {greatest}, "data": '
    )
    with _one_line_at_a_time, _line_in(sys.stdout if file is None else file) as write:
        text = head
        for piece in _nested_lists(array):
            text += piece
            if len(text) > _BLOCK:
                write(text)
                text = ""
        write(text + "}\n")
    return value


def _identifier(value: Any, name: str) -> int:
    return value if type(value) is int and value >= 0 else whole_number(value, name, 0)  # A guid may need all 64 bits.


def _end_in_json(end: float | None, integral: bool) -> str:
    if end is None:
        return "null"
    return _to_json(int(end) if integral else end)


def _to_json(numbers: Any) -> str:
    text = repr(numbers)
    return _NONFINITE_WORD.sub(r'"\g<0>"', text) if "n" in text else text


def _nested_lists(array: Array) -> Iterator[str]:
    if array.data.size <= _BLOCK:
        yield _to_json(_python_numbers(array.widen()))
        return
    rows = _BLOCK // (array.data.size // array.shape[0])  # That fit a block.
    for start in range(0, array.shape[0], max(rows, 1)):
        yield ", " if start else "["
        if rows:
            text = _to_json(_python_numbers(array.widen(array.data[start : start + rows])))
            yield text.removeprefix("[").removesuffix("]")
        else:
            yield from _nested_lists(array._replace(data=array.data[start]))
    yield "]"


def _python_numbers(values: NDArray[Any]) -> Any:
    if values.dtype == bool:
        return values.astype(np.uint8).tolist()
    if values.dtype.kind == "f":  # As float64, so that any JSON reader gets the very same number.
        with np.errstate(all="ignore"):
            return values.astype(np.float64).tolist()
    return values.tolist()


@contextlib.contextmanager
def _line_in(file: Any) -> Iterator[Any]:
    """A function that writes text."""
    if hasattr(file, "write"):
        yield file.write
        if hasattr(file, "flush"):
            file.flush()
        return
    with open(os.fspath(file), "ab", buffering=0) as raw:

        def write(text: str) -> None:
            data = memoryview(text.encode("ascii"))
            while data:
                data = data[raw.write(data) :]

        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(raw, fcntl.LOCK_EX)
        status = os.fstat(raw.fileno())
        is_file = stat.S_ISREG(status.st_mode)
        try:
            if is_file and status.st_size and not _ends_its_line(file):  # An earlier writer was killed.
                write("\n")
            yield write
        except BaseException:
            if is_file:
                raw.truncate(status.st_size)
            raise


def _ends_its_line(path: Any) -> bool:
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) == b"\n"


class TraceError(ValueError):
    """The error for a damaged record. The message names the file, the line and the cause."""


@dataclass(frozen=True, eq=False)
class TraceRecord:
    """One line of a trace. `data` is int64 (or uint64) if every number is written as an integer, else float64.

    `min` and `max` are as written: they are NaN if any value is, and None for an empty tensor.
    """

    layer_guid: int
    layer_name: str
    output_slot: int
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    data: NDArray[Any]


def read_trace(path: str | os.PathLike[str]) -> Iterator[TraceRecord]:
    """The records of a trace, one at a time. Other log lines are passed over; a damaged record raises TraceError.

    Takes UTF-8 and UTF-16, with or without a byte order mark, any line ends, and Arm NN's bare `nan` and `inf`.
    """
    name = os.fsdecode(path)
    with open(path, "rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if _IS_RECORD.search(line):
                    yield _parse(line)
                elif _is_cut_before_its_first_key_ends(line):
                    raise ValueError("the record is cut off")
            except (ValueError, OverflowError, RecursionError) as error:
                too_deep = isinstance(error, RecursionError) or _TOO_DEEP.search(line)
                cause = f"lists are nested deeper than the limit of {_MOST_AXES}" if too_deep else error
                raise TraceError(printable(f"{name}, line {number}: {cause}")) from None


def _is_cut_before_its_first_key_ends(line: str) -> bool:
    if line.endswith("\n"):
        return False
    stub = "".join(line.split())
    return bool(stub) and '{"layerGuid"'.startswith(stub)


def _parse(line: str) -> TraceRecord:
    start = _START.search(line)  # A launcher or a logger may have put its own text in front.
    if start is None:
        raise ValueError("the record's start is missing: each record must be on one line")
    fields = _decode(line[start.start() :])
    if missing := [key for key in _KEYS if key not in fields]:
        raise ValueError(f"the record lacks {', '.join(missing)}")
    guid, name, slot, shape, least, greatest, data = (fields[key] for key in _KEYS)
    for key, kind in (("layerGuid", int), ("layerName", str), ("outputSlot", int)):
        if type(fields[key]) is not kind:
            wanted = "an integer" if kind is int else "a string"
            raise ValueError(f"{key} must be {wanted}, not {json.dumps(fields[key])[:40]}")
    if type(shape) is not list or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("shape must be a list of whole numbers")
    if len(shape) > _MOST_AXES:
        raise ValueError(f"the shape has {len(shape)} axes; the limit is {_MOST_AXES}")
    least, greatest = (None if end is None else _number(end) for end in (least, greatest))
    return TraceRecord(guid, name, slot, tuple(shape), least, greatest, _to_array(data, shape))


def _decode(text: str) -> Any:
    # Arm NN, which puts a space after the brace, does not escape names.
    if text.startswith("{ ") and (match := _ARM_NN_NAME.match(text)) and not re.search(r'\\["u]', match[2]):
        text = match[1] + json.dumps(match[2]) + match[3] + text[match.end() :]
    try:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            return json.loads(_STRING_OR_BARE_WORD.sub(lambda word: word[1] or f'"{word[2]}"', text), strict=False)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and not text.rstrip().endswith("}"):
            raise ValueError("the record is cut off") from None
        raise ValueError(f"the record is not valid JSON ({error.msg}: {error.doc[error.pos :][:20]!r})") from None


def _to_array(data: Any, shape: list[int]) -> NDArray[Any]:
    items = [data]
    for axis, length in enumerate(shape):
        for row in items:
            if type(row) is not list or len(row) != length:
                found = f"{len(row)} entries" if type(row) is list else "no list"
                raise ValueError(f"the data disagrees with its shape {shape}: axis {axis} has {found}")
        items = items[0] if len(items) == 1 else [item for row in items for item in row]
    kinds = set(map(type, items))
    if list in kinds:
        raise ValueError(f"the data disagrees with its shape {shape}: it has more axes")
    if not kinds <= {int, float}:
        items = [_number(item) for item in items]
    is_integral = bool(kinds) and kinds <= {int, bool}
    dtype = _type_for_integers(min(items), max(items)) if is_integral else "f8"
    return np.array(items, dtype).reshape(shape)


def _type_for_integers(least: int, greatest: int) -> str:
    if least >= -(2**63) and greatest < 2**63:
        return "i8"
    if least >= 0 and greatest < 2**64:
        return "u8"
    return "f8"


def _number(item: Any) -> float:
    if isinstance(item, int | float):
        return item
    if isinstance(item, str) and item in _NONFINITE:
        return _NONFINITE[item]
    raise ValueError(f"expected a number, got {json.dumps(item)[:40]}")
