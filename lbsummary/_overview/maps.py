"""Draws a heat map by layer and step that is legible at the size of one of TensorBoard's cards."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from .._records.drawing import CARD_HEIGHT, CARD_WIDTH, MISSING, NOT_FINITE, TEXT_SIZE, lettering, ramp, text_width
from .._records.drawing import INK as INK
from .._records.drawing import RED as RED
from .._records.drawing import WHITE as WHITE
from .._records.drawing import draw_swatches as draw_swatches
from .._records.drawing import put as put
from .findings import on_rank
from .history import Grid
from .tags import ACTIVATION_GRADIENTS, ACTIVATIONS, ATTENTION, GRADIENTS, TENSORS, WEIGHTS, block_of

WIDTH, HEIGHT = CARD_WIDTH, CARD_HEIGHT  # TensorBoard drops pixels from a larger picture, which ruins text.
_TOP, _BOTTOM, _RIGHT, _WIDEST_LABEL = 20, 28, 48, 120
_LINE = 11
_MARKED_HEIGHT = 5
_STANDING_OUT = 1.0  # Decades from a row's usual level.
_MOST_NOTED = 3
_SHADES = 48
_ZERO = (0, 0, 0)
_COLOURS = np.array([*ramp(_SHADES), _ZERO, NOT_FINITE, MISSING], np.uint8)
_BEFORE_BLOCK = re.compile(r"^(.*/)?(?:[^./]+\.)*?(?=[^./]+\.\d+\b)")


class Scale(NamedTuple):
    """The meaning of a map's colours. It is the same in every run, so that two runs' maps can be compared."""

    labels: dict[float, str]  # By decade, from the lowest to the highest.
    caption: str = "RMS"

    @classmethod
    def of_decades(cls, lowest: int, highest: int, caption: str = "RMS", stride: int = 1) -> "Scale":
        return cls({decade: f"1e{decade}" for decade in range(lowest, highest + 1, stride)}, caption)


SCALES = {
    WEIGHTS: Scale.of_decades(-4, 2),
    ACTIVATIONS: Scale.of_decades(-3, 3),
    ATTENTION: Scale.of_decades(-1, 4, "Max logit"),
    ACTIVATION_GRADIENTS: Scale.of_decades(-10, 0, stride=2),
    GRADIENTS: Scale.of_decades(-8, 1),
    TENSORS: Scale.of_decades(-8, 8, "Max abs", 2),
}
OF_RANKS = Scale({math.log10(2**power): f"x{2**power:g}" for power in range(-2, 3)}, "Of median")


class Mark(NamedTuple):
    """An anomaly on a map."""

    row: int
    step: int
    kind: str
    rank: int | None = None


def heat_map(
    title: str,
    names: Sequence[str],
    grid: Grid,
    marks: Sequence[Mark],
    last_step: int,
    scale: Scale = SCALES[ACTIVATIONS],
) -> Image.Image:
    """`names` are those of the grid's rows. The first of the `marks`, which are red, replaces the title."""
    picture, height = Image.new("RGB", (WIDTH, HEIGHT), WHITE), HEIGHT - _TOP - _BOTTOM
    marked = list(dict.fromkeys(mark.row for mark in marks))
    noted = _rows_that_moved(grid, marked)
    edges = edges_of(len(names), [*marked, *noted], height)
    labels = labels_of(names, marked, edges, _LINE, noted)
    left = max(text_mask(name, _WIDEST_LABEL).width for _, name, _ in labels) + 10
    width = WIDTH - left - _RIGHT
    picture.paste(cells_image(grid, edges, scale, width, height), (left, _TOP))

    _draw_heading(picture, title, marks, None if scale is OF_RANKS else names)
    draw_labels(picture, labels, left, _TOP)
    onsets = [(max(bisect.bisect(grid.starts, mark.step) - 1, 0), mark) for mark in marks]
    for column, mark in onsets:
        x = left + math.ceil(column * width / len(grid.starts))
        frame = x - 1, _TOP + edges[mark.row] - 1, left + width, _TOP + edges[mark.row + 1]
        ImageDraw.Draw(picture).rectangle(frame, outline=RED)
    draw_steps(picture, left, width, HEIGHT - _BOTTOM, grid.starts, [(column, mark.step) for column, mark in onsets])
    _draw_legend(picture, f"{scale.caption} to step {last_step:,}")
    _draw_scale(picture, left + width + 5, height, scale, grid.cells)
    return picture


def _draw_heading(picture: Image.Image, title: str, marks: Sequence[Mark], names: Sequence[str] | None) -> None:
    """The title, or else the first mark. Without `names`, the mark's row is not named."""
    if not marks:
        put(picture, text_mask(title, WIDTH - 8, 13), 4, 8)
        return
    first = marks[0]
    name = names[first.row] if names else ""
    lead = f"Step {first.step:,}, {first.kind}{on_rank(first.rank)}"
    put(picture, text_mask(name, WIDTH - 8, 13, f"{lead}: " if name else lead), 4, 8, RED)


def _rows_that_moved(grid: Grid, marked: Collection[int]) -> list[int]:
    """The few other rows that have gone farthest from their usual level. They are named too, and never a hairline."""
    with np.errstate(invalid="ignore"):
        moves = np.nan_to_num(np.abs(grid.cells - grid.usual[:, None]), posinf=0).max(1)
    rows = [int(row) for row in np.argsort(-moves, kind="stable") if moves[row] > 2 * _STANDING_OUT]
    return [row for row in rows[:_MOST_NOTED] if row not in marked]


def edges_of(rows: int, marked: Collection[int], height: int) -> NDArray[np.float64]:
    """Where each row begins, and the last one ends. A marked row is never too thin to see."""
    heights = np.full(rows, height / rows)
    if heights[0] < _MARKED_HEIGHT:
        heights[:] = (height - _MARKED_HEIGHT * len(marked)) / (rows - len(marked))
        heights[list(marked)] = _MARKED_HEIGHT
    return np.concatenate([[0], heights.cumsum()])


def cells_image(grid: Grid, edges: NDArray[np.float64], scale: Scale, width: int, height: int) -> Image.Image:
    columns = np.arange(width) * len(grid.starts) // width
    return Image.fromarray(coloured(_squeezed(grid, edges, height), scale)[:, columns])


def _squeezed(grid: Grid, edges: NDArray[np.float64], height: int) -> NDArray[np.float32]:
    """A row of cells for each row of pixels. Where tensors share one, it shows the largest, or what stands out most."""
    cells, usual, _ = grid
    with np.errstate(invalid="ignore"):
        oddness = np.where(cells == np.inf, np.inf, np.fmin(np.abs(cells - usual[:, None]), 1e3))
    oddness[np.isnan(usual)[:, None] & (cells < np.inf)] = 0  # It has been zero all along.
    largeness = np.nan_to_num(usual, nan=-999)[:, None] / 1e3
    claims = np.where(np.isnan(cells), -np.inf, np.where(oddness > _STANDING_OUT, oddness, largeness))
    firsts = [*(edges.searchsorted(np.arange(height) + 0.5, "right") - 1).tolist(), len(cells)]
    firsts[0], columns = 0, np.arange(cells.shape[1])
    bands = [slice(first, max(last, first + 1)) for first, last in itertools.pairwise(firsts)]
    return np.array([cells[band.start + claims[band].argmax(0), columns] for band in bands])


def labels_of(
    names: Sequence[str], marked: Sequence[int], edges: NDArray[np.float64], spacing: int, noted: Sequence[int] = ()
) -> list[tuple[float, str, bool]]:
    """The height, text and marking of labels that do not overlap: all rows' if they fit, else the blocks'."""
    middles = ((edges[:-1] + edges[1:]) / 2).tolist()
    wishes = [(middles[row], names[row], True) for row in marked] + [(middles[row], names[row], False) for row in noted]
    if len(names) * spacing <= edges[-1] + 1:
        wishes += [(middle, name, False) for middle, name in zip(middles, names, strict=True)]
    else:
        blocks = [list(rows) for _, rows in itertools.groupby(range(len(names)), lambda row: _group(names[row]))]
        blocks.sort(key=lambda rows: not block_of(names[rows[0]]))  # Numbered ones are named first.
        wishes += [((edges[rows[0]] + edges[rows[-1] + 1]) / 2, _group(names[rows[0]]), False) for rows in blocks]
        if len(blocks) * spacing * 4 < edges[-1]:  # There are few blocks, so there is room for some of their rows.
            wishes += [(middle, name, False) for middle, name in zip(middles, names, strict=True)]
    labels: list[tuple[float, str, bool]] = []
    for wish in wishes:
        if all(abs(wish[0] - label[0]) > spacing - 0.5 for label in labels):
            labels.append(wish)
    return labels


def _group(name: str) -> str:
    return block_of(name).rstrip(".") or name


def coloured(cells: NDArray[np.float32], scale: Scale) -> NDArray[np.uint8]:
    lowest, highest = min(scale.labels), max(scale.labels)
    shades = ((cells - lowest) * (_SHADES / (highest - lowest))).clip(0, _SHADES - 1)
    special = [cells == -np.inf, cells == np.inf, np.isnan(cells)]
    colours: NDArray[np.uint8] = _COLOURS[np.select(special, range(_SHADES, _SHADES + 3), shades).astype(int)]
    return colours


def draw_labels(picture: Image.Image, labels: Sequence[tuple[float, str, bool]], left: int, top: int) -> None:
    for y, name, is_marked in labels:
        text, colour = text_mask(name, min(_WIDEST_LABEL, left - 8)), RED if is_marked else INK
        put(picture, text, left - 6 - text.width, top + y, colour)
        ImageDraw.Draw(picture).line((left - 4, top + y, left - 1, top + y), colour)


def draw_steps(
    picture: Image.Image, left: int, width: int, bottom: int, starts: list[int], onsets: list[tuple[int, int]]
) -> None:
    """Each label is the first step of the column at whose left edge it stands. Those of the `onsets` are red."""
    pen, count = ImageDraw.Draw(picture), len(starts)
    wishes = [(column, step, RED) for column, step in onsets]
    ticks = 5 if starts[-1] < 10**4 else 3
    wishes += [(column, starts[column], INK) for column in range(0, count, math.ceil(count / ticks))]
    taken: list[tuple[int, int]] = []
    for column, step, colour in wishes:
        x, text = left + math.ceil(column * width / count), text_mask(f"{step:,}", WIDTH)
        start = x - text.width // 2
        if all(start > end + 8 or start + text.width < other - 8 for other, end in taken):
            taken.append((start, start + text.width))
            pen.line((x, bottom, x, bottom + 3), colour)
            put(picture, text, start, bottom + 10, colour)


def _draw_legend(picture: Image.Image, caption: str) -> None:
    text = text_mask(caption, WIDTH)
    put(picture, text, WIDTH - 2 - text.width, HEIGHT - 7)
    draw_swatches(picture, 4, [(_ZERO, "zeros"), (NOT_FINITE, "NaN, Inf"), (MISSING, "no record")])


def _draw_scale(picture: Image.Image, left: int, height: int, scale: Scale, cells: NDArray[np.float32]) -> None:
    lowest, highest = min(scale.labels), max(scale.labels)
    bar = np.linspace(highest, lowest, height, dtype=np.float32)[:, None].repeat(8, 1)
    picture.paste(Image.fromarray(coloured(bar, scale)), (left, _TOP))
    finite = cells[np.isfinite(cells)]
    beyond = {lowest: "<" if (finite < lowest).any() else "", highest: ">" if (finite > highest).any() else ""}
    for decade, label in scale.labels.items():
        y = _TOP + (highest - decade) / (highest - lowest) * (height - 1)
        picture.paste(INK, (left + 6, int(y), left + 9, int(y) + 1))
        put(picture, text_mask(beyond.get(decade, "") + label, _RIGHT), left + 10, y)


@functools.lru_cache(512)
def text_mask(text: str, widest: int, size: int = TEXT_SIZE, lead: str = "") -> Image.Image:
    """A user's text, in ASCII. A name that is too wide keeps its prefix and its block's number."""
    text = text[-300:].encode("unicode_escape").decode()
    if text_width(lead + text, size) > widest:
        text = _BEFORE_BLOCK.sub(r"\1", text)
    text = lead + text
    if text_width(text, size) > widest:
        end = bisect.bisect_left(range(len(text)), True, key=lambda n: text_width(text[:n] + "...", size) > widest)
        text = text[: end - 1] + "..."
    return lettering(text, size)
