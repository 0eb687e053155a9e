"""Scalars, histograms and tiles: the calls that our kernels measure, and that ranks add up."""

import functools
from collections.abc import Sequence
from typing import Any

from .._backends import shards_of
from .._kernels import note_histogram, then, together
from .._records import Record, pixels
from .._records.base import OVERHEAD, ScalarForm
from .._records.dropin import Mean, Number
from .._records.images import Gallery
from .._records.tensors import Shards, need_of
from .._session import Recorder, calls
from .._stats import Measurement
from . import inputs
from .handle import SummaryHandle, When

_HISTOGRAM_BYTES = 2**15
_FLOAT32_MAX = 3.4e38
_ALL_TILES = 2**31


def add_number(tag: Any, handle: SummaryHandle, value: Any, when: When, run: str = "") -> bool:
    """Add the most common call, a single process's float under a plain tag, and say whether this was one."""
    is_plain = type(value) is float and abs(value) < _FLOAT32_MAX and type(tag) is str and tag.isascii()
    if is_plain and handle.is_single:
        step, wall_time = when
        handle.add("scalar", tag, step, Number(wall_time, value), OVERHEAD, run)
        return True
    return False


def scalar(
    recorder: Recorder, tag: Any, handle: SummaryHandle, value: Any, when: When, form: ScalarForm | None, run: str = ""
) -> None:
    tag = inputs.tag_of(tag)
    step, wall_time = when
    recorder.span.check_whole(value)
    value = inputs.plain_if_cheap(value)
    if form is not None or not add_number(tag, handle, value, when, run):
        to_record = functools.partial(Mean.of_number, wall_time, recorder.rank, form)
        handle.add("scalar", tag, step, then(calls.number_of(value), to_record), 2 * OVERHEAD, run)


def histogram(recorder: Recorder, tag: Any, handle: SummaryHandle, values: Any, when: When) -> None:
    tag = inputs.tag_of(tag)
    step, wall_time = when
    recorder.span.check_whole(values)
    note_histogram()

    shards = [shard for shard in shards_of(values) if calls.counts_here(recorder, shard)]
    pieces = [recorder.span.pieces_of(shard) for shard in shards]

    def to_record(measurements: Sequence[Measurement]) -> Record:
        parts = zip(measurements or [Measurement()], pieces or [1], strict=True)
        records = [Shards.of_rank(wall_time, one, recorder.rank, pieces=count) for one, count in parts]
        return records[0] if len(records) == 1 else Shards.merge(records)

    measured = together([shard.measure(need_of("histogram")) for shard in shards])
    handle.add("histogram", tag, step, then(measured, to_record), _HISTOGRAM_BYTES)


def tiles(recorder: Recorder, tag: Any, handle: SummaryHandle, images: Any, when: When, dataformats: str) -> None:
    recorder.span.check_whole(images)
    tag, batch = inputs.tag_of(tag), inputs.batch_of(images, dataformats)
    step, wall_time = when
    own = []
    if batch.size:
        for index, image in enumerate(batch):
            tile = pixels.Tile((*image.shape, image.tobytes()))
            own.append(((recorder.rank, 0, index), tuple(tile)))
    record = Gallery(wall_time, _ALL_TILES, tuple(own))
    handle.add("images", tag, step, record, batch.size)
