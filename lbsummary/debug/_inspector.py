"""The inspector looks into one tensor, in the manner of MXNet's."""

import enum
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._backends import local_shard
from .._base.display import position_text, printable
from .._kernels import Array
from ._dumps import write_dump
from ._prompts import InspectorManager, commands, count_visit

_MOST_SHOWN = 1000
_EDGE = 3  # The elements that are shown at each end of a long axis.


class Checker(enum.Enum):
    """Ready-made tests for `check_value`. FINITE means not infinite, so NaN passes; NORMAL excludes both."""

    NEGATIVE = enum.auto()
    POSITIVE = enum.auto()
    ZERO = enum.auto()
    NAN = enum.auto()
    INF = enum.auto()
    POSITIVE_INF = enum.auto()
    NEGATIVE_INF = enum.auto()
    FINITE = enum.auto()
    NORMAL = enum.auto()
    ABNORMAL = enum.auto()


_PREDICATES: dict[Checker, Callable[[NDArray[Any]], Any]] = {
    Checker.NEGATIVE: lambda values: values < 0,
    Checker.POSITIVE: lambda values: values > 0,
    Checker.ZERO: lambda values: values == 0,
    Checker.NAN: np.isnan,
    Checker.INF: np.isinf,
    Checker.POSITIVE_INF: np.isposinf,
    Checker.NEGATIVE_INF: np.isneginf,
    Checker.FINITE: lambda values: ~np.isinf(values),
    Checker.NORMAL: np.isfinite,
    Checker.ABNORMAL: lambda values: ~np.isfinite(values),
}


class TensorInspector:
    """An inspector prints, checks and dumps a tensor, and never changes it. One on the host is viewed, not copied.

    A prompt returns instead of waiting at the end of input, and on every rank but 0.
    """

    def __init__(self, value: Any) -> None:
        self._fetch = local_shard(value).kept()

    @property
    def _array(self) -> Array:
        return self._fetch()

    def to_string(self) -> str:
        """The type, the shape and the values, which are abbreviated past 1,000."""
        return _render(self._array, abbreviate=True)

    def print_string(self) -> None:
        """Print `to_string()`."""
        print(self.to_string())

    def check_value(
        self, checker: Checker | Callable[[NDArray[Any]], Any], interactive: bool = False, tag: str = ""
    ) -> NDArray[np.intp]:
        """The (n, ndim) coordinates at which `checker`, a Checker or a vectorised predicate, holds.

        With `interactive`, a prompt takes `p` (print them), `b` (go on) or `s` (skip all later prompts).
        """
        predicate = _PREDICATES[checker] if isinstance(checker, Checker) else checker
        if not callable(predicate):
            raise TypeError(f"checker must be a Checker or a function of an array, not {checker!r}")
        values = self._array.widen().view()
        values.flags.writeable = False
        holds = np.asarray(predicate(values))
        if holds.shape != values.shape:
            raise ValueError(f"the checker must give one answer for each element: got {holds.shape} for {values.shape}")
        found = np.argwhere(holds if self._array.mask is None else np.logical_and(holds, ~self._array.mask))
        manager = InspectorManager.get()
        visit = count_visit(manager.check_value_tag_counter, tag)
        if not interactive:
            return found
        title = f"Check '{printable(tag)}', visit {visit}: {len(found)} of {values.size} values match."
        menu = "p: print coordinates, b: go on, s: skip all checks"
        for command in commands(title, menu, "check_value_skip_all"):
            if command == "p":
                print("\n".join(map(position_text, found.tolist())) or "none")
            else:
                print(f"'{printable(command)}' is not a command.")
        return found

    def interactive_print(self, tag: str = "") -> None:
        """Prompt for a position such as `1,2`, `e` (all), `d` (dump), `b` (go on) or `s` (skip all later prompts)."""
        visit = count_visit(InspectorManager.get().interactive_print_tag_counter, tag)
        title = f"Tensor '{printable(tag)}', visit {visit}: {self._array.type_name}, shape {self._array.shape}."
        menu = "a position such as 1,2, e: all, d: dump, b: go on, s: skip all"
        for command in commands(title, menu, "interactive_print_skip_all"):
            try:
                if command == "e":
                    print(_render(self._array, abbreviate=False))
                elif command == "d":
                    print(f"Wrote {self.dump_to_file(tag or 'tensor')}")
                else:
                    print(_render(self._part(command), abbreviate=True))
            except (OSError, ValueError) as error:
                print(printable(str(error)))

    def dump_to_file(self, tag: str, directory: str | os.PathLike[str] = ".") -> Path:
        """Write `<tag>_<visit>.npy`, with `_rank<R>` before the extension in a job of several ranks.

        The file is whole or absent, and always directly in `directory`. A visit whose file exists is passed over.
        """
        counter = InspectorManager.get().dump_to_file_tag_counter
        return write_dump(self._array, tag, Path(directory), lambda: count_visit(counter, tag))

    def _part(self, position: str) -> Array:
        shape = self._array.shape
        try:
            index = tuple(int(word) for word in position.strip("[]()").replace(",", " ").split())
        except ValueError:
            raise ValueError(f"'{position}' is neither a command nor a position.") from None
        if len(index) > len(shape) or not all(0 <= at < length for at, length in zip(index, shape, strict=False)):
            raise ValueError(f"Position {position_text(index)} is outside shape {shape}.")
        part: Any = (*index, ...)
        return self._array.view(lambda data: data[part])


def _render(array: Array, abbreviate: bool) -> str:
    if abbreviate and array.data.size > _MOST_SHOWN:
        shown, edge = _ends_of(array)
        options: dict[str, Any] = {"threshold": 0, "edgeitems": edge}
    else:
        shown, options = array, {"threshold": sys.maxsize}
    values = shown.widen()
    if shown.mask is not None:
        values = np.where(shown.mask, "--", values.astype(str))
        options["formatter"] = {"all": str}
    text = np.array2string(values, separator=", ", floatmode="unique", **options)
    return f"{array.type_name}, shape {array.shape}\n{text}"


def _ends_of(array: Array) -> tuple[Array, int]:
    """The array without its middle, so that only what is shown gets widened, and how long each end is.

    One element stays between the ends, for which NumPy puts "...".
    """
    has_room = math.prod(min(length, 2 * _EDGE) for length in array.shape) <= 2 * _MOST_SHOWN
    edge = _EDGE if has_room else 1
    kept = [_places_at_the_ends(length, edge) for length in array.shape]
    if math.prod(map(len, kept)) <= 8 * _MOST_SHOWN:
        return array.view(lambda data: data[np.ix_(*kept)]), edge
    # With many short axes, those of the flat sequence.
    places = np.unravel_index(_places_at_the_ends(array.data.size, _EDGE), array.shape)
    return array.view(lambda data: data[places]), _EDGE


def _places_at_the_ends(length: int, edge: int) -> list[int]:
    if length <= 2 * edge:
        return list(range(length))
    return [*range(edge + 1), *range(length - edge, length)]
