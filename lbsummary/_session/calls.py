"""Turns the arguments of each public call into a record."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._backends import Shard, local_shard, measure, shards_of
from .._kernels import Array, Soon, then, together
from .._records import Key, Record, pixels
from .._records.fields import Field
from .._records.images import Gallery, Picture
from .._records.ranks import Ranks, Times
from .._records.scalars import Scalar, Total
from .._records.tensors import STATS, need_of, tolerance_of
from .._records.text import Text
from .._stats import Measurement, Moments, Need, selection_of
from . import arguments, pillow, trees
from .recorder import Recorder

_OF_MAGNITUDES = (STATS, "2norm", "2norm_squared", "histogram")  # The calls that take a complex tensor.


def tensor(
    recorder: Recorder,
    tag: Any,
    call: str,
    value: Any,
    step: Any,
    replicated: Any,
    weight: Any = None,
    stats: Any = None,
) -> None:
    """Record a tensor's shards. For the call "stats", `stats` is a user's argument or a Selection."""
    key, selection = recorder.key(call, tag, step), selection_of(stats)
    need = need_of(call, bool(replicated)) if stats is None else selection.need_for(bool(replicated))
    factor = None if weight is None else then(number_of(weight, "weight: "), arguments.weight_of)
    if type(value) is float and need < Need.HISTOGRAM and not replicated:  # A loss, say: no array need be made.
        recorder.measured(key, _weighted(Measurement(Moments.of_number(value)), factor), selection=selection)
        return
    recorder.span.check_whole(value)
    for shard in shards_of(value, magnitudes=call in _OF_MAGNITUDES):
        measured = _weighted(shard.measure(need) if counts_here(recorder, shard) else Measurement(), factor)
        place = key._replace(piece=shard.position) if replicated else key
        pieces = 1 if replicated else recorder.span.pieces_of(shard)
        recorder.measured(place, measured, tolerance_of(shard.type_name), selection, pieces)


def tree(recorder: Recorder, tag: Any, value: Any, step: Any, replicated: Any, stats: Any) -> None:
    """Record each leaf. All are checked first, so that a corrected call counts none twice."""
    step, selection = arguments.whole_number(step, "step"), selection_of(stats)
    leaves = trees.leaves_of(value, arguments.tag_of(tag))
    for path, leaf in leaves.items():
        try:
            recorder.key(STATS, path, step)
            recorder.span.check_whole(leaf)
            shards_of(leaf, magnitudes=True)
        except (TypeError, ValueError) as error:
            raise arguments.renamed(error, f"leaf {path[:200]!r}: {error}") from None
    for path, leaf in leaves.items():
        tensor(recorder, path, STATS, leaf, step, replicated, None, selection)


def scalar(recorder: Recorder, tag: Any, value: Any, step: Any) -> None:
    recorder.span.check_local(value)
    _add_scalar(recorder, recorder.key("scalar", tag, step), value)


def scalar_of_rank(recorder: Recorder, tag: Any, value: Any, step: Any) -> None:
    key, prefix = recorder.key("scalar", tag, step), recorder.prefix
    recorder.span.check_whole(value)
    _add_scalar(recorder, key._replace(tag=f"{prefix}rank{recorder.rank}/{key.tag[len(prefix) :]}"), value)


def term(recorder: Recorder, tag: Any, value: Any, step: Any) -> None:
    key, now = recorder.key("sum", tag, step), time.time()
    recorder.span.check_whole(value)
    if not (type(value) in (float, int) or any(counts_here(recorder, shard) for shard in shards_of(value))):
        value = 0
    recorder.add(key, then(number_of(value), lambda number: Total.of_number(now, number, recorder.rank)))


def number_of_rank(recorder: Recorder, tag: Any, value: Any, step: Any) -> None:
    key, now = recorder.key("ranks", tag, step), time.time()

    def to_record(number: float) -> Ranks:
        return Ranks.of_number(now, float(number), measure(float(number), Need.HISTOGRAM), recorder.rank, recorder.size)

    recorder.span.check_whole(value)
    recorder.add(key, then(number_of(value), to_record))


@contextlib.contextmanager
def timed(recorder: Recorder, key: Key) -> Iterator[None]:
    """A block that raises is not counted, as its time is not that of the work."""
    wall_time, start = time.time(), time.perf_counter()
    yield
    recorder.add(key, Times(wall_time, recorder.size, {recorder.rank: time.perf_counter() - start}))


def text(recorder: Recorder, tag: Any, value: Any, step: Any, markdown: bool) -> None:
    key = recorder.key("text", tag, step)
    recorder.add(key, Text(time.time(), recorder.priority(), arguments.markdown_of(value, markdown)))


def image(recorder: Recorder, tag: Any, img_format: Any, value: Any, dims: Any, step: Any) -> None:
    key, now, priority = recorder.key("image", tag, step), time.time(), recorder.priority()
    shape = arguments.dims_of(dims)
    encoding = arguments.image_format_of(img_format, shape)
    if shape[0] not in pixels.MODES:
        raise ValueError(f"dims {shape} must be (channels, height, width), with 1, 3 or 4 channels")
    pixels.check_size(shape, "CHW")
    recorder.span.check_local(value)
    shard = local_shard(pillow.planes(value, shape) if pillow.is_image(value) else value)
    if math.prod(shard.shape) != math.prod(shape):
        raise ValueError(f"an image of shape {shard.shape} does not fit dims {shape}")

    def to_record(array: Array) -> Record:
        planes = array.view(lambda data: data.reshape(shape))
        return Picture(now, priority, pixels.stretched_pixels(planes, "CHW")[0], encoding)

    recorder.add(key, then(shard.on_host(), to_record))


def gallery(recorder: Recorder, tag: Any, value: Any, step: Any, layout: Any, value_range: Any, limit: Any) -> None:
    key, now, (rank, countdown) = recorder.key("images", tag, step), time.time(), recorder.priority()
    most, ends = arguments.whole_number(limit, "max_images", 1), arguments.value_range_of(value_range)
    value, layout, look = pillow.as_it_looks(value, layout)
    recorder.span.check_whole(value)
    shard = local_shard(value)
    if 0 in shard.shape or not counts_here(recorder, shard):
        recorder.add(key, Gallery(now, most, ()))
        return
    axes = pixels.resolve_layout(shard.shape, layout)
    shard = shard.head(most) if axes[0] == "N" else shard
    pixels.check_size(shard.shape, axes)

    def to_record(array: Array) -> Record:
        batch = pixels.to_tiles(array, axes, ends, look)
        return Gallery(now, most, tuple(((rank, -countdown, index), tuple(one)) for index, one in enumerate(batch)))

    recorder.add(key, then(shard.on_host(), to_record))


def field(
    recorder: Recorder, tag: Any, block: Any, step: Any, offset: Any, shape: Any, value_range: Any, combine: Any
) -> None:
    key, now, ends = recorder.key("field", tag, step), time.time(), arguments.value_range_of(value_range)
    recorder.span.check_whole(block)
    shard, combine = local_shard(block, magnitudes=True), arguments.combine_of(combine)
    place = arguments.place_of((0, 0) if 0 in shard.shape else shard.shape, offset, shape)
    if 0 in shard.shape or not counts_here(recorder, shard):
        shard = local_shard(np.empty((0, 0)))
    recorder.add(key, then(shard.on_host(), lambda array: Field.of_block(now, array, *place, ends, combine)))


def counts_here(recorder: Recorder, shard: Shard) -> bool:
    return recorder.span.counts(shard)


def _add_scalar(recorder: Recorder, key: Key, value: Any) -> None:
    now, priority = time.time(), recorder.priority()
    recorder.add(key, then(number_of(value), lambda number: Scalar.of_number(now, priority, float(number))))


def number_of(value: Any, subject: str = "") -> Soon[float]:
    """The one element of a value, without waiting for its device."""
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return value
    try:
        shard: Shard = local_shard(value)
        if math.prod(shard.shape) != 1:
            raise ValueError(f"expected one element, got shape {shard.shape}")
        return then(shard.on_host(), Array.number)
    except (TypeError, ValueError) as error:
        raise arguments.renamed(error, f"{subject}{error}") from None


def _weighted(measured: Soon[Measurement], factor: Soon[float] | None) -> Soon[Measurement]:
    def weigh(ready: Sequence[Any]) -> Measurement:
        return Measurement(ready[0].moments.weighted(ready[1]))

    return measured if factor is None else then(together([measured, factor]), weigh)
