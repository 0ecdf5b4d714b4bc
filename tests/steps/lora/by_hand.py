"""Adapters written tensor by tensor, for layouts and faults that PEFT does not produce."""

import json

from safetensors.torch import save_file

from tests.support import weights

PREFIX = "base_model.model."


def pair(module, rows, columns, rank=2, seed=0, names=("lora_A", "lora_B"), scale=0.2, **options):
    return {
        f"{module}.{names[0]}.weight": weights(rank, columns, seed=2 * seed + 100, scale=scale, **options),
        f"{module}.{names[1]}.weight": weights(rows, rank, seed=2 * seed + 101, scale=scale, **options),
    }


def product(factors):
    down, up = list(factors.values())[:2]
    return up.flatten(1).float() @ down.flatten(1).float()


def plus(weight, factors, scale, dtype=None):
    return (weight.float() + product(factors).reshape(weight.shape) * scale).to(dtype or weight.dtype)


def write_adapter(folder, tensors, **config):
    """In PEFT's layout, with rank 2 and scale 2 unless `config` says otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config))
    return folder


def on_every_linear(tensors, **options):
    linear = [(name.removesuffix(".weight"), *weight.shape) for name, weight in tensors.items() if "_proj." in name]
    return {
        key: factor
        for seed, (module, rows, columns) in enumerate(linear)
        for key, factor in pair(PREFIX + module, rows, columns, seed=seed, **options).items()
    }


PAIR = pair(f"{PREFIX}model.layers.0.self_attn.q_proj", 128, 128)
"""Fits the small Llama."""
