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

LANES = 16
WIDTH = 2**16  # The most shifted magnitudes in a window. Only those that occur are ever touched.
NEGATIVE = WIDTH + 528  # The first slot of the negative values. The gap keeps both signs out of one cache set.
# Increments of one counter wait for each other. So the values that miss the window, among them zeros, are spread over
# many slots, and so are those of a slot that takes a large share.
SPREAD = 256
MISSED_SLOTS = NEGATIVE + WIDTH
BUSIEST_SLOTS = MISSED_SLOTS + SPREAD
SLOTS = BUSIEST_SLOTS + SPREAD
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

    def update(self, variable: Any, combine: Any, vector: Any) -> None:
        self.builder.store(combine(self.builder.load(variable), vector), variable)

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


class _Counter:
    """Emits the code that counts vectors in a window's table."""

    def __init__(self, lanes: _Lanes, integer: Any, table: Any, queue: Any, window: list[Any]) -> None:
        self._lanes, self._integer, self._table, self._queue = lanes, integer, table, queue
        self._shift, self._start, self._width, self._off_grid, self._busiest = window
        self.hits = cgutils.alloca_once_value(lanes.builder, lanes.repeat(integer(0)))
        self.lowest = cgutils.alloca_once_value(lanes.builder, lanes.repeat(integer(WIDTH)))
        self.highest = cgutils.alloca_once_value(lanes.builder, lanes.repeat(integer(0)))

    def count(self, index: Any, magnitude: Any, sign: Any) -> None:
        """Increment the slots that have waited longest, and put this vector's slots in their place."""
        lanes, builder, integer = self._lanes, self._lanes.builder, self._integer
        waiting = builder.gep(self._queue, [builder.and_(index, _I64(QUEUE - 1))])
        for lane in range(LANES):
            slot = builder.zext(builder.load(builder.gep(waiting, [_I64(lane)])), _I64)
            counter = builder.gep(self._table, [slot])
            builder.store(builder.add(builder.load(counter), _I32(1)), counter)

        def own_slots(first: int) -> Any:
            turn = self._repeat(builder.and_(index, _I64(SPREAD - 1)))
            return builder.add(turn, magnitude.type(list(range(first, first + LANES))))

        def outside_if_off_grid(place: Any, off_grid: Any) -> Any:
            is_off = builder.icmp_unsigned("!=", builder.and_(magnitude, off_grid), magnitude.type(None))
            return builder.select(is_off, lanes.repeat(integer(WIDTH)), place)

        def spread_out(slots: Any, busiest: Any) -> Any:
            return builder.select(builder.icmp_unsigned("==", slots, busiest), own_slots(BUSIEST_SLOTS), slots)

        place = builder.sub(builder.lshr(magnitude, self._repeat(self._shift)), self._repeat(self._start))
        place = self._if_set(self._off_grid, outside_if_off_grid, place)
        inside = builder.icmp_unsigned("<", place, self._repeat(self._width))
        lanes.update(self.hits, builder.sub, builder.sext(inside, place.type))
        lanes.update(self.lowest, lambda a, b: builder.select(builder.icmp_unsigned("<", a, b), a, b), place)
        lanes.update(self.highest, lambda a, b: builder.select(inside, lanes.pick(">", a, b), a), place)
        slots = builder.add(place, builder.and_(sign, lanes.repeat(integer(NEGATIVE))))
        slots = self._if_set(self._busiest, spread_out, builder.select(inside, slots, own_slots(MISSED_SLOTS)))
        if integer != _I32:
            slots = builder.trunc(slots, lanes.of(_I32))
        builder.store(slots, builder.bitcast(waiting, slots.type.as_pointer()), align=1)

    def _repeat(self, field: Any) -> Any:
        return self._lanes.repeat(self._lanes.builder.trunc(field, self._integer))

    def _if_set(self, field: Any, change: Any, vector: Any) -> Any:
        """Most tensors need neither change, and skip its cost."""
        builder = self._lanes.builder
        result = cgutils.alloca_once_value(builder, vector)
        with builder.if_then(builder.icmp_unsigned("!=", field, _I64(0)), likely=False):
            builder.store(change(vector, self._repeat(field)), result)
        return builder.load(result)


@intrinsic  # type: ignore[untyped-decorator]
def sweep(_context: Any, values: Any, origin: Any, table: Any, queue: Any, window: Any) -> Any:
    """Eight numbers about `values`, whose length must be a multiple of LANES.

    The least and the greatest; a NaN comes out as one of them, by its sign bit. With an `origin`, the sum and the sum
    of squares of the deviations from it, and the count of zeros. With a `table`, each value's slot goes through `queue`
    and is counted, and the last three are how many lay in the `window`, and the lowest and highest place of those.
    """
    bits = values.dtype.bitwidth
    integer, real = ir.IntType(bits), ir.FloatType() if bits == 32 else _F64
    top = 2 ** (bits - 1) - 1

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def array(index: int) -> Any:
            return context.make_array(signature.args[index])(context, builder, arguments[index])

        def lesser(one: Any, other: Any) -> Any:
            return lanes.pick("<", one, other)

        def greater(one: Any, other: Any) -> Any:
            return lanes.pick(">", one, other)

        def value_of(key: Any) -> Any:
            pattern = builder.xor(key, builder.and_(builder.ashr(key, integer(bits - 1)), integer(top)))
            return builder.fpext(builder.bitcast(pattern, real), _F64)

        def whole(variable: Any, combine: Any) -> Any:
            return builder.sext(lanes.fold(builder.load(variable), combine), _I64)

        lanes, source, counter = _Lanes(builder), array(0), None
        least, greatest, total, squares, zeros = (
            cgutils.alloca_once_value(builder, lanes.repeat(first))
            for first in (integer(top), integer(-top - 1), _F64(0), _F64(0), integer(0))
        )
        if table != types.none:
            fields = cgutils.unpack_tuple(builder, arguments[4])
            counter = _Counter(lanes, integer, array(2).data, array(3).data, fields)
        with cgutils.for_range_slice(builder, _I64(0), source.nitems, _I64(LANES)) as (index, _):
            pointer = builder.gep(source.data, [index])
            for line in range(0, LANES, 512 // bits):
                lanes.prefetch(builder.gep(pointer, [_I64(line)]))
            vector = builder.load(builder.bitcast(pointer, lanes.of(real).as_pointer()), align=1)
            patterns = builder.bitcast(vector, lanes.of(integer))
            sign = builder.ashr(patterns, lanes.repeat(integer(bits - 1)))
            magnitude = builder.and_(patterns, lanes.repeat(integer(top)))
            keys = builder.xor(magnitude, sign)
            lanes.update(least, lesser, keys)
            lanes.update(greatest, greater, keys)
            if origin != types.none:
                wide = vector if bits == 64 else builder.fpext(vector, lanes.of(_F64))
                deviation = builder.fsub(wide, lanes.repeat(arguments[1]))
                lanes.update(total, builder.fadd, deviation)
                lanes.update(squares, builder.fadd, builder.fmul(deviation, deviation))
                is_zero = builder.icmp_unsigned("==", magnitude, magnitude.type(None))
                lanes.update(zeros, builder.sub, builder.sext(is_zero, magnitude.type))
            if counter is not None:
                counter.count(index, magnitude, sign)
        results = [
            value_of(lanes.fold(builder.load(least), lesser)),
            value_of(lanes.fold(builder.load(greatest), greater)),
            lanes.fold(builder.load(total), builder.fadd),
            lanes.fold(builder.load(squares), builder.fadd),
            whole(zeros, builder.add),
            _I64(0) if counter is None else whole(counter.hits, builder.add),
            _I64(0) if counter is None else whole(counter.lowest, lesser),
            _I64(0) if counter is None else whole(counter.highest, greater),
        ]
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple([types.float64] * 4 + [types.int64] * 4)(values, origin, table, queue, window), generate
