"""Draws the card of a spike: what jumped, each layer's gradient in the steps around it, and the ranks side by side."""

import math

import numpy as np
from PIL import Image, ImageDraw

from . import maps
from .findings import figure, on_rank
from .history import Grid
from .maps import HEIGHT, INK, RED, WIDTH, Scale, put, text_mask
from .signs import Spike, norms_by_step
from .tags import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS

_LEFT, _MAP_WIDTH, _TOP, _BOTTOM = 104, 132, 60, HEIGHT - 30
_RANKS_LEFT = _LEFT + _MAP_WIDTH + 12
_BAR = (120, 150, 190)
_KINDS = {ACTIVATIONS: "output", ACTIVATION_GRADIENTS: "output gradient", GRADIENTS: "own gradient"}
_SCALE = Scale({-1.3: "", 0.0: "x1", 1.0: "x10", 2.0: "x100"})


def spike_card(spike: Spike) -> Image.Image:
    picture, found = Image.new("RGB", (WIDTH, HEIGHT), maps.WHITE), spike.finding
    name = found.tensor.name
    put(picture, text_mask(name, WIDTH - 8, 13, f"Step {found.step:,}, spike{on_rank(found.rank)}: "), 4, 8, RED)
    put(picture, text_mask(found.text[0].upper() + found.text[1:].partition(", while")[0], WIDTH - 8), 4, 23)
    steps = [signs.step for signs in spike.steps]
    _draw_course(picture, spike, steps.index(found.step))
    _draw_gradients(picture, spike, steps)
    maps.draw_steps(picture, _LEFT, _MAP_WIDTH, _BOTTOM, steps, [(steps.index(found.step), found.step)])
    _draw_ranks(picture, spike)
    return picture


def _draw_course(picture: Image.Image, spike: Spike, onset: int) -> None:
    """The sign on its leading rank, as a bar for each step above the map."""
    values = [
        dict(zip(signs.names, signs.values[0].tolist(), strict=True)).get(spike.sign, 0.0) for signs in spike.steps
    ]
    floor = min([0.0, *filter(math.isfinite, values)])
    for column, value in enumerate(values):
        left, right = (_LEFT + math.ceil(edge * _MAP_WIDTH / len(values)) for edge in (column, column + 1))
        height = 24 * min(max((value - floor) / (values[onset] - floor), 0.0), 1.0)
        bar = left, _TOP - 3 - round(height), max(right - 2, left), _TOP - 3
        ImageDraw.Draw(picture).rectangle(bar, RED if column == onset else _BAR)
    maps.draw_labels(picture, [(-10, _short(spike.sign), False)], _LEFT, _TOP)


def _draw_gradients(picture: Image.Image, spike: Spike, steps: list[int]) -> None:
    """Each parameter's gradient norm, as a multiple of its median in the steps before."""
    names = max((signs.parameters for signs in spike.steps), key=len)
    if not names:
        put(picture, text_mask("no gradient norms", _MAP_WIDTH), _LEFT + 18, (_TOP + _BOTTOM) / 2)
        return
    norms, onset, height = norms_by_step(spike.steps, names), steps.index(spike.finding.step), _BOTTOM - _TOP
    before = np.ma.masked_invalid(np.where(norms[:, :onset] > 0, norms[:, :onset], np.nan))
    with np.errstate(all="ignore"):
        cells = np.log10(norms / np.ma.filled(np.ma.median(before, 1), np.nan)[:, None]).astype(np.float32)
    tensor = spike.finding.tensor
    marked = [names.index(tensor.name)] if tensor is not None and tensor.name in names else []
    noted = [row for row in [int(np.nan_to_num(cells[:, onset], nan=-np.inf).argmax())] if row not in marked]
    edges = maps.edges_of(len(names), marked + noted, height)
    grid = Grid(cells, np.zeros(len(names), np.float32), steps)
    picture.paste(maps.cells_image(grid, edges, _SCALE, _MAP_WIDTH, height), (_LEFT, _TOP))
    maps.draw_labels(picture, maps.labels_of(names, marked, edges, 11, noted), _LEFT, _TOP)
    put(picture, text := text_mask("Gradient norm over its usual:", WIDTH), 4, HEIGHT - 7)
    colours = maps.coloured(np.array(list(_SCALE.labels), np.float32), _SCALE).tolist()
    swatches = zip(map(tuple, colours), _SCALE.labels.values(), strict=True)
    maps.draw_swatches(picture, text.width + 10, [(colour, label) for colour, label in swatches if label])


def _draw_ranks(picture: Image.Image, spike: Spike) -> None:
    """A bar for each of the leading ranks, at the step of the spike, below one for the usual value."""
    bars = [("usual", spike.usual), *((f"rank {rank}" if rank >= 0 else "all", value) for rank, value in spike.ranks)]
    room, greatest = WIDTH - 4 - _RANKS_LEFT, max(abs(value) for _, value in bars)
    pitch = min((_BOTTOM + 14 - 34) // len(bars), 24)
    for row, (label, value) in enumerate(bars):
        top, is_culprit = 34 + row * pitch, label == f"rank {spike.finding.rank}"
        ink = RED if is_culprit else INK
        put(picture, text_mask(label, room), _RANKS_LEFT, top + 5, ink)
        put(picture, text := text_mask(figure(value), room), WIDTH - 4 - text.width, top + 5, ink)
        bar = _RANKS_LEFT, top + 12, _RANKS_LEFT + round(room * abs(value) / greatest), top + pitch - 4
        colour = (190, 190, 190) if label == "usual" else _BAR
        ImageDraw.Draw(picture).rectangle(bar, RED if is_culprit else colour)


def _short(sign: str) -> str:
    family, _, name = sign.partition("/")
    return _KINDS.get(family) or name.replace("_2norm", " norm")
