"""The conversions of SummaryWriter's arguments, which are as lenient as those of the other writers."""

import itertools
import operator
import posixpath
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._backends import as_array, local_shard
from .._records import pixels

_NUMBERS = (int, np.floating, np.integer, str)  # torch's writer takes a number that is spelled out.
_EDGES = [*itertools.accumulate([1.1] * 773, operator.mul, initial=1e-12)]  # Each is a tenth more, up to 1e20.
DEFAULT_BINS = [*(-edge for edge in reversed(_EDGES)), 0, *_EDGES]  # Those of the other writers.


class UnsupportedType(TypeError, NotImplementedError):
    """The error for a value that is no number. Callers of the other writers catch NotImplementedError."""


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
    if is_tensor and value.is_cpu and value.numel() == 1:
        return value.item() + 0.0  # Unlike float(), this leaves a complex number to be refused with its tag.
    return value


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
    array = as_array(value)
    if array.mask is not None:
        raise ValueError("this call cannot leave out masked elements: remove them, or pass array.filled(value)")
    return array.widen()


def unmasked(*values: Any) -> list[NDArray[Any]]:
    """Arrays whose elements belong together, as vectors without the places that any of them masks."""
    arrays = [*map(as_array, values)]
    columns = np.broadcast_arrays(*(array.widen() for array in arrays))
    masks = [np.broadcast_to(one.mask, columns[0].shape) for one in arrays if one.mask is not None]
    if not masks:
        return [column.ravel() for column in columns]
    return [column[~np.any(masks, 0)] for column in columns]


def levels_of(value: Any) -> NDArray[np.uint8]:
    """uint8 stays, and other types go from 0 for black to 1 for white, clipped. NaN and masked values are black."""
    array = as_array(value)
    if array.type_name == "uint8" and array.mask is None:
        return array.data
    scale = 1.0 if array.type_name == "uint8" else 255.0
    with np.errstate(over="ignore"):
        return pixels.levels_by(array, lambda block: np.fmin(np.fmax(block * scale, 0), 255))


def check_size(images: Any, axes: str) -> None:
    """Refuse too many pixels before any is converted, which might not fit the memory. Only N, H and W count."""
    shape = shape_of(images)
    if len(shape) == len(axes):
        pixels.check_size(shape, "".join(axis if axis in "NHW" else "C" for axis in axes.upper()))


def shape_of(images: Any) -> tuple[int, ...]:
    """A list is not stacked for this."""
    if isinstance(images, list | tuple) and images:
        return len(images), *shape_of(images[0])
    return local_shard(images).shape


def batch_of(images: Any, dataformats: str) -> NDArray[np.uint8]:
    """In the layout NHWC."""
    shape, axes = shape_of(images), dataformats.upper()
    if len(axes) != len(shape) or "".join(sorted(axes)) not in ("HW", "CHW", "HNW", "CHNW"):
        raise ValueError(f"shape {shape} does not fit dataformats={dataformats!r}")
    if dict(zip(axes, shape, strict=True)).get("C", 1) not in (1, 2, 3, 4):
        raise ValueError(f"shape {shape} with dataformats={dataformats!r} does not have 1 to 4 channels")
    pixels.check_size(shape, axes)
    levels = np.stack([*map(levels_of, images)]) if isinstance(images, list) else levels_of(images)
    batch = pixels.as_nhwc(levels, axes)
    return batch[..., [0, 0, 0, 1]] if batch.shape[3] == 2 else batch  # Two channels are grey and alpha.
