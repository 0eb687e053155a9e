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
        array = _converted(value, channels)
        return array, "HW" if channels == 1 else "HWC", _look([value], [array])
    if not (isinstance(value, list | tuple) and value and all(map(is_image, value))):
        return value, layout, None
    channels = max(map(_channels, value))
    arrays = [_converted(image, channels) for image in value]
    # Grey images may be a batch or the planes of one picture, so their layout stays the user's.
    return arrays, layout if channels == 1 else "NHWC", _look(value, arrays)


def planes(image: Any, dims: tuple[int, ...]) -> NDArray[Any]:
    """The image in the layout CHW, with the channels that `dims` asks for."""
    if (image.height, image.width) != dims[1:]:
        raise ValueError(f"an image of height {image.height} and width {image.width} does not fit dims {dims}")
    if _is_wide(image) and dims[0] == 3:
        return np.stack([_converted(image, 1)] * 3)
    return np.atleast_3d(_converted(image, dims[0])).transpose(2, 0, 1)


def _is_wide(image: Any) -> bool:
    """Whether it is grey with more than 8 bits, which Pillow's conversions would clip."""
    return bool(image.mode.startswith(("I", "F")))


def _channels(image: Any) -> int:
    if _is_wide(image):
        return 1
    colours = image.palette.mode if image.mode == "P" and image.palette else image.mode
    if "transparency" in image.info or image.mode in ("LA", "La", "PA") or colours in ("RGBA", "RGBa"):
        return 4
    return 1 if image.mode in ("1", "L") else 3


def _converted(image: Any, channels: int) -> NDArray[Any]:
    check_size(image.size, "HW")
    if _is_wide(image) and channels == 1:
        return np.asarray(image)
    if _is_wide(image):
        grey = np.asarray(image)
        white = (_look([image], [grey]) or (0, 255))[1]
        levels = np.nan_to_num(grey * (255 / white)).clip(0, 255).round().astype(np.uint8)
        image = sys.modules["PIL.Image"].fromarray(levels)
    # Pillow has no direct conversion between some modes.
    way = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "HSV": "RGB", "YCbCr": "RGB"}.get(image.mode)
    return np.asarray((image.convert(way) if way else image).convert(MODES[channels]))


def _look(images: Any, arrays: list[NDArray[Any]]) -> ValueRange | None:
    """The scale of 16-bit and float images. For values that fit the usual scale of their type, or none, it is None."""
    if not all(_is_wide(image) and array.size for image, array in zip(images, arrays, strict=True)):
        return None
    least = min(np.fmin.reduce(array, None) for array in arrays)
    greatest = max(np.fmax.reduce(array, None) for array in arrays)
    if all(image.mode.startswith("I;16") for image in images) and greatest > 255:
        return 0.0, 65535.0
    return (0.0, 255.0) if all(image.mode == "F" for image in images) and least >= 0 and 1 < greatest <= 255 else None
