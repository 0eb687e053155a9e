"""The compiled kernel's inner loop, written as explicit vector code.

LLVM does not vectorise a loop that also increments counters, and two loops would leave the memory bus idle half the
time. Explicit lanes also need no fast-math flag, so NaN and Inf behave as IEEE 754 says. LLVM splits the lanes to
fit whatever vector width the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..window import WIDTH

LANES = 16
STRAY_SLOT = 2 * WIDTH  # Two slots for what falls outside the window, NaN and Inf included.
# Increments of one counter wait for each other, so these two have a slot for each lane.
ZERO_SLOT = STRAY_SLOT + 2
BUSIEST_SLOT = ZERO_SLOT + LANES
IDLE_SLOT = BUSIEST_SLOT + LANES
SLOTS = IDLE_SLOT + 1
QUEUE = 128  # Slots wait this long for their increment, by when the vector store that wrote them is done.

_PREFETCH_BYTES = 4096
_I32, _I64, _F64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()


class _Lanes:
    """Vector operations on an LLVM builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def of(self, element_type: Any) -> Any:
        return ir.VectorType(element_type, LANES)

    def repeat(self, scalar: Any) -> Any:
        blank = self.of(scalar.type)(None)
        first = self.builder.insert_element(blank, scalar, _I32(0))
        return self.builder.shuffle_vector(first, blank, self.of(_I32)([0] * LANES))

    def pick(self, comparison: str, one: Any, other: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed(comparison, one, other), one, other)

    def fold(self, vector: Any, combine: Any) -> Any:
        width = LANES // 2
        while width:
            upper = self.of(_I32)([(lane + width) % LANES for lane in range(LANES)])
            vector = combine(vector, self.builder.shuffle_vector(vector, vector, upper))
            width //= 2
        return self.builder.extract_element(vector, _I32(0))

    def prefetch(self, pointer: Any) -> None:
        byte = self.builder.bitcast(pointer, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [byte.type, _I32, _I32, _I32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [byte.type], signature)
        self.builder.call(function, [self.builder.gep(byte, [_I64(_PREFETCH_BYTES)]), _I32(0), _I32(3), _I32(1)])


def _count(lanes: _Lanes, table: Any, waiting: Any, magnitude: Any, sign: Any, window: list[Any]) -> None:
    """Increment the slots at `waiting`, and put this vector's slots in their place."""
    builder, integer = lanes.builder, magnitude.type.element
    for lane in range(LANES):
        slot = builder.zext(builder.load(builder.gep(waiting, [_I64(lane)])), _I64)
        counter = builder.gep(table, [slot])
        builder.store(builder.add(builder.load(counter), _I32(1)), counter)

    def own_slots_if(one: Any, other: Any, first: int, slots: Any) -> Any:
        own = magnitude.type(list(range(first, first + LANES)))
        return builder.select(builder.icmp_unsigned("==", one, other), own, slots)

    def if_set(field: Any, change: Any, vector: Any) -> Any:
        """Most tensors need neither change, and skip its cost."""
        result = cgutils.alloca_once_value(builder, vector)
        with builder.if_then(builder.icmp_unsigned("!=", field, _I64(0)), likely=False):
            builder.store(change(vector, spread(field)), result)
        return builder.load(result)

    def spread(field: Any) -> Any:
        return lanes.repeat(builder.trunc(field, integer))

    def outside_if_off_grid(place: Any, off_grid: Any) -> Any:
        return builder.or_(place, builder.mul(builder.and_(magnitude, off_grid), width))

    _, shift, start, off_grid, busiest = window
    width = lanes.repeat(integer(WIDTH))
    place = if_set(off_grid, outside_if_off_grid, builder.sub(builder.lshr(magnitude, spread(shift)), spread(start)))
    place = builder.select(builder.icmp_unsigned("<", place, width), place, width)
    slots = builder.sub(builder.add(place, place), sign)
    slots = if_set(busiest, lambda slots, busiest: own_slots_if(slots, busiest, BUSIEST_SLOT, slots), slots)
    slots = own_slots_if(magnitude, lanes.repeat(integer(0)), ZERO_SLOT, slots)
    if integer != _I32:
        slots = builder.trunc(slots, lanes.of(_I32))
    builder.store(slots, builder.bitcast(waiting, slots.type.as_pointer()), align=1)


@intrinsic  # type: ignore[untyped-decorator]
def sweep(_context: Any, values: Any, origin: Any, table: Any, queue: Any, window: Any) -> Any:
    """The least and greatest of `values`, the sum and sum of squares of their deviations from `origin`, their zeros.

    The length must be a multiple of LANES. A NaN comes out as the least or the greatest, by its sign bit. With a
    `table`, each value's slot in the `window` goes through `queue` and is counted.
    """
    bits = values.dtype.bitwidth
    integer, real = ir.IntType(bits), ir.FloatType() if bits == 32 else _F64
    top = 2 ** (bits - 1) - 1

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def array(index: int) -> Any:
            return context.make_array(signature.args[index])(context, builder, arguments[index])

        def update(variable: Any, combine: Any, vector: Any) -> None:
            builder.store(combine(builder.load(variable), vector), variable)

        def lesser(one: Any, other: Any) -> Any:
            return lanes.pick("<", one, other)

        def greater(one: Any, other: Any) -> Any:
            return lanes.pick(">", one, other)

        def value_of(key: Any) -> Any:
            pattern = builder.xor(key, builder.and_(builder.ashr(key, integer(bits - 1)), integer(top)))
            return builder.fpext(builder.bitcast(pattern, real), _F64)

        lanes, source = _Lanes(builder), array(0)
        least, greatest, total, squares, zeros = (
            cgutils.alloca_once_value(builder, lanes.repeat(first))
            for first in (integer(top), integer(-top - 1), _F64(0), _F64(0), integer(0))
        )
        with cgutils.for_range_slice(builder, _I64(0), source.nitems, _I64(LANES)) as (index, _):
            pointer = builder.gep(source.data, [index])
            for line in range(0, LANES, 512 // bits):
                lanes.prefetch(builder.gep(pointer, [_I64(line)]))
            vector = builder.load(builder.bitcast(pointer, lanes.of(real).as_pointer()), align=1)
            patterns = builder.bitcast(vector, lanes.of(integer))
            sign = builder.ashr(patterns, lanes.repeat(integer(bits - 1)))
            magnitude = builder.and_(patterns, lanes.repeat(integer(top)))
            keys = builder.xor(magnitude, sign)
            update(least, lesser, keys)
            update(greatest, greater, keys)
            if origin != types.none:
                wide = vector if bits == 64 else builder.fpext(vector, lanes.of(_F64))
                deviation = builder.fsub(wide, lanes.repeat(arguments[1]))
                update(total, builder.fadd, deviation)
                update(squares, builder.fadd, builder.fmul(deviation, deviation))
                is_zero = builder.icmp_unsigned("==", magnitude, lanes.repeat(integer(0)))
                update(zeros, builder.sub, builder.sext(is_zero, magnitude.type))
            if table != types.none:
                waiting = builder.gep(array(3).data, [builder.and_(index, _I64(QUEUE - 1))])
                _count(lanes, array(2).data, waiting, magnitude, sign, cgutils.unpack_tuple(builder, arguments[4]))
        results = [
            value_of(lanes.fold(builder.load(least), lesser)),
            value_of(lanes.fold(builder.load(greatest), greater)),
            lanes.fold(builder.load(total), builder.fadd),
            lanes.fold(builder.load(squares), builder.fadd),
            builder.sitofp(lanes.fold(builder.load(zeros), builder.add), _F64),
        ]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.float64, 5)(values, origin, table, queue, window), generate
