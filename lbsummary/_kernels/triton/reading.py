"""The programs that read tensors. Each takes the tile of its own number, and then every `step`-th one.

Triton compiles anew for a pointer that is aligned otherwise, and for some values of an integer. So a tensor is given by
integers on which it must not specialise: an `address` divisible by 16, as wide loads need, and the places after it of
the `first` element and of the `end`. A tensor with GAPS has three axes, the finest first, and starts at its `address`.
"""

import triton
import triton.language as tl

from .tables import COARSE_SLOTS, COPIES, FIELDS, LOW_BITS, ZEROS, code_of, plan_of, table_of

_INF = tl.constexpr(float("inf"))
_SOURCE = ["address", "first", "end", "length0", "length1", "stride0", "stride1", "stride2", "step"]


@triton.jit(do_not_specialize=_SOURCE)
def sweep(
    address: tl.int64,
    first: tl.int64,
    end: tl.int64,
    length0: tl.int64,
    length1: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    step: tl.int64,
    byte_values: tl.tensor,
    state: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    STORED: tl.constexpr,
    GAPS: tl.constexpr,
    SUMMING: tl.constexpr,
    COUNTING: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The first pass over one tensor: each program's moments into `partials`, and if COUNTING, level 0."""
    program = tl.program_id(0)
    elements, row = _pointer_to(address, STORED, GAPS), partials + program * FIELDS
    _sweep_share(
        elements, first, end, length0, length1, stride0, stride1, stride2, program, step,
        byte_values, state, counts, row, GAPS, SUMMING, COUNTING, MANTISSA, LEAST_EXPONENT, TILE, GROUP,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def sweep_each(
    table: tl.tensor,
    count: tl.int32,
    byte_values: tl.tensor,
    partials: tl.tensor,
    STORED: tl.constexpr,
    SUMMING: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The same for `count` tensors without gaps, and without counting.

    `table` has five words for each tensor: its first program, its number of programs, its address, first and end.
    """
    program = tl.program_id(0)
    tensor, beyond = tl.full([], 0, tl.int32), count
    while beyond - tensor > 1:
        middle = (tensor + beyond) // 2
        has_begun = tl.load(table + 5 * middle) <= program
        tensor, beyond = tl.where(has_begun, middle, tensor), tl.where(has_begun, beyond, middle)
    entry = table + 5 * tensor
    elements, first, end = _pointer_to(tl.load(entry + 2), STORED, False), tl.load(entry + 3), tl.load(entry + 4)
    own, step, row = program - tl.load(entry), tl.load(entry + 1), partials + program * FIELDS
    _sweep_share(
        elements, first, end, None, None, None, None, None, own, step,
        byte_values, None, None, row, False, SUMMING, False, 0, 0, TILE, GROUP,
    )  # fmt: skip


@triton.jit
def _sweep_share(
    elements: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length0: tl.tensor,
    length1: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    program: tl.tensor,
    step: tl.tensor,
    byte_values: tl.tensor,
    state: tl.tensor,
    counts: tl.tensor,
    row: tl.tensor,
    GAPS: tl.constexpr,
    SUMMING: tl.constexpr,
    COUNTING: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write the moments of one program's tiles to `row`. Unless it is SUMMING, its loop needs no float64."""
    # A group is what one thread loads at once. Sums for each group, not each lane, need far fewer registers.
    GROUPS: tl.constexpr = TILE // GROUP
    nothing = tl.zeros([GROUPS], tl.int32)
    finites, nans, positive_infs, negative_infs, zeros = nothing, nothing, nothing, nothing, nothing
    least, greatest = tl.full([GROUPS], _INF, tl.float32), tl.full([GROUPS], -_INF, tl.float32)
    origin = tl.zeros([GROUPS], tl.float64)
    total, squares = origin, origin
    run_slot, run_length = nothing, nothing
    if COUNTING:
        table = counts + (program % COPIES) * COARSE_SLOTS
    tile = program.to(tl.int64)
    while tile * TILE < end:
        loaded, present = _load_tile(
            elements, tile * TILE, first, end, length0, length1, stride0, stride1, stride2, byte_values, GAPS, TILE
        )
        values, inside = tl.reshape(loaded, [GROUPS, GROUP]), tl.reshape(present, [GROUPS, GROUP])
        finite = inside & (tl.abs(values) < _INF)
        least = tl.minimum(least, tl.min(tl.where(finite, values, _INF), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(finite, values, -_INF), 1))
        if SUMMING:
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
            slots, _low = code_of(values, MANTISSA, LEAST_EXPONENT)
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
        if not SUMMING:  # `survey` takes the moments of all other values from their counts.
            finites = zeros
    weights = finites.to(tl.float64)
    offset = total / tl.maximum(weights, 1.0)
    store_pooled(row, weights, origin, offset, squares - total * offset, least.to(tl.float64), greatest.to(tl.float64))
    tl.store(row + 6, tl.sum(nans.to(tl.float64)))
    tl.store(row + 7, tl.sum(positive_infs.to(tl.float64)))
    tl.store(row + 8, tl.sum(negative_infs.to(tl.float64)))
    tl.store(row + 9, zero_count.to(tl.float64))


@triton.jit(do_not_specialize=[*_SOURCE, "level"])
def refine(
    address: tl.int64,
    first: tl.int64,
    end: tl.int64,
    length0: tl.int64,
    length1: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    step: tl.int64,
    state: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    level: tl.int32,
    GAPS: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A further pass over float32, for level 1 or 2. If the level before has decided the bins, it reads nothing."""
    slots, column_bits, bits_below = plan_of(state, level)
    if slots > 0:
        elements = _pointer_to(address, "float32", GAPS)
        table, columns, below = table_of(counts, level), column_bits.to(tl.int32), bits_below.to(tl.int32)
        run_slot, run_length = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
        tile = tl.program_id(0).to(tl.int64)
        while tile * TILE < end:
            values, _ = _load_tile(
                elements, tile * TILE, first, end, length0, length1, stride0, stride1, stride2, None, GAPS, TILE
            )
            coarse_slot, low = code_of(values, MANTISSA, LEAST_EXPONENT)
            row = tl.load(rows + coarse_slot, mask=_has_code(values), other=-1)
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
def _pointer_to(address: tl.tensor, STORED: tl.constexpr, GAPS: tl.constexpr) -> tl.tensor:
    """Up to Triton 3.3, a pointer's type cannot be made from an argument."""
    if STORED == "float32":
        elements = address.to(tl.pointer_type(tl.float32))
    elif STORED == "float16":
        elements = address.to(tl.pointer_type(tl.float16))
    elif STORED == "bfloat16":
        elements = address.to(tl.pointer_type(tl.int16))
    else:
        elements = address.to(tl.pointer_type(tl.uint8))
    if not GAPS:
        elements = tl.multiple_of(elements, 16)
    return elements


@triton.jit
def _load_tile(
    elements: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length0: tl.tensor,
    length1: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    byte_values: tl.tensor,
    GAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A tile in float32, with 0 outside the tensor, and which lanes lie inside it."""
    lanes = tl.arange(0, TILE)
    present = (lanes >= tl.maximum(first - start, 0).to(tl.int32)) & (
        lanes < tl.minimum(end - start, TILE).to(tl.int32)
    )
    if GAPS:
        index = start + lanes
        outer = index // length0
        places = (index % length0) * stride0 + (outer % length1) * stride1 + (outer // length1) * stride2
        stored = tl.load(elements + places, mask=present, other=0)
    elif (start >= first) & (start + TILE <= end):  # A mask that may end anywhere would split each wide load.
        stored = tl.load(elements + start + lanes)
    else:
        stored = tl.load(elements + start + lanes, mask=present, other=0)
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
