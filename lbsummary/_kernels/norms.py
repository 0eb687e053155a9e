"""The Euclidean norms of many torch tensors, at the cost of one read, and without waiting for their device."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .choice import kernel_for_tensor, squares_loop
from .interface import Soon, then, together
from .torch import hold

Norm = float | Tensor  # On a device it stays a tensor, until it is `fetched` with the others.

_CHUNK = 2**16  # A float32 sum of this many squares is right to about 1e-6. One of 2^25 may be off by 2e-3.
_SAFE_SQUARES = (1e-24, 1e36)  # Within these, no square that matters has left float32's range.
_ONE_THREADS_WORTH = 2**16  # Of more elements, torch's threads read a tensor sooner than one compiled loop does.


class _SharedReads(threading.local):
    """A block in which no tensor changes. The norm of one on the host is then read once, for all who ask for it."""

    depth = 0

    def __init__(self) -> None:
        # By address and size. Each tensor is kept, so that no other can come to lie there.
        self.norms: dict[tuple[int, int], tuple[Tensor, float]] = {}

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
    """The exact norm of dense float32 on the host, or None if it would take torch's operations. It cannot overflow."""
    if (span := _span_of(tensor)) is None:
        return None
    if (known := shared_reads.norms.get(span)) is not None:
        return known[1]
    if (span[1] > _ONE_THREADS_WORTH and torch.get_num_threads() > 1) or (squares := squares_loop()) is None:
        return None
    norm = math.sqrt(squares(*span))
    if shared_reads.depth:
        shared_reads.norms[span] = tensor, norm
    return norm


def norms_of(tensors: Sequence[Tensor], exact: bool) -> list[Norm]:
    """Of plain tensors of real numbers. On a device, all tensors of one type take a few launches together.

    Unless they must be `exact` to 1e-6, the squares of narrow types are added up in float32 as they come.
    """
    norms: list[Norm] = [0.0] * len(tensors)
    alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for place, tensor in enumerate(tensors):
        if (quick := quick_norm(tensor)) is not None:
            norms[place] = quick
            continue
        if tensor.layout != torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.to_dense()
        if tensor.element_size() == 1:
            tensor = tensor.float()
        if not tensor.numel():
            continue
        if tensor.is_cpu and kernel_for_tensor(tensor) is None:
            norms[place] = _on_host(tensor, exact)
        else:
            alike.setdefault((tensor.device, tensor.dtype), {})[place] = tensor
    for (device, _), by_place in alike.items():
        wide = torch.float32 if device.type == "mps" else torch.float64
        for place, norm in zip(by_place, _on_device(list(by_place.values()), wide), strict=True):
            norms[place] = norm
    return norms


def fetched(norms: Sequence[Norm]) -> Soon[list[float]]:
    """The numbers, by one copy from each device."""
    alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    numbers = [0.0] * len(norms)
    for place, norm in enumerate(norms):
        if isinstance(norm, Tensor):
            alike.setdefault((norm.device, norm.dtype), {})[place] = norm
        else:
            numbers[place] = norm
    places = [place for by_place in alike.values() for place in by_place]

    def filled(stacks: Sequence[Tensor]) -> list[float]:
        for place, number in zip(places, (number for stack in stacks for number in stack.tolist()), strict=True):
            numbers[place] = number
        return numbers

    return then(together([hold(torch.stack(list(by_place.values()))) for by_place in alike.values()]), filled)


def _span_of(tensor: Tensor) -> tuple[int, int] | None:
    """The address and size of float32 that lie side by side in the host's memory."""
    if not (type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32):
        return None
    try:
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or not tensor.is_contiguous()
            or not (size := tensor.numel())
        ):
            return None
        storage = tensor.untyped_storage()
        return (tensor.data_ptr(), size) if storage.data_ptr() and storage.nbytes() >= 4 * size else None
    except RuntimeError:  # Inside torch.vmap there is no storage.
        return None


def _on_device(tensors: list[Tensor], wide: torch.dtype) -> Sequence[Tensor]:
    if (each := getattr(torch, "_foreach_norm", None)) is not None:  # It is private. Without it, each is a launch.
        norms: Sequence[Tensor] = each(tensors, 2, dtype=wide)
        return norms
    return [torch.linalg.vector_norm(tensor, dtype=wide) for tensor in tensors]


def _on_host(tensor: Tensor, exact: bool) -> float:
    flat = tensor.reshape(-1)
    if flat.element_size() < 4 and not exact:
        return float(torch.linalg.vector_norm(flat, dtype=torch.float32))
    chunks = [flat] if len(flat) <= _CHUNK or not exact else flat.split(_CHUNK)
    wide = (chunk.double() if flat.element_size() < 4 else chunk for chunk in chunks)
    squares = sum(float(torch.dot(chunk, chunk)) for chunk in wide)
    if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1] or math.isnan(squares) or not flat.any():
        return math.sqrt(squares)
    largest = float(flat.abs().max())
    if math.isinf(largest):
        return largest
    return largest * math.hypot(*(float((chunk.double() / largest).norm()) for chunk in flat.split(_CHUNK)))
