"""Reads layer traces: those of `debug_tensor`, and what Arm NN prints."""

import io
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.display import printable

_MOST_AXES = 64
_KEYS = ("layerGuid", "layerName", "outputSlot", "shape", "min", "max", "data")
_NONFINITE = {"nan": math.nan, "-nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_IS_RECORD = re.compile(r'\{\s*"layerGuid"|"(?:layerGuid|outputSlot)"\s*:')
_START = re.compile(r'\{\s*"(?:' + "|".join(_KEYS) + ')"')
_ARM_NN_NAME = re.compile(r'(\{\s*"layerGuid":\s*\d+,\s*"layerName":\s*)"(.*?)"(,\s*"outputSlot":)')
_STRING_OR_BARE_WORD = re.compile(r'("(?:[^"\\]|\\.)*"?)|(-?(?:nan|inf))\b(?:\(\w*\))?')
_TOO_DEEP = re.compile(r"(?:\[\s*){" + str(_MOST_AXES + 1) + "}")


class TraceError(ValueError):
    """A record is damaged. The message names the file, the line and the cause."""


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
    with open(path, "rb") as raw:
        yield from records_in(raw, os.fsdecode(path))


def records_in(raw: io.BufferedReader, name: str) -> Iterator[TraceRecord]:
    with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if _IS_RECORD.search(line):
                    yield _parse(line)
                elif not line.endswith("\n") and (stub := "".join(line.split())) and '{"layerGuid"'.startswith(stub):
                    raise ValueError("the record is cut off")
            except (ValueError, OverflowError, RecursionError) as error:
                too_deep = isinstance(error, RecursionError) or _TOO_DEEP.search(line)
                cause = f"lists are nested deeper than the limit of {_MOST_AXES}" if too_deep else error
                raise TraceError(printable(f"{name}, line {number}: {cause}")) from None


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
    dtype = "f8"
    if kinds and kinds <= {int, bool}:
        least, greatest = min(items), max(items)
        dtype = "i8" if least >= -(2**63) and greatest < 2**63 else "u8" if least >= 0 and greatest < 2**64 else "f8"
    return np.array(items, dtype).reshape(shape)


def _number(item: Any) -> float:
    if isinstance(item, int | float):
        return item
    if isinstance(item, str) and item in _NONFINITE:
        return _NONFINITE[item]
    raise ValueError(f"expected a number, got {json.dumps(item)[:40]}")
