"""Draws a field's cells in colour, above a labelled bar."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from .base import Pixels
from .drawing import (
    CARD_HEIGHT,
    CARD_WIDTH,
    INK,
    MISSING,
    NOT_FINITE,
    RED,
    WHITE,
    Colour,
    draw_swatches,
    lettering,
    put,
    ramp,
    text_width,
)

_SHADES = 256
SCALE = ramp(_SHADES)
_MIDDLE_SHADE = _SHADES // 2  # For a field that is constant.
_LEAST_WIDTH, _LEAST_SIDE = 512, 64
_EM, _NOTE_EM, _LEGEND_HEIGHT = 14, 13, 62  # In the card's pixels.
_STRIPE, _STRIPE_PERIOD = 2, 6  # Likewise.
# Moves the borders between colours off round numbers, where the order of a cell's sum would decide the colour.
_NUDGE = 1.2345e-4


def draw_field(
    values: NDArray[np.float64],
    missing: NDArray[np.bool_],
    rough: NDArray[np.bool_],
    ends: tuple[float, float] | None,
    note: str,
) -> Pixels:
    """The field, with a whole number of pixels for each cell, above its legend. Without `ends` there is no bar.

    `rough` cells are hatched. The `note` must hold none of the user's text, as the font is only ASCII.
    """
    not_finite = ~np.isfinite(values)
    colours = SCALE[_levels(values, ends)]
    colours[missing] = MISSING
    colours[not_finite] = NOT_FINITE
    side = math.ceil(_LEAST_WIDTH / max(values.shape))
    tall, wide = (max(side, math.ceil(_LEAST_SIDE / cells)) for cells in values.shape)  # Of a cell, in pixels.
    field = colours.repeat(tall, 0).repeat(wide, 1)
    height, width = field.shape[:2]
    zoom = max(max(width, _LEAST_WIDTH) / CARD_WIDTH, height / (CARD_HEIGHT - _LEGEND_HEIGHT))
    if rough.any():
        stripes = np.add.outer(range(height), range(width)) % round(_STRIPE_PERIOD * zoom) < _STRIPE * zoom
        field[stripes & rough.repeat(tall, 0).repeat(wide, 1)] = RED
    marks = [
        (NOT_FINITE, "NaN or Inf", not_finite),
        (MISSING, "missing", missing & ~not_finite),
        (RED, "hidden swings", rough),
    ]
    legend = _legend(zoom, ends, [(colour, meaning) for colour, meaning, cells in marks if cells.any()], note)
    sheet = Image.new("RGB", (legend.width, height + legend.height), WHITE)
    sheet.paste(Image.fromarray(field), ((legend.width - width) // 2, 0))
    sheet.paste(legend, (0, height))
    return sheet.height, sheet.width, 3, sheet.tobytes()


def _levels(values: NDArray[np.float64], ends: tuple[float, float] | None) -> NDArray[Any]:
    if ends is None or ends[0] == ends[1]:
        return np.full(values.shape, _MIDDLE_SHADE, np.uint16)
    scale = 0.5 if max(map(abs, ends)) > 1 else 1.0  # The ends may lie further apart than float64 reaches.
    low, high = ends[0] * scale, ends[1] * scale
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values * scale - low) / (high - low)).clip(0, 1)
    levels: NDArray[Any] = (shares * _SHADES + _NUDGE).clip(0, _SHADES - 1).astype(np.uint16)
    return levels


def _legend(zoom: float, ends: tuple[float, float] | None, marks: list[tuple[Colour, str]], note: str) -> Image.Image:
    """The bar, the note and the key to the marks. `zoom` is how many of the picture's pixels become one in a card.

    Its size does not depend on what it says, so the field stays in place from step to step.
    """
    legend = Image.new("RGB", (round(CARD_WIDTH * zoom), round(_LEGEND_HEIGHT * zoom)), WHITE)
    left = round(2 * zoom)
    room = legend.width - 2 * left
    if ends is not None:
        low, high = ends
        bar = Image.fromarray(SCALE[None] if low < high else SCALE[None, [_MIDDLE_SHADE]])
        legend.paste(bar.resize((room, round(9 * zoom)), Image.Resampling.NEAREST), (left, round(3 * zoom)))
        labels, size = _fitted(_labels(low, high), _EM, room / zoom)
        for share, label in labels.items():
            tick = left + share * (room - 1.5 * zoom)
            ImageDraw.Draw(legend).rectangle((tick, 12 * zoom, tick + 1.5 * zoom, 15 * zoom), INK)
            text = lettering(label, size, zoom)
            put(legend, text, left + share * (room - text.width), 23 * zoom)
    if note:
        _, size = _fitted({0.0: note}, _NOTE_EM, room / zoom)
        put(legend, lettering(note, size, zoom), left, 39 * zoom)
    draw_swatches(legend, left, marks, _NOTE_EM, zoom)
    return legend


def _fitted(labels: dict[float, str], size: float, room: float) -> tuple[dict[float, str], float]:
    """The labels that have room, and their size. The middle one goes first, and only then does the text shrink."""
    lengths = {share: text_width(text, size) + size / 2 for share, text in labels.items()}
    if len(labels) == 3 and lengths[0.5] + 2 * max(lengths[0], lengths[1]) > room:
        labels = {share: text for share, text in labels.items() if share != 0.5}
    return labels, size * min(1, room / sum(lengths[share] for share in labels))


def _labels(low: float, high: float) -> dict[float, str]:
    """The bar's numbers by their place along it, with enough digits to be right within a hundredth of it."""
    if low == high:
        return {0.5: f"{low:.6g}"}
    half = high / 2 - low / 2
    values = {0.0: low, 0.5: low + half if abs(low + half) > half / 1000 else 0.0, 1.0: high}
    fewest_digits = 4 if 999 < max(-low, high) < 10_000 else 3  # So that 1234 is not written as 1.23e+03.
    for digits in range(fewest_digits, 18):
        labels = {share: f"{value + 0.0:.{digits}g}" for share, value in values.items()}
        if all(abs(float(labels[share]) - value) <= half / 50 for share, value in values.items()):
            break
    if max(map(len, labels.values())) > 12:  # Three would run into each other.
        del labels[0.5]
    return labels
