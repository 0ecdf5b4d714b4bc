"""Rounds groups of magnitudes to the points of an IQ2 or IQ3 codebook, under one falling scale after another.

ggml searches a pattern's neighbours anew for every scale. Here a search also finds how far the scale may fall before
another neighbour comes close, and a group keeps its point until then, or until its pattern changes.

Under a scale s, a neighbour with levels q has the error sum(w x x) - s * gain, where gain = sum(2 w q x) - s * slope
and slope = sum(w q q). So gains are straight lines in s. Where the best one leads by less than float32's rounding
could make up, the errors are summed in ggml's own order, so the choice is always ggml's.
See `ggml_codebook` for the terms.
"""

from typing import NamedTuple

import numpy as np

from lazyckpt_kernels.cpu.ggml_blocks import both, choose, get, put, square_root, zeros_like
from lazyckpt_kernels.cpu.ggml_codebook import best_neighbour, first_place, level_bits, values_at
from lazyckpt_kernels.cpu.lanes import LANES, bits, largest, read, where, write
from lazyckpt_kernels.cpu.numerics import INFINITY_BITS, TO_INTEGER, Array, Scalar, f32, inline, jit
from lazyckpt_kernels.cpu.spans import lane_numbers

_THREE_LEVELS = np.array([1, 3, 5, 0] * 2, np.float32)
_EIGHT_LEVELS = np.arange(1, 16, 2, dtype=np.float32)
_ROUNDED_ZERO = 0x400000
# Rounding moves the difference of two errors by less than 100 * 2^-24 of sum(w (s s q q + x x)), here and in ggml
# together. This is twice that, since a scale may fall to half before the next search.
_ROUNDING = f32(200 * 2.0**-24)
_UNDERFLOW = f32(1e-35)
_POSITION = 0x1FF
"""The low bits of a gain, which are given up for the neighbour's position. No pattern has more neighbours."""


class State(NamedTuple):
    """What `round_to_points` keeps for each group between calls. The caller makes the arrays, on its stack."""

    patterns: Array
    """The point that was chosen."""
    moved: Array
    """Not zero where plain rounding gave no point."""
    rounded: Array
    """The pattern that plain rounding gave."""
    rates: Array
    """The bits of one over how far the scale may fall from `searched_at`."""
    stale: Array
    searched_at: Array
    roots: Array
    """A tile of the square roots of the errors' weights, under which ggml compares neighbours."""
    root_sums: Array
    square_sums: Array
    doubts: Array
    slopes: Array
    gains: Array


@inline
def odd_levels(width: int) -> Scalar:
    return get(_THREE_LEVELS, 0) if width == 8 else get(_EIGHT_LEVELS, 0)


@inline
def top_level(width: int) -> int:
    return 2 if width == 8 else 7


@inline
def _clear_winner(
    width: int, x: Array, w: Array, slot: Scalar, scale: Scalar, doubt: Scalar, entry: Scalar, work: Scalar
) -> Scalar:
    """The neighbour with the most gain, and as bits one over how far the scale may fall while it leads by `doubt`.

    That number is infinite if it does not lead by so much now.
    """
    neighbours, slopes, gains = work
    place, first, count = first_place(slot, width), (entry >> 8) * LANES, (entry & 0xFF) * LANES
    best = lane_numbers() & 0
    for position in range(0, count, LANES):
        patterns = read(neighbours, first + position)
        level = values_at(odd_levels(width), patterns, 0, width)
        slope, cross = level * w[place] * level, level * w[place] * x[place]
        for index in range(1, width):
            at = place + np.uint64(index * LANES)
            level = values_at(odd_levels(width), patterns, index, width)
            slope, cross = slope + level * w[at] * level, cross + level * w[at] * x[at]
        gain = cross + cross - slope * scale
        put(slopes, position, slope)
        put(gains, position, gain)
        best = max(best, bits(max(gain, 0)) & 0xFFFFFFFF - _POSITION | lane_numbers() + position)

    chosen = largest(best) & _POSITION
    winner, to_beat, own_slope = neighbours[first + chosen], gains[chosen] - doubt, slopes[chosen]
    rates = best & 0
    for position in range(0, count, LANES):
        lead = to_beat - get(gains, position)
        rate = where(lead > 0, bits(max((get(slopes, position) - own_slope) / lead, 0)), INFINITY_BITS)
        rates = max(rates, where(read(neighbours, first + position) == winner, 0, rate))
    return winner, largest(rates)


@inline
def _round_to_points(width: int, x: Array, inverse: Scalar, scale: Scalar, tables: Scalar, state: State) -> None:
    entries, neighbours = tables
    patterns, moved, rounded, rates, stale, searched_at, roots, root_sums, square_sums, doubts, slopes, gains = state
    slots, top = x.size // width, scale * (2 * top_level(width) + 1)
    for slot in range(0, slots, LANES):
        pattern = bits(inverse) & 0
        for position in range(width):
            level = bits((inverse * get(x, slot * width + position * LANES) - 1) * 0.5 + TO_INTEGER) & 0x7FFFFF
            level = min(max(level, _ROUNDED_ZERO), _ROUNDED_ZERO + top_level(width))
            pattern = pattern | level << position * level_bits(width)
        pattern = pattern & 0xFFFF
        holds = both(pattern == read(rounded, slot), (get(searched_at, slot) - scale) * get(rates, slot) < 1)
        write(stale, slot, where(holds, 0, 1))
        write(rounded, slot, pattern)
        write(patterns, slot, where(holds, read(patterns, slot), pattern))
        write(rates, slot, where(holds, read(rates, slot), 0))
        put(searched_at, slot, choose(holds, get(searched_at, slot), scale))
        sizes = get(root_sums, slot) * top * top + get(square_sums, slot)
        put(doubts, slot, (sizes * _ROUNDING + _UNDERFLOW) * inverse)

    # Narrowing the list in place, twice, spares branches that the processor could not predict.
    stale_count = count = np.uint64(0)
    for slot in range(slots):
        is_stale, stale[stale_count] = stale[slot], slot
        stale_count += is_stale
    for index in range(stale_count):
        stale[count] = slot = stale[index]
        moved[slot] = entries[rounded[slot]] & 0xFF
        count += np.uint64(moved[slot] > 0)
    for index in range(count):
        slot = stale[index]
        entry, work = entries[rounded[slot]], (neighbours, slopes, gains)
        patterns[slot], rates[slot] = _clear_winner(width, x, roots, slot, searched_at[slot], doubts[slot], entry, work)
    for index in range(count):
        slot = stale[index]
        if rates[slot] >= INFINITY_BITS:
            levels = odd_levels(width) * searched_at[slot]
            patterns[slot] = best_neighbour(x, roots, slot, width, levels, entries[rounded[slot]], neighbours)


@jit
def round_to_points(width: int, x: Array, inverse: Scalar, scale: Scalar, tables: Scalar, state: State) -> None:
    """Gives each group a point, in `state.patterns`.

    Since `forget`, the scales must have fallen from call to call, and by less than half in all.
    """
    if width == 8:  # A constant width lets the compiler unroll the loops.
        _round_to_points(8, x, inverse, scale, tables, state)
    else:
        _round_to_points(4, x, inverse, scale, tables, state)


@jit
def prepare(width: int, x: Array, w: Array, state: State) -> None:
    """Starts on new magnitudes `x`, whose errors have the weights `w`."""
    for slot in range(0, x.size // width, LANES):
        total = squares = zeros_like(get(x, 0))
        for place in range(slot * width, (slot + LANES) * width, LANES):
            root = square_root(get(w, place))
            put(state.roots, place, root)
            total, squares = total + root, squares + root * get(x, place) * get(x, place)
        put(state.root_sums, slot, total)
        put(state.square_sums, slot, squares)
    forget(x.size // width, state)


@inline
def forget(slots: int, state: State) -> None:
    """Makes the next call of `round_to_points` search every group."""
    for slot in range(0, slots, LANES):
        write(state.rounded, slot, read(state.rounded, slot) | 1 << 16)
