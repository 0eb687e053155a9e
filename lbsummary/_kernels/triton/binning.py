"""The programs that turn the tables into a result. Each takes one chunk of slots, and none reads the tensor."""

import triton
import triton.language as tl

from .reading import store_pooled
from .tables import (
    BIN_COUNT,
    COARSE_SLOTS,
    CODES,
    COPIES,
    COUNTED,
    COUNTS,
    FIELDS,
    LEVELS,
    MERGES,
    MOST_BINS,
    MOST_PARTIALS,
    OCCUPIED,
    SPAN_BITS,
    WRITTEN,
    plan_of,
    room_for_bins,
    table_of,
    value_of,
)

_INF = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["level", "programs"])
def survey(
    state: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    row_codes: tl.tensor,
    level: tl.int32,
    partials: tl.tensor,
    programs: tl.int32,
    SUMMING: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Count a level's occupied bins at each merge, and give each occupied slot a row of the next level.

    The counts are replaced by their running sums within the chunk, so that any merged count is one subtraction.
    If SUMMING, each slot is one value, and the chunk's moments follow those of the `programs` that read the tensor.
    """
    slots, column_bits, bits_below = plan_of(state, level)
    if tl.program_id(0) * CHUNK < slots:
        slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
        table, exists = table_of(counts, level), slot < slots
        count = tl.load(table + slot, mask=exists, other=0)
        if level == 0:
            for copy in tl.static_range(1, COPIES):
                count += tl.load(table + copy * COARSE_SLOTS + slot, mask=exists, other=0)
        if SUMMING:
            partial = partials + (programs + tl.program_id(0)) * FIELDS
            _store_counted(partial, value_of(slot, MANTISSA, LEAST_EXPONENT), count)
        tl.store(table + slot, tl.cumsum(count, 0), mask=exists)
        tl.atomic_add(state + COUNTED + level, tl.sum(count), sem="relaxed")
        occupied, totals = (count > 0).to(tl.int32), state + OCCUPIED + level * MERGES
        row = _claim_places(totals, occupied)
        for merge in tl.static_range(1, MERGES):
            merged = tl.max(tl.reshape(occupied, [CHUNK >> merge, 1 << merge]), 1)
            tl.atomic_add(totals + merge, tl.sum(merged).to(tl.int64), sem="relaxed")
        if level < LEVELS - 1:
            has_row = (count > 0) & (row < MOST_BINS)
            tl.store(rows + level * COARSE_SLOTS + slot, tl.where(has_row, row, -1), mask=exists)
            code = _least_code(row_codes, level, slot, column_bits, bits_below, has_row)
            tl.store(row_codes + level * MOST_BINS + row, code, mask=has_row)


@triton.jit(do_not_specialize=["programs"])
def finish(
    state: tl.tensor,
    counts: tl.tensor,
    row_codes: tl.tensor,
    partials: tl.tensor,
    programs: tl.int32,
    result: tl.tensor,
    COUNTING: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write the result: the moments, and if COUNTING, the bins of the last level that was needed, in any order."""
    if tl.program_id(0) == 0:
        _pool_partials(partials, programs, result.to(tl.pointer_type(tl.float64)))
    if COUNTING:
        _write_bins(state, counts, row_codes, result, CHUNK)


@triton.jit
def finish_each(table: tl.tensor, partials: tl.tensor, results: tl.tensor) -> None:
    """Write the moments of each tensor that `sweep_each` has read."""
    entry, fields = table + 5 * tl.program_id(0), results.to(tl.pointer_type(tl.float64)) + tl.program_id(0) * FIELDS
    _pool_partials(partials + tl.load(entry) * FIELDS, tl.load(entry + 1), fields)


@triton.jit
def _store_counted(row: tl.tensor, values: tl.tensor, count: tl.tensor) -> None:
    nothing = tl.zeros_like(values)
    least, greatest = tl.where(count > 0, values, _INF), tl.where(count > 0, values, -_INF)
    store_pooled(row, count.to(tl.float64), values, nothing, nothing, least, greatest)
    tl.store(row + 6 + tl.arange(0, 4), tl.zeros([4], tl.float64))


@triton.jit
def _pool_partials(partials: tl.tensor, programs: tl.tensor, fields: tl.tensor) -> None:
    row, ran = partials + tl.arange(0, MOST_PARTIALS) * FIELDS, tl.arange(0, MOST_PARTIALS) < programs
    store_pooled(
        fields,
        tl.load(row, mask=ran, other=0.0),
        tl.load(row + 1, mask=ran, other=0.0),
        tl.load(row + 2, mask=ran, other=0.0),
        tl.load(row + 3, mask=ran, other=0.0),
        tl.load(row + 4, mask=ran, other=_INF),
        tl.load(row + 5, mask=ran, other=-_INF),
    )
    for field in tl.static_range(6, FIELDS):
        tl.store(fields + field, tl.sum(tl.load(row + field, mask=ran, other=0.0)))


@triton.jit
def _write_bins(
    state: tl.tensor, counts: tl.tensor, row_codes: tl.tensor, result: tl.tensor, CHUNK: tl.constexpr
) -> None:
    level = tl.full([], 0, tl.int32)
    for further in tl.static_range(1, LEVELS):
        # A further pass finds other values if the tensor has changed meanwhile. The coarser level then stands.
        counted = tl.load(state + COUNTED + further)
        level += ((level == further - 1) & (counted > 0) & (counted == tl.load(state + COUNTED))).to(tl.int32)
    slots, column_bits, bits_below = plan_of(state, level)
    totals, room = state + OCCUPIED + level * MERGES, room_for_bins(state)
    merge = tl.full([], 0, tl.int32)
    for tried in tl.static_range(MERGES - 1):
        merge += (tl.load(totals + tried) > room).to(tl.int32)
    if tl.program_id(0) == 0:
        tl.store(result + BIN_COUNT, tl.load(totals + merge))
        tl.store(result + SPAN_BITS, bits_below + merge)
    if tl.program_id(0) * CHUNK < slots:
        within = tl.arange(0, CHUNK) << merge
        slot = tl.program_id(0) * CHUNK + within
        exists, sums = (within < CHUNK) & (slot < slots), table_of(counts, level) + slot
        count = tl.load(sums + (1 << merge) - 1, mask=exists, other=0)
        count -= tl.load(sums - 1, mask=exists & (within > 0), other=0)
        place = _claim_places(state + WRITTEN, (count > 0).to(tl.int32))
        is_bin = (count > 0) & (place < MOST_BINS)
        code = _least_code(row_codes, level, slot, column_bits, bits_below, is_bin)
        tl.store(result + CODES + place, code, mask=is_bin)
        tl.store(result + COUNTS + place, count, mask=is_bin)


@triton.jit
def _claim_places(taken: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A number for each lane where `wanted` is 1, which no lane of any program shares. `taken` counts them."""
    first = tl.atomic_add(taken, tl.sum(wanted).to(tl.int64), sem="relaxed")
    return first.to(tl.int32) + tl.cumsum(wanted, 0) - 1


@triton.jit
def _least_code(
    row_codes: tl.tensor,
    level: tl.tensor,
    slot: tl.tensor,
    column_bits: tl.tensor,
    bits_below: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    place = slot.to(tl.int64)
    code = place << bits_below
    if level > 0:
        row_code = tl.load(row_codes + (level - 1) * MOST_BINS + (place >> column_bits), mask=wanted, other=0)
        code = row_code + ((place - (place >> column_bits << column_bits)) << bits_below)
    return code
