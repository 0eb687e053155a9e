"""The Euclidean norms of many torch tensors, at the cost of one read, and without waiting for their device."""

import functools
import itertools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .choice import kernel_for_squares, kernel_for_tensor
from .interface import Soon, then, together
from .payoff import NARROW_SQUARES, SQUARES, Job
from .streams import Queue, current_queue, is_plain, refuse_capture
from .torch import blocks, fetch_later

GREATEST_ROUGH = 1e19
_CHUNK = 2**16  # A float32 sum of this many squares is right to about 1e-6. One of 2^25 may be off by 2e-3.
_SAFE_SQUARES = (1e-24, 1e36)  # Within these, no square that matters has left float32's range.
_MOST_COPIED = 2**12  # Elements, whose copy costs less than their norm.
_MOST_GATHERED = 2**24  # The elements of a tensor with gaps that a device copies at a time.
_FEWEST_JOINED, _MOST_JOINED_ELEMENTS = 16, 2**20  # For which one copy of all tensors beats a result for each.
_ONE_THREADS_WORTH = 2**16  # Of more elements, torch's threads read a tensor sooner than one compiled loop does.
_kind_of = operator.attrgetter("device", "dtype", "layout")
_JOBS = {
    torch.float32: Job(SQUARES, "float32"),
    torch.bfloat16: Job(NARROW_SQUARES, "bfloat16"),
    torch.float16: Job(NARROW_SQUARES, "float16"),
}


# A vector of norms on a device, and a place in it. A tensor for each would cost the host more than computing them does.
_Entry = tuple[Tensor, int]
Norm = float | Tensor | _Entry  # One on a device stays there, until it is `fetched` with the others.


class _Span(NamedTuple):
    """Floats that lie side by side in the host's memory."""

    address: int
    length: int
    dtype: torch.dtype


class _SharedReads(threading.local):
    """A block in which no tensor changes. The norm of one on the host is then read once, for all who ask for it."""

    depth = 0

    def __init__(self) -> None:
        # Each tensor is kept, so that no other can come to lie there.
        self.norms: dict[_Span, tuple[Tensor, float]] = {}

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        self.norms.clear()

    def note(self, tensor: Tensor, norm: float) -> None:
        """For one who has read the tensor for another purpose."""
        if self.depth and (span := _span_of(tensor)):
            self.norms[span] = tensor, norm


shared_reads = _SharedReads()


def quick_norm(tensor: Tensor) -> float | None:
    """The exact norm of dense floats on the host, or None if it would take torch's operations. It cannot overflow."""
    if (span := _span_of(tensor)) is None:
        return None
    if span in shared_reads.norms:
        _, norm = shared_reads.norms[span]
        return norm
    # Narrower floats always take the loop, since torch would have to widen them first.
    if span.dtype == torch.float32 and span.length > _ONE_THREADS_WORTH and torch.get_num_threads() > 1:
        return None
    job = _JOBS[span.dtype]
    if (kernel := kernel_for_squares(job, span.length)) is None:
        return None
    norm = math.sqrt(kernel.sum_squares(job, span.address, span.length))
    if shared_reads.depth:
        shared_reads.norms[span] = tensor, norm
    return norm


def norms_of(tensors: Sequence[Tensor]) -> list[Norm]:
    """Of plain tensors of real numbers. On a device, all tensors of one type take a few launches together.

    They are exact to 1e-6. Raises ValueError during the capture of a CUDA graph.
    """
    if len(tensors) == 1 or len(set(map(_kind_of, tensors))) == 1:
        return _norms_of_alike(list(tensors))
    places_of: defaultdict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places_of[_kind_of(tensor)].append(place)
    norms: list[Norm] = [0.0] * len(tensors)
    for places in places_of.values():
        for place, norm in zip(places, _norms_of_alike([tensors[place] for place in places]), strict=True):
            norms[place] = norm
    return norms


def rough_norm(tensor: Tensor) -> Norm:
    """Of dense floats, in one launch. A device adds up in float32, so there a norm beyond `GREATEST_ROUGH` is Inf."""
    if tensor.is_cpu and kernel_for_tensor(tensor) is None:
        return _on_host(tensor, exact=False)
    refuse_capture(tensor.device)
    if tensor.element_size() == 1:
        return _in_blocks_on_device(tensor)
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.element_size() == 2 else None)
    return norm


def stand_in_for(tensor: Tensor) -> Tensor:
    """A new, small tensor with the same norm."""
    if tensor.numel() <= _MOST_COPIED:
        return tensor.clone()
    (norm,) = norms_of([tensor])
    return norm if isinstance(norm, Tensor) else torch.tensor(norm, dtype=torch.float64, device="cpu")


def fetched(norms: Sequence[Norm]) -> Soon[list[float]]:
    """The numbers. Nothing waits for a device until they are asked for."""
    numbers = [0.0] * len(norms)
    vectors: dict[int, Tensor] = {}  # By their ids.
    wanted: defaultdict[int, dict[int, int]] = defaultdict(dict)  # For each, the places in `norms` and in itself.
    singles: defaultdict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for place, norm in enumerate(norms):
        if isinstance(norm, tuple):
            vector, place_in_vector = norm
            key = id(vector)
            vectors[key], wanted[key][place] = vector, place_in_vector
        elif isinstance(norm, Tensor):
            singles[norm.device, norm.dtype][place] = norm
        else:
            numbers[place] = norm
    for (device, _), by_place in singles.items():
        refuse_capture(device)
        stack = torch.stack(list(by_place.values()))
        vectors[id(stack)] = stack
        wanted[id(stack)] = dict(zip(by_place, itertools.count()))

    def filled(arrived: Sequence[Tensor]) -> list[float]:
        for vector, places in zip(arrived, wanted.values(), strict=True):
            values = vector.tolist()
            for place, place_in_vector in places.items():
                numbers[place] = values[place_in_vector]
        return numbers

    return then(together([fetch_later(vectors[key]) for key in wanted]), filled)


def _span_of(tensor: Tensor) -> _Span | None:
    if not (tensor.is_cpu and tensor.dtype in _JOBS and type(tensor) in (Tensor, torch.nn.Parameter)):
        return None
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    try:
        length, storage = tensor.numel(), tensor.untyped_storage()
        is_freed = not storage.data_ptr() or storage.nbytes() < tensor.nbytes
        if is_freed or not length or not tensor.is_contiguous():
            return None
        return _Span(tensor.data_ptr(), length, tensor.dtype)
    except RuntimeError:  # Inside torch.vmap there is no storage.
        return None


def _norms_of_alike(tensors: list[Tensor]) -> list[Norm]:
    """Of tensors with one device, type and layout. Whatever can be is decided once for all of them."""
    first = tensors[0]
    is_on_host = first.is_cpu and kernel_for_tensor(first) is None
    if not is_on_host:
        refuse_capture(first.device)
    if first.layout != torch.strided:
        tensors = [tensor.coalesce().values() if tensor.is_sparse else tensor.to_dense() for tensor in tensors]
    if is_on_host:
        return [_on_host(tensor, exact=True) for tensor in tensors]
    # Given one tensor with gaps, torch would copy each of the list to float64, in launches of its own.
    if first.element_size() > 1 and all(map(Tensor.is_contiguous, tensors)) and all(map(Tensor.numel, tensors)):
        return _together_on_device(tensors)
    tensors = [_in_memory_order(tensor) for tensor in tensors]
    dense = {place: tensor for place, tensor in enumerate(tensors) if _is_read_in_place(tensor)}
    found = dict(zip(dense, _together_on_device(list(dense.values())), strict=True))
    return [found[place] if place in found else _in_blocks_on_device(tensor) for place, tensor in enumerate(tensors)]


def _is_read_in_place(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.numel() > 0 and tensor.element_size() > 1


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the axes sorted by stride, in which a transposed tensor is contiguous."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _together_on_device(tensors: list[Tensor]) -> list[Norm]:
    """Of contiguous tensors, none of which is empty."""
    if len(tensors) >= _FEWEST_JOINED and is_plain(tensors[0]):
        lengths = tuple(map(Tensor.numel, tensors))
        if sum(lengths) <= _MOST_JOINED_ELEMENTS:
            return _joined_on_device(tensors, lengths)
    return [*_each_on_device(tensors)]


def _joined_on_device(tensors: list[Tensor], lengths: tuple[int, ...]) -> list[Norm]:
    """Of many small tensors, as the segments of one copy."""
    offsets = _offsets_on(current_queue(tensors[0].device), lengths)
    squares = torch.ops.aten.flatten_dense_tensors(tensors).to(torch.float64).square()
    vector = torch.segment_reduce(squares, "sum", offsets=offsets, unsafe=True).sqrt()  # Its checks would wait.
    return list(zip(itertools.repeat(vector), range(len(tensors))))


@functools.lru_cache(64)
def _offsets_on(queue: Queue, lengths: tuple[int, ...]) -> Tensor:
    """Each stream has its own, since another might read them before they have arrived."""
    with torch.inference_mode(False):  # They outlive the caller's mode.
        return queue.upload(torch.tensor([0, *itertools.accumulate(lengths)], device="cpu"))


def _each_on_device(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Of contiguous tensors, none of which is empty. Each element is widened as it is read, so nothing is copied."""
    if not tensors:
        return []
    wide = torch.float32 if tensors[0].is_mps else torch.float64
    if (each := getattr(torch, "_foreach_norm", None)) is not None:  # It is private. Without it, each is a launch.
        norms: Sequence[Tensor] = each(tensors, 2, dtype=wide)
        return norms
    return [torch.linalg.vector_norm(tensor, dtype=wide) for tensor in tensors]


def _in_blocks_on_device(tensor: Tensor) -> Norm:
    """Of a tensor that has gaps, or whose type torch cannot add up. One block at a time is copied."""
    norms: list[Tensor] = []
    for block in blocks(tensor, _MOST_GATHERED):
        copy = block.float() if block.element_size() == 1 else block.contiguous()
        norms += _each_on_device([copy])
    if not norms:
        return 0.0
    total: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
    return total


def _on_host(tensor: Tensor, exact: bool) -> float:
    tensor = _in_memory_order(tensor)
    if (quick := quick_norm(tensor)) is not None:
        return quick
    needs_no_copy = tensor.element_size() >= 4 and tensor.is_contiguous()
    length = tensor.numel() if needs_no_copy and not exact else _CHUNK
    # In float32, the squares of a narrow type all round the same way, so their error adds up.
    wide = torch.float64 if exact else torch.float32
    squares = 0.0
    for block in blocks(tensor, length):
        values = block.to(wide) if block.element_size() < 4 else block
        squares += float(torch.dot(values, values))
    least_safe, greatest_safe = _SAFE_SQUARES
    if least_safe < squares < greatest_safe or math.isnan(squares):
        return math.sqrt(squares)
    return _on_host_at_any_scale(tensor)


def _on_host_at_any_scale(tensor: Tensor) -> float:
    """Of a tensor without NaN whose squares may overflow or vanish. Each block is divided by its greatest magnitude."""
    norms = []
    for block in blocks(tensor, _CHUNK):
        values = block.float() if block.element_size() == 1 else block
        largest = float(values.abs().max())
        if math.isinf(largest):
            return largest
        if largest:
            norms.append(largest * float((values.double() / largest).norm()))
    return math.hypot(*norms)
