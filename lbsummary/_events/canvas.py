"""The canvas on which one record at a time becomes a TensorBoard event."""

import contextlib
import io
import math
from collections.abc import Hashable, Iterable, Sequence

from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.proto.types_pb2 import DT_DOUBLE, DT_FLOAT, DT_STRING

from .._base.errors import name_ranks
from .._base.notices import NONFINITE, Notices
from .._kernels import join_each
from .._records import Key, Pixels, Record
from .._records.base import ScalarForm
from .._records.pixels import MODES, MOST_PIXELS
from .._records.tensors import measurements_in
from .._stats import Histogram, Measurement, Moments
from .._stats.buckets import Buckets
from . import protobuf

_FLOAT32_MAX = 3.4028235677973362e38  # The greatest that still rounds to a finite float32.
_FLOAT32_ZERO = 2.0**-150  # The greatest that rounds to 0.
_GAP = 2  # Between tiles, in pixels.


class EventCanvas:
    """The Canvas that builds events, and warns of what TensorBoard cannot show."""

    _key: Key

    def __init__(self, notices: Notices) -> None:
        self.values: dict[str, bytes] = {}  # Those of the record that was drawn last, by tag.
        self.too_large: list[str] = []  # The tags whose finite numbers have been written as Inf, each once.
        self._notices = notices
        self._events: list[bytes] = []
        self._data_is_finite = True
        self._answers: dict[str, float] = {}
        self._joined: dict[Histogram, Buckets] = {}
        self._tags: dict[tuple[str, str, str], str] = {}  # The tag in the file for each call, tag and suffix.
        self._owners: dict[str, str] = {}  # The call that has each tag in the file.
        self._one_number = Event()  # For a lone number, filling one proto again and again is the quickest way.
        self._number = self._one_number.summary.value.add()

    def take_values(self) -> dict[str, float]:
        """The last value of each scalar that was drawn since the last call, before it was cut to float32."""
        answers, self._answers = self._answers, {}
        return answers

    def prepare(self, records: Iterable[Record]) -> None:
        """Join the buckets of the records that are drawn next, all in one go."""
        with contextlib.suppress(Exception):  # Each is then joined when it is drawn, which finds the culprit.
            counted = [measurement for measurement in measurements_in(records) if measurement.histogram]
            self._joined = {one.histogram: buckets for one, buckets in zip(counted, join_each(counted), strict=True)}

    def draw(self, key: Key, record: Record) -> list[bytes]:
        """The record's serialised events: usually one, or none if it shows nothing. A failure costs only itself."""
        self._key, self._data_is_finite, self.values, self._events = key, True, {}, []
        try:
            record.render(key, self)
            if self.values:
                self._events.append(protobuf.event(record.wall_time, key.step, self.values.values()))
        except Exception as error:
            self.values, self._events = {}, []
            consequence = f"'{key.tag}' cannot be shown at step {key.step}, and is left out"
            self._notices.failed(("render", key.tag), consequence, error)
        return self._events

    def scalar(self, suffix: str, value: float | None, form: ScalarForm | None = None) -> None:
        tag = self._tag(suffix)
        if value is None:
            return
        self._answers[tag] = float(value)
        fits = _FLOAT32_ZERO < abs(value) <= _FLOAT32_MAX or not value or math.isnan(value)
        shown = value if fits else self._beyond_float32(value)
        self.values[tag] = protobuf.scalar(tag, shown) if form is None else _in_form(tag, value, shown, form)

    def number(self, wall_time: float, value: float) -> None:
        event, key = self._one_number, self._key
        event.wall_time, event.step, self._number.tag, self._number.simple_value = wall_time, key.step, key.tag, value
        self._events.append(event.SerializeToString())

    def events(self, serialised: Sequence[bytes]) -> None:
        self._events += serialised

    def histogram(self, suffix: str, measurement: Measurement) -> None:
        tag, moments = self._tag(suffix), measurement.moments
        if not moments.finite:
            return
        if not measurement.histogram:
            raise ValueError("its bins were not counted")
        buckets = self._joined.pop(measurement.histogram, None) or join_each([measurement])[0]
        self.values[tag] = protobuf.histogram(tag, moments, buckets)

    def picture(self, suffix: str, tiles: Sequence[Pixels], encoding: str) -> None:
        tag = self._tag(suffix)
        if not tiles:
            return
        picture, count = _tiled(tiles)
        if count < len(tiles):
            self.warn(
                "pixels", f"'{tag}' shows {count} of its {len(tiles)} images: more would pass the limit of 64 Mi pixels"
            )
        value = Summary.Value(tag=tag)
        image = value.image
        image.width, image.height, image.colorspace = *picture.size, len(picture.getbands())
        image.encoded_image_string = _encoded(picture, encoding)
        self.values[tag] = protobuf.value(value.SerializeToString())

    def text(self, suffix: str, markdown: bytes) -> None:
        value = Summary.Value(tag=self._tag(suffix))
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(markdown)
        self.values[value.tag] = protobuf.value(value.SerializeToString())

    def nonfinite(self, moments: Moments, ranks: Sequence[int]) -> None:
        self._data_is_finite = False
        held = f"{moments.nans} NaN and {moments.infs} Inf"
        if ranks:
            self.remark(
                NONFINITE, f"'{self._key.tag}' holds {held} at step {self._key.step}, first on {name_ranks(ranks)}"
            )

    def warn(self, topic: Hashable, message: str) -> None:
        self._notices.warn_once((topic, self._key.tag), message)

    def remark(self, topic: str, line: str) -> None:
        if self._notices.is_new((topic, self._key.tag)):
            self._notices.digest.add(topic, line)

    def _tag(self, suffix: str) -> str:
        """The tag in the file. It belongs to the call that asks first, as two kinds under one tag break TensorBoard."""
        key = self._key
        if key.run is not None:  # SummaryWriter's tags stay as they are given.
            return key.tag + suffix
        if (tag := self._tags.get((key.call, key.tag, suffix))) is None:
            tag = wanted = key.tag + suffix
            while tag in self._owners:
                tag += "/" + key.call
            self._tags[key.call, key.tag, suffix], self._owners[tag] = tag, key.call
            if tag != wanted:
                calls = f"{self._owners[wanted]} and {key.call}"
                self._notices.warn(f"tag '{wanted}' is used by two calls ({calls}); the second is written as '{tag}'")
        return tag

    def _beyond_float32(self, number: float) -> float:
        if math.isfinite(number) or self._data_is_finite:
            place = f"'{self._key.tag}' reaches {number:.6g} at step {self._key.step}"
            self.remark("range", f"{place}, which TensorBoard's float32 cannot hold")
            if abs(number) > 1 and self._notices.is_new(("too large", self._key.tag)):
                self.too_large.append(self._key.tag)
        return math.copysign(math.inf if abs(number) > 1 else 0.0, number)


def _in_form(tag: str, exact: float, shown: float, form: ScalarForm) -> bytes:
    value, (display_name, description, bits) = Summary.Value(tag=tag, simple_value=shown), form
    value.metadata.display_name, value.metadata.summary_description = display_name, description
    if bits:
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = DT_DOUBLE if bits == 64 else DT_FLOAT
        (value.tensor.double_val if bits == 64 else value.tensor.float_val).append(exact)
    return protobuf.value(value.SerializeToString())


def _tiled(images: Sequence[Pixels]) -> tuple[Image.Image, int]:
    """A grid of equal cells, row by row, and how many of the images fit the limit. A lone image stays as it is."""
    for count in range(len(images), 1, -1):
        heights, widths, depths, _ = zip(*images[:count], strict=True)
        height, width, channels = max(heights), max(widths), max(depths)
        columns = math.ceil(math.sqrt(count))
        size = (columns * (width + _GAP) - _GAP, math.ceil(count / columns) * (height + _GAP) - _GAP)
        if size[0] * size[1] <= MOST_PIXELS:
            sheet = Image.new(MODES[channels], size)
            for index, image in enumerate(images[:count]):
                row, column = divmod(index, columns)
                sheet.paste(_picture(image).convert(sheet.mode), (column * (width + _GAP), row * (height + _GAP)))
            return sheet, count
    return _picture(images[0]), 1


def _encoded(picture: Image.Image, encoding: str) -> bytes:
    if encoding == "JPEG" and picture.mode == "RGBA":
        picture = picture.convert("RGB")
    buffer = io.BytesIO()
    picture.save(buffer, encoding, **({"quality": 95} if encoding == "JPEG" else {"compress_level": 3}))
    return buffer.getvalue()


def _picture(pixels: Pixels) -> Image.Image:
    height, width, channels, data = pixels
    return Image.frombytes(MODES[channels], (width, height), data)
