"""Draws the card that says whether the run is healthy."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw

from .findings import Anomaly, on_rank
from .maps import HEIGHT, INK, RED, WHITE, WIDTH, put, text_mask

_GREEN, _GREY = (20, 125, 70), (110, 110, 110)
_BANNER, _LINE, _MARGIN = 38, 14, 8
_LETTERS_A_LINE = 62


def verdict_card(anomalies: Sequence[Anomaly], step: int, has_ended: bool, checked: Sequence[str]) -> Image.Image:
    """`checked` says what the rules have looked at, which is all that a healthy verdict stands for."""
    picture, widest = Image.new("RGB", (WIDTH, HEIGHT), WHITE), WIDTH - 2 * _MARGIN
    ImageDraw.Draw(picture).rectangle((0, 0, WIDTH, _BANNER), RED if anomalies else _GREEN)
    count = {0: "No anomalies", 1: "1 anomaly"}.get(len(anomalies), f"{len(anomalies):,} anomalies")
    put(picture, text_mask(f"{count} up to step {step:,}", widest, 18), _MARGIN, _BANNER // 2, WHITE)
    lines = _lines_of(anomalies) if anomalies else [(text, INK) for text in ("Checked:", *checked)]
    room = (HEIGHT - _BANNER) // _LINE - 2
    for number, (text, colour) in enumerate(lines[:room], 1):
        put(picture, text_mask(text, widest), _MARGIN, _BANNER + number * _LINE, colour)
    footer = "The run has ended." if has_ended else "The run had not ended when this was drawn."
    if len(lines) > room:
        footer = "The whole list is in the Text tab, and in lbsummary show."
    put(picture, text_mask(footer, widest), _MARGIN, HEIGHT - _MARGIN, _GREY)
    return picture


def _lines_of(anomalies: Sequence[Anomaly]) -> list[tuple[str, tuple[int, int, int]]]:
    lines = []
    for anomaly in anomalies[: HEIGHT // _LINE]:
        lines.append((f"Step {anomaly.step:,}: {anomaly.kind}{on_rank(anomaly.rank)}", RED))
        if anomaly.name:
            lines.append((anomaly.name, INK))
        lines += [(line, _GREY) for line in textwrap.wrap(anomaly.evidence, _LETTERS_A_LINE, max_lines=4)]
    return lines
