"""From a user's tensor to 8-bit pixels."""

import math

import numpy as np

from .._backends import measure
from .._kernels import Array
from .._stats import Need
from .base import Pixels

MOST_PIXELS = 2**26
_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_CHANNELS = (1, 3, 4)
_BLOCK = 2**18

ValueRange = tuple[float, float]


def resolve_layout(shape: tuple[int, ...], layout: object) -> str:
    """Checks the shape against the layout, which is inferred if None."""
    if layout is None:
        ends = {2: ["HW"], 3: ["CHW", "HWC"], 4: ["NCHW", "NHWC"]}.get(len(shape), [])
        fitting = [name for name in ends if "C" not in name or shape[name.index("C")] in _CHANNELS]
        if len(fitting) != 1:
            choices = " or ".join(fitting) or "one of " + ", ".join(_LAYOUTS) + ", with 1, 3 or 4 channels"
            raise ValueError(f"cannot tell the channels in shape {shape}: pass layout= as {choices}")
        return fitting[0]
    if not isinstance(layout, str) or layout.upper() not in _LAYOUTS:
        raise ValueError(f"layout= must be one of {', '.join(_LAYOUTS)}, not {layout!r}")
    if len(layout) != len(shape):
        raise ValueError(f"shape {shape} does not fit layout={layout!r}")
    if dict(zip(layout.upper(), shape, strict=True)).get("C", 1) not in _CHANNELS:
        raise ValueError(f"shape {shape} with layout={layout!r} does not have 1, 3 or 4 channels")
    return layout.upper()


def check_size(shape: tuple[int, ...], layout: str) -> None:
    pixels = math.prod(length for axis, length in zip(layout, shape, strict=True) if axis != "C")
    if pixels > MOST_PIXELS:
        raise ValueError(f"shape {shape} has {pixels:,} pixels; the limit for one call is {MOST_PIXELS:,} (64 Mi)")


def to_pixels(array: Array, layout: str, value_range: ValueRange | None, *, stretch: bool = False) -> list[Pixels]:
    """NaN and masked elements become black. `stretch` uses the full brightness whatever the values are."""
    low, high = value_range or _choose_range(array, stretch)
    flat = np.empty(array.data.size, np.uint8)
    start = 0
    # In halves, as the width of a float64 range may overflow.
    scale = 0.5 if math.isinf(high - low) else 1.0
    width = high * scale - low * scale or 1.0
    with np.errstate(all="ignore"):
        for block in array.in_order(_BLOCK):
            shares = (block.astype(np.float64) * scale - low * scale) / width
            flat[start : start + len(block)] = np.rint(np.fmin(np.fmax(shares, 0.0), 1.0) * 255)
            start += len(block)
    pixels = flat.reshape(array.shape)
    if array.mask is not None:
        pixels[array.mask] = 0
    missing = [axis for axis in "NC" if axis not in layout]
    axes = layout + "".join(missing)
    batch = pixels.reshape(pixels.shape + (1,) * len(missing)).transpose([axes.index(axis) for axis in "NHWC"])
    return [(*image.shape, image.tobytes()) for image in batch]


def _choose_range(array: Array, stretch: bool) -> ValueRange:
    moments = measure(array, Need.RANGE).moments
    if not moments.finite:
        return 0.0, 1.0
    natural = 255.0 if "int" in array.type_name else 1.0
    fits = moments.least >= 0 and moments.greatest <= natural
    if fits and (not stretch or moments.least == moments.greatest):
        return 0.0, natural
    return float(moments.least), float(moments.greatest)
