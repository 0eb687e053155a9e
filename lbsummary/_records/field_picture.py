"""Draws a field's cells in colour, above a labelled bar."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .base import Pixels

NOT_FINITE, MISSING = (255, 0, 255), (190, 190, 190)
# Evenly spaced samples of viridis, the colour map by Nathaniel Smith, Stefan van der Walt and Eric Firing (CC0).
_ANCHORS = np.frombuffer(bytes.fromhex("440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725"), np.uint8)
SCALE = np.stack([np.interp(np.linspace(0, 8, 256), range(9), band) for band in _ANCHORS.reshape(9, 3).T], 1).round()
_PALETTE = np.array([*SCALE, NOT_FINITE, MISSING], np.uint8)
_LEAST_WIDTH, _LEAST_SIDE = 512, 64
# Moves the borders between colours off round numbers, where the order of a cell's sum would decide the colour.
_NUDGE = 1.2345e-4


def draw_field(means: NDArray[np.float64], missing: NDArray[np.bool_], ends: tuple[float, float] | None) -> Pixels:
    """The field is at the top, and each cell is a whole number of pixels. `ends` is None if no value is finite."""
    colours = _levels(means, ends)
    colours[missing] = 257
    colours[~np.isfinite(means)] = 256
    zoom = -(-_LEAST_WIDTH // max(means.shape))
    height, width = (cells * max(zoom, -(-_LEAST_SIDE // cells)) for cells in means.shape)
    field = Image.fromarray(_PALETTE[colours]).resize((width, height), Image.Resampling.NEAREST)
    marks = [(name, code) for name, code in (("NaN or Inf", 256), ("missing", 257)) if (colours == code).any()]
    legend = _legend(max(width, height * 3 // 4, _LEAST_WIDTH), ends, marks)
    sheet = Image.new("RGB", (legend.width, height + legend.height), "white")
    sheet.paste(field, ((legend.width - width) // 2, 0))
    sheet.paste(legend, (0, height))
    return sheet.height, sheet.width, 3, sheet.tobytes()


def _levels(means: NDArray[np.float64], ends: tuple[float, float] | None) -> NDArray[Any]:
    if ends is None or ends[0] == ends[1]:
        return np.full(means.shape, 128, np.uint16)
    scale = 0.5 if max(map(abs, ends)) > 1 else 1.0  # The ends may lie further apart than float64 reaches.
    low, high = ends[0] * scale, ends[1] * scale
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((means * scale - low) / (high - low)).clip(0, 1)
    levels: NDArray[Any] = (shares * 256 + _NUDGE).clip(0, 255).astype(np.uint16)
    return levels


def _legend(width: int, ends: tuple[float, float] | None, marks: list[tuple[str, int]]) -> Image.Image:
    """Its size does not depend on what it says, so the field stays in place from step to step."""
    em = width // 24  # Still legible in one of TensorBoard's small cards.
    legend, font = Image.new("RGB", (width, 9 * em // 2), "white"), ImageFont.load_default(em)
    pen, left, right = ImageDraw.Draw(legend), em // 2, width - em // 2
    if ends is not None:
        bar = _PALETTE[None, :256] if ends[0] < ends[1] else _PALETTE[None, 128:129]
        legend.paste(Image.fromarray(bar).resize((right - left, em), Image.Resampling.NEAREST), (left, em // 2))
        for share, text in _labels(*ends).items():
            x = left + share * (right - 1 - left)
            pen.line([(x, 1.5 * em), (x, 1.75 * em)], "black", max(1, em // 12))
            pen.text((x - share * pen.textlength(text, font), 1.75 * em), text, "black", font)
    for place, (name, code) in enumerate(marks):
        x = left + place * 8 * em
        pen.rectangle([(x, 3.25 * em), (x + em, 4.25 * em)], tuple(_PALETTE[code].tolist()))
        pen.text((x + 1.4 * em, 3.15 * em), name, "black", font)
    return legend


def _labels(low: float, high: float) -> dict[float, str]:
    """By their place along the bar, with enough digits to be right within a hundredth of it."""
    if low == high:
        return {0.5: f"{low:.6g}"}
    half = high / 2 - low / 2
    values = {0.0: low, 0.5: low + half if abs(low + half) > half / 1000 else 0.0, 1.0: high}
    for digits in range(4, 18):
        labels = {share: f"{value + 0.0:.{digits}g}" for share, value in values.items()}
        if all(abs(float(labels[share]) - value) <= half / 50 for share, value in values.items()):
            break
    if max(map(len, labels.values())) > 12:  # Three would run into each other.
        del labels[0.5]
    return labels
