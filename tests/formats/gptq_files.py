"""Checkpoints as AutoGPTQ and AutoAWQ write them."""

import functools

import torch

from tests.formats.integer_cases import file_of
from tests.support import weights


@functools.cache
def quant_linear():
    return file_of("auto-gptq", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def gptq(bits=4, group_size=32, *, shuffled=False, rows=64, columns=160, dtype=torch.float16):
    """The stored tensors, their config, and the weight that AutoGPTQ's layer multiplies by."""
    layer = quant_linear()(bits, group_size, columns, rows, bias=False, weight_dtype=dtype)
    groups = layer.g_idx[integers(0, 1 << 30, columns).argsort()] if shuffled else layer.g_idx
    scales = weights(rows, len(layer.scales), dtype=dtype).abs() + 2.0**-12
    zeros = integers(1, 2**bits, *scales.shape).float()
    linear = torch.nn.Linear(columns, rows, bias=False)
    linear.weight.data = (integers(0, 2**bits, rows, columns) - zeros[:, groups]) * scales[:, groups]
    layer.pack(linear, scales.float(), zeros, groups)
    layer.scales = layer.scales.to(dtype)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": shuffled}
    tensors = {f"a.{name}": tensor for name, tensor in layer.state_dict().items()}
    return tensors, config, layer(torch.eye(columns, dtype=dtype)).T


def awq(group_size=32, rows=72, columns=160):
    groups = 1 if group_size == -1 else columns // group_size
    words = functools.partial(integers, -(2**31), 2**31)
    tensors = {"a.qweight": words(columns, rows // 8).int(), "a.qzeros": words(groups, rows // 8).int()}
    tensors["a.scales"] = weights(groups, rows, dtype=torch.float16).abs()
    tensors["a.scales"][0, :3] = torch.tensor([0, 6e-8, 4000])
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}
    decode = file_of("autoawq", "awq/utils/packing_utils.py")["dequantize_gemm"]
    return tensors, config, decode(*tensors.values(), 4, columns // groups).T
