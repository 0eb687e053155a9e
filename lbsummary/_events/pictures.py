"""Tiles and encodes pixels."""

import io
import math
from collections.abc import Sequence

from PIL import Image

from .._records import Pixels
from .._records.pixels import MOST_PIXELS

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_GAP = 2


def tile(images: Sequence[Pixels]) -> tuple[Image.Image, int]:
    """A grid of equal cells, row by row, and how many of the images fit the limit. A lone image stays as it is."""
    for count in range(len(images), 1, -1):
        heights, widths, depths, _ = zip(*images[:count], strict=True)
        height, width, channels = max(heights), max(widths), max(depths)
        columns = math.ceil(math.sqrt(count))
        size = (columns * (width + _GAP) - _GAP, math.ceil(count / columns) * (height + _GAP) - _GAP)
        if size[0] * size[1] <= MOST_PIXELS:
            sheet = Image.new(_MODES[channels], size)
            for index, image in enumerate(images[:count]):
                row, column = divmod(index, columns)
                sheet.paste(_picture(image).convert(sheet.mode), (column * (width + _GAP), row * (height + _GAP)))
            return sheet, count
    return _picture(images[0]), 1


def encode(picture: Image.Image, encoding: str) -> bytes:
    if encoding == "JPEG" and picture.mode == "RGBA":
        picture = picture.convert("RGB")
    buffer = io.BytesIO()
    picture.save(buffer, encoding, **({"quality": 95} if encoding == "JPEG" else {"compress_level": 3}))
    return buffer.getvalue()


def _picture(pixels: Pixels) -> Image.Image:
    height, width, channels, data = pixels
    return Image.frombytes(_MODES[channels], (width, height), data)
