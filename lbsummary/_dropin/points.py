"""Scalars, histograms and tiles: the calls that our kernels measure, and that ranks add up."""

import math
from collections.abc import Sequence
from typing import Any

from .._backends import shards_of
from .._kernels import Soon, note_histogram, then, together
from .._records import Record, pixels
from .._records.base import OVERHEAD, ScalarForm
from .._records.dropin import Mean, Number
from .._records.images import Gallery
from .._records.tensors import Shards, need_of
from .._session import Recorder, calls
from .._stats import Measurement, Moments
from . import inputs
from .handle import SummaryHandle, When

_HISTOGRAM_BYTES = 2**15
_FLOAT32_MAX = 3.4e38
_ALL_TILES = 2**31


def scalar(
    recorder: Recorder,
    tag: Any,
    handle: SummaryHandle,
    value: Any,
    when: When,
    form: ScalarForm | None = None,
    run: str = "",
) -> None:
    tag, (step, wall_time) = inputs.tag_of(tag), when
    if type(value) is not float:
        value = inputs.plain_if_cheap(value)
    if type(value) is float and abs(value) < _FLOAT32_MAX and form is None and handle.is_single:
        handle.add(recorder, "scalar", tag, step, Number(wall_time, value), OVERHEAD, run)
    else:
        _any_scalar(recorder, handle, run, tag, when, calls.number_of(value), form)


def _any_scalar(
    recorder: Recorder,
    handle: SummaryHandle,
    run: str,
    tag: str,
    when: When,
    value: Soon[float],
    form: ScalarForm | None,
) -> None:
    step, wall_time = when

    def to_record(number: float) -> Record:
        holders = () if math.isfinite(number) else (recorder.rank,)
        return Mean(wall_time, tuple(Moments.of_number(float(number))), holders, form)

    _add(recorder, handle, "scalar", tag, step, then(value, to_record), 2 * OVERHEAD, run)


def histogram(recorder: Recorder, tag: Any, handle: SummaryHandle, values: Any, when: When) -> None:
    tag, (step, wall_time), need = inputs.tag_of(tag), when, need_of("histogram")
    note_histogram()

    def to_record(measurements: Sequence[Measurement]) -> Record:
        whole = Measurement.merge(measurements) if measurements else Measurement()
        return Shards(wall_time, whole, (recorder.rank,) if whole.moments.nonfinite else ())

    measured = together([shard.measure(need) for shard in shards_of(values) if calls.counts_here(recorder, shard)])
    _add(recorder, handle, "histogram", tag, step, then(measured, to_record), _HISTOGRAM_BYTES)


def tiles(recorder: Recorder, tag: Any, handle: SummaryHandle, images: Any, when: When, dataformats: str) -> None:
    tag, (step, wall_time), batch = inputs.tag_of(tag), when, inputs.batch_of(images, dataformats)
    pixels.check_size(batch.shape, "NHWC")
    own = [
        ((recorder.rank, 0, index), tuple(pixels.Tile((*image.shape, image.tobytes()))))
        for index, image in enumerate(batch if batch.size else ())
    ]
    record = Gallery(wall_time, _ALL_TILES, tuple(own))
    _add(recorder, handle, "images", tag, step, record, batch.size)


def _add(
    recorder: Recorder,
    handle: SummaryHandle,
    call: str,
    tag: str,
    step: int,
    record: Soon[Record],
    size: int,
    run: str = "",
) -> None:
    handle.add(recorder, call, tag, step, record, size, run)
    if recorder.size == 1 and not handle.is_single:
        with recorder.notices.delivered():
            recorder.notices.warn_once(
                "deserted",
                f"'{tag}' is logged after close() or in a child process, where ranks do not meet: from here on, only "
                "rank 0's values are written",
            )
