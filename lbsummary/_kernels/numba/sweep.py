"""The compiled kernel's inner loop, written as explicit vector code.

LLVM does not vectorise a loop that also increments counters, and two loops would leave the memory bus idle half the
time. Explicit lanes also need no fast-math flag, so NaN and Inf behave as IEEE 754 says.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # The values in one turn of the loop.
WIDTH = 2**16  # The most shifted magnitudes in a window. Only those that occur are ever touched.
NEGATIVE = WIDTH + 528  # The first slot of the negative values. The gap keeps both signs out of one cache set.
# Increments of one counter wait for each other. So the values that miss the window, among them zeros, are spread over
# the slots just past its width, and those of a slot that takes a large share over as many others.
SPREAD = 256
MISSED_SLOTS = NEGATIVE + WIDTH  # No window reaches these, so they may hold anything.
BUSIEST_SLOTS = MISSED_SLOTS + SPREAD
SLOTS = BUSIEST_SLOTS + SPREAD
QUEUE = 128  # Slots wait this long for their increment, by when the vector store that wrote them is done.

_PREFETCH_BYTES = 4096
# With wider vectors than the processor's, the running results would not fit its registers.
_VECTOR_BITS = 512 if "+avx512f" in binding.get_host_cpu_features().flatten() else 256
_I32, _I64, _F32, _F64 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()


class _Lanes:
    """Vector operations on an LLVM builder."""

    def __init__(self, builder: Any, count: int) -> None:
        self.builder, self.count = builder, count

    def of(self, element_type: Any) -> Any:
        return ir.VectorType(element_type, self.count)

    def repeat(self, scalar: Any) -> Any:
        blank = self.of(scalar.type)(None)
        first = self.builder.insert_element(blank, scalar, _I32(0))
        return self.builder.shuffle_vector(first, blank, self.of(_I32)([0] * self.count))

    def lesser(self, one: Any, other: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", one, other), one, other)

    def greater(self, one: Any, other: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed(">", one, other), one, other)

    def lesser_unsigned(self, one: Any, other: Any) -> Any:
        return self.builder.select(self.builder.icmp_unsigned("<", one, other), one, other)

    def add_square(self, total: Any, vector: Any) -> Any:
        signature = ir.FunctionType(total.type, [total.type] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.fmuladd.v{self.count}f64")
        return self.builder.call(function, [vector, vector, total])

    def update(self, variable: Any, combine: Any, vector: Any) -> None:
        self.builder.store(combine(self.builder.load(variable), vector), variable)

    def fold(self, vector: Any, combine: Any) -> Any:
        width = self.count // 2
        while width:
            upper = self.of(_I32)([(lane + width) % self.count for lane in range(self.count)])
            vector = combine(vector, self.builder.shuffle_vector(vector, vector, upper))
            width //= 2
        return self.builder.extract_element(vector, _I32(0))

    def prefetch(self, pointer: Any) -> None:
        byte = self.builder.bitcast(pointer, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [byte.type, _I32, _I32, _I32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [byte.type], signature)
        self.builder.call(function, [self.builder.gep(byte, [_I64(_PREFETCH_BYTES)]), _I32(0), _I32(3), _I32(1)])


class _Counter:
    """An emitter of the code that counts vectors in a window's table."""

    def __init__(self, lanes: _Lanes, integer: Any, table: Any, queue: Any, window: list[Any], plain: bool) -> None:
        self._lanes, self._integer, self._table, self._queue, self._plain = lanes, integer, table, queue, plain
        self._shift, self._start, self._width, self._off_grid, self._busiest = window

    def count(self, index: Any, magnitude: Any, sign: Any) -> None:
        """Increment the slots that have waited longest, and put this vector's slots in their place."""
        lanes, builder, integer = self._lanes, self._lanes.builder, self._integer
        waiting = builder.gep(self._queue, [builder.and_(index, _I64(QUEUE - 1))])
        for lane in range(lanes.count):
            slot = builder.zext(builder.load(builder.gep(waiting, [_I64(lane)])), _I64)
            counter = builder.gep(self._table, [slot])
            builder.store(builder.add(builder.load(counter), _I32(1)), counter)

        def own_slots(first: Any) -> Any:
            turn = builder.add(first, builder.and_(index, _I64(SPREAD - 1)))
            return builder.add(self._repeat(turn), magnitude.type(list(range(lanes.count))))

        place = builder.sub(builder.lshr(magnitude, self._repeat(self._shift)), self._repeat(self._start))
        if not self._plain:
            off = builder.and_(magnitude, self._repeat(self._off_grid))
            place = builder.or_(place, builder.sext(builder.icmp_unsigned("!=", off, off.type(None)), off.type))
        place = lanes.lesser_unsigned(place, own_slots(self._width))
        slots = builder.add(place, builder.and_(sign, lanes.repeat(integer(NEGATIVE))))
        if not self._plain:
            busiest = builder.select(builder.icmp_unsigned("==", self._busiest, _I64(0)), _I64(-1), self._busiest)
            is_busiest = builder.icmp_unsigned("==", slots, self._repeat(busiest))
            slots = builder.select(is_busiest, own_slots(_I64(BUSIEST_SLOTS)), slots)
        if integer != _I32:
            slots = builder.trunc(slots, lanes.of(_I32))
        builder.store(slots, builder.bitcast(waiting, slots.type.as_pointer()), align=1)

    def _repeat(self, field: Any) -> Any:
        return self._lanes.repeat(self._lanes.builder.trunc(field, self._integer))


@intrinsic  # type: ignore[untyped-decorator]
def sweep(_context: Any, values: Any, origin: Any, table: Any, queue: Any, window: Any) -> Any:
    """Seven numbers about `values`, whose length must be a multiple of LANES.

    The least and the greatest; a NaN comes out as one of them, by its sign bit. With an `origin`, the sum and the sum
    of squares of the deviations from it, and the count of zeros. With a `table`, each value's slot goes through `queue`
    and is counted, and the last two are the least magnitude other than zero, and the bits that are off the grid.
    """
    bits = values.dtype.bitwidth
    integer, real = ir.IntType(bits), ir.FloatType() if bits == 32 else _F64
    top = 2 ** (bits - 1) - 1

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def array(index: int) -> Any:
            return context.make_array(signature.args[index])(context, builder, arguments[index])

        def value_of(key: Any) -> Any:
            pattern = builder.xor(key, builder.and_(builder.ashr(key, integer(bits - 1)), integer(top)))
            return builder.fpext(builder.bitcast(pattern, real), _F64)

        def folded(variable: Any, combine: Any) -> Any:
            return lanes.fold(builder.load(variable), combine)

        def take(index: Any, plain: bool) -> None:
            pointer = builder.bitcast(builder.gep(source.data, [index]), lanes.of(real).as_pointer())
            vector = builder.load(pointer, align=1)
            patterns = builder.bitcast(vector, lanes.of(integer))
            sign = builder.ashr(patterns, lanes.repeat(integer(bits - 1)))
            magnitude = builder.and_(patterns, lanes.repeat(integer(top)))
            keys = builder.xor(magnitude, sign)
            lanes.update(least, lanes.lesser, keys)
            lanes.update(greatest, lanes.greater, keys)
            if origin != types.none:
                wide = vector if bits == 64 else builder.fpext(vector, lanes.of(_F64))
                deviation = builder.fsub(wide, lanes.repeat(arguments[1]))
                lanes.update(total, builder.fadd, deviation)
                lanes.update(squares, lanes.add_square, deviation)
                is_zero = builder.icmp_unsigned("==", magnitude, magnitude.type(None))
                lanes.update(zeros, builder.sub, builder.sext(is_zero, magnitude.type))
            if table != types.none:
                # Less one, so that zero becomes the greatest of all.
                lanes.update(smallest, lanes.lesser_unsigned, builder.sub(magnitude, lanes.repeat(integer(1))))
                if not plain:
                    lanes.update(used, builder.or_, magnitude)
                _Counter(lanes, integer, array(2).data, array(3).data, fields, plain).count(index, magnitude, sign)

        def loop(plain: bool) -> None:
            with cgutils.for_range_slice(builder, _I64(0), source.nitems, _I64(LANES)) as (index, _):
                for line in range(0, LANES, 512 // bits):
                    lanes.prefetch(builder.gep(source.data, [builder.add(index, _I64(line))]))
                for part in range(0, LANES, lanes.count):
                    take(builder.add(index, _I64(part)), plain)

        lanes, source = _Lanes(builder, _VECTOR_BITS // bits), array(0)
        fields = cgutils.unpack_tuple(builder, arguments[4])
        _, _, _, off_grid, busiest = fields
        least, greatest, total, squares, zeros, smallest, used = (
            cgutils.alloca_once_value(builder, lanes.repeat(first))
            for first in (integer(top), integer(-top - 1), _F64(0), _F64(0), integer(0), integer(top - 1), integer(0))
        )
        if table == types.none:
            loop(plain=True)
        else:  # Most windows have neither a grid nor a busiest slot, and get a loop without their cost.
            is_usual = builder.icmp_unsigned("==", builder.or_(off_grid, busiest), _I64(0))
            with builder.if_else(is_usual) as (usual, other):
                with usual:
                    loop(plain=True)
                with other:
                    loop(plain=False)
        results = [
            value_of(folded(least, lanes.lesser)),
            value_of(folded(greatest, lanes.greater)),
            folded(total, builder.fadd),
            folded(squares, builder.fadd),
            builder.sext(folded(zeros, builder.add), _I64),
            builder.add(builder.sext(folded(smallest, lanes.lesser), _I64), _I64(1)),
            builder.and_(builder.sext(folded(used, builder.or_), _I64), off_grid),
        ]
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple([types.float64] * 4 + [types.int64] * 3)(values, origin, table, queue, window), generate


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def squares_at(_context: Any, address: Any, length: Any, type_name: Any) -> Any:
    """The sum of the squares of `length` floats of this type at this address.

    It is taken in float64, where it cannot overflow. So it is finite exactly if all elements are.
    """
    name = type_name.literal_value
    bits = 32 if name == "float32" else 16
    stored = ir.IntType(bits)

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, count = builder.inttoptr(arguments[0], stored.as_pointer()), arguments[1]

        def squares_between(start: Any, end: Any, lanes: _Lanes) -> Any:
            squares = cgutils.alloca_once_value(builder, lanes.repeat(_F64(0)))
            with cgutils.for_range_slice(builder, start, end, _I64(lanes.count)) as (index, _):
                pointer = builder.gep(first, [index])
                lanes.prefetch(pointer)
                patterns = builder.load(builder.bitcast(pointer, lanes.of(stored).as_pointer()), align=1)
                values = _as_float32(lanes, patterns, name)
                lanes.update(squares, lanes.add_square, builder.fpext(values, lanes.of(_F64)))
            return lanes.fold(builder.load(squares), builder.fadd)

        per_line = 512 // bits
        in_whole_lines = builder.and_(count, _I64(-per_line))
        of_lines = squares_between(_I64(0), in_whole_lines, _Lanes(builder, per_line))
        return builder.fadd(of_lines, squares_between(in_whole_lines, count, _Lanes(builder, 1)))

    return types.float64(address, length, type_name), generate


def _as_float32(lanes: _Lanes, patterns: Any, type_name: str) -> Any:
    """The values of these bit patterns, though float16 loses its sign."""
    builder, floats = lanes.builder, lanes.of(_F32)

    def constant(number: int) -> Any:
        return lanes.repeat(_I32(number))

    if type_name == "float32":
        return builder.bitcast(patterns, floats)
    words = builder.zext(patterns, lanes.of(_I32))
    if type_name == "bfloat16":  # It is the upper half of a float32.
        return builder.bitcast(builder.shl(words, constant(16)), floats)
    # By hand, since for some processors LLVM converts float16 by a library call that Numba may lack.
    magnitude = builder.and_(words, constant(0x7FFF))
    is_finite = builder.icmp_signed("<", magnitude, constant(0x7C00))
    rebias = builder.select(is_finite, constant((127 - 15) << 23), constant((255 - 31) << 23))
    normal = builder.bitcast(builder.add(builder.shl(magnitude, constant(23 - 10)), rebias), floats)
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), lanes.repeat(_F32(2.0**-24)))
    return builder.select(builder.icmp_signed("<", magnitude, constant(0x0400)), subnormal, normal)


@intrinsic  # type: ignore[untyped-decorator]
def floats_at(_context: Any, address: Any, length: Any) -> Any:
    """The vector of float32 at this address. `numba.carray` would need Numba's runtime."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        data = builder.inttoptr(arguments[0], ir.FloatType().as_pointer())
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[_I64(4)], itemsize=4, meminfo=None)
        return array._getvalue()

    return types.Array(types.float32, 1, "C", readonly=True)(address, length), generate
