"""The searches for a sub-block's scale, with one sub-block in each lane of a tile.

Values `x` and their weights `w` are tuples with a tile for each place in the sub-block. They stay in registers, and
each lane sums them in ggml's order. The methods are those of `cpu/ggml_search.py`, which names their sources.
"""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import Block, jit
from lazyckpt_kernels.gpu.numerics import TO_INTEGER, bits_of, clamp, divide

NEGLIGIBLE = tl.constexpr(1e-15)
_PASSES = tl.constexpr(5)


@jit
def nearest_integer(value: Block) -> Block:
    """Rounds as ggml does, where only the lowest 23 bits count. A CPU's NaN gives zero, and a GPU's has other bits."""
    return tl.where(value == value, (bits_of(value + TO_INTEGER) & 0x7FFFFF) - 0x400000, 0)


@jit
def nearest(value: Block, low: Block, high: Block) -> Block:
    return clamp(nearest_integer(value).to(tl.float32), low, high)


@jit
def extreme(x: Block) -> Block:
    """For each lane, the first value that has the largest magnitude."""
    peak = tl.zeros_like(x[0])
    for place in tl.static_range(len(x)):
        peak = tl.where(tl.abs(x[place]) > tl.abs(peak), x[place], peak)
    return peak


@jit
def total(x: Block) -> Block:
    found = tl.zeros_like(x[0])
    for place in tl.static_range(len(x)):
        found += x[place]
    return found


@jit
def highest(x: Block) -> Block:
    """For each lane, the largest value, or zero if none is positive."""
    peak = tl.zeros_like(x[0])
    for place in tl.static_range(len(x)):
        peak = tl.where(x[place] > peak, x[place], peak)
    return peak


@jit
def _codes(x: Block, inverse: Block, minimum: Block, low: Block, high: Block) -> Block:
    codes: Block = ()
    for place in tl.static_range(len(x)):
        codes += (nearest(inverse * (x[place] - minimum), low, high),)
    return codes


@jit
def _sums(x: Block, w: Block, codes: Block) -> Block:
    cross = tl.zeros_like(x[0])
    squares = tl.zeros_like(x[0])
    for place in tl.static_range(len(x)):
        cross += w[place] * x[place] * codes[place]
        squares += w[place] * codes[place] * codes[place]
    return cross, squares


@jit
def _shifted(codes: Block, scale: Block, peak: Block, HALF: tl.constexpr) -> Block:
    """A symmetric search's codes from zero up, and its scale. All are zero if the values are negligible."""
    is_empty = tl.abs(peak) < NEGLIGIBLE
    shifted: Block = ()
    for place in tl.static_range(len(codes)):
        shifted += (tl.where(is_empty, 0.0, codes[place] + HALF),)
    return shifted, tl.where(is_empty, 0.0, scale)


@jit
def search_centred(x: Block, w: Block, HALF: tl.constexpr) -> Block:
    """Searches a symmetric scale, as the best of 19 least-squares fits. Returns the codes and the scale."""
    peak = extreme(x)
    chosen = divide(-HALF, peak)
    cross, squares = _sums(x, w, _codes(x, chosen, 0.0, -HALF, HALF - 1))
    scale = tl.where(squares == 0, 0.0, divide(cross, squares))
    best = scale * cross
    for number in range(18):
        trial = tl.cast(number, tl.float32) - tl.where(number < 9, 9.0, 8.0)  # From -9 to 9, without 0.
        inverse = divide(-(HALF + 0.1 * trial), peak)
        cross, squares = _sums(x, w, _codes(x, inverse, 0.0, -HALF, HALF - 1))
        is_better = (squares > 0) & (cross * cross > best * squares)
        chosen = tl.where(is_better, inverse, chosen)
        scale = tl.where(is_better, divide(cross, squares), scale)
        best = tl.where(is_better, scale * cross, best)
    return _shifted(_codes(x, chosen, 0.0, -HALF, HALF - 1), scale, peak, HALF)


@jit
def _descend(
    x: Block, w: Block, codes: Block, cross: Block, squares: Block, low: Block, high: Block, IN_BYTES: tl.constexpr
) -> Block:
    """Changes one code at a time while the fit improves. Returns the codes and their scale.

    `IN_BYTES` follows `make_qp_quants`, which keeps a code's lowest byte and has one more condition.
    """
    for _ in range(_PASSES):
        changed: Block = ()
        for place in tl.static_range(len(x)):
            old = codes[place]
            other_cross = cross - w[place] * x[place] * old
            other_squares = squares - w[place] * old * old
            new = nearest(divide(x[place] * other_squares, other_cross), low, high)
            new_cross = other_cross + w[place] * x[place] * new
            new_squares = other_squares + w[place] * new * new
            is_valid = (other_cross > 0) & ((other_squares if IN_BYTES else new_squares) > 0) & (new != old)
            is_better = is_valid & (new_cross * new_cross * squares > cross * cross * new_squares)
            changed += (tl.where(is_better, _low_byte(new) if IN_BYTES else new, old),)
            cross = tl.where(is_better, new_cross, cross)
            squares = tl.where(is_better, new_squares, squares)
        codes = changed
    return codes, tl.where(squares > 0, divide(cross, squares), 0.0)


@jit
def _low_byte(code: Block) -> Block:
    return (code.to(tl.int32) & 0xFF).to(tl.float32)


@jit
def descend_centred(x: Block, w: Block, HALF: tl.constexpr) -> Block:
    """Searches a symmetric scale by changing one code at a time. Returns the codes and the scale."""
    peak = extreme(x)
    codes = _codes(x, divide(-HALF, peak), 0.0, -HALF, HALF - 1)
    cross, squares = _sums(x, w, codes)
    codes, scale = _descend(x, w, codes, cross, squares, -HALF, HALF - 1, IN_BYTES=False)
    return _shifted(codes, scale, peak, HALF)


@jit
def _error(x: Block, w: Block, codes: Block, scale: Block, low: Block, ABSOLUTE: tl.constexpr) -> Block:
    error = tl.zeros_like(scale)
    for place in tl.static_range(len(x)):
        difference = scale * codes[place] + low - x[place]
        error += w[place] * (tl.abs(difference) if ABSOLUTE else difference * difference)
    return error


@jit
def search_with_minimum(
    x: Block,
    w: Block,
    TOP: tl.constexpr,
    FIRST: tl.constexpr,
    SPACING: tl.constexpr,
    TRIALS: tl.constexpr,
    ABSOLUTE: tl.constexpr,
) -> Block:
    """Searches a scale and a minimum, by squared or absolute error. Returns the codes, the scale and the minimum."""
    low = x[0]
    high = x[0]
    sum_w = total(w)
    sum_x = tl.zeros_like(low)
    for place in tl.static_range(len(x)):
        low = tl.where(x[place] < low, x[place], low)
        high = tl.where(x[place] > high, x[place], high)
        sum_x += w[place] * x[place]
    low = tl.where(low > 0, 0.0, low)
    is_spread = high > low

    chosen_inverse = divide(TOP, high - low)
    chosen_low = low
    scale = divide(1.0, chosen_inverse)
    best = _error(x, w, _codes(x, chosen_inverse, low, 0.0, TOP), scale, low, ABSOLUTE)
    for trial in range(TRIALS):
        inverse = divide(FIRST + SPACING * tl.cast(trial, tl.float32) + TOP, high - low)
        codes = _codes(x, inverse, low, 0.0, TOP)
        sum_l = tl.zeros_like(low)
        sum_ll = tl.zeros_like(low)
        sum_xl = tl.zeros_like(low)
        for place in tl.static_range(len(x)):
            weighted = w[place] * codes[place]
            sum_l += weighted
            sum_ll += weighted * codes[place]
            sum_xl += weighted * x[place]
        determinant = sum_w * sum_ll - sum_l * sum_l
        new_low = divide(sum_ll * sum_x - sum_l * sum_xl, determinant)
        new_scale = tl.where(new_low > 0, divide(sum_xl, sum_ll), divide(sum_w * sum_xl - sum_x * sum_l, determinant))
        new_low = tl.where(new_low > 0, 0.0, new_low)
        error = _error(x, w, codes, new_scale, new_low, ABSOLUTE)

        is_better = is_spread & (determinant > 0) & (error < best)
        chosen_inverse = tl.where(is_better, inverse, chosen_inverse)
        chosen_low = tl.where(is_better, low, chosen_low)
        best = tl.where(is_better, error, best)
        scale = tl.where(is_better, new_scale, scale)
        low = tl.where(is_better, new_low, low)
    chosen_inverse = tl.where(is_spread, chosen_inverse, 0.0)
    return _codes(x, chosen_inverse, chosen_low, 0.0, TOP), tl.where(is_spread, scale, 0.0), low


@jit
def _steps_error(values: Block, weights: Block, steps: Block, inverse: Block) -> Block:
    unit = divide(1.0, inverse)
    error = tl.zeros_like(unit)
    for place in tl.static_range(len(values)):
        difference = values[place] - unit * steps[place]
        error += weights[place] * difference * difference
    return error


@jit
def _low_bytes(codes: Block) -> Block:
    found: Block = ()
    for place in tl.static_range(len(codes)):
        found += (_low_byte(codes[place]),)
    return found


@jit
def search_steps(values: Block, weights: Block, TOP: tl.constexpr) -> Block:
    """Fits the sub-blocks' own scales as `unit * step`. Returns the steps and the unit."""
    UNBOUNDED: tl.constexpr = 2.0**23
    peak = highest(values)
    chosen = divide(TOP, peak)
    best = _steps_error(values, weights, _low_bytes(_codes(values, chosen, 0.0, -UNBOUNDED, UNBOUNDED)), chosen)
    for number in range(8):
        trial = tl.cast(number, tl.float32) - tl.where(number < 4, 4.0, 3.0)  # From -4 to 4, without 0.
        inverse = divide(0.1 * trial + TOP, peak)
        error = _steps_error(values, weights, _codes(values, inverse, 0.0, -UNBOUNDED, TOP), inverse)
        chosen = tl.where(error < best, inverse, chosen)
        best = tl.where(error < best, error, best)

    steps = _codes(values, chosen, 0.0, -UNBOUNDED, TOP)
    cross, squares = _sums(values, weights, steps)
    steps, unit = _descend(values, weights, _low_bytes(steps), cross, squares, -UNBOUNDED, TOP, IN_BYTES=True)
    return _shifted(steps, unit, peak, 0.0)
