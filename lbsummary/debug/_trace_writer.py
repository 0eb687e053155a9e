"""Writes layer traces: one line of strict JSON for each tensor, with the keys of Arm NN's debug layer."""

import contextlib
import fcntl
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import numpy as np

from .._backends import as_array, measure
from .._kernels import Array
from .._session.arguments import whole_number
from .._stats import Need

_BLOCK = 2**14
_NONFINITE = re.compile(r"nan|-?inf")
_one_line_at_a_time = threading.RLock()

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
    least, greatest = (
        "null" if end is None else _to_json(int(end) if integral else end)
        for end in (moments.minimum(), moments.maximum())
    )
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


def _to_json(numbers: Any) -> str:
    text = repr(numbers)
    return _NONFINITE.sub(r'"\g<0>"', text) if "n" in text else text


def _nested_lists(array: Array) -> Iterator[str]:
    if array.data.size <= _BLOCK:
        values = array.widen()
        # As float64, so that any JSON reader gets the very same number.
        plain = np.float64 if values.dtype.kind == "f" else np.uint8 if values.dtype == bool else values.dtype
        with np.errstate(all="ignore"):
            yield _to_json(values.astype(plain).tolist())
        return
    rows = _BLOCK // (array.data.size // array.shape[0])
    for start in range(0, array.shape[0], rows or 1):
        yield ", " if start else "["
        if rows:
            yield "".join(_nested_lists(array._replace(data=array.data[start : start + rows])))[1:-1]
        else:
            yield from _nested_lists(array._replace(data=array.data[start]))
    yield "]"


@contextlib.contextmanager
def _line_in(file: Any) -> Iterator[Any]:
    """A function that writes text."""
    if hasattr(file, "write"):
        yield file.write
        getattr(file, "flush", lambda: None)()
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
