"""The searches for a sub-block's scale, on eight sub-blocks at once.

The methods are ggml's (MIT licence), and each names its counterpart in
https://github.com/ggml-org/ggml/blob/master/src/ggml-quants.c. Equal bytes need its order of float32 operations.

A search takes tiles of values `x` and of their weights `w`, and looks at the places from `start` to `stop`. It fills
the same places of `codes`, and eight of `scales` from `first`.
"""

from lazyckpt_kernels.cpu.ggml_blocks import (
    NEGLIGIBLE,
    TILE,
    both,
    choose,
    get,
    magnitude,
    nearest,
    nearest_integer,
    put,
    square_root,
    zero_where,
    zeros_like,
)
from lazyckpt_kernels.cpu.lanes import LANES, joined, where
from lazyckpt_kernels.cpu.numerics import Array, Flag, Scalar, f32, inline, jit

_PASSES = 5

# The trials of `search_with_minimum`: how far the first is from the top code, their spacing and their count.
WEIGHTED_TRIALS = (f32(-0.9), f32(0.05), 37)


@inline
def extreme(x: Array, start: int, stop: int) -> Scalar:
    """For each lane, the first value that has the largest magnitude."""
    peak = zeros_like(get(x, start))
    for place in range(start, stop, LANES):
        value = get(x, place)
        peak = choose(magnitude(value) > magnitude(peak), value, peak)
    return peak


@inline
def bounds(x: Array, start: int, stop: int) -> Scalar:
    low = high = get(x, start)
    for place in range(start, stop, LANES):
        low = min(get(x, place), low)
        high = max(get(x, place), high)
    return low, high


@inline
def weigh_by_importance(x: Array, variance: Scalar, w: Array) -> None:
    """Turns a tile of imatrix importances into the weight of each value's error."""
    for place in range(0, TILE, LANES):
        value = get(x, place)
        put(w, place, get(w, place) * square_root(variance + value * value))


@jit
def weigh_by_square(x: Array, w: Array) -> None:
    for place in range(0, TILE, LANES):
        put(w, place, get(x, place) * get(x, place))


@inline
def _centred_sums(x: Array, w: Array, start: int, stop: int, inverse: Scalar, half: Scalar) -> Scalar:
    cross = squares = zeros_like(inverse)
    for place in range(start, stop, LANES):
        value = get(x, place)
        weight = get(w, place)
        code = nearest(inverse * value, -half, half - f32(1))
        cross = cross + weight * value * code
        squares = squares + weight * code * code
    return cross, squares


@jit
def search_centred(
    x: Array, w: Array, start: int, stop: int, half: Scalar, codes: Array, scales: Array, first: int
) -> None:
    """Searches a symmetric scale, as the best of 19 least-squares fits. See ggml's `make_qx_quants`."""
    peak = extreme(x, start, stop)
    chosen = -half / peak
    cross, squares = _centred_sums(x, w, start, stop, chosen, half)
    scale = zero_where(squares == 0, cross / squares)
    best = scale * cross
    for trial in range(-9, 10):
        if trial == 0:
            continue
        inverse = -(half + f32(0.1) * f32(trial)) / peak
        cross, squares = _centred_sums(x, w, start, stop, inverse, half)
        is_better = both(squares > 0, cross * cross > best * squares)
        chosen = choose(is_better, inverse, chosen)
        scale = choose(is_better, cross / squares, scale)
        best = choose(is_better, scale * cross, best)

    is_empty = magnitude(peak) < NEGLIGIBLE
    for place in range(start, stop, LANES):
        put(codes, place, zero_where(is_empty, nearest(chosen * get(x, place), -half, half - f32(1)) + half))
    put(scales, first, zero_where(is_empty, scale))


@jit
def descend_centred(
    x: Array, w: Array, start: int, stop: int, half: Scalar, codes: Array, scales: Array, first: int
) -> None:
    """Searches a symmetric scale by changing one code at a time. See ggml's `make_q3_quants`."""
    peak = extreme(x, start, stop)
    inverse = -half / peak
    cross, squares = _centred_sums(x, w, start, stop, inverse, half)
    for place in range(start, stop, LANES):
        put(codes, place, nearest(inverse * get(x, place), -half, half - f32(1)))
    # A pass that changes nothing in a lane is followed by others that change nothing there.
    for _ in range(_PASSES):
        has_changed = False
        for place in range(start, stop, LANES):
            value = get(x, place)
            weight = get(w, place)
            old = get(codes, place)
            other_cross = cross - weight * value * old
            other_squares = squares - weight * old * old
            new = nearest(value * other_squares / other_cross, -half, half - f32(1))
            new_cross = other_cross + weight * value * new
            new_squares = other_squares + weight * new * new
            is_valid = both(both(other_cross > 0, new_squares > 0), magnitude(new - old) > 0)
            is_better = both(is_valid, new_cross * new_cross * squares > cross * cross * new_squares)
            # Changes are rare, so with this branch the processor need not wait for one division to start the next.
            if joined(where(is_better, 1, 0)):
                has_changed = True
                put(codes, place, choose(is_better, new, old))
                cross = choose(is_better, new_cross, cross)
                squares = choose(is_better, new_squares, squares)
        if not has_changed:
            break

    is_empty = magnitude(peak) < NEGLIGIBLE
    for place in range(start, stop, LANES):
        put(codes, place, zero_where(is_empty, get(codes, place) + half))
    put(scales, first, zero_where(is_empty, choose(squares > 0, cross / squares, zeros_like(peak))))


@inline
def _error(
    x: Array, w: Array, codes: Array, start: int, stop: int, scale: Scalar, low: Scalar, absolute: Flag
) -> Scalar:
    error = zeros_like(scale)
    for place in range(start, stop, LANES):
        difference = scale * get(codes, place) + low - get(x, place)
        error = error + get(w, place) * (magnitude(difference) if absolute else difference * difference)
    return error


@inline
def _round_from(x: Array, start: int, stop: int, inverse: Scalar, low: Scalar, top: Scalar, codes: Array) -> None:
    for place in range(start, stop, LANES):
        put(codes, place, nearest(inverse * (get(x, place) - low), 0, top))


@jit
def search_with_minimum(
    x: Array,
    w: Array,
    start: int,
    stop: int,
    top: Scalar,
    trials: Scalar,
    codes: Array,
    scales: Array,
    minimums: Array,
    first: int,
    absolute: Flag,
) -> None:
    """Searches a scale and a minimum, by squared or `absolute` error. See ggml's `make_qkx2_quants`."""
    low, high = bounds(x, start, stop)
    zero = zeros_like(low)
    sum_w = sum_x = zero
    for place in range(start, stop, LANES):
        sum_w = sum_w + get(w, place)
        sum_x = sum_x + get(w, place) * get(x, place)
    low = zero_where(low > 0, low)
    is_spread = high > low

    # The codes follow from these two, so they need not be kept for each trial.
    chosen_inverse = top / (high - low)
    chosen_low = low
    scale = 1 / chosen_inverse
    _round_from(x, start, stop, chosen_inverse, low, top, codes)
    best = _error(x, w, codes, start, stop, scale, low, absolute=absolute)
    offset, spacing, count = trials
    for trial in range(count):
        inverse = (offset + spacing * f32(trial) + top) / (high - low)
        sum_l = sum_ll = sum_xl = zero
        for place in range(start, stop, LANES):
            value = get(x, place)
            code = nearest(inverse * (value - low), 0, top)
            put(codes, place, code)
            weighted = get(w, place) * code
            sum_l = sum_l + weighted
            sum_ll = sum_ll + weighted * code
            sum_xl = sum_xl + weighted * value
        determinant = sum_w * sum_ll - sum_l * sum_l
        new_low = (sum_ll * sum_x - sum_l * sum_xl) / determinant
        new_scale = choose(new_low > 0, sum_xl / sum_ll, (sum_w * sum_xl - sum_x * sum_l) / determinant)
        new_low = zero_where(new_low > 0, new_low)
        error = _error(x, w, codes, start, stop, new_scale, new_low, absolute=absolute)

        is_better = both(is_spread, both(determinant > 0, error < best))
        chosen_inverse = choose(is_better, inverse, chosen_inverse)
        chosen_low = choose(is_better, low, chosen_low)
        best = choose(is_better, error, best)
        scale = choose(is_better, new_scale, scale)
        low = choose(is_better, new_low, low)  # Later trials start from it.

    _round_from(x, start, stop, choose(is_spread, chosen_inverse, zero), chosen_low, top, codes)
    put(scales, first, choose(is_spread, scale, zero))
    put(minimums, first, low)


@jit
def search_steps(values: Array, weights: Array, count: int, top: int, steps: Array) -> Scalar:
    """Fits the sub-blocks' own scales, as `unit * step`, and returns the unit. See `make_qp_quants`."""
    peak = f32(0)
    for index in range(count):
        peak = max(peak, values[index])
        steps[index] = 0
    if peak < NEGLIGIBLE:
        return f32(0)

    chosen = f32(top) / peak
    best = f32(0)
    for index in range(count):
        difference = values[index] - f32(1) / chosen * f32(nearest_integer(chosen * values[index]) & 0xFF)
        best += weights[index] * difference * difference
    for trial in range(-4, 5):
        inverse = (f32(0.1) * f32(trial) + f32(top)) / peak
        error = f32(0)
        for index in range(count):
            difference = values[index] - f32(1) / inverse * f32(min(nearest_integer(inverse * values[index]), top))
            error += weights[index] * difference * difference
        if trial != 0 and error < best:
            best = error
            chosen = inverse

    cross = squares = f32(0)
    for index in range(count):
        step = min(nearest_integer(chosen * values[index]), top)
        steps[index] = step & 0xFF
        cross += weights[index] * values[index] * f32(step)
        squares += weights[index] * f32(step) * f32(step)
    for _ in range(_PASSES):
        for index in range(count):
            value = values[index]
            weight = weights[index]
            other_cross = cross - weight * value * f32(steps[index])
            other_squares = squares - weight * f32(steps[index]) * f32(steps[index])
            step = min(nearest_integer(value * other_squares / other_cross), top)
            if not (other_cross > 0 and other_squares > 0) or step == steps[index]:
                continue
            new_cross = other_cross + weight * value * f32(step)
            new_squares = other_squares + weight * f32(step) * f32(step)
            if new_cross * new_cross * squares > cross * cross * new_squares:
                steps[index] = step & 0xFF
                cross = new_cross
                squares = new_squares
    return cross / squares if squares > 0 else f32(0)
