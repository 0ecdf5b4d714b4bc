"""FP8 (E4M3) encoders and the decoder. An encoder reads its tile twice, the second time from the cache."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import (
    Block,
    Tensor,
    ceil_div,
    float_bits,
    jit,
    launch,
    power_of_two_above,
    tile_count,
    tile_for,
)
from lazyckpt_kernels.gpu.numerics import (
    E4M3_MAX,
    INFINITY_BITS,
    amax_bits,
    bits_of,
    divide,
    float_of,
    load,
    magnitude_bits,
    positions,
    round_like,
    run_positions,
    set_flag,
    store,
    tile_positions,
)

_LARGEST_MULTIPLIER = tl.constexpr(2.0**126)


@jit
def _encode_rows(
    weight: Block,
    codes: Block,
    scales: Block,
    invalid: Block,
    size: Block,
    EPSILON_BITS: tl.constexpr,
    MULTIPLY: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = positions(HEIGHT)[:, None]
    largest = amax_bits(weight, row * COLUMNS, size, COLUMNS, WIDTH)
    set_flag(invalid, largest >= INFINITY_BITS)
    if MULTIPLY:
        scale = tl.where(largest == 0, 1.0, tl.minimum(divide(E4M3_MAX, float_of(largest)), _LARGEST_MULTIPLIER))
    else:
        scale = round_like(weight, divide(float_of(largest), E4M3_MAX))
        scale = tl.where(scale == 0, float_of(EPSILON_BITS), scale)
    store(scales, row, scale, row * COLUMNS < size)
    for left in range(0, COLUMNS, WIDTH):
        index, inside = run_positions(row * COLUMNS, left, size, COLUMNS, WIDTH)
        if MULTIPLY:
            store(codes, index, load(weight, index, inside) * scale, inside)
        else:
            store(codes, index, round_like(weight, divide(load(weight, index, inside), scale)), inside)


def _launch_rows(
    weight: Tensor, codes: Tensor, scales: Tensor, invalid: Tensor, epsilon: float, *, multiply: bool
) -> None:
    rows, columns = weight.shape
    tile = tile_for(columns)
    constants = float_bits(epsilon), multiply, columns, *tile
    launch(_encode_rows, ceil_div(rows, tile[0]), weight, codes, scales, invalid, rows * columns, *constants)


def encode_rows(weight: Tensor, epsilon: float, codes: Tensor, scales: Tensor, invalid: Tensor) -> None:
    _launch_rows(weight, codes, scales, invalid, epsilon, multiply=False)


def encode_rows_multiplied(weight: Tensor, codes: Tensor, multipliers: Tensor, invalid: Tensor) -> None:
    _launch_rows(weight, codes, multipliers, invalid, 0.0, multiply=True)


@jit
def _encode_blocks(
    weight: Block,
    codes: Block,
    scales: Block,
    invalid: Block,
    rows: Block,
    POWER_OF_TWO: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes to FP8 with one program for each block, which it walks in tiles."""
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    number = tl.program_id(0).to(tl.int64)
    top = number // ACROSS * BLOCK_HEIGHT
    left = number % ACROSS * BLOCK_WIDTH
    bottom = tl.minimum(top + BLOCK_HEIGHT, rows)
    right = tl.minimum(left + BLOCK_WIDTH, COLUMNS)
    first_rows = top + tl.arange(0, HEIGHT)[:, None]
    first_columns = left + tl.arange(0, WIDTH)[None, :]

    peaks = tl.full((HEIGHT, WIDTH), 0, tl.int32)
    for down in range(0, BLOCK_HEIGHT, HEIGHT):
        for along in range(0, BLOCK_WIDTH, WIDTH):
            row = first_rows + down
            column = first_columns + along
            value = load(weight, row * COLUMNS + column, (row < bottom) & (column < right))
            peaks = tl.maximum(peaks, magnitude_bits(value))
    largest = tl.max(peaks)
    tl.store(invalid, 1, mask=largest >= INFINITY_BITS)
    if POWER_OF_TWO:
        multiplier = divide(1.0, float_of((bits_of(divide(float_of(largest), E4M3_MAX)) + 0x7FFFFF) & INFINITY_BITS))
    else:
        multiplier = divide(1.0, float_of(largest)) * E4M3_MAX
    multiplier = tl.where(largest == 0, 1.0, tl.minimum(multiplier, _LARGEST_MULTIPLIER))
    tl.store(scales + number, divide(1.0, multiplier))

    for down in range(0, BLOCK_HEIGHT, HEIGHT):
        for along in range(0, BLOCK_WIDTH, WIDTH):
            row = first_rows + down
            column = first_columns + along
            index = row * COLUMNS + column
            inside = (row < bottom) & (column < right)
            store(codes, index, load(weight, index, inside) * multiplier, inside)


def encode_blocks(
    weight: Tensor, height: int, width: int, power_of_two: int, codes: Tensor, scales: Tensor, invalid: Tensor
) -> None:
    rows, columns = weight.shape
    height = min(height, power_of_two_above(rows))
    width = min(width, columns)
    tile_height, tile_width = tile_for(width)
    constants = bool(power_of_two), columns, height, width, min(tile_height, power_of_two_above(height)), tile_width
    launch(_encode_blocks, scales.numel(), weight, codes, scales, invalid, rows, *constants)


@jit
def _decode(
    codes: Block,
    scales: Block,
    out: Block,
    all_rows: Block,
    rows: Block,
    bands: Block,
    first_row: Block,
    DIVIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tile_positions(COLUMNS, HEIGHT, WIDTH)
    index = row * COLUMNS + column
    inside = (row < all_rows) & (column < COLUMNS)
    band = row // rows * bands + (row % rows + first_row) // BLOCK_HEIGHT
    if ACROSS == 1:
        scale = load(scales, band, row < all_rows)
    else:
        scale = load(scales, band * ACROSS + column // BLOCK_WIDTH, inside)
    if DIVIDE:
        store(out, index, divide(load(codes, index, inside), scale), inside)
    else:
        store(out, index, load(codes, index, inside) * scale, inside)


def decode(codes: Tensor, scales: Tensor, height: int, width: int, first_row: int, divide: int, out: Tensor) -> None:
    batches, rows, columns = codes.shape
    _, bands, across = scales.shape
    tile = tile_for(columns)
    count = tile_count(batches * rows, columns, tile)
    constants = bool(divide), columns, height, width, across, *tile
    launch(_decode, count, codes, scales, out, batches * rows, rows, bands, first_row, *constants)
