"""Moves integer fields into and out of words. These are kernels of the `integer` family."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import Block, Tensor, jit, launch, tile_count, tile_for
from lazyckpt_kernels.gpu.numerics import set_flag, tile_positions

_ELEMENTS = 1024  # Fewer than usual, since each takes a 64-bit word.


@jit
def awq_field(row: Block) -> Block:
    return (row >> 1 & 3) | (row & 1) << 2


@jit
def _pack_rows(
    values: Block,
    words: Block,
    rows: Block,
    bands: Block,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    band, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    word = tl.full((HEIGHT, WIDTH), 0, tl.int32)
    for field in tl.static_range(32 // BITS):
        row = band * (32 // BITS) + field
        value = tl.load(values + row * COLUMNS + column, mask=(row < rows) & (column < COLUMNS), other=0)
        word |= value.to(tl.int32) << (field * BITS)
    tl.store(words + band * COLUMNS + column, word, mask=(band < bands) & (column < COLUMNS))


def pack_rows(values: Tensor, bits: int, words: Tensor) -> None:
    bands, columns = words.shape
    tile = tile_for(columns, _ELEMENTS)
    launch(_pack_rows, tile_count(bands, columns, tile), values, words, len(values), bands, bits, columns, *tile)


@jit
def _unpack_rows(
    words: Block,
    values: Block,
    wrapped: Block,
    rows: Block,
    BITS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INCREMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    MASK: tl.constexpr = (1 << BITS) - 1
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    inside = (row < rows) & (column < COLUMNS)
    position = ((row & -8) | awq_field(row) if INTERLEAVED else row) * BITS
    index = (position >> 5) * COLUMNS + column
    shift = position & 31
    word = tl.load(words + index, mask=inside, other=0).to(tl.uint32, bitcast=True).to(tl.int64)
    if 32 % BITS:
        word |= tl.load(words + index + COLUMNS, mask=inside & (shift + BITS > 32), other=0).to(tl.int64) << 32
    if INCREMENT:
        set_flag(wrapped, (word >> shift & MASK) == MASK)
    field = (word + tl.full((), INCREMENT, tl.int64)) >> shift & MASK
    tl.store(values + row * COLUMNS + column, field.to(tl.uint8), mask=inside)


def unpack_rows(words: Tensor, bits: int, interleaved: int, increment: int, values: Tensor, wrapped: Tensor) -> None:
    rows, columns = values.shape
    tile = tile_for(columns, _ELEMENTS)
    constants = bits, bool(interleaved), increment, columns, *tile
    launch(_unpack_rows, tile_count(rows, columns, tile), words, values, wrapped, rows, *constants)


@jit
def _unpack_columns(
    codes: Block,
    values: Block,
    rows: Block,
    BITS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    inside = (row < rows) & (column < COLUMNS)
    index = row * ROW_BYTES + (column * BITS >> 3)
    shift = (column * BITS & 7).to(tl.int32)
    field = tl.load(codes + index, mask=inside, other=0).to(tl.int32)
    if 8 % BITS:
        field |= tl.load(codes + index + 1, mask=inside & (shift + BITS > 8), other=0).to(tl.int32) << 8
    tl.store(values + row * COLUMNS + column, (field >> shift & ((1 << BITS) - 1)).to(tl.uint8), mask=inside)


def unpack_columns(codes: Tensor, bits: int, values: Tensor) -> None:
    rows, columns = values.shape
    tile = tile_for(columns, _ELEMENTS)
    launch(_unpack_columns, tile_count(rows, columns, tile), codes, values, rows, bits, codes.shape[1], columns, *tile)
