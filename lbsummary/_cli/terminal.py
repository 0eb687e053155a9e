"""What the commands say beside their results: errors, progress and the exit status."""

import os
import shutil
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from .._base.display import printable
from .._base.urls import without_secrets

FINE, FOUND, COULD_NOT_RUN = 0, 1, 2
_DELAY = 0.5


class InputError(Exception):
    """A file cannot be used. The message names it and the cause."""


def complain(problem: InputError | str) -> None:
    try:
        print(f"lbsummary: {printable(without_secrets(str(problem)))}", file=sys.stderr, flush=True)
    except OSError:  # The exit status must tell it alone.
        discard(sys.stderr)


def complain_below_results(problems: Iterable[str]) -> None:
    sys.stdout.flush()
    for problem in problems:
        complain(problem)


def shows_unicode() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def discard(stream: TextIO) -> None:
    """Give up a stream that cannot be written to. Python's last flush would fail on it, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Progress:
    """One line on a terminal's standard error, once the work has taken a moment. It is wiped at the end."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _DELAY
        self._shown = False

    def show(self, text: str) -> None:
        if time.monotonic() >= self._due and sys.stderr.isatty():
            self._due, self._shown = time.monotonic() + 0.1, True
            room = shutil.get_terminal_size().columns - 1
            line = printable(text)[-room:]
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = False
