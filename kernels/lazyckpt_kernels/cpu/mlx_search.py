"""Encodes MLX's affine format with the scale and the bias that leave each group the least weighted squared error.

Each lane is a candidate that starts from a range, which is clipped or stretched. Its codes are rounded, its scale and
bias are refitted to those by least squares, and it is judged as it would be stored. Sums go in the order of the
columns, so the choice does not depend on the width of the processor's vectors.
"""

from lazyckpt_kernels.cpu.affine import fit_range, range_of, write_stream
from lazyckpt_kernels.cpu.lanes import as_floats, bits, floats, largest, stack_floats, where
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    amax_bits,
    f32,
    float_of,
    inline,
    jit,
    load,
    magnitude_bits,
    narrow,
    round_like,
    u32,
)
from lazyckpt_kernels.cpu.search import least_error
from lazyckpt_kernels.cpu.spans import lane_numbers, rounded_like

_ANCHORS = 3  # A changed range keeps its lower end, its middle, or its upper end.
_LEAST_WEIGHT = f32(1e-6)
_TINY = f32(1e-30)


@inline
def _lane(values: Scalar, number: Scalar) -> Scalar:
    return float_of(largest(where(lane_numbers() == number, bits(values), 0)))


@inline
def _levels(steps: Scalar, top: Scalar) -> Scalar:
    return (min(max(steps, 0.0), top) + TO_INTEGER) - TO_INTEGER


@inline
def _refitted(values: Array, weights: Array, scales: Scalar, biases: Scalar, top: Scalar) -> tuple[Scalar, Scalar]:
    """The scales and biases that best fit the codes which these ones give."""
    inverses = 1.0 / scales
    total = f32(0)
    levels = squares = misses = products = floats(lane_numbers() & 0)
    for index in range(values.size):
        steps = (load(values, index) - biases) * inverses
        level = _levels(steps, top)
        miss = (steps - level) * weights[index]
        total += weights[index]
        levels = levels + level * weights[index]
        squares = squares + level * level * weights[index]
        misses = misses + miss
        products = products + miss * level
    mean = levels / total
    # The addend keeps the slope near zero where nearly all the weight is on one level.
    slope = (products - mean * misses) / (squares - mean * levels + squares * f32(1e-5) + _LEAST_WEIGHT)
    return scales + scales * slope, biases + scales * (misses / total - slope * mean)


@inline
def _errors(values: Array, weights: Array, scales: Scalar, biases: Scalar, top: Scalar, unit: Scalar) -> Scalar:
    inverses = 1.0 / scales
    errors = floats(lane_numbers() & 0)
    for index in range(values.size):
        steps = (load(values, index) - biases) * inverses
        miss = steps - _levels(steps, top)
        errors = errors + miss * miss * weights[index]
    ratios = scales / unit  # The scales' own squares could underflow.
    return errors * ratios * ratios


@jit
def affine(
    weight: Array, importance: Array, code_bits: int, codes: Array, scales: Array, biases: Array, invalid: Array
) -> None:
    """Quantizes like `affine.encode`, whose scale and bias are among the candidates. `importance` is one row's."""
    width = weight.size // scales.size
    top = f32((1 << code_bits) - 1)
    # The fewer the levels, the more it pays to clip.
    factors = 1.0 + (1.0 - as_floats(lane_numbers())) * (f32(0.25) / (top + f32(1)) + f32(0.15) / (top * top))
    weights = stack_floats()
    for group in range(scales.size):
        start = group * width
        values = weight[start : start + width]
        own = importance[start % importance.size :]
        most = _TINY
        for index in range(width):
            most = max(most, own[index])
        for index in range(width):
            weights[index] = own[index] / most + _LEAST_WEIGHT

        low, high = range_of(weight, start, width)
        usual_scale, usual_bias = fit_range(low, high, top)
        scale, bias = round_like(scales, usual_scale), round_like(scales, usual_bias)
        best = u32(INFINITY_BITS)
        for anchor in range(_ANCHORS):
            slack = (high - low) * (1.0 - factors)
            tried, shifted = _refitted(
                values, weights, factors * ((high - low) / top), low + slack * f32(anchor / 2), top
            )
            if anchor == 0:
                tried = floats(where(lane_numbers() < 1, bits(factors * 0.0 + usual_scale), bits(tried)))
                shifted = floats(where(lane_numbers() < 1, bits(factors * 0.0 + usual_bias), bits(shifted)))
            tried, shifted = rounded_like(scales, tried), rounded_like(scales, shifted)
            least = least_error(_errors(values, weights, tried, shifted, top, usual_scale), lane_numbers())
            if least < best:
                best = least
                scale, bias = _lane(tried, least & u32(7)), _lane(shifted, least & u32(7))
        if max(amax_bits(values, 0), magnitude_bits(scale)) >= u32(INFINITY_BITS):
            invalid[0] = 1
        scales[group] = narrow(scales, scale)
        biases[group] = narrow(biases, bias)
        write_stream(weight, start, width, scale, bias, code_bits, codes)
