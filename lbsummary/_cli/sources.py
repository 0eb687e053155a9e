"""The tensors in a file or folder, one at a time. Nothing is ever unpickled."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._backends import as_array
from .._kernels import Array
from ..debug._trace_reader import TraceError, records_in
from .terminal import InputError


class Entry(NamedTuple):
    name: str  # Within its file or folder; empty for a lone array.
    array: Array
    path: str = ""  # Of its own file, if it has one in a folder.

    def set_aside(self) -> Callable[[], Array]:
        """For later use. Each mapped file would hold a descriptor, so a dump is opened again instead."""
        return functools.partial(_array_in, self.path) if self.path else lambda: self.array


def entries_of(path: str) -> Iterator[Entry]:
    """Raises InputError, also if there is no tensor at all."""
    found = False
    try:
        for entry in _in_folder(Path(path)) if Path(path).is_dir() else _in_file(path):
            found = True
            yield entry
    except InputError:
        raise
    except TraceError as error:
        raise InputError(error) from None
    except Exception as error:  # NumPy and zipfile answer damaged files with a dozen types.
        raise InputError(f"{path}: {_cause(error)}") from None
    if not found:
        raise InputError(f"{path}: holds no .npy files, arrays or trace records")


def _array_in(path: str) -> Array:
    return next(entries_of(path)).array


def _in_folder(folder: Path) -> Iterator[Entry]:
    def execution_order(path: Path) -> tuple[int, list[Any]]:
        return path.stat().st_mtime_ns, [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", path.name))]

    for path in sorted(filter(Path.is_file, folder.glob("*.npy")), key=execution_order):
        for entry in entries_of(str(path)):
            yield Entry(path.stem, entry.array, str(path))


def _in_file(path: str) -> Iterator[Entry]:
    with open(path, "rb") as file:
        start = file.peek(6)[:6]
        if start == b"\x93NUMPY":
            yield Entry("", as_array(np.load(path, mmap_mode="r", allow_pickle=False)))
        elif start[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
            refusals = []
            with np.load(file, allow_pickle=False) as archive:
                for name in archive.files:
                    try:
                        yield Entry(name, as_array(archive[name]))
                    except (TypeError, ValueError) as error:
                        refusals.append(f"{path}: '{name}': {_cause(error)}")
            if refusals:  # Only now, so that the other arrays are shown.
                raise InputError(refusals[0])
        elif path.endswith((".npy", ".npz")):
            raise ValueError("not a NumPy file: it lacks the format's signature")
        else:
            for record in records_in(file, path):
                slot = f":{record.output_slot}" if record.output_slot else ""
                yield Entry(record.layer_name + slot, as_array(record.data))


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if "Python objects" in text or "Object arrays" in text:
        return "holds an object array, which would have to be unpickled"
    return "is cut off: it is shorter than its header says" if "mmap length" in text else text
