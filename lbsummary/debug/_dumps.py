"""Dump files: named after their tag, whole or absent, and never overwritten."""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from .._base.launcher import place_in_job
from .._kernels import Array

_LONGEST_STEM = 200  # Bytes. File systems allow 255 for the whole name.
_BLOCK = 2**18


def write_dump(array: Array, tag: str, directory: Path, next_visit: Callable[[], int]) -> Path:
    visit, stem = next_visit(), _stem(tag)
    rank, size = place_in_job()
    ending = f"_rank{rank}.npy" if size > 1 else ".npy"
    directory.mkdir(parents=True, exist_ok=True)
    draft = directory / f".{uuid.uuid4().hex}.partial"
    try:
        with open(draft, "xb") as file:
            dtype = array.data.dtype if array.pattern_values is None else array.pattern_values.dtype
            np.lib.format.write_array_header_1_0(
                file, {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
            )
            for block in array.in_order(_BLOCK):
                file.write(block.tobytes())
        # `lbsummary diff` orders dumps by time, and the file system's own clock ticks only every few milliseconds.
        with contextlib.suppress(OSError):
            os.utime(draft, ns=(time.time_ns(),) * 2)
        while True:
            path = directory / f"{stem}_{visit}{ending}"
            if _publish(draft, path):
                return path
            visit = next_visit()
    finally:
        draft.unlink(missing_ok=True)


def _publish(draft: Path, path: Path) -> bool:
    """False if the name is taken."""
    try:
        try:
            os.link(draft, path)
        except FileExistsError:
            raise
        except OSError:  # A file system without hard links: claim the name, then fill it.
            path.touch(exist_ok=False)
            draft.replace(path)
    except FileExistsError:
        return False
    return True


def _stem(tag: str) -> str:
    """One visible file name for each tag, with percent escapes as in URLs."""
    stem = "".join(
        c if c.isprintable() and c not in '%/\\:*?"<>|' else quote(c, "", errors="surrogatepass") for c in tag
    )
    stem = re.sub(r"^[.-]", lambda first: f"%{ord(first[0]):02X}", stem)
    if len(encoded := stem.encode()) > _LONGEST_STEM:
        return encoded[: _LONGEST_STEM - 17].decode(errors="ignore") + "~" + hashlib.sha256(encoded).hexdigest()[:16]
    return stem
