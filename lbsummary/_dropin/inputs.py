"""Takes arguments as leniently as the other writers do."""

import posixpath
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._backends import as_array

_NUMBERS = (int, np.floating, np.integer, str)  # torch's writer takes a number that is spelled out.


def tag_of(tag: object) -> str:
    if type(tag) is str and tag.isascii():
        return tag
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a string, not {type(tag).__name__}")
    return tag.encode().decode()  # Refuses a lone surrogate, and turns a subclass into a plain string.


def step_of(step: Any) -> int:
    """A fraction is cut off."""
    number = int(step)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"global_step must fit 64 bits, not {number}")
    return number


def plain_if_cheap(value: Any) -> Any:
    """As a float, if it is one of the usual forms of a number and needs no wait for a device."""
    if isinstance(value, _NUMBERS):
        return float(value)
    is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
    return value.item() + 0.0 if is_tensor and value.is_cpu and value.numel() == 1 else value


def run_of(main_tag: str, tag: str) -> str:
    """The folder for one line of `add_scalars`. Whatever the tags are, it lies inside the writer's own."""
    parts = f"{tag_of(main_tag)}/{tag_of(tag)}".replace("\0", "%00").split("/")
    return "/".join(part.replace(".", "%2E") if part in (".", "..") else part for part in parts if part)


def named_run(name: Any, logdir: str) -> str:
    """The folder that a user has named for `add_hparams`. It is empty for the writer's own."""
    run = posixpath.normpath(str(name))
    return "" if posixpath.abspath(posixpath.join(logdir, run)) == posixpath.abspath(logdir) else run


def array_of(value: Any) -> NDArray[Any]:
    """On the host, in a type that NumPy has."""
    return as_array(value).widen()


def levels_of(value: Any) -> NDArray[np.uint8]:
    """uint8 stays, and any other type goes from 0 for black to 1 for white. NaN is black, and nothing wraps around."""
    array = array_of(value)
    if array.dtype == np.uint8:
        return array
    with np.errstate(over="ignore"):
        levels: NDArray[np.uint8] = np.fmin(np.fmax(array * 255.0, 0), 255).astype(np.uint8)
    return levels


def stacked(images: Any, dataformats: str) -> tuple[Any, str]:
    """A list of images is a batch."""
    if not isinstance(images, list) or "N" in dataformats.upper():
        return images, dataformats
    return np.stack([array_of(image) for image in images]), "N" + dataformats


def batch_of(images: Any, dataformats: str) -> NDArray[np.uint8]:
    """In the layout NHWC."""
    levels, axes = levels_of(images), dataformats.upper()
    if len(axes) != levels.ndim or "".join(sorted(axes)) not in ("HW", "CHW", "HNW", "CHNW"):
        raise ValueError(f"shape {levels.shape} does not fit dataformats={dataformats!r}")
    missing = [axis for axis in "NC" if axis not in axes]
    axes += "".join(missing)
    batch: NDArray[np.uint8] = levels.reshape(levels.shape + (1,) * len(missing)).transpose(
        [axes.index(axis) for axis in "NHWC"]
    )
    if batch.shape[3] not in (1, 3, 4):
        raise ValueError(f"shape {levels.shape} with dataformats={dataformats!r} does not have 1, 3 or 4 channels")
    return batch
