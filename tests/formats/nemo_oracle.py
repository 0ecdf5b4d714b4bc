"""NF4 as NeMo computes it."""

import torch
from modelopt.torch.quantization.qtensor import NF4QTensor

GROUP = 64 * 256


def round_trip(weight):
    """ModelOpt's decoder fails beyond one group of scales, so it gets them one at a time."""
    packed, maxima = NF4QTensor.quantize(weight.bfloat16(), 64, 256)
    scales, factors, mean = NF4QTensor.double_quantization(maxima, 256, 8)
    pieces = [
        NF4QTensor((codes.numel() * 2,), torch.bfloat16, codes).dequantize(
            scale=scales[group], double_scale=factors[group : group + 1], scale_zeros=mean, block_sizes={-1: 64}
        )
        for group, codes in enumerate(packed._quantized_data.split(GROUP // 2))
    ]
    return torch.cat(pieces)[: weight.numel()].reshape(weight.shape).to(weight.dtype)
