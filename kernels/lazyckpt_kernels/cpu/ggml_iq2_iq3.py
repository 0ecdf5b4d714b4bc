"""The encoder of ggml's IQ2 and IQ3 types, which store signs, and magnitudes as the points of a codebook.

The search is that of ggml's `quantize_row_iq2_xs_impl` and its four siblings (MIT licence). It tries some scales for
each sub-block, rounds the magnitudes to odd multiples, and moves each group that is no point to its best neighbour.
The functions take the part of a tile that has one sub-block in each lane. See `ggml_codebook` for the terms.
"""

from lazyckpt_kernels.cpu.ggml_blocks import (
    TILE,
    both,
    check_weights,
    choose,
    get,
    low_byte,
    magnitude,
    nearest,
    new_fields,
    new_floats,
    pack,
    put,
    store_half,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_codebook import clear, load_block, sub_scale_code, values_at
from lazyckpt_kernels.cpu.ggml_fields import CODES, SCALE, SIGNS, SUB_SCALES, TOO_LARGE
from lazyckpt_kernels.cpu.ggml_points import State, forget, odd_levels, prepare, round_to_points, top_level
from lazyckpt_kernels.cpu.ggml_search import bounds
from lazyckpt_kernels.cpu.lanes import LANES, as_floats, bits, read, where, write
from lazyckpt_kernels.cpu.numerics import Array, Scalar, f32, inline, jit

_FIRST_FIT_TOP = f32(4)
_UNBOUNDED = f32(-(2.0**23))


@jit
def _take_signs(x: Array, w: Array, even_signs: int, signs: Array) -> None:
    """Leaves magnitudes in `x`. With `even_signs`, the cheapest of eight signs is flipped if an odd number are set."""
    for eight in range(x.size // (8 * LANES)):
        start = eight * 8 * LANES
        negative = count = cheapest = read(x, start) & 0
        least = get(w, start) * get(x, start) * get(x, start)
        for position in range(8):
            value = get(x, start + position * LANES)
            bit = where(value < 0, 1, 0)
            negative, count = negative | bit << position, count + bit
            cost = get(w, start + position * LANES) * value * value
            cheapest = where(cost < least, position, cheapest)
            least = min(cost, least)
        flips = (count & even_signs) << cheapest
        negative = (negative | flips) - (negative & flips)
        write(signs, eight * LANES, negative)
        for position in range(8):
            value = get(x, start + position * LANES)
            put(x, start + position * LANES, choose((negative >> position & 1) == 1, value * -1, value))


@jit
def _first_fit(x: Array, w: Array, peak: Scalar, codes: Array) -> Scalar:
    """IQ2_XXS's first scale, for whole numbers up to 4. See ggml's `make_qp_quants`, which keeps codes in bytes."""
    inverse = _FIRST_FIT_TOP / peak
    least = zeros_like(peak)
    for place in range(0, x.size, LANES):
        code = as_floats(low_byte(nearest(inverse * get(x, place), _UNBOUNDED, -_UNBOUNDED)))
        difference = get(x, place) - 1 / inverse * code
        least = least + get(w, place) * difference * difference
    for trial in range(-4, 5):
        if trial == 0:
            continue
        tried = (f32(0.1) * f32(trial) + _FIRST_FIT_TOP) / peak
        error = zeros_like(peak)
        for place in range(0, x.size, LANES):
            difference = get(x, place) - 1 / tried * nearest(tried * get(x, place), _UNBOUNDED, _FIRST_FIT_TOP)
            error = error + get(w, place) * difference * difference
        inverse = choose(error < least, tried, inverse)
        least = min(error, least)

    cross = squares = zeros_like(peak)
    for place in range(0, x.size, LANES):
        code = nearest(inverse * get(x, place), _UNBOUNDED, _FIRST_FIT_TOP)
        put(codes, place, as_floats(low_byte(code)))
        cross = cross + get(w, place) * get(x, place) * code
        squares = squares + get(w, place) * code * code
    for _ in range(5):
        for place in range(0, x.size, LANES):
            value, weight, old = get(x, place), get(w, place), get(codes, place)
            other_cross, other_squares = cross - weight * value * old, squares - weight * old * old
            new = nearest(value * other_squares / other_cross, _UNBOUNDED, _FIRST_FIT_TOP)
            new_cross, new_squares = other_cross + weight * value * new, other_squares + weight * new * new
            is_change = both(both(other_cross > 0, other_squares > 0), magnitude(new - old) > 0)
            is_better = both(is_change, new_cross * new_cross * squares > cross * cross * new_squares)
            put(codes, place, choose(is_better, as_floats(low_byte(new)), old))
            cross, squares = choose(is_better, new_cross, cross), choose(is_better, new_squares, squares)
    return choose(squares > 0, cross / squares, zeros_like(peak))


@inline
def _sums_of(width: int, x: Array, w: Array, patterns: Array) -> Scalar:
    cross = squares = zeros_like(get(x, 0))
    for slot in range(0, x.size // width, LANES):
        for position in range(width):
            place = slot * width + position * LANES
            level = values_at(odd_levels(width), read(patterns, slot), position, width)
            cross = cross + get(w, place) * get(x, place) * level
            squares = squares + get(w, place) * level * level
    return cross, squares


@jit
def _sums(width: int, x: Array, w: Array, patterns: Array) -> Scalar:
    """The two sums whose quotient is the least-squares scale for these points."""
    return _sums_of(8, x, w, patterns) if width == 8 else _sums_of(4, x, w, patterns)


@jit
def _search(x: Array, w: Array, width: int, options: Scalar, tables: Scalar, state: State, chosen: Array) -> Scalar:
    """Finds the points of eight sub-blocks, and returns their scales and a mask of those that are not empty."""
    negligible, trials, spacing, fits_first, refits_all = options
    patterns, moved, was_moved = state.patterns, state.moved, new_fields()
    slots = x.size // width
    top = f32(2 * top_level(width) + 1)
    prepare(width, x, w, state)

    peak = bounds(x, 0, x.size)[1]
    is_used = where(peak < negligible, 0, 1) > 0
    scale = peak / top
    if fits_first:
        scale = _first_fit(x, w, peak, new_floats())
        peak = scale * f32(3)
        is_used = both(is_used, peak > 0)
    best = zeros_like(peak)
    for slot in range(0, slots, LANES):
        write(chosen, slot, bits(best))
        write(was_moved, slot, bits(best) | refits_all)
    for trial in range(-trials, trials + 1):
        inverse = (top + f32(trial) * spacing) / peak
        round_to_points(width, x, inverse, 1 / inverse, tables, state)
        cross, squares = _sums(width, x, w, patterns)
        is_better = both(squares > 0, cross * cross > best * squares)
        scale = choose(is_better, cross / squares, scale)
        best = choose(is_better, scale * cross, best)
        for slot in range(0, slots, LANES):
            write(chosen, slot, where(is_better, read(patterns, slot), read(chosen, slot)))
            write(was_moved, slot, where(is_better, read(moved, slot), read(was_moved, slot)))

    # Where a group was moved, round once more under the best scale.
    any_moved = bits(best) & 0 | fits_first
    for slot in range(0, slots, LANES):
        any_moved = any_moved | read(was_moved, slot)
    is_refitted = both(any_moved > 0, scale > 0)
    forget(slots, state)
    round_to_points(width, x, 1 / scale, scale, tables, state)
    for slot in range(0, slots, LANES):
        is_replaced = both(is_refitted, (read(was_moved, slot) | refits_all) > 0)
        write(chosen, slot, where(is_used, where(is_replaced, read(patterns, slot), read(chosen, slot)), 0))
    cross, squares = _sums(width, x, w, chosen)
    return choose(both(is_refitted, squares > 0), cross / squares, scale), is_used


@jit
def encode(
    weights: Array,
    importance: Array,
    strips: Array,
    entries: Array,
    neighbours: Array,
    length: int,
    width: int,
    even_signs: int,
    spread: float,
    floor: float,
    negligible: float,
    trials: int,
    spacing: float,
    fits_first: int,
    refits_all: int,
    stretch: float,
    blocks: Array,
    faults: Array,
) -> None:
    """Quantizes `weights` to `blocks`. The numbers from `spread` to `stretch` are lazyckpt's `MagnitudeSearch`."""
    x, w, scales = new_floats(), new_floats(), new_floats()
    fields, signs, patterns = new_fields(), new_fields(), new_fields()
    words = new_fields(), new_fields(), new_fields(), new_fields(), new_fields()
    reals = new_floats(), new_floats(), new_floats(), new_floats(), new_floats(), new_floats(), new_floats()
    state = State(*(words + reals))
    options = f32(negligible), trials, f32(spacing), fits_first, refits_all
    run, groups, eights = length * LANES, length // width, length // 8

    check_weights(weights, faults)
    for block in range(blocks.shape[0]):
        load_block(weights, importance, block * TILE, length, spread, floor, x, w)
        for first in range(0, TILE // length, LANES):
            values, costs = x[first * length : first * length + run], w[first * length : first * length + run]
            _take_signs(values, costs, even_signs, signs)
            scale, is_used = _search(values, costs, width, options, (entries, neighbours), state, patterns)
            put(scales, first, choose(is_used, magnitude(scale), zeros_like(scale)))
            for slot in range(0, length, LANES):
                write(signs, slot, where(is_used, where(scale < 0, 0xFF - read(signs, slot), read(signs, slot)), 0))
            for lane in range(LANES):
                for group in range(groups):
                    fields[CODES + (first + lane) * groups + group] = entries[patterns[group * LANES + lane]] >> 8
                for eight in range(eights):
                    fields[SIGNS + (first + lane) * eights + eight] = signs[eight * LANES + lane]

        unit = f32(0)
        for scale_found in scales[: TILE // length]:
            if scale_found != scale_found:
                faults[TOO_LARGE] = 1
            unit = max(unit, scale_found)
        if unit == 0 and even_signs:
            clear(fields)
        unit /= f32(31)
        store_half(fields, SCALE, unit * f32(stretch), faults)
        for index in range(TILE // length):
            fields[SUB_SCALES + index] = sub_scale_code(f32(1) / unit, scales[index], 15)
        pack(fields, strips, blocks[block])
