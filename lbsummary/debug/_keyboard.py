"""Reads a line from the user, and does not wait for one that cannot come."""

import functools
import os
import select
from pathlib import Path

_PATIENCE = 10.0
_has_given_up = False


def ask(prompt: str) -> str | None:
    """None at the end of input."""
    try:
        # Open MPI passes its input on to rank 0, but not the end of it.
        if "OMPI_COMM_WORLD_RANK" in os.environ and not _launcher_has_terminal():
            print(prompt, end="", flush=True)
            return _read_line_in_time()
        return input(prompt)
    except (EOFError, OSError, RuntimeError, ValueError):  # Also an input that is closed, or was never there.
        return None


def _read_line_in_time() -> str | None:
    """Byte by byte, as select() does not see what a buffer has read ahead."""
    global _has_given_up
    line = b""
    while not line.endswith(b"\n"):
        _has_given_up = not select.select([0], [], [], 0 if _has_given_up else _PATIENCE)[0]
        if _has_given_up or not (byte := os.read(0, 1)):
            break
        line += byte
    return line.decode(errors="replace") or None


@functools.cache
def _launcher_has_terminal() -> bool:
    """The launcher is the nearest ancestor whose input is not this process's own."""
    try:
        process, own = Path("/proc/self"), os.readlink("/proc/self/fd/0")
        while (source := os.readlink(process / "fd/0")) == own and not os.isatty(0):
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return os.isatty(0)
    return source.startswith(("/dev/pts/", "/dev/tty"))
