"""Turns Pillow images into arrays of what they show. NumPy alone would give a palette's indices."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._records.pixels import MODES, ValueRange, check_size


def is_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def as_it_looks(value: Any, layout: Any) -> tuple[Any, Any, ValueRange | None]:
    """An image or a list of them as an array, with its layout and any scale of its own. Other values pass through."""
    if is_image(value):
        channels = _channels(value)
        return _converted(value, channels), "HW" if channels == 1 else "HWC", _own_scale([value])
    if not (isinstance(value, list | tuple) and value and all(map(is_image, value))):
        return value, layout, None
    channels = max(map(_channels, value))
    if channels > 1:  # Grey images may be a batch or the planes of one picture, so their layout stays the user's.
        layout = "NHWC"
    return [_converted(image, channels) for image in value], layout, _own_scale(value)


def planes(image: Any, dims: tuple[int, ...]) -> NDArray[Any]:
    """The image in the layout CHW, with the channels that `dims` asks for."""
    channels, height, width = dims
    if (image.height, image.width) != (height, width):
        raise ValueError(f"an image of height {image.height} and width {image.width} does not fit dims {dims}")
    return np.atleast_3d(_converted(image, channels)).transpose(2, 0, 1)


def _is_deep(image: Any) -> bool:
    """Whether it is grey with more than 8 bits."""
    return bool(image.mode.startswith(("I", "F")))


def _channels(image: Any) -> int:
    if _is_deep(image):
        return 1
    if image.has_transparency_data:
        return 4
    return 1 if image.mode in ("1", "L") else 3


def _converted(image: Any, channels: int) -> NDArray[Any]:
    check_size(image.size, "HW")
    if not _is_deep(image):
        return np.asarray(image.convert(MODES[channels]))
    if channels > 1:
        raise ValueError(f"an image of mode {image.mode} would be clipped to 8 bits in colour: log it alone, as grey")
    return np.asarray(image)


def _own_scale(images: Any) -> ValueRange | None:
    return (0.0, 65535.0) if all(image.mode.startswith("I;16") for image in images) else None
