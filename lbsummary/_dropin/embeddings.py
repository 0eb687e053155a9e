"""The projector's files, which lie beside the event files. Only rank 0 imports this."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from tensorboardX.embedding import append_pbtxt, make_mat, make_sprite, make_tsv

from .._events.folders import open_folder
from .inputs import array_of, check_size, levels_of

_CONFIG = "projector_config.pbtxt"
_IN_NAMES = str.maketrans({sign: f"%{ord(sign):02x}" for sign in '%/\\:"\n\r\0'})
_IN_QUOTES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\0": "\\000"})
_IN_CELLS = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})
_locks: dict[int, threading.RLock] = {}


def write(logdir: str, tag: str, step: int, points: Any, labels: Any, header: Any, images: Any) -> None:
    """tensorboardX needs a local folder that it can append to, so the files are made in one, then stored whole."""
    if images is not None:
        check_size(images, "NCHW")
        images = levels_of(images) / 255
    points = array_of(points)
    _check(points, labels, images)
    name = tag.replace(".", "%2e") if tag in (".", "..") else tag.translate(_IN_NAMES)
    subfolder = f"{step:05d}/{name}"
    run = open_folder(logdir)
    own = run.subfolder(subfolder)
    with tempfile.TemporaryDirectory() as staging:
        make_mat(points, staging)
        if labels is not None and header:
            make_tsv([[*map(_cell, row)] for row in labels], staging, [*map(_cell, header)])
        elif labels is not None:
            make_tsv([*map(_cell, labels)], staging)
        if images is not None:
            make_sprite(images, staging)
        for path in Path(staging).iterdir():
            own.put(path.name, path.read_bytes())
        config = Path(staging, _CONFIG)
        with _lock_of(os.getpid()):
            with contextlib.suppress(FileNotFoundError):
                config.write_bytes(run.get(_CONFIG))
            append_pbtxt(labels, images, staging, subfolder, step, tag.translate(_IN_QUOTES))
            run.put(_CONFIG, config.read_bytes())


def _lock_of(process: int) -> threading.RLock:
    """Two threads must not both rewrite the list of embeddings. A forked child may find its parent's lock taken."""
    return _locks.setdefault(process, threading.RLock())


def _cell(label: Any) -> str:
    """The projector splits at tabs and line breaks, and skips blank lines, so later points would get wrong labels."""
    text = str(label).translate(_IN_CELLS)
    return text if text.strip() else repr(text)


def _check(points: Any, labels: Any, images: Any) -> None:
    if points.ndim != 2:
        raise ValueError(f"mat must have one row for each point, not shape {points.shape}")
    for name, given in (("metadata", labels), ("label_img", images)):
        if given is not None and len(given) != len(points):
            raise ValueError(f"{name} has {len(given)} entries for {len(points)} points")
    if images is not None and (images.ndim != 4 or images.shape[2] != images.shape[3]):
        raise ValueError(f"label_img must be square images in the layout NCHW, not shape {images.shape}")
