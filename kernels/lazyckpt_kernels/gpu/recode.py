"""Stochastic rounding of a merged weight to the codes of the quantized weight that it was."""

import triton.language as tl

from lazyckpt_kernels.gpu.dither import draw_at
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
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    bits_of,
    divide,
    float_of,
    load,
    magnitude_bits,
    pack_nibbles,
    store,
    tile_corner,
    unpack_nibbles,
)


@jit
def _e4m3_code(before: Block, delta: Block, draw: Block) -> Block:
    step = float_of(tl.maximum(bits_of(before) & INFINITY_BITS, 121 << 23)) * 2.0**-3
    value = before + step * TO_INTEGER - step * TO_INTEGER + delta
    noise = tl.where(tl.abs(delta) < step, (draw >> 12).to(tl.int32), 1 << 19)
    magnitude = tl.minimum(magnitude_bits(value), 0x43E00000)
    subnormal = (float_of(tl.minimum(magnitude, 121 << 23)) * 2.0**29).to(tl.int32)
    fixed = tl.where(magnitude < (121 << 23), subnormal, magnitude - (120 << 23))
    return ((fixed + noise) >> 20) | ((bits_of(value) >> 24) & 0x80)


@jit
def _integer_code(before: Block, delta: Block, draw: Block, HALF: tl.constexpr) -> Block:
    level = before + TO_INTEGER - TO_INTEGER
    noise = tl.where(tl.abs(delta) < 1, (draw >> 16).to(tl.int32).to(tl.float32) * 2.0**-16, 0.5)
    return tl.minimum(tl.maximum(level + HALF + delta + noise, 0.0), 2.0 * HALF - 1).to(tl.int32)


@jit_unspecialized("growth_bits")
def _round_codes(
    before: Block,
    wanted: Block,
    old_scales: Block,
    fresh_codes: Block,
    fresh_scales: Block,
    dither: Block,
    starts: Block,
    codes: Block,
    scales: Block,
    growth_bits: Block,
    rows: Block,
    BITS: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, number = tile_corner(COLUMNS, HEIGHT, WIDTH)
    column = number * WIDTH + tl.arange(0, WIDTH)[None, :]
    index = row * COLUMNS + column
    inside = (row < rows) & (column < COLUMNS)
    block = row // BLOCK_HEIGHT * ((COLUMNS + BLOCK_WIDTH - 1) // BLOCK_WIDTH) + column // BLOCK_WIDTH
    old_scale = load(old_scales, block, inside)
    fresh = load(fresh_scales, block, inside)
    is_kept = (old_scale > 2.0**-100) & (fresh >= old_scale * 0.5) & (fresh <= old_scale * float_of(growth_bits))
    is_corner = (row % BLOCK_HEIGHT == 0) & (column % BLOCK_WIDTH == 0)
    store(scales, block, tl.where(is_kept, old_scale, fresh), inside & is_corner)

    reciprocal = divide(1.0, old_scale)
    old = load(before, index, inside)
    delta = (load(wanted, index, inside) - old) * reciprocal
    draw = draw_at(dither, tl.load(starts + row, mask=row < rows, other=0) + column)
    if BITS == 0:
        moved = _e4m3_code(old * reciprocal, delta, draw)
    else:
        moved = _integer_code(old * reciprocal, delta, draw, 1 << (BITS - 1))
    if BITS == 4:
        pair = number * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        place = row * (COLUMNS // 2) + pair
        is_stored = (row < rows) & (pair < COLUMNS // 2)
        encoded = unpack_nibbles(tl.load(fresh_codes + place, mask=is_stored, other=0), HIGH_FIRST=False)
        tl.store(codes + place, pack_nibbles(tl.where(is_kept, moved, encoded), HIGH_FIRST=False), mask=is_stored)
    else:
        chosen = tl.where(is_kept, moved.to(tl.uint8), tl.load(fresh_codes + index, mask=inside, other=0))
        tl.store(codes + index, chosen, mask=inside)


def round_codes(
    before: Tensor,
    wanted: Tensor,
    old_scales: Tensor,
    fresh_codes: Tensor,
    fresh_scales: Tensor,
    height: int,
    width: int,
    bits: int,
    growth: float,
    dither: Tensor,
    starts: Tensor,
    fields: Tensor,
    codes: Tensor,
    scales: Tensor,
) -> None:
    rows, columns = wanted.shape
    tile = tile_for(columns, 1024)  # Each element takes many registers.
    arrays = before, wanted, old_scales, fresh_codes, fresh_scales, dither, starts, codes, scales
    constants = bits, height, width, columns, *tile
    launch(_round_codes, tile_count(rows, columns, tile), *arrays, float_bits(growth), rows, *constants)
