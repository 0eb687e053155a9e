"""Turns one record at a time into a TensorBoard event."""

import math
import struct
from collections.abc import Collection, Hashable, Iterable, Sequence

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.types_pb2 import DT_STRING

from .._base.digest import NONFINITE
from .._base.errors import name_ranks
from .._base.notices import Notices
from .._kernels import join_each
from .._records import Key, Pixels, Record
from .._records.tensors import measurements_in
from .._stats import Histogram, Measurement, Moments
from .._stats.buckets import Buckets
from . import pictures
from .catalogue import Series

_FLOAT32_MAX = 3.4028235677973362e38  # The greatest that still rounds to a finite float32.
_FLOAT32_ZERO = 2.0**-150  # The greatest that rounds to 0.
# In protobuf's wire format, each after its field's key: a HistogramProto's five numbers, and the length of a list.
_FIVE_DOUBLES, _LIST = struct.Struct("<" + "Bd" * 5), struct.Struct("<BBB")


class EventCanvas:
    """The Canvas that builds protos, and warns of what TensorBoard cannot show."""

    _key: Key
    _series: Series

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._event = Event()
        self._values = self._event.summary.value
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
        del self._values[:]
        try:
            record.render(key, self)
        except Exception as error:
            self.warn("render", f"'{key.tag}' cannot be shown at step {key.step}, and is left out: {error!r}")
            del self._values[:]
        if not self._values:
            return b""
        self._event.step, self._event.wall_time = key.step, record.wall_time
        event: bytes = self._event.SerializeToString()
        return event

    def tags_drawn(self) -> list[str]:
        """Those in the last event."""
        return [value.tag for value in self._values]

    def scalar(self, suffix: str, value: float | None) -> None:
        tag = self._series[suffix]
        if value is not None:
            if tag in self._asked:
                self._answers[tag] = float(value)
            if value and not _FLOAT32_ZERO < abs(value) <= _FLOAT32_MAX and value == value:
                value = self._beyond_float32(value)
            self._values.add(tag=tag, simple_value=value)

    def histogram(self, suffix: str, measurement: Measurement) -> None:
        tag, moments = self._series[suffix], measurement.moments
        if not moments.finite:
            return
        if not measurement.histogram:
            raise ValueError("its bins were not counted")
        buckets = self._joined.pop(measurement.histogram, None) or join_each([measurement])[0]
        self._values.add(tag=tag).histo.MergeFromString(_serialised(moments, buckets))

    def picture(self, suffix: str, tiles: Sequence[Pixels], encoding: str) -> None:
        tag = self._series[suffix]
        if not tiles:
            return
        picture, count = pictures.tile(tiles)
        if count < len(tiles):
            self.warn(
                "pixels", f"'{tag}' shows {count} of its {len(tiles)} images: more would pass the limit of 64 Mi pixels"
            )
        image = self._values.add(tag=tag).image
        image.width, image.height, image.colorspace = *picture.size, len(picture.getbands())
        image.encoded_image_string = pictures.encode(picture, encoding)

    def text(self, suffix: str, markdown: bytes) -> None:
        value = self._values.add(tag=self._series[suffix])
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(markdown)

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


def _serialised(moments: Moments, buckets: Buckets) -> bytes:
    """Parsing these bytes is far quicker than handing the proto each number."""
    size, rms, length = moments.finite, moments.root_mean_square, buckets.limits.nbytes
    numbers = _FIVE_DOUBLES.pack(
        0x09, moments.least, 0x11, moments.greatest, 0x19, size, 0x21, moments.center * size, 0x29, rms * rms * size
    )
    limits, counts = (_LIST.pack(key, length & 0x7F | 0x80, length >> 7) for key in (0x32, 0x3A))
    return b"".join((numbers, limits, buckets.limits.tobytes(), counts, buckets.counts.tobytes()))
