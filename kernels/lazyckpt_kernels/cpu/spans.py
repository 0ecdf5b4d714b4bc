"""Lanes over spans of any length in a 1-D array, and table look-ups.

A read gives zeros from `stop` on, and a write ends there. Only a short last step goes through the stack.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lazyckpt_kernels.cpu.lanes import (
    LANES,
    bits,
    floats,
    read,
    read_pairs,
    where,
    widened,
    write,
    write_pairs,
)
from lazyckpt_kernels.cpu.numerics import INFINITY_BITS, Array, Scalar, by_carrier, inline

PAIRS = 2 * LANES
MAGNITUDE = 0x7FFFFFFF
_LANE_NUMBERS = np.arange(LANES, dtype=np.uint32)


@intrinsic  # type: ignore[untyped-decorator]
def _spare(typing_context: Any, array: Any) -> Any:
    """Allocates sixteen zeros of the array's type on the stack, valid until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        storage = ir.ArrayType(context.get_data_type(array.dtype), PAIRS)
        data = cgutils.gep_inbounds(builder, cgutils.alloca_once(builder, storage, zfill=True), 0, 0)
        spare = context.make_array(array)(context, builder)
        size = cgutils.intp_t(array.dtype.bitwidth // 8)
        context.populate_array(spare, data=data, shape=[size.type(PAIRS)], strides=[size], itemsize=size, meminfo=None)
        return spare._getvalue()

    return array(array), generate


def _lane_by_lane(builder: Any, indexes: Any, fetch: Any) -> Any:
    result = indexes
    for lane in map(ir.IntType(32), range(LANES)):
        result = builder.insert_element(result, fetch(builder.extract_element(indexes, lane)), lane)
    return result


@intrinsic  # type: ignore[untyped-decorator]
def _permute(typing_context: Any, table: Any, indexes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _lane_by_lane(builder, arguments[1], lambda index: builder.extract_element(arguments[0], index))

    return indexes(table, indexes), generate


@intrinsic  # type: ignore[untyped-decorator]
def gather(typing_context: Any, array: Any, indexes: Any) -> Any:
    """Loads the 32-bit elements at `indexes` into the lanes, as bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.bitcast(
            context.make_array(array)(context, builder, arguments[0]).data, cgutils.int32_t.as_pointer()
        )
        return _lane_by_lane(builder, arguments[1], lambda index: builder.load(builder.gep(data, [index])))

    return indexes(array, indexes), generate


@inline
def lane_numbers() -> Scalar:
    return read(_LANE_NUMBERS, 0)


@inline
def pick(table: Scalar, indexes: Scalar) -> Scalar:
    """The lanes of `table` that the lowest three bits select: one instruction, on most processors."""
    return _permute(table, indexes & 7)


@inline
def look_up(low: Scalar, high: Scalar, codes: Scalar) -> Scalar:
    """Looks up the lowest four bits of each lane in a table of sixteen, given as two halves."""
    return where(codes << 28 > MAGNITUDE, pick(high, codes), pick(low, codes))


@inline
def _copy(source: Array, start: int, target: Array, position: int, count: int) -> None:
    for index in range(count):
        target[np.uint64(position + index)] = source[np.uint64(start + index)]


@inline
def read_eight(array: Array, start: int, stop: int) -> Scalar:
    """Loads up to eight elements from `start` to `stop` into the lanes, as bits."""
    if start + LANES <= stop:
        return read(array, start)
    spare = _spare(array)
    _copy(array, start, spare, 0, stop - start)
    return read(spare, 0)


@inline
def write_eight(array: Array, start: int, stop: int, raw: Scalar) -> None:
    if start + LANES <= stop:
        write(array, start, raw)
    else:
        spare = _spare(array)
        write(spare, 0, raw)
        _copy(spare, 0, array, start, stop - start)


@inline
def read_sixteen(array: Array, start: int, stop: int) -> Scalar:
    """Loads up to sixteen elements as floats, in one vector of the even ones and one of the odd."""
    if start + PAIRS <= stop:
        even, odd = read_pairs(array, start)
    else:
        spare = _spare(array)
        _copy(array, start, spare, 0, stop - start)
        even, odd = read_pairs(spare, 0)
    return widened(array, even), widened(array, odd)


@inline
def write_sixteen(array: Array, start: int, stop: int, even: Scalar, odd: Scalar) -> None:
    """Stores up to sixteen elements, from the bits of one vector of the even ones and one of the odd."""
    if start + PAIRS <= stop:
        write_pairs(array, start, even, odd)
    else:
        spare = _spare(array)
        write_pairs(spare, 0, even, odd)
        _copy(spare, 0, array, start, stop - start)


@inline
def _round_to_float16(values: Scalar) -> Scalar:
    # Adding 2^13 times a value's own power of two rounds off its last 13 bits. The product overflows as float16 does.
    shifter = floats(max(bits(values) & INFINITY_BITS, 113 << 23) + (13 << 23))
    magnitude = (floats(bits(values) & MAGNITUDE) + shifter - shifter) * 2.0**112 * 2.0**-112
    return floats(bits(magnitude) | bits(values) & 0x80000000)


# rounded_like(array, floats): rounded to the array's precision. NaN stays so if it came from that type.
rounded_like = by_carrier(
    float32=lambda array, values: values,
    uint16=lambda array, values: floats(bits(values) + 0x7FFF + (bits(values) >> 16 & 1) & 0xFFFF0000),
    int16=lambda array, values: _round_to_float16(values),
)
