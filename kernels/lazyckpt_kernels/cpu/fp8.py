"""FP8 (E4M3) encoders and the decoder. An encoder sets `invalid[0]` when it meets NaN or infinity."""

from lazyckpt_kernels.cpu.numerics import (
    E4M3_MAX,
    INFINITY_BITS,
    Array,
    Scalar,
    amax_bits,
    bits_of,
    f32,
    float_of,
    inline,
    jit,
    load,
    narrow,
    round_like,
    to_e4m3,
    u32,
)

# Keeps the multiplier of a nearly zero block, and its reciprocal, finite and normal.
_LARGEST_MULTIPLIER = f32(2.0**126)


@inline
def _encode_multiplied(values: Array, multiplier: Scalar, codes: Array) -> None:
    for index in range(values.size):
        codes[index] = to_e4m3(load(values, index) * multiplier)


@jit
def encode_rows(weight: Array, epsilon: float, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to FP8 with a scale for each row, rounding to the weight's type as compressed-tensors does."""
    for row in range(weight.shape[0]):
        values = weight[row]
        out = codes[row]
        largest = amax_bits(values, 0)
        if largest >= u32(INFINITY_BITS):
            invalid[0] = 1
        scale = round_like(weight, float_of(largest) / E4M3_MAX)
        scale = f32(epsilon) if scale == 0 else scale
        scales[row] = narrow(scales, scale)
        for index in range(values.size):
            out[index] = to_e4m3(round_like(weight, load(values, index) / scale))


@jit
def encode_rows_multiplied(weight: Array, codes: Array, multipliers: Array, invalid: Array) -> None:
    """Quantizes to FP8 in Grok's layout, which stores 448 / amax for each row for the decoder to divide by."""
    for row in range(weight.shape[0]):
        largest = amax_bits(weight[row], 0)
        if largest >= u32(INFINITY_BITS):
            invalid[0] = 1
        multiplier = min(E4M3_MAX / float_of(largest), _LARGEST_MULTIPLIER) if largest else f32(1)
        multipliers[row] = multiplier
        _encode_multiplied(weight[row], multiplier, codes[row])


@jit
def encode_blocks(
    weight: Array, height: int, width: int, power_of_two: int, codes: Array, scales: Array, invalid: Array
) -> None:
    """Quantizes to FP8 by blocks as transformers does: times 448 * (1 / amax), storing the reciprocal."""
    rows = weight.shape[0]
    for band in range(scales.shape[0]):
        top = band * height
        bottom = min((band + 1) * height, rows)
        # Row by row, so that memory is read in order; `band_scales` holds amax, then the multiplier.
        band_scales = scales[band]
        for block in range(band_scales.size):
            band_scales[block] = 0
        for row in range(top, bottom):
            for block in range(band_scales.size):
                largest = amax_bits(weight[row, block * width : (block + 1) * width], 0)
                if largest >= u32(INFINITY_BITS):
                    invalid[0] = 1
                band_scales[block] = max(band_scales[block], float_of(largest))
        for block in range(band_scales.size):
            amax = band_scales[block]
            multiplier = min(f32(1) / amax * E4M3_MAX, _LARGEST_MULTIPLIER) if amax > 0 else f32(1)
            if power_of_two and amax > 0:
                multiplier = min(f32(1) / _ceil_power_of_two(amax / E4M3_MAX), _LARGEST_MULTIPLIER)
            band_scales[block] = multiplier
        for row in range(top, bottom):
            for block in range(band_scales.size):
                left = block * width
                right = (block + 1) * width
                _encode_multiplied(weight[row, left:right], band_scales[block], codes[row, left:right])
        for block in range(band_scales.size):
            band_scales[block] = f32(1) / band_scales[block]


@inline
def _ceil_power_of_two(value: Scalar) -> Scalar:
    return float_of(u32(u32(bits_of(value) + u32(0x7FFFFF)) & u32(INFINITY_BITS)))


@jit
def decode(codes: Array, scales: Array, height: int, width: int, first_row: int, divide: int, out: Array) -> None:
    """Dequantizes FP8 `[batch, rows, columns]` by a float32 grid. Row 0 is row `first_row` of its block."""
    for batch in range(codes.shape[0]):
        for row in range(codes.shape[1]):
            row_scales = scales[batch, (first_row + row) // height]
            for block in range(row_scales.size):
                left = block * width
                right = (block + 1) * width
                values = codes[batch, row, left:right]
                target = out[batch, row, left:right]
                scale = row_scales[block]
                if divide:
                    for index in range(values.size):
                        target[index] = narrow(out, load(values, index) / scale)
                else:
                    for index in range(values.size):
                        target[index] = narrow(out, load(values, index) * scale)
