"""Turns one record at a time into a TensorBoard event."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence

from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.proto.types_pb2 import DT_STRING

from .._base.digest import NONFINITE
from .._base.errors import name_ranks
from .._base.notices import Notices
from .._kernels import join_each
from .._records import Key, Pixels, Record
from .._records.tensors import measurements_in
from .._stats import Histogram, Measurement, Moments
from .._stats.buckets import Buckets
from . import pictures, protobuf
from .catalogue import Series

_FLOAT32_MAX = 3.4028235677973362e38  # The greatest that still rounds to a finite float32.
_FLOAT32_ZERO = 2.0**-150  # The greatest that rounds to 0.


class EventCanvas:
    """The Canvas that builds events, and warns of what TensorBoard cannot show."""

    _key: Key
    _series: Series

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._values: dict[str, bytes] = {}  # By tag.
        self._data_is_finite = True
        self._asked: Collection[str] = ()
        self._answers: dict[str, float] = {}
        self._joined: dict[Histogram, Buckets] = {}

    def watch_for(self, tags: Collection[str]) -> dict[str, float]:
        """A dict that from now on gets the last value drawn under each of these tags, before it is cut to float32."""
        self._asked, self._answers = tags, {}
        return self._answers

    def prepare(self, records: Iterable[Record]) -> None:
        """Join the buckets of the records that are drawn next, all in one go."""
        counted = [measurement for measurement in measurements_in(records) if measurement.histogram]
        self._joined = {one.histogram: buckets for one, buckets in zip(counted, join_each(counted), strict=True)}

    def draw(self, key: Key, record: Record, series: Series) -> bytes:
        """The record's serialised event, or nothing if it shows nothing. One that fails costs only itself."""
        self._key, self._series, self._data_is_finite = key, series, True
        self._values.clear()
        try:
            record.render(key, self)
        except Exception as error:
            self.warn("render", f"'{key.tag}' cannot be shown at step {key.step}, and is left out: {error!r}")
            self._values.clear()
        return protobuf.event(record.wall_time, key.step, self._values.values()) if self._values else b""

    def tags_drawn(self) -> list[str]:
        """Those in the last event."""
        return list(self._values)

    def scalar(self, suffix: str, value: float | None) -> None:
        tag = self._series[suffix]
        if value is not None:
            if tag in self._asked:
                self._answers[tag] = float(value)
            if value and not _FLOAT32_ZERO < abs(value) <= _FLOAT32_MAX and value == value:
                value = self._beyond_float32(value)
            self._values[tag] = protobuf.scalar(tag, value)

    def histogram(self, suffix: str, measurement: Measurement) -> None:
        tag, moments = self._series[suffix], measurement.moments
        if not moments.finite:
            return
        if not measurement.histogram:
            raise ValueError("its bins were not counted")
        buckets = self._joined.pop(measurement.histogram, None) or join_each([measurement])[0]
        self._values[tag] = protobuf.histogram(tag, moments, buckets)

    def picture(self, suffix: str, tiles: Sequence[Pixels], encoding: str) -> None:
        tag = self._series[suffix]
        if not tiles:
            return
        picture, count = pictures.tile(tiles)
        if count < len(tiles):
            self.warn(
                "pixels", f"'{tag}' shows {count} of its {len(tiles)} images: more would pass the limit of 64 Mi pixels"
            )
        value = Summary.Value(tag=tag)
        image = value.image
        image.width, image.height, image.colorspace = *picture.size, len(picture.getbands())
        image.encoded_image_string = pictures.encode(picture, encoding)
        self._values[tag] = protobuf.value(value.SerializeToString())

    def text(self, suffix: str, markdown: bytes) -> None:
        value = Summary.Value(tag=self._series[suffix])
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(markdown)
        self._values[value.tag] = protobuf.value(value.SerializeToString())

    def nonfinite(self, moments: Moments, ranks: Sequence[int]) -> None:
        self._data_is_finite = False
        held = f"{moments.nans} NaN and {moments.infs} Inf"
        self.remark(NONFINITE, f"'{self._key.tag}' holds {held} at step {self._key.step}, first on {name_ranks(ranks)}")

    def warn(self, topic: Hashable, message: str) -> None:
        self._notices.warn_once((topic, self._key.tag), message)

    def remark(self, topic: str, line: str) -> None:
        if self._notices.is_new((topic, self._key.tag)):
            self._notices.digest.add(topic, line)

    def _beyond_float32(self, number: float) -> float:
        if math.isfinite(number) or self._data_is_finite:
            place = f"'{self._key.tag}' reaches {number:.6g} at step {self._key.step}"
            self.remark("range", f"{place}, which TensorBoard's float32 cannot hold")
        return math.copysign(math.inf if abs(number) > 1 else 0.0, number)
