"""The programs that read a tensor. Each takes the tile of its own number, and then every `step`-th one."""

import triton
import triton.language as tl

from .tables import COARSE_SLOTS, COPIES, FIELDS, LOW_BITS, ZEROS, code_of, plan_of, table_of

_INF = tl.constexpr(float("inf"))
_LOW_MASK = tl.constexpr(2**LOW_BITS.value - 1)


@triton.jit(do_not_specialize=["size", "step"])
def sweep(
    elements: tl.tensor,
    size: tl.int64,
    step: tl.int64,
    lengths: tl.tensor,
    strides: tl.tensor,
    byte_values: tl.tensor,
    state: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    COUNTING: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The first pass: each program's moments into `partials`, and if COUNTING, level 0."""
    program = tl.program_id(0)
    table = counts + (program % COPIES) * COARSE_SLOTS
    # A group is what one thread loads at once. Sums for each group, not each lane, need far fewer registers.
    GROUPS: tl.constexpr = TILE // GROUP
    nothing = tl.zeros([GROUPS], tl.int32)
    finites, nans, positive_infs, negative_infs, zeros = nothing, nothing, nothing, nothing, nothing
    least, greatest = tl.full([GROUPS], _INF, tl.float32), tl.full([GROUPS], -_INF, tl.float32)
    origin = tl.zeros([GROUPS], tl.float64)
    total, squares = origin, origin
    run_slot, run_length = nothing, nothing
    tile = program.to(tl.int64)
    while tile * TILE < size:
        loaded, present = _load_tile(elements, tile * TILE, size, lengths, strides, byte_values, TILE)
        values, inside = tl.reshape(loaded, [GROUPS, GROUP]), tl.reshape(present, [GROUPS, GROUP])
        finite = inside & (tl.abs(values) < _INF)
        least = tl.minimum(least, tl.min(tl.where(finite, values, _INF), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(finite, values, -_INF), 1))
        # Deviations from one of the group's own values cannot cancel much, however far from zero the values lie.
        origin = tl.where((finites == 0) & (least < _INF), least.to(tl.float64), origin)
        deviations = tl.where(finite, values.to(tl.float64) - origin[:, None], 0.0)
        total += tl.sum(deviations, 1)
        squares += tl.sum(deviations * deviations, 1)
        finites += tl.sum(finite.to(tl.int32), 1)
        nans += tl.sum((values != values).to(tl.int32), 1)
        positive_infs += tl.sum((values == _INF).to(tl.int32), 1)
        negative_infs += tl.sum((values == -_INF).to(tl.int32), 1)
        zeros += tl.sum((inside & (values == 0)).to(tl.int32), 1)
        if COUNTING:
            slots = (code_of(values.to(tl.float64), MANTISSA, LEAST_EXPONENT) >> LOW_BITS).to(tl.int32)
            slots = tl.where(_has_code(values), slots, -1)
            # One element of each group at a time. For a whole tile, Triton would pass them through shared memory.
            for member in tl.static_range(GROUP):
                slot = tl.sum(tl.where(tl.arange(0, GROUP)[None, :] == member, slots, 0), 1)
                run_slot, run_length = _count(table, slot, slot >= 0, run_slot, run_length)
        tile += step
    zero_count = tl.sum(zeros.to(tl.int64))
    if COUNTING:
        tl.atomic_add(table + run_slot, run_length.to(tl.int64), mask=run_length > 0, sem="relaxed")
        tl.atomic_add(state + ZEROS, zero_count, sem="relaxed")
    weights = finites.to(tl.float64)
    offset = total / tl.maximum(weights, 1.0)
    row = partials + program * FIELDS
    store_pooled(row, weights, origin, offset, squares - total * offset, least.to(tl.float64), greatest.to(tl.float64))
    tl.store(row + 6, tl.sum(nans.to(tl.float64)))
    tl.store(row + 7, tl.sum(positive_infs.to(tl.float64)))
    tl.store(row + 8, tl.sum(negative_infs.to(tl.float64)))
    tl.store(row + 9, zero_count.to(tl.float64))


@triton.jit(do_not_specialize=["size", "step", "level"])
def refine(
    elements: tl.tensor,
    size: tl.int64,
    step: tl.int64,
    lengths: tl.tensor,
    strides: tl.tensor,
    state: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    level: tl.int32,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A further pass over float32, for level 1 or 2. If the level before has decided the bins, it reads nothing."""
    slots, column_bits, bits_below = plan_of(state, level)
    if slots > 0:
        table, columns, below = table_of(counts, level), column_bits.to(tl.int32), bits_below.to(tl.int32)
        run_slot, run_length = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
        tile = tl.program_id(0).to(tl.int64)
        while tile * TILE < size:
            values, _ = _load_tile(elements, tile * TILE, size, lengths, strides, None, TILE)
            code = code_of(values.to(tl.float64), MANTISSA, LEAST_EXPONENT)
            low = (code & _LOW_MASK).to(tl.int32)
            row = tl.load(rows + (code >> LOW_BITS).to(tl.int32), mask=_has_code(values), other=-1)
            if level == 2:
                middle_slot = (row << (LOW_BITS - columns)) | (low >> columns)
                row = tl.load(rows + COARSE_SLOTS + middle_slot, mask=row >= 0, other=-1)
            slot = (row << columns) | ((low >> below) & ((1 << columns) - 1))
            run_slot, run_length = _count(table, slot, row >= 0, run_slot, run_length)
            tile += step
        tl.atomic_add(table + run_slot, run_length.to(tl.int64), mask=run_length > 0, sem="relaxed")


@triton.jit
def store_pooled(
    row: tl.tensor,
    weights: tl.tensor,
    origins: tl.tensor,
    offsets: tl.tensor,
    squares: tl.tensor,
    least: tl.tensor,
    greatest: tl.tensor,
) -> None:
    """Merge groups of values into a result's first six fields. An empty group has a weight of 0, and finite sums."""
    weight, lowest = tl.sum(weights), tl.min(least)
    origin = tl.where(weight > 0, lowest, 0.0)
    means = (origins - origin) + offsets
    offset = tl.sum(weights * means) / tl.maximum(weight, 1.0)
    tl.store(row, weight)
    tl.store(row + 1, origin)
    tl.store(row + 2, offset)
    tl.store(row + 3, tl.sum(squares + weights * (means - offset) * (means - offset)))
    tl.store(row + 4, lowest)
    tl.store(row + 5, tl.max(greatest))


@triton.jit
def _load_tile(
    elements: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    lengths: tl.tensor,
    strides: tl.tensor,
    byte_values: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A tile in float32, with 0 past the tensor's end, and which lanes lie before it. No `strides` means no gaps."""
    lanes = tl.arange(0, TILE)
    present = lanes < tl.minimum(size - start, TILE).to(tl.int32)
    if strides is None:
        if start + TILE <= size:  # A mask that may end anywhere would split each wide load into narrow ones.
            stored = tl.load(elements + start + lanes)
        else:
            stored = tl.load(elements + start + lanes, mask=present, other=0)
    else:
        index = start + lanes
        places = tl.zeros([TILE], tl.int64)
        for axis in tl.static_range(len(strides) - 1):
            places += (index % lengths[axis]) * strides[axis]
            index = index // lengths[axis]
        stored = tl.load(elements + places + index * strides[len(strides) - 1], mask=present, other=0)
    if byte_values is not None:  # Triton knows only some kinds of float8, and not on every GPU.
        values = tl.where(present, tl.load(byte_values + stored.to(tl.int32)), 0.0)
    elif stored.dtype == tl.int16:  # bfloat16, which is the upper half of a float32.
        values = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values, present


@triton.jit
def _has_code(values: tl.tensor) -> tl.tensor:
    return (tl.abs(values) < _INF) & (values != 0)


@triton.jit
def _count(
    table: tl.tensor, slot: tl.tensor, has_slot: tl.tensor, run_slot: tl.tensor, run_length: tl.tensor
) -> tl.tensor:
    """A lane adds to the table only when its slot changes, or else a constant tensor would queue at one address."""
    ends = has_slot & (slot != run_slot)
    tl.atomic_add(table + run_slot, run_length.to(tl.int64), mask=ends & (run_length > 0), sem="relaxed")
    return tl.where(ends, slot, run_slot), tl.where(ends, 1, run_length + has_slot.to(tl.int32))
