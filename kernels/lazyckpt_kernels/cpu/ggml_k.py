"""Encoders of ggml's K types: blocks of 256, in which the sub-blocks' scales are quantized too.

Each takes flat float32 `weights`, and fills one row of `blocks` for each 256. `importance` is empty, or has one value
for each column of the matrix.
"""

from lazyckpt_kernels.cpu.ggml_blocks import (
    NEGLIGIBLE,
    TILE,
    check_weights,
    choose,
    codes_from_tile,
    get,
    magnitude,
    nearest,
    nearest_integer,
    new_fields,
    new_floats,
    pack,
    put,
    square_root,
    store_half,
    sum_of_squares,
    to_tile,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_fields import MINIMUM, SCALE, SUB_MINIMUMS, SUB_SCALES, TOO_LARGE
from lazyckpt_kernels.cpu.ggml_search import (
    WEIGHTED_TRIALS,
    descend_centred,
    search_centred,
    search_steps,
    search_with_minimum,
    weigh_by_importance,
    weigh_by_square,
)
from lazyckpt_kernels.cpu.lanes import LANES
from lazyckpt_kernels.cpu.numerics import Array, Flag, Scalar, f32, jit

_SHORT = 16
_Q4_TRIALS = (f32(-1), f32(0.1), 21)
_OTHER_TRIALS = (f32(-0.5), f32(0.1), 16)


@jit
def _weigh_by_magnitude(x: Array, w: Array, adds_spread: Flag) -> None:
    """Weights each value's error by its magnitude, plus its sub-block's root mean square if `adds_spread`."""
    squares = zeros_like(get(x, 0))
    if adds_spread:
        for place in range(0, TILE, LANES):
            squares = squares + get(x, place) * get(x, place)
    spread = square_root(squares / 32)
    for place in range(0, TILE, LANES):
        put(w, place, spread + magnitude(get(x, place)))


@jit
def _sum_sub_blocks(tile: Array, length: int, sums: Array) -> None:
    for first in range(0, TILE // length, LANES):
        total = zeros_like(get(tile, 0))
        for place in range(first * length, (first + LANES) * length, LANES):
            total = total + get(tile, place)
        put(sums, first, total)


@jit
def _round_steps(values: Array, count: int, top: int, steps: Array) -> Scalar:
    """Quantizes the sub-blocks' scales without a search, with the largest at the top step."""
    peak = f32(0)
    for index in range(count):
        if values[index] > peak:
            peak = values[index]
    inverse = f32(top) / peak if peak > 0 else f32(0)
    for index in range(count):
        steps[index] = nearest_integer(inverse * values[index]) & 0xFF
    return peak / f32(top)


@jit
def _fit_steps(fields: Array, code_bits: int, is_weighted: Flag) -> None:
    """Cuts the quantized sub-block scales down to the bits that the block stores, as ggml does.

    A sub-block whose weights are nearly all zero can get a negative scale, and so a step of up to 255.
    Some of ggml's encoders clamp that. In the others its high bits spill into the step that shares its byte.
    """
    if code_bits == 2:
        for index in range(_SHORT):
            fields[SUB_MINIMUMS + index] = (fields[SUB_MINIMUMS + index] | fields[SUB_SCALES + index] >> 4) & 15
            fields[SUB_SCALES + index] &= 15
        return
    spills = code_bits == 4 and is_weighted
    for first in (SUB_SCALES, SUB_MINIMUMS):
        for field in range(first, first + LANES):
            if spills and field < first + 4:
                fields[field + 4] |= fields[field] >> 6 << 4
            fields[field] = fields[field] & 63 if spills else min(fields[field], 63)


@jit
def _round_again(x: Array, length: int, scales: Array, offsets: Array, low: Scalar, high: Scalar, codes: Array) -> None:
    """Rounds the codes again, under the scales as they are stored. Where one is zero, the search's codes stay."""
    for first in range(0, TILE // length, LANES):
        scale = get(scales, first)
        offset = get(offsets, first)
        for place in range(first * length, (first + LANES) * length, LANES):
            code = nearest((get(x, place) + offset) / scale, low, high) - low
            put(codes, place, choose(scale == 0, get(codes, place), code))


@jit
def encode_with_minimums(
    weights: Array, importance: Array, code_bits: int, strips: Array, blocks: Array, faults: Array
) -> None:
    """Quantizes to Q2_K, Q4_K or Q5_K, whose sub-blocks have a scale and a minimum."""
    x, w, codes = new_floats(), new_floats(), new_floats()
    scales, offsets, sums = new_floats(), new_floats(), new_floats()
    fields = new_fields()
    is_q2 = code_bits == 2
    length = _SHORT if is_q2 else 2 * _SHORT
    count = TILE // length
    top = f32((1 << code_bits) - 1)
    top_step = 15 if is_q2 else 63
    trials = _Q4_TRIALS if code_bits == 4 else _OTHER_TRIALS
    if importance.size:
        trials = WEIGHTED_TRIALS
    absolute = is_q2 and importance.size == 0

    check_weights(weights, faults)
    for block in range(blocks.shape[0]):
        to_tile(weights, block * TILE, length, x)
        if importance.size:
            to_tile(importance, block * TILE % importance.size, length, w)
            squares = sum_of_squares(weights, block * TILE, TILE)
            weigh_by_importance(x, (squares if is_q2 else f32(2) * squares) / f32(TILE), w)
        else:
            _weigh_by_magnitude(x, w, adds_spread=not is_q2)
        for first in range(0, count, LANES):
            start, stop = first * length, (first + LANES) * length
            search_with_minimum(x, w, start, stop, top, trials, codes, scales, offsets, first, absolute=absolute)
            put(offsets, first, get(offsets, first) * -1)

        if importance.size:
            _sum_sub_blocks(w, length, sums)
            unit = search_steps(scales, sums, count, top_step, fields[SUB_SCALES:])
            offset_unit = search_steps(offsets, sums, count, top_step, fields[SUB_MINIMUMS:])
        else:
            unit = _round_steps(scales, count, top_step, fields[SUB_SCALES:])
            offset_unit = _round_steps(offsets, count, top_step, fields[SUB_MINIMUMS:])
        unit = store_half(fields, SCALE, unit, faults)
        offset_unit = store_half(fields, MINIMUM, offset_unit, faults)
        _fit_steps(fields, code_bits, is_weighted=importance.size > 0)
        for index in range(count):
            scales[index] = unit * f32(fields[SUB_SCALES + index])
            offsets[index] = offset_unit * f32(fields[SUB_MINIMUMS + index])

        _round_again(x, length, scales, offsets, f32(0), top, codes)
        codes_from_tile(codes, length, fields)
        pack(fields, strips, blocks[block])


@jit
def _signed_peak(values: Array, faults: Array) -> Scalar:
    peak = f32(0)
    for value in values[:_SHORT]:
        if value != value:
            faults[TOO_LARGE] = 1
        if abs(value) > abs(peak):
            peak = value
    return peak


@jit
def _search_signed_steps(scales: Array, sums: Array, steps: Array) -> Scalar:
    """Quantizes the sub-block scales of one Q3_K block, with the same search as its weights."""
    x, w, codes, unit = new_floats(), new_floats(), new_floats(), new_floats()
    for index in range(_SHORT):
        x[index * LANES] = scales[index]
        w[index * LANES] = sums[index]
    search_centred(x, w, 0, _SHORT * LANES, f32(32), codes, unit, 0)
    for index in range(_SHORT):
        steps[index] = codes[index * LANES] - f32(32)
    return unit[0]


@jit
def encode_centred(
    weights: Array, importance: Array, code_bits: int, strips: Array, blocks: Array, faults: Array
) -> None:
    """Quantizes to Q3_K or Q6_K, whose sub-blocks are symmetric around zero."""
    x, w, codes = new_floats(), new_floats(), new_floats()
    scales, steps, sums, no_offsets = new_floats(), new_floats(), new_floats(), new_floats()
    fields = new_fields()
    is_q3 = code_bits == 3
    half = f32(1 << (code_bits - 1))
    half_step = 32 if is_q3 else 128

    check_weights(weights, faults)
    for block in range(blocks.shape[0]):
        to_tile(weights, block * TILE, _SHORT, x)
        if importance.size:
            to_tile(importance, block * TILE % importance.size, _SHORT, w)
            if is_q3:
                weigh_by_importance(x, f32(2) * sum_of_squares(weights, block * TILE, TILE) / f32(TILE), w)
        else:
            weigh_by_square(x, w)
        for first in range(0, _SHORT, LANES):
            start, stop = first * _SHORT, (first + LANES) * _SHORT
            if is_q3 and not importance.size:
                descend_centred(x, w, start, stop, half, codes, scales, first)
            else:
                search_centred(x, w, start, stop, half, codes, scales, first)

        peak = _signed_peak(scales, faults)
        if not is_q3 and abs(peak) < NEGLIGIBLE:
            pack(fields, strips[:0], blocks[block])
            continue
        if is_q3 and importance.size:
            _sum_sub_blocks(w, _SHORT, sums)
            unit = _search_signed_steps(scales, sums, steps)
        else:
            inverse = f32(-half_step) / peak
            unit = f32(1) / inverse if peak else f32(0)
            for index in range(_SHORT):
                step = min(max(nearest_integer(inverse * scales[index]), -half_step), half_step - 1)
                steps[index] = step if peak else -half_step
        unit = store_half(fields, SCALE, unit, faults)
        for index in range(_SHORT):
            # Q3_K shifts its steps to be positive. Q6_K stores signed bytes.
            fields[SUB_SCALES + index] = (int(steps[index]) + (half_step if is_q3 else 0)) & 0xFF
            scales[index] = unit * steps[index]

        _round_again(x, _SHORT, scales, no_offsets, -half, half - f32(1), codes)
        codes_from_tile(codes, _SHORT, fields)
        pack(fields, strips, blocks[block])
