"""The tensors of a format that is recognised, and not decoded."""

import torch


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape).to(dtype)


E4M3 = torch.float8_e4m3fn
MODELOPT = {"weight": zeros(8, 16), "weight_scale": zeros(8, 2, dtype=E4M3), "weight_scale_2": torch.ones(())}
