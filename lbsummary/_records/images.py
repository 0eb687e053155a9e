"""The records of images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .base import OVERHEAD, Canvas, Chosen, Key, Pixels, Plain
from .pixels import Tile, on_one_scale

_Order = tuple[int, int, int]  # The rank, the call, and the place in the batch.


@dataclass(slots=True)
class Picture(Chosen):
    """One rank's image."""

    pixels: Pixels
    encoding: str

    def footprint(self) -> int:
        *_, data = self.pixels
        return OVERHEAD + len(data)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.picture("", [self.pixels], self.encoding)


@dataclass(slots=True)
class Gallery(Plain):
    """The first `most` images, in the order of ranks and calls."""

    wall_time: float
    most: int
    images: tuple[tuple[_Order, tuple[Any, ...]], ...]  # Each with the fields of its Tile.

    @classmethod
    def merge(cls, parts: Sequence[Gallery]) -> Gallery:
        most = min(part.most for part in parts)
        images = sorted((image for part in parts for image in part.images), key=lambda image: image[0])
        return cls(parts[0].wall_time, most, tuple(images[:most]))

    def footprint(self) -> int:
        return OVERHEAD + sum(Tile(*fields).footprint() for _, fields in self.images)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.picture("", on_one_scale([Tile(*fields) for _, fields in self.images]), "PNG")
