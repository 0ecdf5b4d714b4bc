"""Inputs and checks that the tests of the four-bit float formats share."""

import copy

import torch

from tests.support import load_model, logits, weights

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TIES = (E2M1[1:] + E2M1[:-1]) / 2


def awkward(dtype, rows=24, columns=416):
    """Ordinary values, with ties and their neighbours, zero blocks, signed zeros, subnormals and a wide range."""
    weight, info = weights(rows, columns, dtype=dtype), torch.finfo(dtype)
    weight[1] = 0
    weight[2, ::2] = -0.0
    ties = torch.cat([TIES, torch.tensor([6.0]), -TIES, torch.tensor([-6.0])]).repeat(columns // 16).to(dtype)
    weight[3] = ties / 64
    weight[4] = torch.nextafter(ties, torch.zeros_like(ties)) / 64
    weight[5] = torch.nextafter(ties, 2 * ties) / 64
    weight[6] = weights(columns, dtype=dtype, scale=0.3) * info.tiny
    weight[7] = weights(columns, dtype=dtype, scale=3.0) * info.tiny
    weight[8] = torch.logspace(-9, 1, columns)
    weight[9, 32:64] = 0
    weight[10, ::3] = -info.tiny * info.eps
    weight[10, ::16] = 10.5
    weight[11] = torch.linspace(1.4, 2.1, columns)
    return weight


def unpack(codes):
    """E2M1 pairs as float32, the even element from the low nibble."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).long()
    return torch.cat([E2M1, -E2M1])[nibbles]


def tiny_model(folder, model_type, *, fused=False, auto="AutoModelForCausalLM", **settings):
    """Saves a random model of a real architecture. `fused` keeps the names and stacks that it has in memory."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.08)
    model.save_pretrained(folder, save_original_format=not fused)
    return folder


def weights_only(model):
    """compressed-tensors' fp8 also rounds activations, which a decoded checkpoint does not."""
    for module in model.modules():
        if getattr(module, "quantization_scheme", None):
            module.quantization_scheme.input_activations = None
    return model


def assert_loads_as_decoded(quantized, folder, load=load_model, run=logits, tolerance=0):
    """`tolerance`, relative in norm, is for a loader that does the same sums in another order."""
    quantized.save(folder / "quantized")
    quantized.dequantize().save(folder / "decoded")
    found, expected = run(weights_only(load(folder / "quantized"))), run(load(folder / "decoded"))
    assert expected.std() > 0.01
    assert float((found - expected).norm() / expected.norm()) <= tolerance
    return found
