"""Snapshots of a network's tensors and their gradients, in the manner of MyCaffe's blob report."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._backends import local_shard
from .._base.display import number, printable, shape_text, table
from .._kernels import resolved
from .._stats import Moments, Need

# A blob's fields, by the pass that decides them.
_FORWARD = ("name", "size", "blob_type", "location", "data_min", "data_max", "data_nan_count", "data_inf_count")
_BACKWARD = ("diff_min", "diff_max", "diff_nan_count", "diff_inf_count")


class BlobType(enum.Enum):
    """What a tensor is for: data that flows through, a parameter, or a layer's own scratch."""

    DATA = enum.auto()
    PARAM = enum.auto()
    INTERNAL = enum.auto()


class Location(enum.Enum):
    """Where a tensor stands: BOTTOM is a layer's input, TOP its output."""

    NONE = enum.auto()
    BOTTOM = enum.auto()
    TOP = enum.auto()


@dataclass(frozen=True)
class Finding:
    """A NaN or Inf in a blob: its `name`, and the `kind`, "data nan", "data inf", "diff nan" or "diff inf"."""

    name: str
    kind: str


@dataclass(frozen=True, init=False)
class BlobDebugInformation:
    """An immutable snapshot of a tensor (`data`) and its gradient (`diff`). It keeps no reference to either.

    `size` is the shape. The minima and maxima are those of the finite values, and None where there are none.
    """

    name: str
    size: tuple[int, ...]
    blob_type: BlobType
    location: Location
    data_min: float | None
    data_max: float | None
    data_nan_count: int
    data_inf_count: int
    diff_min: float | None
    diff_max: float | None
    diff_nan_count: int
    diff_inf_count: int

    def __init__(
        self,
        name: str,
        data: Any,
        diff: Any = None,
        *,
        blob_type: BlobType = BlobType.DATA,
        location: Location = Location.NONE,
    ) -> None:
        if not (isinstance(name, str) and isinstance(blob_type, BlobType) and isinstance(location, Location)):
            raise TypeError("name must be a string, blob_type a BlobType and location a Location")
        shape, data_moments = _look_at(data)
        diff_shape, diff_moments = (shape, Moments()) if diff is None else _look_at(diff)
        if diff_shape != shape:
            raise ValueError(f"blob '{printable(name)}': the data has shape {shape}, but its gradient has {diff_shape}")
        vars(self).update(vars(blob_of_moments(name, shape, blob_type, location, data_moments, diff_moments)))

    def compare(self, other: BlobDebugInformation, *, rtol: float = 0, atol: float = 0) -> bool:
        """Whether all fields are equal; minima and maxima within `atol + rtol * abs(other's)`."""
        return self._agrees(other, _FORWARD + _BACKWARD, rtol, atol)

    def detect_first_nan(self) -> Finding | None:
        """A NaN or Inf in the data, else in the gradient, else None."""
        return self._detect("data", "diff")

    def detect_last_nan(self) -> Finding | None:
        """A NaN or Inf in the gradient, else in the data, else None."""
        return self._detect("diff", "data")

    def __str__(self) -> str:
        name, kind, location, size, *cells = self._cells()
        numbers = "data [{}, {}] nan={} inf={}; diff [{}, {}] nan={} inf={}".format(*cells)
        return f"{printable(name)} ({kind}, {location}, {size}): {numbers}"

    def _agrees(self, other: BlobDebugInformation, fields: tuple[str, ...], rtol: float, atol: float) -> bool:
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"rtol and atol must not be negative, got {rtol} and {atol}")
        for field in fields:
            mine, theirs = getattr(self, field), getattr(other, field)
            is_extreme = field.endswith(("_min", "_max")) and None not in (mine, theirs)
            if mine != theirs and not (is_extreme and abs(mine - theirs) <= atol + rtol * abs(theirs)):
                return False
        return True

    def _detect(self, *parts: str) -> Finding | None:
        for part in parts:
            for value in ("nan", "inf"):
                if getattr(self, f"{part}_{value}_count"):
                    return Finding(self.name, f"{part} {value}")
        return None

    def _cells(self) -> list[str]:
        cells = [self.name, self.blob_type.name, self.location.name, shape_text(self.size)]
        cells += [number(self.data_min), number(self.data_max), str(self.data_nan_count), str(self.data_inf_count)]
        cells += [number(self.diff_min), number(self.diff_max), str(self.diff_nan_count), str(self.diff_inf_count)]
        return cells


class DebugInformation:
    """A network's blobs in execution order. Its `str()` is a table."""

    def __init__(self, blobs: Iterable[BlobDebugInformation] = ()) -> None:
        self._blobs: list[BlobDebugInformation] = []
        for blob in blobs:
            self.add(blob)

    def add(self, blob: BlobDebugInformation) -> None:
        """Append the next blob."""
        if not isinstance(blob, BlobDebugInformation):
            raise TypeError(f"expected a BlobDebugInformation, not {type(blob).__name__}")
        self._blobs.append(blob)

    def __iter__(self) -> Iterator[BlobDebugInformation]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)

    def compare(self, other: DebugInformation, *, rtol: float = 0, atol: float = 0) -> bool:
        """Whether both have the same blobs in the same order, within the tolerance."""
        return self.first_difference(other, rtol=rtol, atol=atol) is None

    def first_difference(self, other: DebugInformation, *, rtol: float = 0, atol: float = 0) -> str | None:
        """The name of the blob at which two runs part, or None.

        That is the first blob whose data differs, or that one side lacks. If all data agrees, it is the last blob whose
        gradient differs, as gradients are computed from the back.
        """
        pairs = list(itertools.zip_longest(self, other))
        for fields, in_order in ((_FORWARD, pairs), (_BACKWARD, pairs[::-1])):
            for mine, theirs in in_order:
                if mine is None or theirs is None or not mine._agrees(theirs, fields, rtol, atol):
                    return (mine or theirs).name
        return None

    def detect_first_nan(self) -> Finding | None:
        """The first NaN or Inf from the front: where a forward pass went wrong."""
        return next(filter(None, (blob.detect_first_nan() for blob in self._blobs)), None)

    def detect_last_nan(self) -> Finding | None:
        """The first NaN or Inf from the back: where a backward pass went wrong."""
        return next(filter(None, (blob.detect_last_nan() for blob in reversed(self._blobs))), None)

    def __str__(self) -> str:
        header = ["name", "type", "location", "size"]
        header += [f"{part} {field}" for part in ("data", "diff") for field in ("min", "max", "nan", "inf")]
        return table(header, [blob._cells() for blob in self._blobs], "<<<<>>>>>>>>")


def blob_of_moments(
    name: str, size: tuple[int, ...], blob_type: BlobType, location: Location, data: Moments, diff: Moments
) -> BlobDebugInformation:
    """A blob of tensors that are measured already."""
    blob = object.__new__(BlobDebugInformation)
    fields = vars(blob)  # Past the frozen dataclass's guard.
    fields.update(name=name, size=size, blob_type=blob_type, location=location)
    for part, moments in (("data", data), ("diff", diff)):
        fields[f"{part}_min"] = moments.least if moments.finite else None
        fields[f"{part}_max"] = moments.greatest if moments.finite else None
        fields[f"{part}_nan_count"], fields[f"{part}_inf_count"] = moments.nans, moments.infs
    return blob


def _look_at(value: Any) -> tuple[tuple[int, ...], Moments]:
    shard = local_shard(value)
    return shard.shape, resolved(shard.measure(Need.RANGE)).moments
