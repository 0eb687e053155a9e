"""Draws a layer-by-step heat map that is legible at the size of one of TensorBoard's cards."""

import bisect
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .bands import edges_of, labels_of, squeezed
from .history import Grid

_WIDTH, _HEIGHT = 352, 215  # What a card holds. TensorBoard drops pixels from a larger picture, which ruins text.
_TOP, _BOTTOM, _RIGHT, _WIDEST_LABEL = 20, 28, 48, 120
_LINE = 11
_SHADES = 48
_REACH = 3  # Decades on either side of the median. A few extreme cells must not take the scale from the rest.
_RAMP = np.array([(88, 70, 180), (45, 130, 200), (70, 185, 150), (205, 225, 90), (255, 150, 30)])
_INK, _RED, _WHITE = (40, 40, 40), (205, 0, 30), (255, 255, 255)
_ZERO, _NONFINITE, _ABSENT = (0, 0, 0), (255, 0, 170), (232, 232, 232)
_COLOURS = np.array(
    [
        *np.transpose([np.interp(np.linspace(0, 4, _SHADES), range(5), channel) for channel in _RAMP.T]),
        *(_ZERO, _NONFINITE, _ABSENT),
    ],
    np.uint8,
)
_FEW_GREYS = [round(grey / 85) * 85 for grey in range(256)]  # Text is most of a picture's bytes.
_BEFORE_BLOCK = re.compile(r"^(.*/)?(?:[^./]+\.)*?(?=[^./]+\.\d+\b)")


class Mark(NamedTuple):
    row: int
    step: int
    kind: str


def heat_map(title: str, names: Sequence[str], grid: Grid, marks: Sequence[Mark], last_step: int) -> Image.Image:
    """`names` are those of the grid's rows. The first of the `marks`, which are red, replaces the title."""
    picture, height = Image.new("RGB", (_WIDTH, _HEIGHT), _WHITE), _HEIGHT - _TOP - _BOTTOM
    marked = list(dict.fromkeys(mark.row for mark in marks))
    edges = edges_of(len(names), marked, height)
    labels = [(y, _text(name, _WIDEST_LABEL), red) for y, name, red in labels_of(names, marked, edges, _LINE)]
    left = max(text.width for _, text, _ in labels) + 10
    width = _WIDTH - left - _RIGHT
    cells = squeezed(grid, edges, height)
    lowest, highest = _decades(grid.cells)
    columns = np.arange(width) * len(grid.starts) // width
    picture.paste(Image.fromarray(_coloured(cells, lowest, highest)[:, columns]), (left, _TOP))

    lead = f"Step {marks[0].step:,}, {marks[0].kind}: " if marks else ""
    _put(picture, _text(names[marks[0].row] if marks else title, _WIDTH - 8, 13, lead), 4, 8, _RED if marks else _INK)
    pen = ImageDraw.Draw(picture)
    for y, text, red in labels:
        _put(picture, text, left - 6 - text.width, _TOP + y, _RED if red else _INK)
        pen.line((left - 4, _TOP + y, left - 1, _TOP + y), _RED if red else _INK)
    onsets = [(max(bisect.bisect(grid.starts, mark.step) - 1, 0), mark) for mark in marks]
    for column, mark in onsets:
        x = left + math.ceil(column * width / len(grid.starts))
        pen.rectangle((x - 1, _TOP + edges[mark.row] - 1, left + width, _TOP + edges[mark.row + 1]), outline=_RED)
    _draw_steps(picture, left, width, grid.starts, [(column, mark.step) for column, mark in onsets], last_step)
    _draw_scale(picture, left + width + 5, height, lowest, highest, grid.cells)
    return picture


def _decades(cells: NDArray[np.float32]) -> tuple[int, int]:
    if not (finite := cells[np.isfinite(cells)]).size:
        return -1, 1
    middle = float(np.median(finite))
    lowest = math.floor(max(finite.min(), middle - _REACH))
    return lowest, max(math.ceil(min(finite.max(), middle + _REACH)), lowest + 2)


def _coloured(cells: NDArray[np.float32], lowest: int, highest: int) -> NDArray[np.uint8]:
    shades = ((cells - lowest) * (_SHADES / (highest - lowest))).clip(0, _SHADES - 1)
    special = [cells == -np.inf, cells == np.inf, np.isnan(cells)]
    colours: NDArray[np.uint8] = _COLOURS[np.select(special, range(_SHADES, _SHADES + 3), shades).astype(int)]
    return colours


def _draw_steps(
    picture: Image.Image, left: int, width: int, starts: list[int], onsets: list[tuple[int, int]], last_step: int
) -> None:
    """Each label is the first step of the column at whose left edge it stands."""
    pen, bottom, count = ImageDraw.Draw(picture), _HEIGHT - _BOTTOM, len(starts)
    wishes = [(column, step, _RED) for column, step in onsets]
    ticks = 5 if last_step < 10**4 else 3
    wishes += [(column, starts[column], _INK) for column in range(0, count, math.ceil(count / ticks))]
    taken: list[tuple[int, int]] = []
    for column, step, colour in wishes:
        x, text = left + math.ceil(column * width / count), _text(f"{step:,}", _WIDTH)
        start = x - text.width // 2
        if all(start > end + 8 or start + text.width < other - 8 for other, end in taken):
            taken.append((start, start + text.width))
            pen.line((x, bottom, x, bottom + 3), colour)
            _put(picture, text, start, bottom + 10, colour)
    caption = _text(f"RMS to step {last_step:,}", _WIDTH)
    _put(picture, caption, _WIDTH - 2 - caption.width, _HEIGHT - 7)
    x = 4
    for colour, meaning in ((_ZERO, "all zeros"), (_NONFINITE, "NaN or Inf"), (_ABSENT, "no record")):
        pen.rectangle((x, _HEIGHT - 11, x + 8, _HEIGHT - 3), colour)
        _put(picture, text := _text(meaning, _WIDTH), x + 12, _HEIGHT - 7)
        x += text.width + 18


def _draw_scale(
    picture: Image.Image, left: int, height: int, lowest: int, highest: int, cells: NDArray[np.float32]
) -> None:
    bar = np.linspace(highest, lowest, height, dtype=np.float32)[:, None].repeat(8, 1)
    picture.paste(Image.fromarray(_coloured(bar, lowest, highest)), (left, _TOP))
    finite = cells[np.isfinite(cells)]
    beyond = {lowest: "<" * bool((finite < lowest).any()), highest: ">" * bool((finite > highest).any())}
    for decade in range(lowest, highest + 1):
        y = _TOP + (highest - decade) / (highest - lowest) * (height - 1)
        picture.paste(_INK, (left + 6, int(y), left + 9, int(y) + 1))
        _put(picture, _text(f"{beyond.get(decade, '')}1e{decade}", _RIGHT), left + 10, y)


def _put(picture: Image.Image, text: Image.Image, left: float, middle: float, colour: tuple[int, ...] = _INK) -> None:
    picture.paste(colour, (int(left), int(middle - text.height / 2)), text)


@functools.lru_cache(512)
def _text(text: str, widest: int, size: int = 11, lead: str = "") -> Image.Image:
    """A mask. A name that is too wide keeps its prefix and its block's number. The font has only ASCII."""
    font, text = _font(size), text[-300:].encode("unicode_escape").decode()
    if font.getlength(lead + text) > widest:
        text = _BEFORE_BLOCK.sub(r"\1", text)
    if font.getlength(text := lead + text) > widest:
        end = bisect.bisect_left(range(len(text)), True, key=lambda n: font.getlength(text[:n] + "...") > widest)
        text = text[: end - 1] + "..."
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, size + 4))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask.point(_FEW_GREYS)


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)
