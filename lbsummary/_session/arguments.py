"""Checks of the arguments that are not tensors. Each returns the plain value or raises with the cause."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._backends import as_number
from .._records.fields import EXTREME, MEAN
from .._records.text import fenced

_LONGEST_TAG = 1024
_LONGEST_TEXT = 2**24
_IMAGE_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_LONGEST_JPEG_SIDE = 65500
_LONGEST_FIELD_SIDE = 2**40


@dataclass(frozen=True)
class SuffixedFolder:
    """A `logdir` whose event files have names that end in `file_suffix`. Only SummaryWriter offers this."""

    path: str
    file_suffix: str

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


def tag_of(tag: object) -> str:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a string, not {type(tag).__name__}")
    if not 0 < len(tag) <= _LONGEST_TAG:
        raise ValueError(f"a tag must have 1 to {_LONGEST_TAG:,} characters, not {len(tag):,}")
    try:
        return tag.encode().decode()  # Also turns a subclass, such as an enum's member, into a plain string.
    except UnicodeEncodeError:
        raise ValueError("a tag cannot hold a lone surrogate") from None


def whole_number(value: object, name: str, least: int = -(2**63)) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not a bool")
    number = value if type(value) is int else _number(value, name)
    if isinstance(number, float) and not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {number!r}")
    if not least <= number < 2**63:
        raise ValueError(f"{name} must be at least {least} and fit 64 bits, not {number}")
    return int(number)


def weight_of(weight: object) -> float:
    number = float(_number(weight, "weight"))
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {number!r}")
    return number


def seconds_of(value: object, name: str) -> float:
    number = float(_number(value, name))
    if not number > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {number!r}")
    return number


def tags_to_read(read: Any, wait: bool, automatic: bool) -> list[str]:
    if not wait or automatic:
        raise ValueError(
            "read= needs a flush that waits for all ranks: it goes with neither wait=False nor flush_secs="
        )
    if isinstance(read, str) or not isinstance(read, Iterable):
        raise TypeError(f"read must be a list of tags, not {read!r}")
    return [tag_of(tag) for tag in read]


def globs_of(globs: Any, name: str) -> list[str]:
    """A lone string is one glob, and None is none."""
    listed = [globs] if isinstance(globs, str) else globs
    if listed is not None and not isinstance(listed, Iterable):
        raise TypeError(f"{name} must be a list of globs, not {globs!r}")
    listed = list(listed or ())
    if not all(isinstance(glob, str) for glob in listed):
        raise TypeError(f"{name} must be a list of globs, not {globs!r}")
    return listed


def folder_of(logdir: Any) -> str:
    try:
        return os.fsdecode(logdir)
    except TypeError:
        raise TypeError(f"logdir must be a string or a path, not {type(logdir).__name__}") from None


def value_range_of(value_range: Any) -> tuple[float, float] | None:
    if value_range is None:
        return None
    low, high = (float(_number(end, "value_range")) for end in _items(value_range, 2, "value_range must be (lo, hi)"))
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range must be finite, with lo < hi, not ({low}, {high})")
    return low, high


def dims_of(dims: Any) -> tuple[int, ...]:
    return tuple(whole_number(n, "each of dims", 1) for n in _items(dims, 3, "dims must be (channels, height, width)"))


def place_of(block: tuple[int, ...], offset: Any, shape: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """The offset of a block of a field, and the field's shape."""
    top, left = (whole_number(n, "each of offset", 0) for n in _items(offset, 2, "offset must be (row, column)"))
    rows, columns = (whole_number(n, "each of shape", 1) for n in _items(shape, 2, "shape must be (rows, columns)"))
    if max(rows, columns) > _LONGEST_FIELD_SIDE:
        raise ValueError(f"a field's side is limited to {_LONGEST_FIELD_SIDE:,} elements, not {max(rows, columns):,}")
    if len(block) != 2:
        raise ValueError(f"a block must have two axes, not shape {block}")
    if 0 not in block and (top + block[0] > rows or left + block[1] > columns):
        raise ValueError(f"a block of shape {block} at {(top, left)} reaches past a field of shape {(rows, columns)}")
    return (top, left), (rows, columns)


def combine_of(combine: object) -> str:
    if not isinstance(combine, str) or combine not in (MEAN, EXTREME):
        raise ValueError(f"combine must be {MEAN!r} or {EXTREME!r}, not {combine!r}")
    return MEAN if combine == MEAN else EXTREME  # A subclass of str cannot travel.


def image_format_of(name: object, shape: tuple[int, ...]) -> str:
    found = _IMAGE_FORMATS.get(name.lower().removeprefix(".")) if isinstance(name, str) else None
    if found is None:
        raise ValueError(f"img_format must be png, jpg or jpeg, not {name!r}")
    if found == "JPEG" and max(shape) > _LONGEST_JPEG_SIDE:
        raise ValueError(f"a JPEG's side is limited to {_LONGEST_JPEG_SIDE:,} pixels: use png")
    return found


def markdown_of(text: object, is_markdown: bool) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    encoded = text[: _LONGEST_TEXT + 1].encode(errors="backslashreplace")
    if len(encoded) > _LONGEST_TEXT:
        raise ValueError(f"the text is longer than the limit of {_LONGEST_TEXT:,} bytes (16 MiB)")
    return encoded if is_markdown else fenced(encoded)


def _number(value: object, name: str) -> int | float:
    try:
        return as_number(value)
    except (TypeError, ValueError) as error:
        raise renamed(error, f"{name}: {error}") from None


def _items(value: Any, count: int, rule: str) -> list[Any]:
    if not hasattr(value, "__len__") or len(value) != count:
        raise ValueError(f"{rule}, not {value!r}")
    return list(value)


def renamed(error: Exception, message: str) -> Exception:
    return TypeError(message) if isinstance(error, TypeError) else ValueError(message)


class UsualSeconds(float):
    """A `flush_secs` that keeps the clock's usual pace, and only says that `flush()` waits for no rank."""
