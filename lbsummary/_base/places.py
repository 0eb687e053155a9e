"""Where a program stands, or where it has failed, in the words of its own code. No variable's value is ever read."""

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from .display import printable
from .urls import without_secrets

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")
_COLLECTIVE = re.compile(
    r"all_?(reduce|gather|to_?all)|barrier|b(road)?cast|\.(backward|flush|close|i?recv|wait(all)?|reduce|gather)\(",
    re.I,
)
_CREDENTIAL = re.compile(
    r"""((?:password|passwd|secret|token|api[-_]?key|access[-_]?key|credential)s?["']?\s*[=:]\s*|\bBearer\s+)"""
    r"""("[^"]*"|'[^']*'|[^\s,;&)}]+)""",
    re.I,
)
_LONGEST_MESSAGE = 200

_Line = tuple[CodeType, int]


class Place(NamedTuple):
    """A thread's place. Each text is such as `train.py:88 in main`."""

    own: str  # The innermost line of the user's code.
    inner: str  # The innermost line of that or of a library, which moves while a trainer works.
    seems_to_wait: bool  # Whether the user's line looks like a wait for other ranks.


_NOWHERE = Place("", "", seems_to_wait=False)


def place_of(frame: FrameType | None) -> Place:
    if frame is None:
        return _NOWHERE
    return _place_among((caller.f_code, line) for caller, line in traceback.walk_stack(frame))


def place_of_error(error: BaseException) -> Place:
    return _place_among(reversed([(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]))


def describe(error: BaseException) -> str:
    """Its type and the start of its message, without credentials."""
    try:
        message = _CREDENTIAL.sub(r"\1***", without_secrets(str(error)))
    except Exception:
        message = ""
    return f"{type(error).__name__}: {printable(' '.join(message.split())[:_LONGEST_MESSAGE])}".removesuffix(": ")


def _place_among(lines: Iterable[_Line]) -> Place:
    """`lines` begin with the innermost."""
    inner: _Line | None = None
    for code, number in lines:
        is_installed = bool(_PACKAGES.search(code.co_filename))
        if code.co_filename.startswith(_OURS) or (code.co_filename.startswith(_STANDARD) and not is_installed):
            continue
        if inner is None:
            inner = code, number
        if not is_installed:
            source = linecache.getline(code.co_filename, number or 0)
            return Place(_text_of((code, number)), _text_of(inner), bool(_COLLECTIVE.search(source)))
    if inner is None:
        return _NOWHERE
    return Place(_text_of(inner), _text_of(inner), seems_to_wait=False)


def _text_of(line: _Line) -> str:
    code, number = line
    return printable(f"{os.path.basename(code.co_filename)}:{number} in {code.co_name}")
