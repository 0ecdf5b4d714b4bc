"""What each format makes of a weight, encoded and decoded, in plain torch on whole tensors."""

import torch

F8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_fp8(values):
    return values.clamp(-448, 448).to(F8)


def to_e2m1(values):
    """Nearest; on a tie, the even code."""
    distances = (values.float().abs()[..., None] - E2M1).abs()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    return E2M1[order[distances[..., order].argmin(-1)]] * values.float().sign()


def groups(weight, size):
    grouped = weight.reshape(len(weight), -1, size)
    return grouped, grouped.abs().amax(-1, keepdim=True)


def fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    return to_fp8(weight / scale).to(weight.dtype) * scale


def fp8_block(weight):
    blocks = weight.float().reshape(len(weight) // 32, 32, -1, 32)
    multiplier = 448 / blocks.abs().amax((1, 3), keepdim=True)
    return (to_fp8(blocks * multiplier).float() * (1 / multiplier)).reshape(weight.shape).to(weight.dtype)


def fp8_grok(weight):
    scale = torch.tensor(448.0) / weight.float().abs().amax(1, keepdim=True)
    return (to_fp8(weight.float() * scale).float() / scale).to(weight.dtype)


def integer(bits):
    def rounded(weight):
        grouped, amax = groups(weight, 32)
        scale = amax / (2 ** (bits - 1) - 0.5)
        return ((grouped / scale).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round() * scale).reshape(weight.shape)

    return rounded


def nf4(weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    # As one row: bitsandbytes' AVX-512 decoder misreads blocks that cross rows.
    return dequantize_4bit(*quantize_4bit(weight.reshape(-1), quant_type="nf4", blocksize=64)).reshape(weight.shape)


def mxfp4(weight):
    grouped, amax = groups(weight.float(), 32)
    significand, exponent = torch.frexp(amax)
    scale = 2.0 ** (exponent - 3 + (significand >= 0.875))
    return (to_e2m1(grouped / scale) * scale).reshape(weight.shape).to(weight.dtype)


def nvfp4(weight):
    grouped, amax = groups(weight, 16)
    overall = (2688 / weight.abs().max().reshape(1)).float()
    step = to_fp8(overall * (amax / 6)).float() / overall
    return (to_e2m1(grouped / step) * step).reshape(weight.shape).to(weight.dtype)


FORMATS = {
    "fp8": (fp8, {}),
    "fp8-block": (fp8_block, {"block_size": 32}),
    "fp8-grok": (fp8_grok, {}),
    "int4": (integer(4), {"group_size": 32}),
    "int8": (integer(8), {"group_size": 32}),
    "nf4": (nf4, {}),
    "mxfp4": (mxfp4, {}),
    "nvfp4": (nvfp4, {}),
}
