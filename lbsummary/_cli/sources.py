"""Reads the tensors in a file or folder, one at a time. What is not read is named, and nothing is ever unpickled."""

import contextlib
import functools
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
from ..debug._traces import TraceError, read_trace
from .terminal import InputError, cause_of, complain_below_results

_NUMPY_SUFFIXES = (".npy", ".npz")
_ARM_NN_SUFFIX = ".numpy"  # Arm NN's files for single layers, which hold trace records despite their name.
_SUFFIXES = (*_NUMPY_SUFFIXES, _ARM_NN_SUFFIX, ".jsonl")  # Of the files that are read in a folder.
_PICKLED = "holds an object array, which would have to be unpickled"
# By a part of NumPy's own message, which is obscure or would advise unpickling.
_CAUSES = {
    "Object arrays": _PICKLED,
    "Python objects in dtype": _PICKLED,
    "pickled": "not a NumPy file: it lacks the format's signature",
    "mmap length": "is cut off: it is shorter than its header says",
}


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
            problems = self.failures if path == self.path else self.passed_over
            problems.append(f"{path}: holds no tensors. Only a name that ends in .npy or .npz is read as NumPy's")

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
                if path.suffix.lower() == _ARM_NN_SUFFIX:
                    yield entry
                else:
                    yield entry._replace(name=f"{stem}: {entry.name}" if entry.name else stem)

    def _in_file(self, path: str) -> Iterator[Entry]:
        if not path.lower().endswith(_NUMPY_SUFFIXES):
            for record in read_trace(path):
                slot = f":{record.output_slot}" if record.output_slot else ""
                yield Entry(record.layer_name + slot, as_array(record.data))
            return
        load = functools.partial(np.load, path, mmap_mode="r", allow_pickle=False)
        loaded = load()
        if isinstance(loaded, np.memmap):
            if rest := os.path.getsize(path) - loaded.offset - loaded.nbytes:
                raise ValueError(f"has {rest:,} bytes after its array: save several arrays with np.savez")
            yield from self._fields(path, "", load, mapped=True)
            return
        with loaded as archive:
            has_earlier_part = min((member.header_offset for member in archive.zip.infolist()), default=0) > 0
            if has_earlier_part or len(set(archive.files)) < len(archive.files):
                raise ValueError("was appended to, so NumPy reads only a part: save its arrays with one np.savez")
            for name in archive.files:
                with self._noting_failure(f"{path}: '{name}'"):
                    yield from self._fields(path, name, np.asarray(archive[name]).view, mapped=False)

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
    """Whether it is a folder with NumPy's or Arm NN's files directly in it."""
    try:
        return any(name.lower().endswith((*_NUMPY_SUFFIXES, _ARM_NN_SUFFIX)) for name in os.listdir(path))
    except OSError:
        return False


def name_unread(sources: Sequence[Source]) -> None:
    """Name what was not read on standard error, below the results."""
    complain_below_results(problem for source in sources for problem in (*source.passed_over, *source.failures))


def _field_of(load: Callable[[], NDArray[Any]], field: str) -> NDArray[Any]:
    return load()[field]


def _reopened(path: str, load: Callable[[], NDArray[Any]]) -> Array:
    try:
        return as_array(load())
    except (EOFError, OSError, ValueError) as error:
        raise InputError(f"{path}: {_cause(error)}") from None


def _execution_order(path: Path) -> tuple[int, list[Any]]:
    return path.stat().st_mtime_ns, by_number(path.name)


def _reason_to_pass_over(path: Path) -> str:
    """Empty for a file of a folder that is read."""
    if not path.is_file():
        return "a folder within the folder" if path.is_dir() else "not a regular file"
    if path.suffix.lower() not in _SUFFIXES:
        return f"its name ends in none of {', '.join(_SUFFIXES)}"
    return ""


def _cause(error: Exception) -> str:
    for part, cause in _CAUSES.items():
        if isinstance(error, ValueError) and part in str(error):
            return cause
    return cause_of(error)
