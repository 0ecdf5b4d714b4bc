"""MXFP4 and NVFP4. A tile has one block of 32 or 16 elements in each row."""

from typing import Any

import triton.language as tl

from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, ceil_div, jit, launch, tile_for
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    amax_bits,
    bits_of,
    divide,
    float_of,
    from_e4m3,
    load,
    magnitude_bits,
    pack_nibbles,
    positions,
    round_like,
    set_flag,
    store,
    to_e4m3,
    unpack_nibbles,
)

_MX_BLOCKS = tl.constexpr(TILE // 32)
_NV_BLOCKS = tl.constexpr(TILE // 16)


@jit
def _nearest_even(magnitude: Block) -> Block:
    """Rounds to the nearest E2M1 code, with ties to even. Its steps are 0.5, then 1, then 2."""
    halves = bits_of(float_of(magnitude) + 2.0**22) - (149 << 23)
    ones = bits_of(float_of(magnitude) + (2.0**23 + 2)) - (150 << 23)
    twos = bits_of(float_of(magnitude) + (2.0**24 + 8)) - (151 << 23)
    return tl.minimum(tl.minimum(halves, ones), tl.minimum(twos, 7))


@jit
def _store_codes(codes: Block, block: Block, found: Block, inside: Block) -> None:
    pairs = pack_nibbles(found, HIGH_FIRST=False)
    tl.store(codes + block * pairs.shape[1] + tl.arange(0, pairs.shape[1])[None, :], pairs, mask=inside)


@jit
def store_nearest(codes: Block, block: Block, values: Block, inside: Block) -> None:
    _store_codes(codes, block, _nearest_even(magnitude_bits(values)) | tl.where(values < 0, 8, 0), inside)


@jit
def _load_values(codes: Block, block: Block, inside: Block, BYTES: tl.constexpr) -> Block:
    found = unpack_nibbles(
        tl.load(codes + block * BYTES + tl.arange(0, BYTES)[None, :], mask=inside, other=0), HIGH_FIRST=False
    )
    # Placed at the bottom of float32's range, subnormals stay subnormal; the product is exact.
    return float_of((found & 7) << 22 | (found & 8) << 28) * 2.0**126


@jit
def _mx_places(count: Block, COLUMNS: tl.constexpr, GROUPS: tl.constexpr) -> Block:
    """The numbers of this program's blocks, the positions of their elements, and which blocks exist.

    With `COLUMNS`, the dense side is `[batch, 32 * GROUPS, COLUMNS]`, and blocks run down its columns.
    """
    if COLUMNS:
        ACROSS: tl.constexpr = (COLUMNS + _MX_BLOCKS - 1) // _MX_BLOCKS
        number = tl.program_id(0).to(tl.int64)
        group = number % GROUPS
        batch = number // GROUPS // ACROSS
        column = number // GROUPS % ACROSS * _MX_BLOCKS + tl.arange(0, _MX_BLOCKS)[:, None]
        block = (batch * COLUMNS + column) * GROUPS + group
        inside = column < COLUMNS
        index = ((batch * GROUPS + group) * 32 + tl.arange(0, 32)[None, :]) * COLUMNS + column
    else:
        block = positions(_MX_BLOCKS)[:, None]
        index = block * 32 + tl.arange(0, 32)[None, :]
        inside = block < count
    return block, index, inside


def _launch_mx(program: Any, scales: Tensor, *arguments: Any, transposed: bool, **constants: Any) -> None:
    batches, columns, groups = scales.shape if transposed else (1, scales.numel(), 1)
    count = batches * groups * ceil_div(columns, _MX_BLOCKS.value)
    launch(program, count, scales, scales.numel(), columns if transposed else 0, groups, *arguments, **constants)


@jit
def _encode_mx(
    scales: Block,
    count: Block,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    weight: Block,
    codes: Block,
    invalid: Block,
    ROUND_UP: tl.constexpr,
) -> None:
    block, index, inside = _mx_places(count, COLUMNS, GROUPS)
    values = load(weight, index, inside)
    amax = tl.max(magnitude_bits(values), axis=1)[:, None]
    set_flag(invalid, amax >= INFINITY_BITS)
    # A negative quotient that underflows in the weight's type loses its sign.
    if weight.dtype.element_ty == tl.int16:
        nearest = tl.where(amax < 0x38400000, 129, tl.minimum(tl.maximum((amax + (1 << 21)) >> 23, 113), 142))
        negative_below = float_of(0x33000000 - (1 << 31))  # -2^-25
    else:
        nearest = tl.minimum((amax + (1 << 21)) >> 23, 254)
        negative_below = float_of((0x8000 if weight.dtype.element_ty == tl.uint16 else 0) - (1 << 31))  # -2^-134
    exponent = (bits_of(divide(float_of(amax), 6.0)) + 0x7FFFFF) >> 23 if ROUND_UP else tl.maximum(nearest, 2) - 2
    tl.store(scales + block, exponent.to(tl.uint8), mask=inside)
    values *= float_of((254 - exponent) << 23)
    if ROUND_UP:  # The last bit lifts a tie, and carries nothing else across one.
        found = _nearest_even(magnitude_bits(values) | 1) | bits_of(values) >> 28 & 8
    else:
        found = _nearest_even(magnitude_bits(values)) | tl.where(values < negative_below, 8, 0)
    _store_codes(codes, block, found, inside)


def encode_mx(weight: Tensor, round_up: int, codes: Tensor, scales: Tensor, invalid: Tensor) -> None:
    _launch_mx(_encode_mx, scales, weight, codes, invalid, transposed=False, ROUND_UP=bool(round_up))


def encode_mx_transposed(weight: Tensor, codes: Tensor, scales: Tensor, invalid: Tensor) -> None:
    _launch_mx(_encode_mx, scales, weight, codes, invalid, transposed=True, ROUND_UP=True)


@jit
def _decode_mx(
    scales: Block, count: Block, COLUMNS: tl.constexpr, GROUPS: tl.constexpr, codes: Block, out: Block
) -> None:
    block, index, inside = _mx_places(count, COLUMNS, GROUPS)
    exponent = tl.load(scales + block, mask=inside, other=0).to(tl.int32)
    step = float_of(tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22)))
    store(out, index, _load_values(codes, block, inside, 16) * step, inside)


def decode_mx(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _launch_mx(_decode_mx, scales, codes, out, transposed=False)


def decode_mx_transposed(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _launch_mx(_decode_mx, scales, codes, out, transposed=True)


@jit
def _row_amax(
    weight: Block,
    out: Block,
    invalid: Block,
    size: Block,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = positions(HEIGHT)[:, None]
    largest = amax_bits(weight, row * COLUMNS, size, COLUMNS, WIDTH)
    set_flag(invalid, largest >= INFINITY_BITS)
    tl.store(out + row, float_of(largest), mask=row * COLUMNS < size)


def row_amax(weight: Tensor, out: Tensor, invalid: Tensor) -> None:
    rows, columns = weight.shape
    tile = tile_for(columns)
    launch(_row_amax, ceil_div(rows, tile[0]), weight, out, invalid, rows * columns, columns, *tile)


@jit
def _encode_nv(weight: Block, global_scale: Block, codes: Block, scales: Block, count: Block) -> None:
    block = positions(_NV_BLOCKS)[:, None]
    overall = tl.load(global_scale)
    values = load(weight, block * 16 + tl.arange(0, 16)[None, :], block < count)
    amax = float_of(tl.max(magnitude_bits(values), axis=1)[:, None])
    nearest = to_e4m3(overall * round_like(weight, divide(amax, 6.0))).to(tl.int32)
    scale = tl.where(nearest == 0, 0x20, nearest)  # 0.125
    tl.store(scales + block, scale.to(tl.uint8), mask=block < count)
    store_nearest(codes, block, divide(values, divide(from_e4m3(scale), overall)), block < count)


def encode_nv(weight: Tensor, global_scale: Tensor, codes: Tensor, scales: Tensor) -> None:
    launch(_encode_nv, ceil_div(len(scales), _NV_BLOCKS.value), weight, global_scale, codes, scales, len(scales))


@jit
def _decode_nv(
    codes: Block, scales: Block, global_scale: Block, out: Block, count: Block, DIVIDE: tl.constexpr
) -> None:
    block = positions(_NV_BLOCKS)[:, None]
    overall = tl.load(global_scale)
    scale = load(scales, block, block < count)
    step = divide(scale, overall) if DIVIDE else scale * overall
    values = _load_values(codes, block, block < count, 8)
    if not DIVIDE:  # ModelOpt has no negative zero.
        values = float_of(tl.where(values == 0, 0, bits_of(values)))
    store(out, block * 16 + tl.arange(0, 16)[None, :], values * step, block < count)


def decode_nv(codes: Tensor, scales: Tensor, global_scale: Tensor, divide: int, out: Tensor) -> None:
    count = ceil_div(len(scales), _NV_BLOCKS.value)
    launch(_decode_nv, count, codes, scales, global_scale, out, len(scales), bool(divide))
