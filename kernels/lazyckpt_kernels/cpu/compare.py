"""The sums from which `verify` judges two tensors."""

import numba
import numpy as np

from lazyckpt_kernels.cpu.numerics import Array, Flag, Scalar, bit_cast, by_carrier, inline, jit, jit_in_any_order, load

_word_of = bit_cast(numba.float64, numba.int64)
_double_of = bit_cast(numba.int64, numba.float64)
_EXPONENT_BITS = 0x7FF << 52
_SMALLEST_NORMAL_BITS = 1 << 52
_BLOCK = 16  # The fewest elements that share a scale in any format.
_REPEAT_SAMPLE = 129
_CLEARLY_ROUNDED = 0.01

# A block that kept its shape and changed its size has a wrong scale. Noise hardly ever does that.
_SAME_SHAPE = 0.92**2  # A cosine, squared.
_OTHER_SIZE = 1.7**2  # A ratio of norms, squared.
# How much each kind of error counts. They were set on GPTQ and on llama.cpp's K types, for SmolLM2.
_WRONG_SCALE_WEIGHT = 1.6
_SHRUNK_WEIGHT = 0.15  # A search by importance may clip a whole block to half its size.
_GARBLED_WEIGHT = 0.2
_LONE_ERROR_DISCOUNT = 0.8

_load_wide = by_carrier(
    float64=lambda row, index: row[index],
    **dict.fromkeys(("float32", "uint16", "int16"), lambda row, index: np.float64(load(row, index))),
)


@jit
def rows(ours: Array, theirs: Array, width: int, tolerance: float, squares: Array, sums: Array) -> None:
    """Fills one row of `sums`, which are zeros, for each `width` elements of two 1-D arrays.

    `lazyckpt.reading.comparison.sums.Sums` has the columns. `squares` is scratch space, of shape `[4, width]`.
    """
    for number in range(sums.shape[0]):
        left = ours[number * width : (number + 1) * width]
        right = theirs[number * width : (number + 1) * width]
        row = sums[number]
        # The squares of any narrower type fit in float64 as they are.
        unit = _unit(left, right) if ours.itemsize == 8 or theirs.itemsize == 8 else 1.0
        row[0] = unit
        _add_up(left, right, 1 / unit, squares, row)
        if not row[4] < np.inf:
            row[8] = _set_aside_not_finite(left, right, squares[2], squares[3])
            _add_up(squares[2, : left.size], squares[3, : left.size], 1 / unit, squares, row)
        if not row[6]:
            row[10] = left.size / _BLOCK
            continue
        repeat_share = _repeat_share(left) - _repeat_share(right)
        row[9] = repeat_share * left.size
        reference_is_rounded = repeat_share < -_CLEARLY_ROUNDED
        _weigh_blocks(left, right, squares, tolerance, row, reference_is_rounded=reference_is_rounded)


@inline
def _larger(word: Scalar, value: Scalar) -> Scalar:
    """The bits of the larger magnitude. Integer maxima vectorise, and those of floats do not."""
    return max(word, _word_of(abs(value)))


@jit
def _unit(left: Array, right: Array) -> Scalar:
    """A power of two near the largest finite magnitude, in which no square overflows or vanishes."""
    largest = _SMALLEST_NORMAL_BITS
    for index in range(left.size):
        x = _load_wide(left, index)
        y = _load_wide(right, index)
        if (abs(x) < np.inf) & (abs(y) < np.inf):
            largest = _larger(_larger(largest, x), y)
    return _double_of(largest & _EXPONENT_BITS)


@jit
def _set_aside_not_finite(left: Array, right: Array, finite_left: Array, finite_right: Array) -> int:
    """Copies both sides, with zeros where either is not finite. Returns how many of those places differ."""
    differing = 0
    for index in range(left.size):
        x = _load_wide(left, index)
        y = _load_wide(right, index)
        if not (abs(x) < np.inf and abs(y) < np.inf):
            differing += not (x == y or (x != x and y != y))
            x = y = 0.0
        finite_left[index] = x
        finite_right[index] = y
    return differing


@jit
def _times(value: Scalar, factor: Scalar) -> Scalar:
    """Multiplies two numbers in a way that `_add_up` may not regroup, since that could overflow."""
    return value * factor


@jit_in_any_order
def _add_up(left: Array, right: Array, per_unit: float, squares: Array, row: Array) -> None:
    """Adds a row's errors and norms to `row`, and leaves each element's squared error and square in `squares`."""
    errors = squares[0]
    references = squares[1]
    dot = our_squares = their_squares = squared_error = absolute_error = 0.0
    largest_error = peak = 0
    for index in range(left.size):
        x = _load_wide(left, index)
        y = _load_wide(right, index)
        largest_error = _larger(largest_error, x - y)
        peak = _larger(peak, y)
        if left.itemsize == 8 or right.itemsize == 8:
            x = _times(x, per_unit)
            y = _times(y, per_unit)
        error = abs(x - y)
        errors[index] = error * error
        references[index] = y * y
        dot += x * y
        our_squares += x * x
        their_squares += y * y
        squared_error += error * error
        absolute_error += error
    row[1] = dot
    row[2] = our_squares
    row[3] = their_squares
    row[4] = squared_error
    row[5] = absolute_error
    row[6] = _double_of(largest_error)
    row[7] = _double_of(peak)


@jit
def _repeat_share(values: Array) -> Scalar:
    """How often, at the start of a row, a value other than zero follows itself."""
    length = min(values.size, _REPEAT_SAMPLE)
    repeats = 0
    for index in range(length - 1):
        repeats += (values[index + 1] == values[index]) & (_load_wide(values, index) != 0)
    return repeats / max(length - 1, 1)


@jit_in_any_order
def _sum_blocks(values: Array, sums: Array) -> None:
    whole_blocks = values.size // _BLOCK
    for block in range(whole_blocks):
        total = 0.0
        for index in range(_BLOCK):
            total += values[np.uint64(block * _BLOCK + index)]  # Unsigned, so that Numba need not wrap it.
        sums[block] = total
    if whole_blocks < sums.size:
        total = 0.0
        for value in values[whole_blocks * _BLOCK :]:
            total += value
        sums[whole_blocks] = total


@jit_in_any_order
def _add_up_sound(errors: Array, references: Array, tolerance: float, row: Array) -> None:
    """Sums the blocks whose squared error is at most `tolerance` times the reference's squares."""
    count = total_error = shares = 0.0
    for block in range(errors.size):
        error = errors[block]
        reference = references[block]
        is_sound = (error <= tolerance * reference) & (reference > 0)
        count += 1.0 if is_sound else 0.0
        total_error += error if is_sound else 0.0
        shares += error / reference if is_sound else 0.0
    row[10] = count
    row[11] = total_error
    row[12] = shares


@jit
def _weigh_blocks(
    left: Array, right: Array, squares: Array, tolerance: float, row: Array, reference_is_rounded: Flag
) -> None:
    block_count = (left.size + _BLOCK - 1) // _BLOCK
    errors = squares[2, :block_count]
    references = squares[3, :block_count]
    _sum_blocks(squares[0, : left.size], errors)
    _sum_blocks(squares[1, : left.size], references)
    _add_up_sound(errors, references, tolerance, row)
    for block in range(block_count):
        error = errors[block]
        reference = references[block]
        if error > tolerance / 2 * reference:  # Half, so that a halved scale is looked at too.
            start = block * _BLOCK
            ours, theirs = left[start : start + _BLOCK], right[start : start + _BLOCK]
            harm = _harm(
                ours, theirs, 1 / row[0], error, reference, tolerance, reference_is_rounded=reference_is_rounded
            )
            if harm > row[13]:
                row[13] = harm
                row[14] = start


@jit
def _harm(
    left: Array,
    right: Array,
    per_unit: float,
    error: float,
    reference: float,
    tolerance: float,
    reference_is_rounded: Flag,
) -> Scalar:
    """The part of a block's squared error that suggests damage. One element may be clipped far by design."""
    dot = ours = lone_error = 0.0
    for index in range(left.size):
        x = _load_wide(left, index) * per_unit
        y = _load_wide(right, index) * per_unit
        if abs(x - y) < np.inf:
            dot += x * y
            ours += x * x
            lone_error = max(lone_error, (x - y) * (x - y))
    rounded, original = (reference, ours) if reference_is_rounded else (ours, reference)
    garbled = _GARBLED_WEIGHT * (error - tolerance * original) * (1 - _LONE_ERROR_DISCOUNT * lone_error / error)
    has_same_shape = dot * dot >= _SAME_SHAPE * ours * reference
    has_other_size = max(ours, reference) > _OTHER_SIZE * min(ours, reference)
    if not (has_same_shape and has_other_size and tolerance < 1):
        return garbled
    weight = _SHRUNK_WEIGHT if 0 < rounded < original else _WRONG_SCALE_WEIGHT
    return max(garbled, weight * (error - lone_error))
