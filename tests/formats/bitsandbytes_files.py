"""Checkpoints as bitsandbytes writes them."""

import bitsandbytes.functional as bnb
import torch


def serialized(weight, quant_type="nf4", **options):
    codes, state = bnb.quantize_4bit(weight, quant_type=quant_type, **options)
    parts = {f"a.weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    return {"a.weight": codes, **parts}


def eight_bit(weight):
    codes, maxima, _ = bnb.int8_vectorwise_quant(weight.half())
    return {"a.weight": codes, "a.SCB": maxima, "a.weight_format": torch.tensor(0, dtype=torch.uint8)}
