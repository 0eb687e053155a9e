"""Text for a terminal: safe names, short numbers and aligned tables."""

import unicodedata
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Control characters, which could rewrite the screen, are spelled out."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character).strip("'") for character in text)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def position_text(coordinates: Sequence[int]) -> str:
    return "[" + ", ".join(map(str, coordinates)) + "]"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Iterable[str], most: int) -> str:
    """A list for a sentence: 'a, b and 40 more'."""
    listed = list(names)
    text = ", ".join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most:,} more"
    return text


def table(header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has a '<' or a '>' for each column."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(padded, line, widths, alignment)).rstrip() for line in lines)


def padded(text: str, width: int, side: str = "<") -> str:
    padding = " " * (width - width_of(text))
    return text + padding if side == "<" else padding + text


def width_of(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    return sum(map(_columns_of, text))


def _columns_of(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return 2 if is_wide else 1
