"""Integer codes with a scale and a zero point for each group: the encoder, and the decoders."""

import triton.language as tl

from lazyckpt_kernels.gpu.integer_packing import awq_field, pack_rows, unpack_columns, unpack_rows
from lazyckpt_kernels.gpu.launching import Block, Tensor, ceil_div, float_bits, jit, launch, tile_count, tile_for
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    amax_bits,
    bits_of,
    divide,
    float_of,
    load,
    magnitude_bits,
    pack_nibbles,
    positions,
    round_like,
    run_positions,
    set_flag,
    store,
    tile_corner,
    tile_positions,
    unpack_nibbles,
)

__all__ = ["decode", "decode_indexed", "decode_interleaved", "encode", "pack_rows", "unpack_columns", "unpack_rows"]


@jit
def _fit_range(
    weight: Block, start: Block, size: Block, HALF: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    """The scale and the zero point that cover each group's range, zero included."""
    lows = tl.full((start.shape[0], WIDTH), 0, tl.float32)
    highs = tl.full((start.shape[0], WIDTH), 0, tl.float32)
    for left in range(0, GROUP, WIDTH):
        index, inside = run_positions(start, left, size, GROUP, WIDTH)
        values = load(weight, index, inside)
        lows = tl.where(values < lows, values, lows)
        highs = tl.where(values > highs, values, highs)
    low = tl.min(lows, axis=1)[:, None]
    high = tl.max(highs, axis=1)[:, None]
    scale = round_like(weight, divide(round_like(weight, high - low), 2.0 * HALF - 1.0))
    zero = round_like(weight, -HALF - round_like(weight, divide(low, scale)))
    zero = (tl.minimum(tl.maximum(zero, -HALF), HALF - 1.0) + TO_INTEGER) - TO_INTEGER
    return scale, tl.where((low < 0) | (scale > 0), zero, 0.0)


@jit
def fit(
    weight: Block,
    start: Block,
    size: Block,
    invalid: Block,
    HALF: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Block:
    """The usual scale and zero point of each group."""
    largest = amax_bits(weight, start, size, GROUP, WIDTH)
    if ASYMMETRIC:
        scale, zero = _fit_range(weight, start, size, HALF, GROUP, WIDTH)
    else:
        scale = round_like(weight, divide(float_of(largest), HALF - 0.5))
        zero = tl.full(start.shape, 0, tl.float32)
    set_flag(invalid, tl.maximum(largest, magnitude_bits(scale)) >= INFINITY_BITS)
    return scale, zero


@jit
def store_fields(
    codes: Block,
    number: Block,
    left: Block,
    found: Block,
    exists: Block,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ACROSS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Stores each group's codes from position `left`, and the padding of a row that ends there."""
    GROUP_BYTES: tl.constexpr = (GROUP * BITS + 7) // 8
    target = codes + number // ACROSS * ROW_BYTES + number % ACROSS * GROUP_BYTES
    step = left + tl.arange(0, found.shape[1])[None, :]
    if BITS == 8:
        tl.store(target + step, found.to(tl.uint8), mask=exists & (step < GROUP))
    else:
        pair = left // 2 + tl.arange(0, found.shape[1] // 2)[None, :]
        pairs = pack_nibbles(tl.where(step < GROUP, found, 0), HIGH_FIRST=False)
        tl.store(target + pair, pairs, mask=exists & (pair < GROUP_BYTES))
    for padding in tl.static_range(ROW_BYTES - ACROSS * GROUP_BYTES):
        tl.store(target + GROUP_BYTES + padding, 0, mask=exists & (number % ACROSS == ACROSS - 1))


@jit
def _encode(
    weight: Block,
    codes: Block,
    scales: Block,
    zeros: Block,
    invalid: Block,
    size: Block,
    BITS: tl.constexpr,
    ASYMMETRIC: tl.constexpr,
    EPSILON_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ACROSS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes groups to integers, with one group in each row of a tile."""
    HALF: tl.constexpr = 2.0 ** (BITS - 1)
    number = positions(HEIGHT)[:, None]
    start = number * GROUP
    exists = number * GROUP < size
    scale, zero = fit(weight, start, size, invalid, HALF, ASYMMETRIC, GROUP, WIDTH)
    scale = round_like(scales, tl.where(scale == 0, float_of(EPSILON_BITS), scale))
    store(scales, number, scale, exists)
    tl.store(zeros + number, (bits_of(zero + (TO_INTEGER + HALF)) & 0xFF).to(tl.uint8), mask=exists)

    for left in range(0, GROUP, WIDTH):
        step = left + tl.arange(0, WIDTH)[None, :]
        values = round_like(weight, divide(load(weight, start + step, exists & (step < GROUP)), scale))
        if ASYMMETRIC:
            values = round_like(weight, values + zero)
        found = bits_of(tl.minimum(tl.maximum(values, -HALF), HALF - 1.0) + (TO_INTEGER + HALF)) & 0xFF
        store_fields(codes, number, left, found, exists, BITS, GROUP, ACROSS, ROW_BYTES)


def encode(
    weight: Tensor,
    bits: int,
    asymmetric: int,
    epsilon: float,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    invalid: Tensor,
) -> None:
    count = scales.numel()
    across = scales.shape[1]
    group = weight.shape[1] // across
    tile = tile_for(group)
    constants = bits, bool(asymmetric), float_bits(epsilon), group, across, codes.shape[1], *tile
    launch(_encode, ceil_div(count, tile[0]), weight, codes, scales, zeros, invalid, weight.numel(), *constants)


@jit
def _read_tile(
    codes: Block,
    rows: Block,
    BITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Block:
    """Loads this program's tile. Returns its row numbers, column numbers and codes."""
    BYTES: tl.constexpr = WIDTH * BITS // 8
    row, number = tile_corner(COLUMNS, HEIGHT, WIDTH)
    byte = number * BYTES + tl.arange(0, BYTES)[None, :]
    stored = tl.load(codes + row * ROW_BYTES + byte, mask=(row < rows) & (byte < ROW_BYTES), other=0)
    found = stored.to(tl.int32) if BITS == 8 else unpack_nibbles(stored, HIGH_FIRST=False)
    return row, number * WIDTH + tl.arange(0, WIDTH)[None, :], found


@jit
def _scaled(found: Block, scales: Block, zeros: Block, cell: Block, inside: Block) -> Block:
    zero = tl.load(zeros + cell, mask=inside, other=0).to(tl.int32)
    return round_like(scales, (found - zero).to(tl.float32) * load(scales, cell, inside))


@jit
def _decode(
    codes: Block,
    scales: Block,
    zeros: Block,
    out: Block,
    rows: Block,
    first_row: Block,
    OFFSET: tl.constexpr,
    FACTOR_BITS: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    BITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, found = _read_tile(codes, rows, BITS, ROW_BYTES, COLUMNS, HEIGHT, WIDTH)
    inside = (row < rows) & (column < COLUMNS)
    cell = (first_row + row) // BLOCK_HEIGHT * ACROSS + column // BLOCK_WIDTH
    values = _scaled(found - OFFSET, scales, zeros, cell, inside)
    store(out, row * COLUMNS + column, values * float_of(FACTOR_BITS), inside)


def decode(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor,
    offset: int,
    factor: float,
    height: int,
    width: int,
    first_row: int,
    out: Tensor,
) -> None:
    rows, columns = out.shape
    tile = tile_for(columns)
    constants = offset, float_bits(factor), height, width, scales.shape[1], bits, codes.shape[1], columns, *tile
    launch(_decode, tile_count(rows, columns, tile), codes, scales, zeros, out, rows, first_row, *constants)


@jit
def _decode_indexed(
    codes: Block,
    scales: Block,
    zeros: Block,
    groups: Block,
    out: Block,
    invalid: Block,
    rows: Block,
    OFFSET: tl.constexpr,
    ACROSS: tl.constexpr,
    BITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column, found = _read_tile(codes, rows, BITS, ROW_BYTES, COLUMNS, HEIGHT, WIDTH)
    group = tl.load(groups + column, mask=column < COLUMNS, other=0)
    missing = (group < 0) | (group >= ACROSS)
    set_flag(invalid, missing)
    inside = (row < rows) & (column < COLUMNS)
    values = _scaled(found - OFFSET, scales, zeros, row * ACROSS + tl.where(missing, 0, group), inside)
    store(out, row * COLUMNS + column, values, inside)


def decode_indexed(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor,
    offset: int,
    groups: Tensor,
    spare: Tensor,
    out: Tensor,
    invalid: Tensor,
) -> None:
    rows, columns = out.shape
    tile = tile_for(columns)
    count = tile_count(rows, columns, tile)
    constants = (offset, scales.shape[1], bits, codes.shape[1], columns, *tile)
    launch(_decode_indexed, count, codes, scales, zeros, groups, out, invalid, rows, *constants)


@jit
def _decode_interleaved(
    words: Block,
    scales: Block,
    zeros: Block,
    out: Block,
    rows: Block,
    BLOCK_WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    inside = (row < rows) & (column < COLUMNS)
    word = tl.load(words + (row >> 3) * COLUMNS + column, mask=inside, other=0)
    found = word >> (4 * awq_field(row)).to(tl.int32) & 0xF
    values = _scaled(found, scales, zeros, row * ACROSS + column // BLOCK_WIDTH, inside)
    store(out, row * COLUMNS + column, values, inside)


def decode_interleaved(words: Tensor, scales: Tensor, zeros: Tensor, width: int, out: Tensor) -> None:
    rows, columns = out.shape
    tile = tile_for(min(columns, 512))  # At least eight rows, which share their words.
    constants = width, scales.shape[1], columns, *tile
    launch(_decode_interleaved, tile_count(rows, columns, tile), words, scales, zeros, out, rows, *constants)
