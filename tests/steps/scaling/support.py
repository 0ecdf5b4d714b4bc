"""Models whose channels are scaled by large random factors, with or without quantizing them."""

from dataclasses import replace

import numpy as np
import torch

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


def logits_of(checkpoint, folder):
    checkpoint.save(folder)
    return logits(load_model(folder, dtype=torch.float32))


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def largest_distance(checkpoint, reference):
    """The largest relative error of any tensor, as they are stored."""
    assert sorted(checkpoint) == sorted(reference)
    return max(distance(checkpoint[name].torch(), reference[name].torch()) for name in reference)
