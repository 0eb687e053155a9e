"""Turns the arguments of a recording call into a record, without communicating or waiting for a device."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from . import _arguments, _images
from ._measure import Deferred, as_array, as_number, measure_soon, resolved, tensors
from ._measurement import Measurement, Need
from ._pending import Pending
from ._records import Chosen, Copy, Gallery, Key, Record, Shards, Total

_NEEDS = {"min": Need.RANGE, "max": Need.RANGE, "histogram": Need.HISTOGRAM, "stats": Need.HISTOGRAM}
_DEVICE_RESULT_BYTES = {Need.RANGE: 2048, Need.MOMENTS: 2048, Need.HISTOGRAM: 35_000}
_MOST_CHECKED_TAGS = 2**16
# Two steps of rounding in each narrow type. Wider ones get the accuracy of the statistics themselves.
_TOLERANCES = (("float8", 0.25), ("bfloat16", 2.0**-7), ("float16", 2.0**-10))


class Recorder:
    def __init__(self, pending: Pending, rank: int, prefix: str) -> None:
        self.pending, self.rank = pending, rank
        self._prefix = prefix
        self._checked_tags: dict[str, str] = {}
        self._calls = itertools.count()

    def key(self, call: str, tag: Any, step: Any, part: str | None = None) -> Key:
        full_tag = self._checked_tags.get(tag) if type(tag) is str else None
        if full_tag is None:
            full_tag = self._prefix + _arguments.tag_of(tag)
            if type(tag) is str and len(self._checked_tags) < _MOST_CHECKED_TAGS:
                self._checked_tags[tag] = full_tag
        if type(step) is not int or not 0 <= step < 2**63:
            step = _arguments.whole_number(step, "step")
        return call, full_tag, step, part

    def tensor(self, tag: Any, call: str, value: Any, step: Any, replicated: bool, weight: Any = None) -> None:
        key = self.key(call, tag, step)
        need = max(_NEEDS.get(call, Need.MOMENTS), Need.MOMENTS if replicated else Need.RANGE)  # To compare copies.
        value, position = owned_part(value)
        if replicated:
            key = (*key[:3], position)
        self.measured(key, measure_soon(value, need), need, tolerance_of(value) if replicated else 0.0, weight)

    def measured(
        self,
        key: Key,
        measured: Measurement | Deferred,
        need: Need,
        tolerance: float,
        weight: Any = None,
        replace: bool = False,
    ) -> None:
        """Record shards, or a copy if the key names a part."""
        now = time.time()

        def build(measurement: Measurement, weight: Any) -> Record:
            if weight is not None:
                measurement = Measurement(measurement.moments.weighted(_arguments.weight_of(weight)))
            holders = (self.rank,) if measurement.moments.nonfinite else ()
            if key[3] is None:
                return Shards(now, measurement, holders)
            return Copy(now, measurement, holders, self.rank, tolerance)

        if isinstance(measured, Measurement) and not _is_on_accelerator(weight):
            self.pending.add(key, build(measured, weight), replace)
            return
        fetch_weight = _hold_number(weight) if _is_on_accelerator(weight) else None
        weight = None if weight is None or fetch_weight else _arguments.weight_of(weight)

        def fetch() -> list[tuple[Key, Record]]:
            return [(key, build(resolved(measured), fetch_weight() if fetch_weight else weight))]

        self.pending.add_later(fetch, _DEVICE_RESULT_BYTES[need], replace)

    def scalar(self, tag: Any, value: Any, step: Any) -> None:
        key, now, priority = self.key("scalar", tag, step), time.time(), (self.rank, -next(self._calls))
        if type(value) is float:
            self.pending.add(key, Chosen(now, priority, value))
        else:
            self._add_number(key, value, lambda number: Chosen(now, priority, float(number)))

    def scalar_of_rank(self, tag: Any, value: Any, step: Any) -> None:
        call, full_tag, step, _ = self.key("scalar", tag, step)
        key = (call, f"{self._prefix}rank{self.rank}/{full_tag[len(self._prefix) :]}", step, None)
        now, priority = time.time(), (self.rank, -next(self._calls))
        self._add_number(key, value, lambda number: Chosen(now, priority, float(number)))

    def term(self, tag: Any, value: Any, step: Any) -> None:
        key, now = self.key("sum", tag, step), time.time()
        if tensors.is_dtensor(value) and not tensors.local_share(value).owned:
            value = 0
        self._add_number(key, value, lambda number: Total.of_number(now, number, self.rank))

    def text(self, tag: Any, text: Any, step: Any, markdown: bool) -> None:
        key, priority = self.key("text", tag, step), (self.rank, -next(self._calls))
        self.pending.add(key, Chosen(time.time(), priority, _arguments.markdown_of(text, markdown)))

    def image(self, tag: Any, img_format: Any, image: Any, dims: Any, step: Any) -> None:
        key, now, priority = self.key("image", tag, step), time.time(), (self.rank, -next(self._calls))
        shape = _arguments.dims_of(dims)
        encoding = _arguments.image_format_of(img_format, shape)
        if shape[0] not in (1, 3, 4):
            raise ValueError(f"dims {shape} must be (channels, height, width), with 1, 3 or 4 channels")
        _images.check_size(shape, "CHW")
        image = _sliceable(tensors.local_share(image).tensor if tensors.is_tensor(image) else image)
        if math.prod(image.shape) != math.prod(shape):
            raise ValueError(f"an image of shape {tuple(image.shape)} does not fit dims {shape}")

        def build(values: Any) -> Record:
            array = as_array(values).view(lambda data: data.reshape(shape))
            return Chosen(now, priority, (encoding, _images.to_pixels(array, "CHW", None, stretch=True)[0]))

        self._add_image(key, image, build)

    def gallery(self, tag: Any, image: Any, step: Any, layout: Any, value_range: Any, max_images: Any) -> None:
        key, now, call = self.key("images", tag, step), time.time(), next(self._calls)
        most, ends = _arguments.whole_number(max_images, "max_images", 1), _arguments.value_range_of(value_range)
        image = _sliceable(owned_part(image)[0])
        if 0 in image.shape:
            self.pending.add(key, Gallery(now, most, ()))
            return
        axes = _images.resolve_layout(tuple(image.shape), layout)
        if axes[0] == "N":
            image = image[:most] if tensors.is_tensor(image) else image.view(lambda data: data[:most])
        _images.check_size(tuple(image.shape), axes)

        def build(values: Any) -> Record:
            batch = _images.to_pixels(as_array(values), axes, ends)
            return Gallery(now, most, tuple(((self.rank, call, index), one) for index, one in enumerate(batch)))

        self._add_image(key, image, build)

    def _add_number(self, key: Key, value: Any, build: Callable[[float], Record]) -> None:
        if _is_on_accelerator(value):
            fetch = _hold_number(value)
            self.pending.add_later(lambda: [(key, build(fetch()))], _DEVICE_RESULT_BYTES[Need.RANGE])
        else:
            self.pending.add(key, build(as_number(value)))

    def _add_image(self, key: Key, image: Any, build: Callable[[Any], Record]) -> None:
        if tensors.is_tensor(image):
            fetch = tensors.hold(image)
            self.pending.add_later(lambda: [(key, build(fetch()))], image.numel() * image.element_size())
        else:
            self.pending.add(key, build(image))


def owned_part(value: Any) -> tuple[Any, str]:
    """What of `value` this rank answers for, and which shard of a DTensor that is."""
    if not tensors.is_dtensor(value):
        return value, ""
    share = tensors.local_share(value)
    return share.tensor if share.owned else (), share.position


def tolerance_of(value: Any) -> float:
    type_name = str(getattr(value, "dtype", ""))
    return next((tolerance for name, tolerance in _TOLERANCES if name in type_name), 1e-6)


def _is_on_accelerator(value: Any) -> bool:
    return value is not None and tensors.is_tensor(value) and tensors.on_accelerator(value)


def _sliceable(image: Any) -> Any:
    """A plain tensor if the image is on an accelerator, else an Array."""
    return tensors.local_share(image).tensor if _is_on_accelerator(image) else as_array(image)


def _hold_number(value: Any) -> Callable[[], float]:
    tensor = tensors.local_share(value).tensor
    if tensor.numel() != 1:
        raise ValueError(f"expected one element, got shape {tuple(tensor.shape)}")
    fetch = tensors.hold(tensor)
    return lambda: as_number(fetch())
