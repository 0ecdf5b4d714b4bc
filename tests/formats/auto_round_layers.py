"""Packs layers with AutoRound. It runs as a process of its own, since importing AutoRound patches transformers.

python auto_round_layers.py OUT JSON, where JSON lists the arguments of `packed` for each layer.
"""

import json
import sys

import torch
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing


def packed(packing, bits, group_size, sym, inputs):
    """A layer's tensors, the weight that AutoRound computes with, and the weight before rounding."""
    torch.manual_seed(bits)
    linear = torch.nn.Linear(inputs, 64, bias=False)
    original = linear.weight.detach().clone()
    size = inputs if group_size == -1 else group_size
    scales = torch.stack([part.abs().amax(1) for part in original.split(size, 1)], 1) / (2 ** (bits - 1) - 0.5)
    scales = scales.half().float()
    zeros = 2 ** (bits - 1) - torch.randint(0, 1 if sym else 2, scales.shape).float()
    steps, middles = (values.repeat_interleave(size, 1)[:, :inputs] for values in (scales, zeros))
    linear.weight.data = ((original / steps + middles).round().clamp(0, 2**bits - 1) - middles) * steps
    kind = dynamic_import_quant_linear_for_packing(packing, bits, group_size, sym)
    if "awq" in packing:
        layer = kind.from_linear(linear, bits, group_size, scales=scales.t(), zeros=zeros.t(), device="cpu")
        expected = linear.weight.detach().half()
    else:
        layer = kind(bits, group_size, inputs, 64, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, None, device="cpu")
        # Its forward pass lacks a last group that is short.
        is_whole = inputs % size == 0
        expected = layer(torch.eye(inputs)).t().half() if is_whole else linear.weight.detach().half()
    tensors = {part: tensor.contiguous() for part, tensor in layer.state_dict().items()}
    return tensors, expected.contiguous(), original


if __name__ == "__main__":
    torch.save([packed(*arguments) for arguments in json.loads(sys.argv[2])], sys.argv[1])
