"""Merging models, element by element in float32. No product is fused with a sum.

A delta is `values - base`. A position counts the elements of the whole tensor, in row-major order.
Where inputs are 2-D, each row is an unbroken run of the tensor, and `starts` has the position of its first element.
"""

import numpy as np

from lazyckpt_kernels.cpu.dither import dither_from, narrow_at
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    amax_bits,
    f32,
    i32,
    inline,
    jit,
    load,
    magnitude_bits,
    u32,
)
from lazyckpt_kernels.cpu.seeded import keyed_hash

_STRIP = 4096  # Elements that are still in the cache when they are looked at again.
_GROUP = 64


@inline
def _pieces(extent: int, step: int) -> int:
    return (extent + step - 1) // step


@inline
def _delta_bits(values: Array, base: Array, index: int) -> Scalar:
    return magnitude_bits(load(values, index) - load(base, index))


@inline
def _flag_not_finite(values: Array, invalid: Array) -> None:
    if amax_bits(values, 0) >= u32(INFINITY_BITS):
        invalid[0] = 1


@jit
def blend(
    first: Array, second: Array, factors: Array, dither: Array, starts: Array, out: Array, invalid: Array
) -> None:
    """`out = round(first * factors[0] + second * factors[1])`. NaN or infinity there sets `invalid[0]`."""
    first_factor = factors[0]
    second_factor = factors[1]
    for row in range(out.shape[0]):
        for start in range(0, out.shape[1], _STRIP):
            left = first[row, start : start + _STRIP]
            right = second[row, start : start + _STRIP]
            target = out[row, start : start + _STRIP]
            run = dither_from(dither, starts[row] + start)
            for index in range(target.size):
                value = load(left, index) * first_factor + load(right, index) * second_factor
                target[index] = narrow_at(out, value, run, index)
            _flag_not_finite(target, invalid)


@jit
def add_products(first: Array, second: Array, lanes: Array) -> None:
    """Adds first², second² and first·second to the three float64 rows of `lanes`.

    Element `n` goes to lane `n % width`, so the order of the sums is the same on any processor.
    """
    width = lanes.shape[1]
    first_squares = lanes[0]
    second_squares = lanes[1]
    products = lanes[2]
    for group in range(_pieces(first.size, width)):
        left = first[group * width : (group + 1) * width]
        right = second[group * width : (group + 1) * width]
        for index in range(left.size):
            x = np.float64(load(left, index))
            y = np.float64(load(right, index))
            first_squares[index] += x * x
            second_squares[index] += y * y
            products[index] += x * y


@jit
def add_delta_products(first: Array, second: Array, base: Array, lanes: Array) -> None:
    """As `add_products`, for the deltas of two models."""
    width = lanes.shape[1]
    first_squares = lanes[0]
    second_squares = lanes[1]
    products = lanes[2]
    for group in range(_pieces(first.size, width)):
        left = first[group * width : (group + 1) * width]
        right = second[group * width : (group + 1) * width]
        origin = base[group * width : (group + 1) * width]
        for index in range(left.size):
            x = np.float64(load(left, index) - load(origin, index))
            y = np.float64(load(right, index) - load(origin, index))
            first_squares[index] += x * x
            second_squares[index] += y * y
            products[index] += x * y


@jit
def count_magnitudes(values: Array, base: Array, lowest: int, shift: int, bins: Array, counts: Array) -> None:
    """Counts the deltas' magnitudes into a histogram, whose bin `n` starts at the bits `lowest + (n << shift)`.

    `bins` is uint32 working space for 64.
    """
    low = u32(lowest)
    places = u32(shift)
    end = u32(counts.size)
    for start in range(0, values.size, _GROUP):
        left = values[start : start + _GROUP]
        right = base[start : start + _GROUP]
        least = end
        # The first bin is counted apart, in vector code. Most deltas of narrow floats end in zeros, and land there.
        in_first = i32(0)
        for index in range(left.size):
            number = u32(u32(_delta_bits(left, right, index) - low) >> places)
            in_first = i32(in_first + i32(number == u32(0)))
            number = end if number == u32(0) else number
            bins[index] = number
            least = min(least, number)
        counts[0] += in_first
        if least == end:  # As for most groups, once the range is narrow.
            continue
        for index in range(left.size):
            if bins[index] < end:
                counts[bins[index]] += 1


@jit
def count_equal(values: Array, base: Array, magnitude: int, offset: int, shift: int, counts: Array) -> None:
    """Counts by position the deltas of exactly one magnitude: element `n` is in bin `(offset + n) >> shift`."""
    wanted = u32(magnitude)
    end = min(((offset + values.size - 1) >> shift) + 1, counts.size)
    for number in range(max(offset >> shift, 0), end):
        start = max((number << shift) - offset, 0)
        stop = ((number + 1) << shift) - offset
        left = values[start:stop]
        right = base[start:stop]
        total = i32(0)
        for index in range(left.size):
            total = i32(total + i32(_delta_bits(left, right, index) == wanted))
        counts[number] += total


@inline
def _keep_from(values: Array, base: Array, least: Scalar, factor: Scalar, out: Array) -> None:
    for index in range(out.size):
        delta = load(values, index) - load(base, index)
        out[index] = delta * factor if magnitude_bits(delta) >= least else f32(0)


@jit
def trim(values: Array, base: Array, starts: Array, magnitude: int, position: int, weight: float, out: Array) -> None:
    """Trims as TIES does: `delta * weight` above `magnitude`, or at it before `position`, and otherwise 0."""
    factor = f32(weight)
    for row in range(out.shape[0]):
        edge = min(max(position - starts[row], 0), out.shape[1])
        _keep_from(values[row, :edge], base[row, :edge], u32(magnitude), factor, out[row, :edge])
        _keep_from(values[row, edge:], base[row, edge:], u32(magnitude + 1), factor, out[row, edge:])


@inline
def _is_drawn(position: int, first_key: Scalar, second_key: Scalar, odds: Scalar) -> Scalar:
    """Whether a position is randomly kept, which it is with a probability of `odds` in 2^32."""
    return keyed_hash(u32(position), first_key, u32(second_key + u32(position >> 32))) < odds


@jit
def add_drawn(values: Array, base: Array, start: int, first_key: int, second_key: int, odds: int, lanes: Array) -> None:
    """Sums the magnitudes of all deltas, and of those that are randomly kept, into two rows of lanes."""
    width = lanes.shape[1]
    of_all = lanes[0]
    of_drawn = lanes[1]
    for group in range(_pieces(values.size, width)):
        left = values[group * width : (group + 1) * width]
        right = base[group * width : (group + 1) * width]
        position = start + group * width
        for index in range(left.size):
            size = abs(load(left, index) - load(right, index))
            is_drawn = _is_drawn(position + index, u32(first_key), u32(second_key), u32(odds))
            of_all[index] += np.float64(size)
            of_drawn[index] += np.float64(size if is_drawn else f32(0))


@jit
def draw(
    values: Array,
    base: Array,
    starts: Array,
    first_key: int,
    second_key: int,
    odds: int,
    scale: float,
    weight: float,
    out: Array,
) -> None:
    """Drops deltas at random as DARE does: `delta * scale * weight` where kept, and otherwise 0."""
    for row in range(out.shape[0]):
        left = values[row]
        right = base[row]
        target = out[row]
        start = starts[row]
        for index in range(target.size):
            delta = (load(left, index) - load(right, index)) * f32(scale) * f32(weight)
            is_drawn = _is_drawn(start + index, u32(first_key), u32(second_key), u32(odds))
            target[index] = delta if is_drawn else f32(0)


@jit
def add_kept(values: Array, base: Array, kept: Array, lanes: Array) -> None:
    """Sums the magnitudes of all deltas, and of their sparse float32 copy `kept`, into two rows of lanes."""
    width = lanes.shape[1]
    of_all = lanes[0]
    of_kept = lanes[1]
    for group in range(_pieces(values.size, width)):
        left = values[group * width : (group + 1) * width]
        right = base[group * width : (group + 1) * width]
        sparse = kept[group * width : (group + 1) * width]
        for index in range(left.size):
            of_all[index] += np.float64(abs(load(left, index) - load(right, index)))
            of_kept[index] += np.float64(abs(sparse[index]))


@jit
def rank_keys(values: Array, base: Array, keys: Array) -> None:
    """Writes int64 keys that sort a row by its deltas' magnitudes, and equal ones by column: the low 32 bits."""
    for row in range(keys.shape[0]):
        left = values[row]
        right = base[row]
        target = keys[row]
        for index in range(target.size):
            target[index] = (np.int64(_delta_bits(left, right, index)) << 32) | index


@jit
def draw_by_rank(
    values: Array,
    base: Array,
    keys: Array,
    start: int,
    first_key: int,
    second_key: int,
    least_odds: int,
    most_odds: int,
    out: Array,
) -> None:
    """Drops deltas as DELLA does: the odds of staying rise evenly along each row's sorted `keys`, out of 2^32.

    The rows are whole, and follow one another from the position `start`.
    """
    width = out.shape[1]
    step = ((most_odds - least_odds) << 24) // max(width - 1, 1)  # With 24 bits after the point.
    for row in range(out.shape[0]):
        left = values[row]
        right = base[row]
        target = out[row]
        order = keys[row]
        for rank in range(width):
            column = order[rank] & 0xFFFFFFFF
            odds = u32(least_odds + ((rank * step) >> 24))
            is_drawn = _is_drawn(start + row * width + column, u32(first_key), u32(second_key), odds)
            delta = load(left, column) - load(right, column)
            target[column] = delta if is_drawn else f32(0)


@inline
def _add_agreeing(deltas: Array, weight: Scalar, votes: Array, totals: Array, divisors: Array) -> None:
    for index in range(deltas.size):
        delta = deltas[index]
        is_positive = votes[index] >= f32(0)
        agrees = (is_positive & (delta > f32(0))) | ((not is_positive) & (delta < f32(0)))
        totals[index] += delta if agrees else f32(0)
        divisors[index] += weight if agrees else f32(0)


@jit
def combine(
    base: Array,
    deltas: Array,
    weights: Array,
    elects: int,
    averages: int,
    factor: float,
    dither: Array,
    starts: Array,
    work: Array,
    out: Array,
    invalid: Array,
) -> None:
    """`out = round(base + factor * the sum of the deltas)`, which are weighted already. Sets `invalid[0]` as `blend`.

    If it `elects`, only deltas with the sign of that sum count, zero being positive. If it `averages` too, their
    sum is divided by that of their `weights`. `work` is float32 working space of three rows.
    """
    width = work.shape[1]
    strips = _pieces(out.shape[1], width)
    for strip in range(out.shape[0] * strips):
        run = strip // strips
        start = strip % strips * width
        target = out[run, start : start + width]
        votes = work[0, : target.size]
        totals = work[1, : target.size]
        divisors = work[2, : target.size]
        for index in range(target.size):
            votes[index] = 0
            totals[index] = 0
            divisors[index] = 0
        for model in range(deltas.shape[0]):
            row = deltas[model, run, start : start + width]
            for index in range(row.size):
                votes[index] += row[index]
        _flag_not_finite(votes, invalid)  # A NaN would lose every election, and so go unseen.
        if elects:
            for model in range(deltas.shape[0]):
                _add_agreeing(deltas[model, run, start : start + width], weights[model], votes, totals, divisors)
        else:
            totals = votes
        if averages:
            for index in range(target.size):
                totals[index] /= divisors[index] if divisors[index] != f32(0) else f32(1)
        values = base[run, start : start + width]
        draws = dither_from(dither, starts[run] + start)
        for index in range(target.size):
            target[index] = narrow_at(out, load(values, index) + totals[index] * f32(factor), draws, index)
        _flag_not_finite(target, invalid)
