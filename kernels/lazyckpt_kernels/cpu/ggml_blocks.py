"""What the kernels for ggml's types share, and the decoder of them all.

An encoder works on 256 weights at a time, in a tile: each lane holds one sub-block, so that sums run in ggml's order.
A strip is six numbers: `count` bytes from `byte` hold, at `bit`, `width` bits from `shift` of the fields from `field`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lazyckpt_kernels.cpu.ggml_fields import (
    CODES,
    FIELD_COUNT,
    MINIMUM,
    NOT_FINITE,
    SCALE,
    SUB_MINIMUMS,
    SUB_SCALES,
    TOO_LARGE,
)
from lazyckpt_kernels.cpu.lanes import LANES, bits, floats, largest, read, transpose_tile, where, write
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    bits_of,
    f32,
    from_float16,
    i32,
    inline,
    jit,
    to_float16,
    u8,
    u16,
    u32,
)
from lazyckpt_kernels.cpu.spans import MAGNITUDE, gather

TILE = 256
SMALL_BLOCK = 32
NEGLIGIBLE = f32(1e-15)
"""A sub-block whose largest magnitude is below this counts as zeros."""

_BEYOND_EVERY_TYPE = 0x4D800000  # 2^28, which is above 65504 * 128 * 32.


def _on_stack(element: Any) -> Any:
    """Makes a function that allocates `FIELD_COUNT` zeros on the stack, valid until its caller returns."""
    kind = types.Array(element, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        storage = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(element), FIELD_COUNT), zfill=True)
        storage.align = 64
        array = context.make_array(kind)(context, builder)
        size = cgutils.intp_t(4)
        data = cgutils.gep_inbounds(builder, storage, 0, 0)
        shape = [size.type(FIELD_COUNT)]
        context.populate_array(array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return intrinsic(lambda typing_context: (kind(), generate))


new_floats = _on_stack(types.float32)
new_fields = _on_stack(types.uint32)


def _lane_function(name: str) -> Callable[[Scalar], Scalar]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"{name}.v{LANES}f32"), arguments)

    function: Callable[[Scalar], Scalar] = intrinsic(lambda typing_context, values: (values(values), generate))
    return function


square_root = _lane_function("llvm.sqrt")
truncated = _lane_function("llvm.trunc")


@intrinsic  # type: ignore[untyped-decorator]
def both(typing_context: Any, first: Any, second: Any) -> Any:
    """The logical and of two lane masks."""
    return first(first, second), lambda context, builder, signature, arguments: builder.and_(*arguments)


@inline
def get(array: Array, position: int) -> Scalar:
    return floats(read(array, position))


@inline
def put(array: Array, position: int, values: Scalar) -> None:
    write(array, position, bits(values))


@inline
def choose(mask: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    return floats(where(mask, bits(chosen), bits(other)))


@inline
def zero_where(mask: Scalar, values: Scalar) -> Scalar:
    return floats(where(mask, 0, bits(values)))


@inline
def zeros_like(values: Scalar) -> Scalar:
    return floats(bits(values) & 0)


@inline
def magnitude(values: Scalar) -> Scalar:
    return floats(bits(values) & MAGNITUDE)


@inline
def reciprocal(values: Scalar) -> Scalar:
    """One over each value, and zero where the value is zero."""
    return zero_where(values == 0, 1 / values)


@inline
def nearest(values: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """Rounds each lane to the nearest even integer, and clamps it. As in ggml, only the lowest 23 bits count."""
    rounded = floats(bits(values + TO_INTEGER) & 0x7FFFFF | 0x4B000000) - TO_INTEGER
    return max(min(rounded, high), low)


@inline
def nearest_integer(value: Scalar) -> Scalar:
    """Rounds one number to the nearest even integer as ggml does, without clamping."""
    return i32(i32(bits_of(value + TO_INTEGER) & u32(0x7FFFFF)) - i32(0x400000))


@inline
def low_byte(whole_numbers: Scalar) -> Scalar:
    return bits(whole_numbers + TO_INTEGER) & 0xFF


@jit
def check_weights(weights: Array, faults: Array) -> None:
    """Sets a fault flag for weights that cannot be quantized, such as NaN or infinity."""
    peaks = read(weights, 0) & MAGNITUDE
    for start in range(0, weights.size, LANES):
        peaks = max(peaks, read(weights, start) & MAGNITUDE)
    peak = largest(peaks)
    if peak >= INFINITY_BITS:
        faults[NOT_FINITE] = 1
    elif peak >= _BEYOND_EVERY_TYPE:
        faults[TOO_LARGE] = 1


@inline
def store_half(fields: Array, field: int, value: Scalar, faults: Array) -> Scalar:
    """Stores a float16, and returns its value."""
    code = u16(to_float16(value))
    if code & 0x7C00 == 0x7C00:
        faults[TOO_LARGE] = 1
    fields[field] = code
    return from_float16(code)


@jit
def to_tile(source: Array, start: int, length: int, tile: Array) -> None:
    """Transposes 256 values, in sub-blocks of `length`, into a tile with one sub-block in each lane."""
    for base in range(0, TILE, LANES * length):
        for column in range(0, length, LANES):
            transpose_tile(source, start + base + column, length, tile, base + column * LANES, LANES)


@jit
def codes_from_tile(tile: Array, length: int, fields: Array) -> None:
    for base in range(0, TILE, LANES * length):
        for column in range(0, length, LANES):
            transpose_tile(tile, base + column * LANES, LANES, fields, CODES + base + column, length)
    for position in range(CODES, FIELD_COUNT, LANES):
        write(fields, position, low_byte(get(fields, position)))


@jit
def small_blocks_to_tile(source: Array, first: int, count: int, spare: Array, tile: Array) -> None:
    """Transposes `count` blocks of 32, from block `first`, into a tile with one block in each lane."""
    blocks = source.size // SMALL_BLOCK
    for lane in range(count):
        start = (first + lane) % blocks * SMALL_BLOCK
        for column in range(0, SMALL_BLOCK, LANES):
            write(spare, lane * SMALL_BLOCK + column, read(source, start + column))
    to_tile(spare, 0, SMALL_BLOCK, tile)


@jit
def sum_of_squares(values: Array, start: int, count: int) -> Scalar:
    total = f32(0)
    for value in values[start : start + count]:
        total += value * value
    return total


@jit
def pack(fields: Array, strips: Array, block: Array) -> None:
    for index in range(block.size):
        block[index] = 0
    for strip in range(strips.shape[0]):
        byte, bit, field = strips[strip, 0], strips[strip, 1], strips[strip, 2]
        shift, mask, count = strips[strip, 3], (1 << strips[strip, 4]) - 1, strips[strip, 5]
        if count < LANES:
            for index in range(count):
                block[byte + index] |= u8((fields[field + index] >> shift & mask) << bit)
            continue
        for index in range(0, count, LANES):
            write(block, byte + index, read(block, byte + index) | (read(fields, field + index) >> shift & mask) << bit)


@jit
def pack_each(fields: Array, strips: Array, blocks: Array) -> None:
    """Packs each row of `fields` into a row of `blocks`."""
    for block in range(blocks.shape[0]):
        pack(fields[block], strips, blocks[block])


@jit
def unpack(block: Array, strips: Array, fields: Array) -> None:
    """Unpacks a block's bits into its fields, which must start as zeros."""
    for strip in range(strips.shape[0]):
        byte, bit, field = strips[strip, 0], strips[strip, 1], strips[strip, 2]
        shift, mask, count = strips[strip, 3], (1 << strips[strip, 4]) - 1, strips[strip, 5]
        if count < LANES:
            for index in range(count):
                fields[field + index] |= u32((block[byte + index] >> bit & mask) << shift)
            continue
        for index in range(0, count, LANES):
            place = field + index
            write(fields, place, read(fields, place) | (read(block, byte + index) >> bit & mask) << shift)


@jit
def pack_small_blocks(
    codes: Array, scales: Array, minimums: Array, strips: Array, fields: Array, blocks: Array, faults: Array
) -> None:
    """Packs blocks of 32 from a tile of codes, and a scale and a minimum for each lane."""
    codes_from_tile(codes, SMALL_BLOCK, fields)
    for lane in range(blocks.shape[0]):
        store_half(fields, SCALE, scales[lane], faults)
        store_half(fields, MINIMUM, minimums[lane], faults)
        for column in range(0, SMALL_BLOCK, LANES):
            write(fields, CODES + column, read(fields, CODES + lane * SMALL_BLOCK + column))
        pack(fields, strips, blocks[lane])


@jit
def decode(blocks: Array, strips: Array, levels: Array, length: int, has_scale: int, out: Array) -> None:
    """Dequantizes each row of ggml `blocks` to a row of float32 `out`, in sub-blocks of `length`.

    The three rows of `levels` give the value of each code, of each sub-block's scale, and of its minimum.
    """
    fields = new_fields()
    size = out.shape[1]
    for block in range(blocks.shape[0]):
        for position in range(0, CODES + size, LANES):
            write(fields, position, read(fields, position) & 0)
        unpack(blocks[block], strips, fields)
        block_scale = from_float16(fields[SCALE]) if has_scale else f32(1)
        block_minimum = from_float16(fields[MINIMUM])
        for sub_block in range(size // length):
            scale = block_scale * levels[1, fields[SUB_SCALES + sub_block]]
            minimum = block_minimum * levels[2, fields[SUB_MINIMUMS + sub_block]]
            for column in range(sub_block * length, (sub_block + 1) * length, LANES):
                values = floats(gather(levels, read(fields, CODES + column)))
                put(out, block * size + column, values * scale - minimum)
