"""Stochastic rounding of a merged weight to the codes of the quantized weight that it was, under the same scales."""

from lazyckpt_kernels.cpu.dither import dither_from, draw_at
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    bits_of,
    f32,
    float_of,
    i32,
    inline,
    jit,
    load,
    magnitude_bits,
    narrow,
    u8,
    u32,
)

_LEAST_SCALE = f32(2.0**-100)  # Its reciprocal is finite.


@inline
def _e4m3_code(before: Scalar, delta: Scalar, draw: Scalar) -> Scalar:
    step = float_of(max(u32(bits_of(before) & u32(INFINITY_BITS)), u32(121 << 23))) * f32(2.0**-3)
    value = before + step * TO_INTEGER - step * TO_INTEGER + delta  # The old level, without the decoder's rounding.
    noise = u32(draw >> u32(12)) if abs(delta) < step else u32(1 << 19)
    magnitude = min(magnitude_bits(value), u32(0x43E00000))
    # Either way, a code followed by 20 bits of fraction.
    subnormal = u32(i32(float_of(min(magnitude, u32(121 << 23))) * f32(2.0**29)))
    fixed = subnormal if magnitude < u32(121 << 23) else u32(magnitude - u32(120 << 23))
    return u8(u32(u32(fixed + noise) >> u32(20)) | u32(u32(bits_of(value) >> u32(24)) & u32(0x80)))


@inline
def _integer_code(before: Scalar, delta: Scalar, draw: Scalar, half: Scalar) -> Scalar:
    level = before + TO_INTEGER - TO_INTEGER
    noise = f32(i32(draw >> u32(16))) * f32(2.0**-16) if abs(delta) < f32(1) else f32(0.5)
    return i32(min(max(level + half + delta + noise, f32(0)), half + half - f32(1)))


@inline
def _scaled(before: Array, wanted: Array, index: int, reciprocal: Scalar) -> Scalar:
    """An element's old value and its delta, in units of the scale."""
    old = load(before, index)
    return old * reciprocal, (load(wanted, index) - old) * reciprocal


@inline
def _round_run(before: Array, wanted: Array, reciprocal: Scalar, bits: int, run: Scalar, codes: Array) -> None:
    if bits == 0:
        for index in range(codes.size):
            old, delta = _scaled(before, wanted, index, reciprocal)
            codes[index] = _e4m3_code(old, delta, draw_at(run, index))
    else:
        half = f32(1 << (bits - 1))
        for index in range(codes.size):
            old, delta = _scaled(before, wanted, index, reciprocal)
            codes[index] = u8(_integer_code(old, delta, draw_at(run, index), half))


@jit
def round_codes(
    before: Array,
    wanted: Array,
    old_scales: Array,
    fresh_codes: Array,
    fresh_scales: Array,
    height: int,
    width: int,
    bits: int,
    growth: float,
    dither: Array,
    starts: Array,
    fields: Array,
    codes: Array,
    scales: Array,
) -> None:
    """Rounds `wanted`, a decoded weight `before` plus a delta, stochastically to that weight's own levels.

    The fresh codes and scales are `wanted` as its format's encoder gives it. A block takes them if its fresh scale is
    below half of its float32 old one, or above `growth` times that. Any other block keeps its old scale, and each
    element moves from its old level: stochastically if its delta is below one step, and otherwise to the nearest.

    Codes are bytes of E4M3 if `bits` is 0. Otherwise they are integers of 4 or 8 bits, low bits first, that count from
    the lowest level. `fields` is uint8 working space for one block's row.
    """
    rows, columns = wanted.shape
    shift = 1 if bits == 4 else 0
    for row in range(rows):
        band = row // height
        for block in range(scales.shape[1]):
            first = block * width
            last = min(first + width, columns)
            target = codes[row, first >> shift : last >> shift]
            old = old_scales[band, block]
            fresh = load(fresh_scales[band], block)
            is_kept = (old > _LEAST_SCALE) & (fresh >= old * f32(0.5)) & (fresh <= old * f32(growth))
            scales[band, block] = narrow(scales, old if is_kept else fresh)
            if not is_kept:
                source = fresh_codes[row, first >> shift : last >> shift]
                for index in range(target.size):
                    target[index] = source[index]
                continue
            run = dither_from(dither, starts[row] + first)
            unpacked = fields[: last - first] if shift else target
            _round_run(before[row, first:last], wanted[row, first:last], f32(1) / old, bits, run, unpacked)
            if shift:
                for index in range(target.size):
                    target[index] = u8(fields[2 * index] | u8(fields[2 * index + 1] << u8(4)))
