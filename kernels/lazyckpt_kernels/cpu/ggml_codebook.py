"""What the encoders of ggml's IQ1, IQ2 and IQ3 types share, and the decoder of types that have a codebook.

A codebook's points are the combinations of levels that a group of four or eight weights may take. A pattern is any
combination, packed into 16 bits. `entries` and `neighbours` are the two `search_tables` of lazyckpt's `Codebook`.
An array with a slot for each group is laid out as a tile is: slot `8 * group + lane`.
"""

import numpy as np

from lazyckpt_kernels.cpu.ggml_blocks import (
    TILE,
    choose,
    get,
    nearest_integer,
    new_fields,
    put,
    sum_of_squares,
    to_tile,
    unpack,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_fields import CODES, FIELD_COUNT, SCALE, SIGNS, SUB_SCALES
from lazyckpt_kernels.cpu.ggml_search import weigh_by_importance
from lazyckpt_kernels.cpu.lanes import LANES, bits, floats, largest, read, where, write
from lazyckpt_kernels.cpu.numerics import Array, Scalar, f32, from_float16, inline, jit, u8
from lazyckpt_kernels.cpu.spans import lane_numbers, pick

_LAST_PLACE = 0xFFFF
_ALL_BITS = 0xFFFFFFFF
# TQ1_0 has three runs of bytes. Each is given by its first byte, its length, and the digits that a byte holds.
_TERNARY_RUNS = ((0, 32, 5), (32, 16, 5), (48, 4, 4))


@inline
def level_bits(width: int) -> int:
    """How many bits a pattern has for the level of each of its `width` weights."""
    return 2 if width == 8 else 3


@inline
def first_place(slot: Scalar, width: int) -> Scalar:
    """Where a group's first value lies in a tile."""
    return np.uint64((slot >> 3) * width * LANES + (slot & 7))


@inline
def values_at(levels: Scalar, patterns: Scalar, position: int, width: int) -> Scalar:
    """The value of each pattern's level at one position. With two bits a level, `levels` has its four values twice."""
    return floats(pick(bits(levels), patterns >> position * level_bits(width)))


@jit
def _to_tile(source: Array, start: int, length: int, tile: Array) -> None:
    if length == 16:  # A loop's step must be a constant, or Numba adds code that raises if it is zero.
        to_tile(source, start, 16, tile)
    else:
        to_tile(source, start, 32, tile)


@jit
def load_block(
    weights: Array, importance: Array, start: int, length: int, spread: Scalar, floor: Scalar, x: Array, w: Array
) -> None:
    """Fills a tile with a block's values, and another with the weight of each value's error.

    The block's variance counts `spread` times. Without importance, a weight is a square plus `floor` times that.
    """
    _to_tile(weights, start, length, x)
    variance = zeros_like(get(x, 0)) + f32(spread) * sum_of_squares(weights, start, TILE) / f32(TILE)
    if importance.size:
        _to_tile(importance, start % importance.size, length, w)
        weigh_by_importance(x, variance, w)
    else:
        for place in range(0, TILE, LANES):
            put(w, place, variance * f32(floor) + get(x, place) * get(x, place))


@inline
def _errors(x: Array, w: Array, place: Scalar, width: int, levels: Scalar, patterns: Scalar) -> Scalar:
    """The weighted squared error of eight patterns for one group, as bits, which order as the errors do."""
    difference = values_at(levels, patterns, 0, width) - x[place]
    total = w[place] * difference * difference
    for position in range(1, width):
        at = place + np.uint64(position * LANES)
        difference = values_at(levels, patterns, position, width) - x[at]
        total = total + w[at] * difference * difference
    return bits(total)


@inline
def best_neighbour(
    x: Array, w: Array, slot: Scalar, width: int, levels: Scalar, entry: Scalar, neighbours: Array
) -> Scalar:
    """The first of a pattern's neighbours that has the least error. Here each lane tries one neighbour."""
    place = first_place(slot, width)
    first = (entry >> 8) * LANES
    # Above each pattern lies a number that is larger the earlier it comes, which settles ties.
    earliness = (_LAST_PLACE - lane_numbers()) << 16
    patterns = read(neighbours, first)
    least, best = _errors(x, w, place, width, levels, patterns), earliness | patterns
    for batch in range(1, entry & 0xFF):
        earliness = earliness - (LANES << 16)
        patterns = read(neighbours, first + batch * LANES)
        errors = _errors(x, w, place, width, levels, patterns)
        best = where(errors < least, earliness | patterns, best)
        least = min(errors, least)
    merit = _ALL_BITS - least
    return largest(where(merit == largest(merit), best, 0)) & 0xFFFF


@inline
def sub_scale_code(inverse: Scalar, scale: Scalar, top: int) -> Scalar:
    """The stored number n of a sub-block's scale, which stands for 2n + 1 units."""
    return min(max(nearest_integer(f32(0.5) * (inverse * scale - f32(1))), 0), top)


@inline
def clear(fields: Array) -> None:
    for position in range(0, FIELD_COUNT, LANES):
        write(fields, position, read(fields, position) & 0)


@jit
def decode(
    blocks: Array, strips: Array, points: Array, width: int, signs: Array, sub_scales: Array, length: int, out: Array
) -> None:
    """Dequantizes each row of `blocks` to a row of float32 `out`, in sub-blocks of `length`.

    `points` and `signs` have eight floats for each stored number. A point of four weights has them twice.
    """
    fields = new_fields()
    size = out.shape[1]
    per_eight, eights = LANES // width, length // LANES
    for block in range(blocks.shape[0]):
        clear(fields)
        unpack(blocks[block], strips, fields)
        block_scale = from_float16(fields[SCALE])
        for sub_block in range(size // length):
            scale = block_scale * sub_scales[fields[SUB_SCALES + sub_block]]
            for eight in range(sub_block * eights, (sub_block + 1) * eights):
                first, last = fields[CODES + eight * per_eight], fields[CODES + (eight + 1) * per_eight - 1]
                values = choose(lane_numbers() < 4, get(points, first * LANES), get(points, last * LANES))
                put(out, block * size + eight * LANES, scale * values * get(signs, fields[SIGNS + eight] * LANES))


@jit
def decode_ternary(blocks: Array, out: Array) -> None:
    """Dequantizes TQ1_0, in which a byte is a fraction of 256 whose digits in base 3 are the codes."""
    for block in range(blocks.shape[0]):
        stored, row = blocks[block], out[block]
        scale = from_float16(stored[-2] | stored[-1] << 8)
        position = 0
        for first, count, digits in _TERNARY_RUNS:
            power = 1
            for _ in range(digits):
                for index in range(count):
                    row[position + index] = f32((u8(stored[first + index] * power) * 3 >> 8) - 1) * scale
                position += count
                power *= 3
