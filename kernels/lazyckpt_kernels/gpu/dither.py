"""Stochastic rounding. The CPU's module of this name describes it."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import Block, jit
from lazyckpt_kernels.gpu.numerics import INFINITY_BITS, bits_of, float_of, magnitude_bits, narrow

_MARGIN = tl.constexpr(16)


@jit
def _noise(draw: Block, WIDTH: tl.constexpr) -> Block:
    return tl.minimum(tl.maximum((draw >> (32 - WIDTH)).to(tl.int32), _MARGIN), (1 << WIDTH) - 1 - _MARGIN)


@jit
def _to_bfloat16(value: Block, draw: Block) -> Block:
    return (tl.where(value == value, bits_of(value) + _noise(draw, 16), 0x7FC00000) >> 16).to(tl.uint16)


@jit
def _to_float16(value: Block, draw: Block) -> Block:
    magnitude = magnitude_bits(value)
    normal = tl.minimum(magnitude, INFINITY_BITS) - (112 << 23)
    subnormal = (float_of(tl.minimum(magnitude, 113 << 23)) * 2.0**37).to(tl.int32)
    fixed = tl.where(magnitude < (113 << 23), subnormal, normal)
    code = tl.where(magnitude > INFINITY_BITS, 0x7E00, tl.minimum((fixed + _noise(draw, 13)) >> 13, 0x7C00))
    return (code | ((bits_of(value) >> 16) & 0x8000)).to(tl.int16)


@jit
def draw_at(dither: Block, position: Block) -> Block:
    """A random number for each of these positions of a tensor."""
    bits = position.to(tl.uint32) * 0x9E3779B9 + tl.load(dither + 1).to(tl.uint32)
    return (bits ^ (bits >> 16) ^ tl.load(dither + 2).to(tl.uint32)) * 0x85EBCA6B


@jit
def narrow_at(array: Block, value: Block, dither: Block, position: Block) -> Block:
    """The float32 elements at `position` of a tensor, rounded to what the array stores."""
    stored = narrow(array, value)
    if array.dtype.element_ty != tl.float32:
        draw = draw_at(dither, position)
        drawn = _to_bfloat16(value, draw) if array.dtype.element_ty == tl.uint16 else _to_float16(value, draw)
        stored = tl.where(tl.load(dither) != 0, drawn, stored)
    return stored
