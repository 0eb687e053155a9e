"""The colours, text and keys of every picture that lbsummary draws itself. Only rank 0 imports this, and so Pillow."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

CARD_WIDTH, CARD_HEIGHT = 352, 215  # The room for a picture in one of TensorBoard's cards.
INK, RED, WHITE = (40, 40, 40), (205, 0, 30), (255, 255, 255)
NOT_FINITE, MISSING = (255, 0, 170), (220, 220, 220)
TEXT_SIZE = 11

# Evenly spaced samples of viridis, the colour map by Nathaniel Smith, Stefan van der Walt and Eric Firing (CC0).
_VIRIDIS = ("440154", "472d7b", "3b528b", "2c728e", "21918c", "28ae80", "5ec962", "addc30", "fde725")
_FEW_GREYS = [round(grey / 85) * 85 for grey in range(256)]  # Text is most of a picture's bytes.


def ramp(shades: int) -> NDArray[np.uint8]:
    """A row of red, green and blue for each shade, from the lowest value to the highest."""
    anchors = np.array([list(bytes.fromhex(colour)) for colour in _VIRIDIS])
    places = np.linspace(0, len(anchors) - 1, shades)
    channels = [np.interp(places, range(len(anchors)), channel) for channel in anchors.T]
    colours: NDArray[np.uint8] = np.stack(channels, axis=1).round().astype(np.uint8)
    return colours


def text_width(text: str, size: float = TEXT_SIZE) -> float:
    return float(_font(size).getlength(text))


def lettering(text: str, size: float = TEXT_SIZE, zoom: float = 1) -> Image.Image:
    """The mask of a line of ASCII, which is all that the font has.

    `zoom` is how many of the picture's pixels become one in a card. A card drops the others, and with them any line
    that is thinner than its own pixel, such as a minus sign. So zoomed text is also made bolder.
    """
    stroke = 0 if zoom == 1 else max(1, round(zoom / 4))
    mask = Image.new("L", (math.ceil(text_width(text, size * zoom)) + 1 + 2 * stroke, round((size + 4) * zoom)))
    ImageDraw.Draw(mask).text((stroke, 0), text, 255, _font(size * zoom), stroke_width=stroke)
    return mask.point(_FEW_GREYS)


def put(picture: Image.Image, text: Image.Image, left: float, middle: float, colour: Colour = INK) -> None:
    """Paint a text's mask, with its vertical centre at `middle`."""
    picture.paste(colour, (int(left), int(middle - text.height / 2)), text)


def draw_swatches(
    picture: Image.Image, left: float, swatches: Iterable[tuple[Colour, str]], size: float = TEXT_SIZE, zoom: float = 1
) -> None:
    """Colours and their meanings, along the bottom of the picture."""
    middle = picture.height - 7 * zoom
    for colour, meaning in swatches:
        ImageDraw.Draw(picture).rectangle((left, middle - 4 * zoom, left + 8 * zoom, middle + 4 * zoom), colour)
        text = lettering(meaning, size, zoom)
        put(picture, text, left + 12 * zoom, middle)
        left += text.width + 18 * zoom


@functools.lru_cache(32)
def _font(size: float) -> Any:
    return ImageFont.load_default(size)
