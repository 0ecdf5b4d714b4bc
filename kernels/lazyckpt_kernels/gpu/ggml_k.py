"""Encoders of ggml's K types. A tile has a block of 256 weights in each row, and a sub-block in each column."""

import triton.language as tl

from lazyckpt_kernels.cpu import ggml_fields as fields
from lazyckpt_kernels.gpu.ggml_search import (
    NEGLIGIBLE,
    descend_centred,
    extreme,
    highest,
    nearest,
    nearest_integer,
    search_centred,
    search_steps,
    search_with_minimum,
    total,
)
from lazyckpt_kernels.gpu.launching import Block, Tensor, ceil_div, jit, jit_unspecialized, launch
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    divide,
    magnitude_bits,
    nearest_float16,
    pick,
    positions,
    set_flag,
    unstack,
    widen,
)

LANES = 128
"""The sub-blocks that each Triton program handles: one for each thread of four warps."""

_BLOCK = tl.constexpr(256)
_BEYOND_EVERY_TYPE = tl.constexpr(0x4D800000)
_NOT_FINITE = tl.constexpr(fields.NOT_FINITE)
_TOO_LARGE = tl.constexpr(fields.TOO_LARGE)
_SCALE = tl.constexpr(fields.SCALE)
_SUB_SCALES = tl.constexpr(fields.SUB_SCALES)
_SUB_MINIMUMS = tl.constexpr(fields.SUB_MINIMUMS)
_CODES = tl.constexpr(fields.CODES)


@jit
def _sub_blocks(array: Block, start: Block, exists: Block, LENGTH: tl.constexpr) -> Block:
    """Loads the blocks that begin at a column of positions, as a tuple with a tile for each place in a sub-block."""
    # One load, since the time of Triton's coalescing pass grows with the loads times the square of the kernel's length.
    values = tl.load(array + start + tl.arange(0, _BLOCK)[None, :], mask=exists, other=0.0)
    return unstack(tl.reshape(values, (start.shape[0], _BLOCK // LENGTH, LENGTH)))


@jit
def _checked_weights(weights: Block, block: Block, exists: Block, faults: Block, LENGTH: tl.constexpr) -> Block:
    x = _sub_blocks(weights, block * _BLOCK, exists, LENGTH)
    peaks = magnitude_bits(x[0])
    for place in tl.static_range(1, LENGTH):
        peaks = tl.maximum(peaks, magnitude_bits(x[place]))
    set_flag(faults + _NOT_FINITE, peaks >= INFINITY_BITS)
    set_flag(faults + _TOO_LARGE, (peaks >= _BEYOND_EVERY_TYPE) & (peaks < INFINITY_BITS))
    return x


@jit
def _columns(tile: Block) -> Block:
    """A tile's columns as a tuple, so that a search can take a block's sub-blocks as its values."""
    numbers = tl.arange(0, tile.shape[1])[None, :]
    columns: Block = ()
    for number in tl.static_range(tile.shape[1]):
        columns += (pick(tile, numbers == number, 1),)
    return columns


@jit
def _joined(columns: Block) -> Block:
    numbers = tl.arange(0, len(columns))[None, :]
    tile = tl.where(numbers == 0, columns[0], 0.0)
    for number in tl.static_range(1, len(columns)):
        tile = tl.where(numbers == number, columns[number], tile)
    return tile


@jit
def _squares(x: Block) -> Block:
    squares: Block = ()
    for place in tl.static_range(len(x)):
        squares += (x[place] * x[place],)
    return squares


@jit
def _by_importance(
    x: Block, importances: Block, weights: Block, block: Block, exists: Block, FACTOR: tl.constexpr
) -> Block:
    """The weight of each value's error, in which `FACTOR` times its block's mean square counts too."""
    squares = tl.zeros(block.shape, tl.float32)
    for index in range(_BLOCK):
        value = tl.load(weights + block * _BLOCK + index, mask=exists, other=0.0)
        squares += value * value
    variance = divide(FACTOR * squares, _BLOCK)
    w: Block = ()
    for place in tl.static_range(len(x)):
        w += (importances[place] * tl.sqrt_rn(variance + x[place] * x[place]),)
    return w


@jit
def _by_magnitude(x: Block, ADDS_SPREAD: tl.constexpr) -> Block:
    spread = tl.sqrt_rn(divide(total(_squares(x)), 32.0)) if ADDS_SPREAD else tl.zeros_like(x[0])
    w: Block = ()
    for place in tl.static_range(len(x)):
        w += (spread + tl.abs(x[place]),)
    return w


@jit
def _quantized_scales(scales: Block, w: Block, TOP: tl.constexpr, WEIGHTED: tl.constexpr) -> Block:
    """Quantizes the sub-blocks' scales, or their offsets. Returns a byte for each, and their block's unit."""
    if WEIGHTED:
        found, unit = search_steps(_columns(scales), _columns(total(w)), TOP)
        steps = _joined(found).to(tl.int32)
    else:
        peak = highest(_columns(scales))
        steps = nearest_integer(tl.where(peak > 0, divide(TOP, peak), 0.0) * scales) & 0xFF
        unit = divide(peak, TOP)
    return steps, unit


@jit
def _six_bits(steps: Block, SPILLS: tl.constexpr) -> Block:
    """Cuts steps down to the bits that a block stores. In one of ggml's encoders, high bits spill into another step."""
    if SPILLS:
        numbers = tl.broadcast_to(tl.arange(0, 8)[None, :], steps.shape)
        steps = (steps | tl.where(numbers >= 4, tl.gather(steps, numbers & 3, 1) >> 6 << 4, 0)) & 63
    return tl.minimum(steps, 63)


@jit
def _half(value: Block, counts: Block, faults: Block) -> Block:
    """The bits of a float16, and its value. Where it `counts`, it must be finite."""
    code = nearest_float16(value)
    bits = code.to(tl.int32) & 0xFFFF
    set_flag(faults + _TOO_LARGE, counts & ((bits & 0x7C00) == 0x7C00))
    return bits, widen(code)


@jit
def _rounded_again(x: Block, codes: Block, scales: Block, offsets: Block, low: Block, high: Block) -> Block:
    """The codes under the scales as they are stored, as `[blocks, sub-blocks, places]`. Under zero, `codes` stay."""
    places = tl.arange(0, len(x))[None, None, :]
    found = tl.zeros((scales.shape[0], scales.shape[1], places.shape[2]), tl.int32)
    for place in tl.static_range(len(x)):
        code = tl.where(scales == 0, codes[place], nearest(divide(x[place] + offsets, scales), low, high) - low)
        found = tl.where(places == place, code.to(tl.int32)[:, :, None], found)
    return found


@jit
def _packed(codes: Block, steps: Block, halves: Block, strips: Block, STRIPS: tl.constexpr) -> Block:
    """Each block's bytes, at the start of a row of 256.

    `steps` has each sub-block's scale and, a byte higher, its minimum. `halves` has the two float16s in the same way.
    """
    LENGTH: tl.constexpr = codes.shape[2]
    words = tl.reshape(codes | steps[:, :, None] << 8, (codes.shape[0], _BLOCK))
    byte = tl.arange(0, _BLOCK)[None, :]
    packed = tl.zeros_like(words)
    for number in range(STRIPS):
        strip = strips + 6 * number
        along = byte - tl.load(strip).to(tl.int32)
        field = tl.load(strip + 2).to(tl.int32) + along
        place = tl.where(field >= _CODES, field - _CODES, ((field - _SUB_SCALES) & 15) * LENGTH) & (_BLOCK - 1)
        word = tl.gather(words, tl.broadcast_to(place, words.shape), 1)
        value = word >> tl.where(field >= _CODES, 0, tl.where(field >= _SUB_MINIMUMS, 16, 8))
        value = tl.where(field >= _SUB_SCALES, value, halves >> tl.where(field == _SCALE, 0, 16))
        bits = (value >> tl.load(strip + 3).to(tl.int32)) & ((1 << tl.load(strip + 4).to(tl.int32)) - 1)
        is_own = (along >= 0) & (along < tl.load(strip + 5).to(tl.int32))
        packed |= tl.where(is_own, bits << tl.load(strip + 1).to(tl.int32), 0)
    return packed


@jit
def _store(blocks: Block, block: Block, exists: Block, packed: Block, SIZE: tl.constexpr) -> None:
    byte = tl.arange(0, _BLOCK)[None, :]
    tl.store(blocks + block * SIZE + byte, packed.to(tl.uint8), mask=exists & (byte < SIZE))


@jit_unspecialized("count", "columns")
def _with_minimums(
    weights: Block,
    importance: Block,
    strips: Block,
    blocks: Block,
    faults: Block,
    count: Block,
    columns: Block,
    BITS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    STRIPS: tl.constexpr,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    TOP: tl.constexpr = 2.0**BITS - 1
    TOP_STEP: tl.constexpr = 15.0 if BITS == 2 else 63.0
    block = positions(HEIGHT)[:, None]
    exists = block < count
    x = _checked_weights(weights, block, exists, faults, LENGTH)
    if WEIGHTED:
        importances = _sub_blocks(importance, block * _BLOCK % columns, exists, LENGTH)
        w = _by_importance(x, importances, weights, block, exists, 1.0 if BITS == 2 else 2.0)
        codes, scales, minimums = search_with_minimum(x, w, TOP, -0.9, 0.05, 37, ABSOLUTE=False)
    else:
        w = _by_magnitude(x, BITS != 2)
        FIRST: tl.constexpr = -1.0 if BITS == 4 else -0.5
        codes, scales, minimums = search_with_minimum(x, w, TOP, FIRST, 0.1, 21 if BITS == 4 else 16, BITS == 2)

    steps, unit = _quantized_scales(scales, w, TOP_STEP, WEIGHTED)
    offset_steps, offset_unit = _quantized_scales(minimums * -1.0, w, TOP_STEP, WEIGHTED)
    unit_bits, unit = _half(unit, exists, faults)
    offset_bits, offset_unit = _half(offset_unit, exists, faults)
    if BITS == 2:
        offset_steps = (offset_steps | steps >> 4) & 15
        steps &= 15
    else:
        steps = _six_bits(steps, WEIGHTED and BITS == 4)
        offset_steps = _six_bits(offset_steps, WEIGHTED and BITS == 4)
    final = _rounded_again(x, codes, unit * steps.to(tl.float32), offset_unit * offset_steps.to(tl.float32), 0.0, TOP)
    packed = _packed(final, steps | offset_steps << 8, unit_bits | offset_bits << 16, strips, STRIPS)
    _store(blocks, block, exists, packed, SIZE)


@jit_unspecialized("count", "columns")
def _centred(
    weights: Block,
    importance: Block,
    strips: Block,
    blocks: Block,
    faults: Block,
    count: Block,
    columns: Block,
    BITS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    STRIPS: tl.constexpr,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    HALF: tl.constexpr = 2.0 ** (BITS - 1)
    HALF_STEP: tl.constexpr = 32.0 if BITS == 3 else 128.0
    block = positions(HEIGHT)[:, None]
    exists = block < count
    x = _checked_weights(weights, block, exists, faults, LENGTH)
    w = _sub_blocks(importance, block * _BLOCK % columns, exists, LENGTH) if WEIGHTED else _squares(x)
    if BITS == 3 and WEIGHTED:
        w = _by_importance(x, w, weights, block, exists, 2.0)
    codes, scales = descend_centred(x, w, HALF) if BITS == 3 and not WEIGHTED else search_centred(x, w, HALF)

    set_flag(faults + _TOO_LARGE, scales != scales)
    peak = extreme(_columns(scales))
    if BITS == 3 and WEIGHTED:
        found, unit = search_centred(_columns(scales), _columns(total(w)), HALF_STEP)
        steps = _joined(found) - HALF_STEP
    else:
        inverse = divide(-HALF_STEP, peak)
        unit = tl.where(peak != 0, divide(1.0, inverse), 0.0)
        steps = tl.where(peak != 0, nearest(inverse * scales, -HALF_STEP, HALF_STEP - 1), -HALF_STEP)
    is_kept = exists if BITS == 3 else tl.abs(peak) >= NEGLIGIBLE
    unit_bits, unit = _half(unit, is_kept, faults)
    final = _rounded_again(x, codes, unit * steps, 0.0, -HALF, HALF - 1)
    # Q3_K shifts its steps to be positive. Q6_K stores signed bytes.
    stored = (steps.to(tl.int32) + (32 if BITS == 3 else 0)) & 0xFF
    _store(blocks, block, exists, tl.where(is_kept, _packed(final, stored, unit_bits, strips, STRIPS), 0), SIZE)


def _launch(program: object, length: int, code_bits: int, *arrays: Tensor) -> None:
    _, importance, strips, blocks, _ = arrays
    count, size = blocks.shape
    height = LANES * length // _BLOCK.value
    constants = code_bits, len(importance) > 0, len(strips), size, length, height
    launch(program, ceil_div(count, height), *arrays, count, len(importance), *constants)


def encode_with_minimums(
    weights: Tensor, importance: Tensor, code_bits: int, strips: Tensor, blocks: Tensor, faults: Tensor
) -> None:
    _launch(_with_minimums, 16 if code_bits == 2 else 32, code_bits, weights, importance, strips, blocks, faults)


def encode_centred(
    weights: Tensor, importance: Tensor, code_bits: int, strips: Tensor, blocks: Tensor, faults: Tensor
) -> None:
    _launch(_centred, 16, code_bits, weights, importance, strips, blocks, faults)
