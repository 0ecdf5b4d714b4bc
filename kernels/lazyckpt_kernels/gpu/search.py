"""Encoders that search for each group's scale. A tile has one group in each row, and one candidate in each column.

A candidate's error is summed in the order of the group's weights, as on the CPU, so both choose the same scale.
"""

import triton.language as tl

from lazyckpt_kernels.gpu.fp4 import store_nearest
from lazyckpt_kernels.gpu.integer import fit, store_fields
from lazyckpt_kernels.gpu.launching import TILE, Block, Tensor, ceil_div, float_bits, jit, launch, tile_for
from lazyckpt_kernels.gpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    bits_of,
    divide,
    float_of,
    from_e4m3,
    load,
    magnitude_bits,
    positions,
    round_like,
    set_flag,
    store,
    to_e4m3,
)

_GROUPS = tl.constexpr(TILE // 16)
_LARGEST_E4M3 = tl.constexpr(0x7E)


@jit
def _best(errors: Block, ratios: Block, numbers: Block) -> Block:
    """The index of each row's best candidate scale. Errors are in steps, and `ratios` make them comparable."""
    keys = tl.minimum(bits_of(errors * ratios * ratios) & 0x7FFFFFF0, INFINITY_BITS) | numbers
    return tl.min(keys, axis=1)[:, None] & 15


@jit
def _clamped(steps: Block, lowest: Block, highest: Block) -> Block:
    steps = tl.where(steps > lowest, steps, lowest)
    return tl.where(steps < highest, steps, highest)


@jit
def _candidate(weight: Block, usual: Block, numbers: Block, BITS: tl.constexpr) -> Block:
    stride = divide(1.0, 30.0 if BITS == 4 else 256.0)
    return round_like(weight, (1.0 + (3.0 - numbers.to(tl.float32)) * stride) * usual)


@jit
def _integers(
    weight: Block,
    importance: Block,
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
    WIDTH: tl.constexpr,
) -> None:
    HALF: tl.constexpr = 2.0 ** (BITS - 1)
    number = positions(_GROUPS)[:, None]
    start = number * GROUP
    exists = start < size
    usual, zero = fit(weight, start, size, invalid, HALF, ASYMMETRIC, GROUP, WIDTH)
    lowest = -HALF - zero
    highest = HALF - 1.0 - zero

    numbers = tl.arange(0, 16)[None, :]
    candidates = _candidate(weight, usual, numbers, BITS)
    inverses = divide(1.0, candidates)
    errors = tl.full(candidates.shape, 0, tl.float32)
    for index in range(GROUP):
        steps = load(weight, start + index, exists) * inverses
        miss = steps - ((_clamped(steps, lowest, highest) + TO_INTEGER) - TO_INTEGER)
        errors += miss * miss * tl.load(importance + number % ACROSS * GROUP + index)
    scale = _candidate(weight, usual, _best(errors, divide(candidates, usual), numbers), BITS)
    scale = tl.where((bits_of(scale) > 0) & (bits_of(scale) < INFINITY_BITS), scale, usual)
    scale = tl.where(usual > 0, scale, float_of(EPSILON_BITS))
    store(scales, number, scale, exists)
    tl.store(zeros + number, (bits_of(zero + (TO_INTEGER + HALF)) & 0xFF).to(tl.uint8), mask=exists)

    for left in range(0, GROUP, WIDTH):
        step = left + tl.arange(0, WIDTH)[None, :]
        quotients = divide(load(weight, start + step, exists & (step < GROUP)), scale)
        found = bits_of((_clamped(quotients, lowest, highest) + TO_INTEGER) + (HALF + zero)) & 0xFF
        store_fields(codes, number, left, found, exists, BITS, GROUP, ACROSS, ROW_BYTES)


def integers(
    weight: Tensor,
    importance: Tensor,
    code_bits: int,
    asymmetric: int,
    epsilon: float,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    invalid: Tensor,
) -> None:
    across = scales.shape[1]
    group = weight.shape[1] // across
    _, width = tile_for(group, 16)
    arrays = weight, importance, codes, scales, zeros, invalid
    constants = code_bits, bool(asymmetric), float_bits(epsilon), group, across, codes.shape[1], width
    launch(_integers, ceil_div(scales.numel(), _GROUPS.value), *arrays, weight.numel(), *constants)


@jit
def _fp4_errors(
    weight: Block,
    importance: Block,
    block: Block,
    exists: Block,
    steps: Block,
    ACROSS: tl.constexpr,
    SIZE: tl.constexpr,
) -> Block:
    inverses = divide(1.0, steps)
    errors = tl.full(steps.shape, 0, tl.float32)
    for index in range(SIZE):
        scaled = float_of(magnitude_bits(load(weight, block * SIZE + index, exists))) * inverses
        clipped = tl.where(scaled < 6.0, scaled, 6.0)
        # E2M1 keeps one bit after the first, and adding 2^22 times the power of two rounds off the rest.
        shifter = float_of(tl.maximum(bits_of(clipped) & INFINITY_BITS, 127 << 23) + (22 << 23))
        miss = scaled - ((clipped + shifter) - shifter)
        errors += miss * miss * tl.load(importance + block % ACROSS * SIZE + index)
    return errors


@jit
def _fp4(
    weight: Block,
    importance: Block,
    global_scale: Block,
    codes: Block,
    scales: Block,
    invalid: Block,
    count: Block,
    ACROSS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Searches the scales of FP4 blocks: NVFP4's if they are of 16, and MXFP4's if of 32."""
    block = positions(_GROUPS)[:, None]
    exists = block < count
    values = load(weight, block * SIZE + tl.arange(0, SIZE)[None, :], exists)
    amax = tl.max(magnitude_bits(values), axis=1)[:, None]
    set_flag(invalid, amax >= INFINITY_BITS)
    numbers = tl.arange(0, 8)[None, :]
    if SIZE == 16:
        overall = tl.load(global_scale)
        usual = to_e4m3(overall * divide(float_of(amax), 6.0)).to(tl.int32)
        first = tl.minimum(tl.maximum(usual, 2) - 1, _LARGEST_E4M3 - 7)
        steps = divide(from_e4m3(first + numbers), overall)
    else:
        first = tl.minimum(tl.maximum(amax >> 23, 4) - 3, 250)
        steps = float_of((first + tl.minimum(numbers, 2)) << 23)
    errors = _fp4_errors(weight, importance, block, exists, steps, ACROSS, SIZE)
    best = _best(errors, divide(steps, tl.min(steps, axis=1)[:, None]), numbers)
    step = tl.max(tl.where(numbers == best, steps, 0.0), axis=1)[:, None]
    tl.store(scales + block, (first + best).to(tl.uint8), mask=exists)
    store_nearest(codes, block, divide(values, step), exists)


def _launch_fp4(size: int, scales: Tensor, *arrays: Tensor | None) -> None:
    count = scales.numel()
    launch(_fp4, ceil_div(count, _GROUPS.value), *arrays, count, scales.shape[1], size)


def nvfp4(
    weight: Tensor, importance: Tensor, global_scale: Tensor, codes: Tensor, scales: Tensor, invalid: Tensor
) -> None:
    _launch_fp4(16, scales, weight, importance, global_scale, codes, scales, invalid)


def mxfp4(weight: Tensor, importance: Tensor, codes: Tensor, scales: Tensor, invalid: Tensor) -> None:
    _launch_fp4(32, scales, weight, importance, None, codes, scales, invalid)
