"""Models whose channels are scaled by large random factors, with or without quantizing them."""

import json
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file

from lazyckpt import Checkpoint
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import INT8
from lazyckpt.graph.stored import constant
from lazyckpt.model import ROOT, Dense
from lazyckpt.model.channel_scaling import ChannelScaling
from lazyckpt.model.folds import folds_of
from lazyckpt.model.rescaling import Rescaling
from tests.support import llama_tensors, load_model, logits, weights, write_checkpoint


def scaled(checkpoint, seed=0):
    """The dense checkpoint with every fold scaled by factors from 1/4 to 4, as GPTQ leaves it but for rounding."""
    model, generator = checkpoint._model, np.random.default_rng(seed)
    root = model.root
    exponents = ((fold, generator.integers(-16, 17, len(fold.rows), np.int8)) for fold in folds_of(root))
    scaling = ChannelScaling.of((fold, constant(values, INT8)) for fold, values in exponents)
    change = Rescaling(None, scaling, root.weights)
    changed = (Dense(name, cast(change.weight(name, one.node), one.dtype, name)) for name, one in root.dense.items())
    return Checkpoint(model.with_components({ROOT: replace(root.replacing(changed), scaling=scaling)}))


def write_original(folder, dtype=torch.float32, seed=0):
    """A Llama with grouped-query attention, biases, and norms whose entries differ widely."""
    tensors, config = llama_tensors(dtype=dtype)
    for number, name in enumerate(list(tensors), start=100 * seed):
        if "k_proj" in name or "v_proj" in name:
            tensors[name] = tensors[name][:64].clone()
        if "self_attn" in name:
            tensors[name.replace("weight", "bias")] = weights(len(tensors[name]), seed=number, dtype=dtype, scale=0.2)
        if "layernorm" in name:
            tensors[name] = weights(128, seed=number, dtype=torch.float32, scale=0.7).exp().to(dtype) / 2
    return write_checkpoint(folder, tensors, config | {"num_key_value_heads": 2, "attention_bias": True})


def write_adapter(folder, base, *, whole=(), scale=0.1, **settings):
    """LoRA factors for every linear layer, and new values for the tensors in `whole`."""
    tensors = {}
    for seed, name in enumerate(base):
        module, shape = f"base_model.model.{name.removesuffix('.weight')}", base[name].shape
        if name in whole:
            tensors[f"base_model.model.{name}"] = weights(*shape, seed=seed, dtype=torch.float32, scale=0.3)
        elif name.endswith("_proj.weight"):
            tensors[f"{module}.lora_A.weight"] = weights(4, shape[1], seed=seed, dtype=torch.float32, scale=scale)
            tensors[f"{module}.lora_B.weight"] = weights(shape[0], 4, seed=seed + 99, dtype=torch.float32, scale=scale)
            vector = weights(shape[0], seed=seed, dtype=torch.float32, scale=0.1)
            if settings.get("use_dora"):
                tensors[f"{module}.lora_magnitude_vector"] = 0.6 + vector
            if settings.get("lora_bias") and "self_attn" in name:
                tensors[f"{module}.lora_B.bias"] = vector
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))
    return folder


def logits_of(checkpoint, folder):
    checkpoint.save(folder)
    return logits(load_model(folder, dtype=torch.float32))


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def largest_distance(checkpoint, reference):
    """The largest relative error of any tensor, as they are stored."""
    assert sorted(checkpoint) == sorted(reference)
    return max(distance(checkpoint[name].torch(), reference[name].torch()) for name in reference)
