"""Reads the tensors in a file or folder, one at a time. What is not read is named, and nothing is ever unpickled."""

import contextlib
import functools
import io
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._backends import as_array
from .._kernels import Array
from .._overview.tags import by_number
from ..debug._traces import TraceError, records_in
from .terminal import InputError, cause_of, complain_below_results

_NUMPY_SUFFIXES = (".npy", ".npz")
_ARM_NN_SUFFIX = ".numpy"  # Arm NN's files for single layers, which hold trace records despite their name.
_NPY_SIGNATURE = b"\x93NUMPY"
_PICKLED = "holds an object array, which would have to be unpickled"
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_SNIFFED_BYTES = 2**16


class Entry(NamedTuple):
    """A tensor that was found in a source."""

    name: str  # Within its file or folder; empty for a lone array.
    array: Array
    reopen: Callable[[], Array] | None = None

    def set_aside(self) -> Callable[[], Array]:
        """A function that gives the array later. A mapped file would hold a descriptor, so it is opened again."""
        return self.reopen or (lambda: self.array)


class Source:
    """A path from the command line. Iterating over it raises nothing: one bad tensor or file costs only itself."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.failures: list[str] = []  # Tensors that could not be read.
        self.passed_over: list[str] = []  # What does not look like a tensor.

    def __iter__(self) -> Iterator[Entry]:
        return self._checked(self.path, self._in_folder() if os.path.isdir(self.path) else self._in_file(self.path))

    def _checked(self, path: str, entries: Iterator[Entry]) -> Iterator[Entry]:
        found, failures = False, len(self.failures)
        with self._noting_failure(path):
            for entry in entries:
                found = True
                yield entry
        if not found and len(self.failures) == failures:
            (self.failures if path == self.path else self.passed_over).append(
                f"{path}: holds no arrays or trace records"
            )

    def _in_folder(self) -> Iterator[Entry]:
        files = []
        for path in sorted(Path(self.path).iterdir()):
            with self._noting_failure(str(path)):
                if reason := _reason_to_pass_over(path):
                    self.passed_over.append(f"{path}: not read: {reason}")
                else:
                    files.append((_execution_order(path), path))
        stems = Counter(path.stem for _, path in files)
        for _, path in sorted(files):
            stem = path.stem if stems[path.stem] == 1 or path.suffix == ".npy" else path.name
            for entry in self._checked(str(path), self._in_file(str(path))):
                # A layer keeps its own name, so that Arm NN's folder can be held against a trace.
                is_layer = path.suffix.lower() == _ARM_NN_SUFFIX and entry.reopen is None
                yield entry if is_layer else entry._replace(name=f"{stem}: {entry.name}" if entry.name else stem)

    def _in_file(self, path: str) -> Iterator[Entry]:
        with open(path, "rb") as file:
            start = file.peek(6)[:6]
            if start == _NPY_SIGNATURE:
                yield from self._in_npy(path, file)
            elif start.startswith(_ZIP_SIGNATURES):
                yield from self._in_npz(path, file)
            elif path.lower().endswith(_NUMPY_SUFFIXES):
                raise ValueError("not a NumPy file: it lacks the format's signature")
            else:
                for record in records_in(file, path):
                    slot = f":{record.output_slot}" if record.output_slot else ""
                    yield Entry(record.layer_name + slot, as_array(record.data))

    def _in_npy(self, path: str, file: io.BufferedReader) -> Iterator[Entry]:
        """Its arrays, of which there are several after repeated `np.save` calls on one open file."""
        end = 0
        for count in itertools.count(1):
            name = f"array {count}" if count > 1 else ""
            try:
                load, end = _npy_array_at(path, end)
            except ValueError as error:
                raise ValueError(f"{name}: {error}" if name else error) from None
            yield from self._fields(path, name, load, mapped=True)
            file.seek(end)
            if not (following := file.read(6)):
                return
            if not _NPY_SIGNATURE.startswith(following):
                rest = os.path.getsize(path) - end
                self.passed_over.append(f"{path}: not read: the last {rest:,} bytes, which are no .npy array")
                return

    def _in_npz(self, path: str, file: io.BufferedReader) -> Iterator[Entry]:
        with np.load(file, allow_pickle=False) as archive:
            members = archive.zip.infolist()
            if before := min((member.header_offset for member in members), default=0):
                self.failures.append(f"{path}: the first {before:,} bytes are an earlier archive, which is not read")
            for member in members:  # Not by name, as an archive that was appended to may hold one twice.
                name = member.filename.removesuffix(".npy")
                with self._noting_failure(f"{path}: '{name}'"), archive.zip.open(member) as stream:
                    values = np.lib.format.read_array(stream, allow_pickle=False)
                    yield from self._fields(path, name, values.view, mapped=False)

    def _fields(self, path: str, name: str, load: Callable[[], NDArray[Any]], mapped: bool) -> Iterator[Entry]:
        """The array itself, or each field of a structured one."""
        values = load()
        if values.dtype.names:
            for field in values.dtype.names:
                inner = f"{name}.{field}" if name else field
                yield from self._fields(path, inner, functools.partial(_field_of, load, field), mapped)
            return
        with self._noting_failure(f"{path}: '{name}'" if name else path):
            yield Entry(name, as_array(values), functools.partial(_reopened, path, load) if mapped else None)

    @contextlib.contextmanager
    def _noting_failure(self, subject: str) -> Iterator[None]:
        try:
            yield
        except TraceError as error:
            self.failures.append(str(error))
        except Exception as error:  # NumPy and zipfile answer damaged files with a dozen types.
            self.failures.append(f"{subject}: {_cause(error)}")


def holds_tensors(path: str) -> bool:
    """Whether it is a folder with dumps or traces directly in it."""
    try:
        return not all(map(_reason_to_pass_over, Path(path).iterdir()))
    except OSError:
        return False


def name_unread(sources: Sequence[Source]) -> None:
    """Name what was not read on standard error, below the results."""
    complain_below_results(problem for source in sources for problem in (*source.passed_over, *source.failures))


def _npy_array_at(path: str, start: int) -> tuple[Callable[[], NDArray[Any]], int]:
    """A function that maps the array whose header begins at `start`, and where that array ends."""
    with open(path, "rb") as file:
        file.seek(start)
        major, _ = np.lib.format.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"has version {major} of the .npy format, which is unknown")
        # Version 3 differs from 2 only in the encoding of field names.
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise ValueError(f"{_PICKLED}; anything after it is not read")
    if min(shape, default=0) < 0:
        raise ValueError(f"has the impossible shape {shape}")
    end = offset + math.prod(shape) * dtype.itemsize
    if end > os.path.getsize(path):
        raise ValueError("is cut off: it is shorter than its header says")
    if end == offset:  # There is nothing to map.
        return functools.partial(np.empty, shape, dtype), end
    return lambda: np.memmap(path, dtype, "r", offset, shape, "F" if fortran_order else "C"), end


def _field_of(load: Callable[[], NDArray[Any]], field: str) -> NDArray[Any]:
    return load()[field]


def _reopened(path: str, load: Callable[[], NDArray[Any]]) -> Array:
    try:
        return as_array(load())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {_cause(error)}") from None


def _execution_order(path: Path) -> tuple[int, list[Any]]:
    return path.stat().st_mtime_ns, by_number(path.name)


def _reason_to_pass_over(path: Path) -> str:
    """Nothing for a file of a folder that has the name of a tensor's file, or the start of one."""
    if not path.is_file():
        return "a folder within the folder" if path.is_dir() else "not a regular file"
    if path.suffix.lower() in (*_NUMPY_SUFFIXES, _ARM_NN_SUFFIX):
        return ""
    if path.name.startswith("."):  # Such as a dump that is still being written.
        return "a hidden file"
    try:
        with open(path, "rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError as error:
        return _cause(error)
    if start.startswith(_NPY_SIGNATURE) or '"layerGuid"' in start.decode(json.detect_encoding(start), "replace"):
        return ""
    return "not a .npy, .npz or trace file"


def _cause(error: Exception) -> str:
    return _PICKLED if "Object arrays" in str(error) else cause_of(error)
