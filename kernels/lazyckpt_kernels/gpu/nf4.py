"""Four-bit table codes in blocks of a flat tensor. A tile has one block, or a stretch of it, in each row."""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, ceil_div, float_bits, jit, launch, tile_for
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    amax_bits,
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
    unpack_nibbles,
)

_GROUP = tl.constexpr(256)
_SMALLEST_SCALE_BITS = tl.constexpr(float_bits(1e-38))
_SUMS_PER_PROGRAM = 128


@jit
def _pick(upper_half: Block, bound: Block) -> Block:
    return tl.where(upper_half, tl.load(bound + 8), tl.load(bound))


@jit
def _codes(values: Block, bounds: Block) -> Block:
    """The number of bounds below each value, by a binary search that stays in registers."""
    eight = values > tl.load(bounds + 7)
    four = values > _pick(eight, bounds + 3)
    two = values > tl.where(four, _pick(eight, bounds + 5), _pick(eight, bounds + 1))
    lower = tl.where(four, _pick(eight, bounds + 4), _pick(eight, bounds))
    upper = tl.where(four, _pick(eight, bounds + 6), _pick(eight, bounds + 2))
    one = values > tl.where(two, upper, lower)
    return tl.where(eight, 8, 0) | tl.where(four, 4, 0) | tl.where(two, 2, 0) | one.to(tl.int32)


@jit
def _block_maxima(
    weight: Block,
    absmax: Block,
    invalid: Block,
    count: Block,
    across: Block,
    length: Block,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    number = positions(HEIGHT)[:, None]
    start = tl.where(number < count, number % across, across) * BLOCK
    largest = amax_bits(weight + number // across * length, start, length, BLOCK, WIDTH)
    set_flag(invalid, largest >= INFINITY_BITS)
    tl.store(absmax + number, float_of(largest), mask=number < count)


def block_maxima(weight: Tensor, block: int, absmax: Tensor, invalid: Tensor) -> None:
    tile = tile_for(block)
    extents = (absmax.numel(), absmax.shape[1], weight.shape[1])
    launch(_block_maxima, ceil_div(absmax.numel(), tile[0]), weight, absmax, invalid, *extents, block, *tile)


@jit
def _sum_groups(absmax: Block, sums: Block, count: Block, across: Block, length: Block, TILE: tl.constexpr) -> None:
    number = positions(TILE)
    first = number % across * _GROUP
    total = tl.full((TILE,), 0, tl.float64)
    start = number // across * length + first
    for step in range(_GROUP):
        total += load(absmax, start + step, (number < count) & (first + step < length)).to(tl.float64)
    tl.store(sums + number, total, mask=number < count)


def sum_groups(absmax: Tensor, sums: Tensor) -> None:
    extents = sums.numel(), sums.shape[1], absmax.shape[1]
    launch(_sum_groups, ceil_div(sums.numel(), _SUMS_PER_PROGRAM), absmax, sums, *extents, _SUMS_PER_PROGRAM)


@jit
def _encode(
    weight: Block,
    bounds: Block,
    codes: Block,
    absmax: Block,
    invalid: Block,
    size: Block,
    code_count: Block,
    SHORT: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    number = positions(HEIGHT)[:, None]
    start = number * BLOCK
    largest = amax_bits(weight, start, size, BLOCK, WIDTH)
    set_flag(invalid, largest >= INFINITY_BITS)
    scale = float_of(tl.maximum(largest, _SMALLEST_SCALE_BITS))
    tl.store(absmax + number, scale if SHORT else float_of(largest), mask=start < size)
    for left in range(0, BLOCK, WIDTH):
        index, inside = run_positions(start, left, size, BLOCK, WIDTH)
        values = load(weight, index, inside)
        found = _codes(divide(values, scale) if SHORT else values * divide(1.0, scale), bounds)
        pair, exists = run_positions(number * (BLOCK // 2), left // 2, code_count, BLOCK // 2, WIDTH // 2)
        tl.store(codes + pair, pack_nibbles(found, HIGH_FIRST=True), mask=exists)


def encode(weight: Tensor, block: int, bounds: Tensor, codes: Tensor, absmax: Tensor, invalid: Tensor) -> None:
    whole, rest = divmod(len(weight), block)
    size = whole * block
    height, width = tile_for(block)
    arrays = weight, bounds, codes, absmax, invalid
    launch(
        _encode, ceil_div(whole, height), *arrays, size, size // 2, SHORT=False, BLOCK=block, HEIGHT=height, WIDTH=width
    )
    if rest:
        arrays = weight[size:], bounds, codes[size // 2 :], absmax[whole:], invalid
        launch(_encode, 1, *arrays, rest, len(codes) - size // 2, SHORT=True, BLOCK=block, HEIGHT=1, WIDTH=width)


@jit
def _encode_scales(absmax: Block, offset: Block, bins: Block, codes: Block, nested: Block, size: Block) -> None:
    index = positions(_GROUP)
    centred = tl.where(index < size, load(absmax, index, index < size) - tl.load(offset), 0.0)
    largest = float_of(tl.max(magnitude_bits(centred)))
    tl.store(nested + tl.program_id(0), largest)
    ratio = centred * divide(1.0, largest)
    ratio = tl.where(ratio > -1.0, tl.minimum(ratio, 1.0), -1.0)  # Zero times infinity takes the first bin.
    tl.store(codes + index, tl.load(bins + ((ratio + 1.0) * 0.5 * 65535.0 + 0.5).to(tl.int32)), mask=index < size)


def encode_scales(absmax: Tensor, offset: Tensor, bins: Tensor, codes: Tensor, nested: Tensor) -> None:
    launch(_encode_scales, len(nested), absmax, offset, bins, codes, nested, len(absmax))


@jit
def _decode_scales(
    codes: Block,
    table: Block,
    nested: Block,
    offset: Block,
    absmax: Block,
    size: Block,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = positions(TILE)
    entry = tl.load(table + tl.load(codes + index, mask=index < size, other=0).to(tl.int32))
    tl.store(absmax + index, entry * load(nested, index // GROUP, index < size) + tl.load(offset), mask=index < size)


def decode_scales(codes: Tensor, table: Tensor, nested: Tensor, group: int, offset: Tensor, absmax: Tensor) -> None:
    launch(_decode_scales, ceil_div(len(codes), TILE), codes, table, nested, offset, absmax, len(codes), group, TILE)


@jit
def _decode(
    codes: Block,
    absmax: Block,
    table: Block,
    out: Block,
    size: Block,
    code_count: Block,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Dequantizes table codes in rows of 16, each of which lies within one block and so has one scale."""
    row = positions(HEIGHT)[:, None]
    pair = row * 8 + tl.arange(0, 8)[None, :]
    index = row * 16 + tl.arange(0, 16)[None, :]
    found = unpack_nibbles(tl.load(codes + pair, mask=pair < code_count, other=0), HIGH_FIRST=True)
    store(out, index, tl.load(table + found) * load(absmax, row // (BLOCK // 16), row * 16 < size), index < size)


def decode(codes: Tensor, absmax: Tensor, block: int, table: Tensor, out: Tensor) -> None:
    launch(_decode, ceil_div(len(out), TILE), codes, absmax, table, out, len(out), len(codes), block, TILE // 16)


@jit
def _round_trip(
    weight: Block,
    absmax: Block,
    means: Block,
    bounds: Block,
    table: Block,
    out: Block,
    groups: Block,
    across: Block,
    length: Block,
    BLOCK: tl.constexpr,
) -> None:
    """Fake-quantizes to ModelOpt's NF4, with one program for each group of blocks."""
    program = tl.program_id(0).to(tl.int64)
    row = program // groups
    number = program % groups * _GROUP + tl.arange(0, _GROUP)[:, None]
    mean = tl.load(means + row)
    largest = load(absmax, row * across + number, number < across)
    centred = round_like(weight, largest - mean)
    spread = float_of(tl.max(magnitude_bits(tl.where(number < across, centred, mean))))
    factor = round_like(weight, round_like(weight, divide(1.0, spread)) * 127.0)
    steps = centred * factor
    steps = tl.where(steps == steps, tl.minimum(tl.maximum(round_like(weight, steps), -127.0), 127.0), 0.0)
    scale = round_like(weight, round_like(weight, divide((steps + TO_INTEGER) - TO_INTEGER, factor)) + mean)
    for left in range(0, BLOCK, 16):
        column = number * BLOCK + left + tl.arange(0, 16)[None, :]
        index = row * length + column
        inside = column < length
        found = _codes(round_like(weight, divide(load(weight, index, inside), largest)), bounds)
        store(out, index, tl.load(table + found) * scale, inside)


def round_trip(
    weight: Tensor, block: int, absmax: Tensor, means: Tensor, bounds: Tensor, table: Tensor, out: Tensor
) -> None:
    rows, length = weight.shape
    across = absmax.shape[1]
    groups = ceil_div(across, _GROUP.value)
    launch(_round_trip, rows * groups, weight, absmax, means, bounds, table, out, groups, across, length, block)
