"""Stochastic rounding: a value goes to one of its two neighbours, with odds that make it right on average.

Kernels take a `dither`, three int64: whether to round stochastically, and two keys of 32 bits. The draw for an element
is a hash of its row-major position in the whole tensor, so it does not matter how the tensor is cut up.
"""

import numpy as np

from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    bits_of,
    by_carrier,
    f32,
    float_of,
    i32,
    inline,
    magnitude_bits,
    narrow,
    u16,
    u32,
)
from lazyckpt_kernels.cpu.seeded import GOLDEN

# A value within this many steps of float32 from a neighbour always goes there. So small a gap is float32's own error,
# as in `0.3 * x + 0.7 * x`.
_MARGIN = 16


@inline
def _noise(draw: Scalar, width: int) -> Scalar:
    """The random number to add to the `width` low bits of a value before they are cut off."""
    return min(max(u32(draw >> u32(32 - width)), u32(_MARGIN)), u32((1 << width) - 1 - _MARGIN))


@inline
def _to_bfloat16(value: Scalar, draw: Scalar) -> Scalar:
    rounded = u32(u32(bits_of(value) + _noise(draw, 16)) >> u32(16))
    return u16(rounded if value == value else u32(0x7FC0))


@inline
def _to_float16(value: Scalar, draw: Scalar) -> Scalar:
    magnitude = magnitude_bits(value)
    # Either way, a code followed by 13 bits of fraction.
    normal = u32(magnitude - u32(112 << 23))
    subnormal = u32(i32(float_of(min(magnitude, u32(113 << 23))) * f32(2.0**37)))
    fixed = subnormal if magnitude < u32(113 << 23) else normal
    code = min(u32(u32(fixed + _noise(draw, 13)) >> u32(13)), u32(0x7C00))
    code = u32(0x7E00) if magnitude > u32(INFINITY_BITS) else code
    return np.int16(u32(code | u32(u32(bits_of(value) >> u32(16)) & u32(0x8000))))


_narrow_by_draw = by_carrier(
    float32=lambda array, pair: pair[0],
    uint16=lambda array, pair: _to_bfloat16(pair[0], pair[1]),
    int16=lambda array, pair: _to_float16(pair[0], pair[1]),
)


@inline
def dither_from(dither: Array, start: int) -> Scalar:
    """The random state that `narrow_at` needs for the run of elements that begins at position `start`."""
    return dither[0] != 0, u32(u32(u32(start) * u32(GOLDEN)) + u32(dither[1])), u32(dither[2])


@inline
def draw_at(run: Scalar, index: int) -> Scalar:
    """A random number for element `index` of a run, in the upper 20 bits.

    It is the first round of `seeded.keyed_hash`. A second would cost as much as a linear merge's own arithmetic.
    """
    _, first, second_key = run
    bits = u32(u32(u32(index) * u32(GOLDEN)) + first)
    return u32(u32(u32(bits ^ u32(bits >> u32(16))) ^ second_key) * u32(0x85EBCA6B))


@inline
def narrow_at(array: Array, value: Scalar, run: Scalar, index: int) -> Scalar:
    """Rounds the float32 at `index` of a run to the array's type, stochastically if the dither says so."""
    is_stochastic = run[0]
    return _narrow_by_draw(array, (value, draw_at(run, index))) if is_stochastic else narrow(array, value)
