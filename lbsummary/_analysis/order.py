"""The model's order, as far as the records show it."""

import re
from collections.abc import Iterable

_BLOCK = re.compile(r".*?\b\d+\.")


def block_of(name: str) -> str:
    """The outermost numbered module that a name lies in, such as `encoder.layers.3.`, or nothing."""
    return match[0] if (match := _BLOCK.match(name + ".")) else ""


class Order:
    """Names in the order in which they were recorded. One that appears late, or from another rank, finds its place."""

    def __init__(self) -> None:
        self._following: dict[str | None, str | None] = {None: None}
        self._last: str | None = None
        self._last_in_block: dict[str, str] = {}
        self._places: dict[str, int] | None = {}

    def extend(self, names: Iterable[str], from_the_start: bool) -> None:
        """`names` are those of one step, in order. Without `from_the_start`, their beginning may be missing."""
        previous = None if from_the_start else self._last
        passed: set[str] = set()
        for name in names:
            block = block_of(name)
            if name not in self._following:
                is_out_of_place = block_of(previous or "") != block and (block in passed or not from_the_start)
                self._insert(name, block, self._last_in_block.get(block, previous) if is_out_of_place else previous)
            previous = name
            passed.add(block)

    @property
    def places(self) -> dict[str, int]:
        if self._places is None:
            self._places, name = {}, self._following[None]
            while name is not None:
                self._places[name], name = len(self._places), self._following[name]
        return self._places

    def _insert(self, name: str, block: str, previous: str | None) -> None:
        if block and self._last_in_block.get(block, previous) == previous:
            self._last_in_block[block] = name
        self._following[name], self._following[previous] = self._following[previous], name
        if previous == self._last:
            self._last = name
        self._places = None
