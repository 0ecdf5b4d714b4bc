"""Random weights, each a hash of a key and its own position."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import (
    Block,
    Tensor,
    float_bits,
    jit,
    jit_unspecialized,
    launch,
    tile_count,
    tile_for,
)
from lazyckpt_kernels.gpu.numerics import float_of, store, tile_positions


@jit
def _fold(bits: Block, SHIFT: tl.constexpr) -> Block:
    return bits ^ (bits >> SHIFT)


@jit
def _hash(counter: Block, first_key: Block, second_key: Block) -> Block:
    bits = counter.to(tl.uint32) * 0x9E3779B9 + first_key.to(tl.uint32)
    bits = _fold(bits, 16) * 0x85EBCA6B + second_key.to(tl.uint32)
    return _fold(_fold(bits, 13) * 0xC2B2AE35, 16)


@jit_unspecialized("first_key", "second_key", "top", "left", "step_bits")
def _uniform(
    out: Block,
    first_key: Block,
    second_key: Block,
    top: Block,
    left: Block,
    step_bits: Block,
    rows: Block,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    first = _hash(top + row, first_key, second_key)
    second = _hash(top + row, second_key, first_key ^ -1)
    odd = _hash(left + column, first, second).to(tl.int32, bitcast=True) >> 8 | 1
    store(out, row * COLUMNS + column, odd.to(tl.float32) * float_of(step_bits), (row < rows) & (column < COLUMNS))


def uniform(out: Tensor, first_key: int, second_key: int, top: int, left: int, step: float) -> None:
    rows, columns = out.shape
    tile = tile_for(columns)
    # As int32, since Triton picks an argument's type from its value.
    words = [(number + 2**31) % 2**32 - 2**31 for number in (first_key, second_key, top, left)]
    launch(_uniform, tile_count(rows, columns, tile), out, *words, float_bits(step), rows, columns, *tile)
