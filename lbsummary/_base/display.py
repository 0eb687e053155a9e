"""Text for a terminal: safe names, short numbers and aligned tables."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Control characters, which could rewrite the screen, are spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def position_text(coordinates: Sequence[int]) -> str:
    return "[" + ", ".join(map(str, coordinates)) + "]"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has a '<' or a '>' for each column."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        padding = " " * (width - width_of(cell))
        return cell + padding if side == "<" else padding + cell

    return "\n".join("  ".join(map(padded, line, widths, alignment)).rstrip() for line in lines)


def width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
