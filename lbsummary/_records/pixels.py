"""From a user's tensor to 8-bit pixels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._kernels import Array, NumpyKernel
from .._stats import Moments, Need
from .base import Pixels

MOST_PIXELS = 2**26
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, for each number of channels that an image may have.
_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_BLOCK = 2**18

ValueRange = tuple[float, float]  # The least and the greatest.


def resolve_layout(shape: tuple[int, ...], layout: object) -> str:
    """Checks the shape against the layout, which is inferred if None."""
    if layout is None:
        ends = {2: ["HW"], 3: ["CHW", "HWC"], 4: ["NCHW", "NHWC"]}.get(len(shape), [])
        fitting = [name for name in ends if "C" not in name or shape[name.index("C")] in MODES]
        if len(fitting) != 1:
            choices = " or ".join(fitting) if fitting else f"one of {', '.join(_LAYOUTS)}, with 1, 3 or 4 channels"
            raise ValueError(f"cannot tell the channels in shape {shape}: pass layout= as {choices}")
        return fitting[0]
    if not isinstance(layout, str) or layout.upper() not in _LAYOUTS:
        raise ValueError(f"layout= must be one of {', '.join(_LAYOUTS)}, not {layout!r}")
    if len(layout) != len(shape):
        raise ValueError(f"shape {shape} does not fit layout={layout!r}")
    if dict(zip(layout.upper(), shape, strict=True)).get("C", 1) not in MODES:
        raise ValueError(f"shape {shape} with layout={layout!r} does not have 1, 3 or 4 channels")
    return layout.upper()


def check_size(shape: tuple[int, ...], layout: str) -> None:
    pixels = math.prod(length for axis, length in zip(layout, shape, strict=True) if axis != "C")
    if pixels > MOST_PIXELS:
        raise ValueError(f"shape {shape} has {pixels:,} pixels; the limit for one call is {MOST_PIXELS:,} (64 Mi)")


def as_nhwc(elements: NDArray[Any], layout: str) -> NDArray[Any]:
    """The same elements in the layout NHWC."""
    missing = [axis for axis in "NC" if axis not in layout]
    axes = layout + "".join(missing)
    return elements.reshape(elements.shape + (1,) * len(missing)).transpose([axes.index(axis) for axis in "NHWC"])


def levels_by(array: Array, convert: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[np.uint8]:
    """`convert` takes a block of elements at a time to the range from 0 to 255. Masked elements become 0."""
    flat = np.empty(array.data.size, np.uint8)
    start = 0
    for block in array.in_order(_BLOCK):
        flat[start : start + len(block)] = convert(block)
        start += len(block)
    levels = flat.reshape(array.shape)
    if array.mask is not None:
        levels[array.mask] = 0
    return levels


class Scale(NamedTuple):
    """How one call's values became pixels."""

    shown: ValueRange  # The values of black and of white.
    held: ValueRange  # The least finite value and the greatest.
    stretched: bool


class Tile(NamedTuple):
    """One image of a gallery, with what it takes to put it on another scale."""

    pixels: Pixels
    scale: tuple[Any, ...] = ()  # The fields of a Scale. Without one, the pixels are final.
    detail: bytes = b""  # Where the values fill little of their scale: the image stretched over them.
    fixed: bytes = b""  # A bit for each element that is not finite or is masked, if there are any.

    def footprint(self) -> int:
        *_, data = self.pixels
        return len(data) + len(self.detail) + len(self.fixed)


def stretched_pixels(array: Array, layout: str) -> list[Pixels]:
    """With the full brightness, whatever the values are."""
    moments, natural = _range_of(array), _natural_range(array)
    least, greatest = held = (float(moments.least), float(moments.greatest)) if moments.finite else (0.0, 1.0)
    black, white = natural
    flat = black <= least == greatest <= white
    return [_packed(image) for image in as_nhwc(_levels(array, natural if flat else held), layout)]


def to_tiles(array: Array, layout: str, value_range: ValueRange | None, look: ValueRange | None = None) -> list[Tile]:
    """NaN and masked elements become black. `look` is the scale of an image that has one of its own."""
    moments = None if value_range else _range_of(array)
    if moments is None or not moments.finite:
        return [Tile(_packed(image)) for image in as_nhwc(_levels(array, value_range or (0.0, 1.0)), layout)]
    least, greatest = held = look or (float(moments.least), float(moments.greatest))
    black, white = natural = _natural_range(array)
    stretched = least < black or greatest > white
    scale = Scale(held if stretched else natural, held, stretched)
    tiles = [Tile(_packed(image), tuple(scale)) for image in as_nhwc(_levels(array, scale.shown), layout)]
    # A dim image has few levels, which would show as bands if a shared scale brightened it.
    if not stretched and "float" in array.type_name and greatest - least < 0.5:
        details = as_nhwc(_levels(array, held), layout)
        tiles = [tile._replace(detail=image.tobytes()) for tile, image in zip(tiles, details, strict=True)]
    if moments.nonfinite or array.mask is not None:
        fixed = ~np.isfinite(array.widen())
        if array.mask is not None:
            fixed |= array.mask
        marks = as_nhwc(fixed, layout)
        tiles = [tile._replace(fixed=np.packbits(mark).tobytes()) for tile, mark in zip(tiles, marks, strict=True)]
    return tiles


def on_one_scale(tiles: Sequence[Tile]) -> list[Pixels]:
    """If any tile was stretched, all are, over the values of all. Each pixel is then within one level of exact."""
    scales = [Scale(*tile.scale) for tile in tiles if tile.scale]
    if not any(scale.stretched for scale in scales):
        return [tile.pixels for tile in tiles]
    shared = min(min(scale.held) for scale in scales), max(max(scale.held) for scale in scales)
    return [_rescaled(tile, shared) if tile.scale else tile.pixels for tile in tiles]


def _rescaled(tile: Tile, shared: ValueRange) -> Pixels:
    scale, (height, width, channels, data) = Scale(*tile.scale), tile.pixels
    if scale.shown == shared:
        return tile.pixels
    # The clip keeps a tiny shared range from turning the ends of a wide scale into Inf.
    low, high = _shares(np.array(scale.held if tile.detail else scale.shown), shared).clip(-1e300, 1e300)
    table = _rounded(np.linspace(low, high, 256))
    levels = table[np.frombuffer(tile.detail or data, np.uint8)]
    if tile.fixed:
        fixed = np.unpackbits(np.frombuffer(tile.fixed, np.uint8), count=len(levels)).view(bool)
        levels[fixed] = np.frombuffer(data, np.uint8)[fixed]
    return height, width, channels, levels.tobytes()


def _range_of(array: Array) -> Moments:
    """A device's image is measured during the flush, which must never wait for Numba to compile."""
    return NumpyKernel().measure(array, Need.RANGE).moments


def _natural_range(array: Array) -> ValueRange:
    return (0.0, 255.0) if "int" in array.type_name else (0.0, 1.0)


def _levels(array: Array, shown: ValueRange) -> NDArray[np.uint8]:
    return levels_by(array, lambda block: _rounded(_shares(block, shown)))


def _shares(values: NDArray[Any], shown: ValueRange) -> NDArray[np.float64]:
    """0 for black and 1 for white."""
    low, high = shown
    factor = 0.5 if math.isinf(high - low) else 1.0  # In halves, as the width of a float64 range may overflow.
    with np.errstate(all="ignore"):
        return (values.astype(np.float64) * factor - low * factor) / (high * factor - low * factor or 1.0)


def _rounded(shares: NDArray[np.float64]) -> NDArray[np.uint8]:
    with np.errstate(all="ignore"):
        levels: NDArray[np.uint8] = np.rint(np.fmin(np.fmax(shares, 0.0), 1.0) * 255).astype(np.uint8)
    return levels


def _packed(image: NDArray[np.uint8]) -> Pixels:
    height, width, channels = image.shape
    return height, width, channels, image.tobytes()
