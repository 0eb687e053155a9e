"""Draws a field's cells in colour, above a labelled bar."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .base import Pixels
from .pixels import CARD_HEIGHT, CARD_WIDTH

NOT_FINITE, MISSING, ROUGH = (255, 0, 255), (190, 190, 190), (230, 40, 20)
# Evenly spaced samples of viridis, the colour map by Nathaniel Smith, Stefan van der Walt and Eric Firing (CC0).
_ANCHORS = np.frombuffer(bytes.fromhex("440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725"), np.uint8)
SCALE = np.stack([np.interp(np.linspace(0, 8, 256), range(9), band) for band in _ANCHORS.reshape(9, 3).T], 1).round()
_PALETTE = np.array([*SCALE, NOT_FINITE, MISSING], np.uint8)
_LEAST_WIDTH, _LEAST_SIDE = 512, 64
_EM, _LEGEND_HEIGHT = 14, 62  # In the card's pixels.
_STRIPE, _STRIPE_PERIOD = 2, 6  # Likewise.
# Moves the borders between colours off round numbers, where the order of a cell's sum would decide the colour.
_NUDGE = 1.2345e-4


class _Mark(NamedTuple):
    """A colour that is not on the bar."""

    name: str
    colour: tuple[int, int, int]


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
    colours = _levels(values, ends)
    colours[missing] = 257
    colours[~np.isfinite(values)] = 256
    zoom = -(-_LEAST_WIDTH // max(values.shape))
    tall, wide = (max(zoom, -(-_LEAST_SIDE // cells)) for cells in values.shape)
    field = _PALETTE[colours].repeat(tall, 0).repeat(wide, 1)
    height, width = field.shape[:2]
    pixel = max(max(width, _LEAST_WIDTH) / CARD_WIDTH, height / (CARD_HEIGHT - _LEGEND_HEIGHT))
    if rough.any():
        stripes = np.add.outer(range(height), range(width)) % round(_STRIPE_PERIOD * pixel) < _STRIPE * pixel
        field[stripes & rough.repeat(tall, 0).repeat(wide, 1)] = ROUGH
    places = {
        _Mark("NaN or Inf", NOT_FINITE): colours == 256,
        _Mark("missing", MISSING): colours == 257,
        _Mark("hidden swings", ROUGH): rough,
    }
    marks = [mark for mark, place in places.items() if place.any()]
    legend = _legend(round(CARD_WIDTH * pixel), pixel, ends, marks, note)
    sheet = Image.new("RGB", (legend.width, height + legend.height), "white")
    sheet.paste(Image.fromarray(field), ((legend.width - width) // 2, 0))
    sheet.paste(legend, (0, height))
    return sheet.height, sheet.width, 3, sheet.tobytes()


def _levels(values: NDArray[np.float64], ends: tuple[float, float] | None) -> NDArray[Any]:
    if ends is None or ends[0] == ends[1]:
        return np.full(values.shape, 128, np.uint16)
    scale = 0.5 if max(map(abs, ends)) > 1 else 1.0  # The ends may lie further apart than float64 reaches.
    low, high = ends[0] * scale, ends[1] * scale
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values * scale - low) / (high - low)).clip(0, 1)
    levels: NDArray[Any] = (shares * 256 + _NUDGE).clip(0, 255).astype(np.uint16)
    return levels


def _legend(width: int, pixel: float, ends: tuple[float, float] | None, marks: list[_Mark], note: str) -> Image.Image:
    """The bar, the note and the key to the marks. `pixel` is how many of the picture's pixels become one in a card.

    Its size does not depend on what it says, so the field stays in place from step to step.
    """
    legend = Image.new("RGB", (width, round(_LEGEND_HEIGHT * pixel)), "white")
    pen, left, right = ImageDraw.Draw(legend), round(2 * pixel), width - round(2 * pixel)

    def write(x: float, y: float, text: str, font: Any) -> None:
        # A card drops pixels, and with them any line that is thinner than its own pixel, such as a minus sign.
        pen.text((x, y * pixel), text, "black", font, stroke_width=max(1, round(pixel / 4)))

    if ends is not None:
        bar = Image.fromarray(_PALETTE[None, :256] if ends[0] < ends[1] else _PALETTE[None, 128:129])
        legend.paste(bar.resize((right - left, round(9 * pixel)), Image.Resampling.NEAREST), (left, round(3 * pixel)))
        labels, font = _fitted(_labels(*ends), _EM * pixel, right - left)
        for share, text in labels.items():
            x = left + share * (right - left - 1.5 * pixel)
            pen.rectangle([(x, 12 * pixel), (x + 1.5 * pixel, 15 * pixel)], "black")
            write(left + share * (right - left - font.getlength(text)), 14, text, font)
    if note:
        _, font = _fitted({0.0: note}, 13 * pixel, right - left)
        write(left, 30, note, font)
    for place, mark in enumerate(marks):
        x = left + place * 96 * pixel
        pen.rectangle([(x, 50 * pixel), (x + 9 * pixel, 59 * pixel)], mark.colour)
        write(x + 13 * pixel, 46, mark.name, ImageFont.load_default(13 * pixel))
    return legend


def _fitted(labels: dict[float, str], em: float, room: int) -> tuple[dict[float, str], Any]:
    """The labels that have room, and their font. The middle one goes first, and only then does the font shrink."""
    font = ImageFont.load_default(em)
    lengths = {share: font.getlength(text) + em / 2 for share, text in labels.items()}
    if len(labels) == 3 and lengths[0.5] + 2 * max(lengths[0], lengths[1]) > room:
        labels = {share: text for share, text in labels.items() if share != 0.5}
    return labels, ImageFont.load_default(em * min(1, room / sum(lengths[share] for share in labels)))


def _labels(low: float, high: float) -> dict[float, str]:
    """The bar's numbers by their place along it, with enough digits to be right within a hundredth of it."""
    if low == high:
        return {0.5: f"{low:.6g}"}
    half = high / 2 - low / 2
    values = {0.0: low, 0.5: low + half if abs(low + half) > half / 1000 else 0.0, 1.0: high}
    for digits in range(4 if 999 < max(-low, high) < 10_000 else 3, 18):
        labels = {share: f"{value + 0.0:.{digits}g}" for share, value in values.items()}
        if all(abs(float(labels[share]) - value) <= half / 50 for share, value in values.items()):
            break
    if max(map(len, labels.values())) > 12:  # Three would run into each other.
        del labels[0.5]
    return labels
