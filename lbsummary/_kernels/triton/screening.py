"""Looks through any number of tensors of one type for NaN and Inf, in one launch."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..streams import Queue
from ..torch import Flaw
from .launch import INTERPRETED, OPTIONS

# For each type, the integer of its width and the bit pattern of +inf.
PATTERNS = {
    torch.float16: (tl.int16, 0x7C00),
    torch.bfloat16: (tl.int16, 0x7F80),
    torch.float32: (tl.int32, 0xFF << 23),
    torch.float64: (tl.int64, 0x7FF << 52),
}
_TILE = 2**14 if INTERPRETED else 2**11
_PIECE = 2**16  # The elements that one program reads.
_NEGATIVE_INF, _NAN_OR_INF = tl.constexpr(int(Flaw.NEGATIVE_INF)), tl.constexpr(int(Flaw.NAN_OR_INF))


def start_screening(tensors: Sequence[Tensor], queue: Queue) -> Tensor:
    """Each tensor's Flaw, which `queue` will fill in. The tensors are plain, not empty, and have no gaps."""
    addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
    # Wide loads need an address divisible by 16, so a tensor counts from the last such address before it.
    firsts = addresses % 16 // tensors[0].element_size()
    ends = firsts + [tensor.numel() for tensor in tensors]
    pieces = -(-ends // _PIECE)
    columns = (np.zeros_like(ends), pieces.cumsum() - pieces, addresses // 16 * 16, firsts, ends)
    table = queue.upload(torch.from_numpy(np.concatenate(columns)))
    integer, infinity = PATTERNS[tensors[0].dtype]
    screen[(int(pieces.sum()),)](
        table, len(tensors), INTEGER=integer, INF=infinity, PIECE=_PIECE, TILE=_TILE, **OPTIONS
    )
    return table[: len(tensors)]


@triton.jit(do_not_specialize=["count"])
def screen(
    table: tl.tensor, count: tl.int32, INTEGER: tl.constexpr, INF: tl.constexpr, PIECE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`table` has five rows of `count`: each tensor's flaw, first program, aligned address, first element and end."""
    program = tl.program_id(0)
    tensor, beyond = tl.full([], 0, tl.int32), count
    while beyond - tensor > 1:
        middle = (tensor + beyond) // 2
        has_begun = tl.load(table + count + middle) <= program
        tensor, beyond = tl.where(has_begun, middle, tensor), tl.where(has_begun, beyond, middle)
    entry = table + tensor
    elements = tl.multiple_of(tl.load(entry + 2 * count).to(tl.pointer_type(INTEGER)), 16)
    start = (program - tl.load(entry + count)) * PIECE
    first, end = tl.load(entry + 3 * count), tl.minimum(tl.load(entry + 4 * count), start + PIECE)
    magnitude_bits: tl.constexpr = (1 << (INTEGER.primitive_bitwidth - 1)) - 1
    flaws = tl.zeros([TILE], tl.int32)
    while start < end:
        places = tl.multiple_of(start, TILE) + tl.arange(0, TILE)
        if (start >= first) & (start + TILE <= end):
            bits = tl.load(elements + places)
        else:
            bits = tl.load(elements + places, mask=(places >= first) & (places < end), other=0)
        magnitude = bits & magnitude_bits
        flaw = tl.where((magnitude == INF) & (bits < 0), _NEGATIVE_INF, _NAN_OR_INF)
        flaws = tl.maximum(flaws, tl.where(magnitude >= INF, flaw, 0))
        start += TILE
    worst = tl.max(flaws)
    tl.atomic_max(entry, worst.to(tl.int64), mask=worst > 0, sem="relaxed")
