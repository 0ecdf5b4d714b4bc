"""The part of GPTQ that is no matrix product: rounding a few columns in turn, each corrected for those before it."""

from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    bits_of,
    f32,
    float_of,
    inline,
    jit,
    u32,
)


@inline
def _nearest_e2m1(value: Scalar) -> Scalar:
    magnitude = abs(value)
    magnitude = magnitude if magnitude < f32(6) else f32(6)
    # Adding 2^22 times its power of two leaves one bit after the first.
    shifter = float_of(u32(max(u32(bits_of(magnitude) & u32(INFINITY_BITS)), u32(127 << 23)) + u32(22 << 23)))
    magnitude = (magnitude + shifter) - shifter
    return -magnitude if value < 0 else magnitude


@inline
def _nearest_integer(value: Scalar, lowest: Scalar, highest: Scalar) -> Scalar:
    value = value if value > lowest else lowest
    value = value if value < highest else highest
    return (value + TO_INTEGER) - TO_INTEGER


@jit
def round_columns(
    weights: Array, wanted: Array, steps: Array, lowest: Array, span: float, feedback: Array, levels: Array
) -> None:
    """Rounds a block of GPTQ's columns, the last first. All but `feedback` are float32 `[columns, rows]`.

    `wanted` starts as the weights with the corrections from earlier blocks, and ends as each weight's error.
    `feedback[j, k]` is how much of column j's error column k takes on. A level times its step is the rounded weight.
    Levels are the integers from `lowest` to `lowest + span` or, with a span of 0, the values of E2M1.
    """
    for column in range(weights.shape[0] - 1, -1, -1):
        own = wanted[column]
        own_steps = steps[column]
        own_levels = levels[column]
        if span:
            own_lowest = lowest[column]
            for row in range(own.size):
                least = own_lowest[row]
                own_levels[row] = _nearest_integer(own[row] / own_steps[row], least, least + f32(span))
        else:
            for row in range(own.size):
                own_levels[row] = _nearest_e2m1(own[row] / own_steps[row])
        own_weights = weights[column]
        for row in range(own.size):
            own[row] = own_weights[row] - own_levels[row] * own_steps[row]
        for later in range(column):
            share = feedback[column, later]
            corrected = wanted[later]
            for row in range(own.size):
                corrected[row] += share * own[row]
