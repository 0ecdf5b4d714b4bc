"""Tiny models of every type that goes to GGUF, with unusual settings, and small tokenizers for them."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.containers.gguf.tiny import decoders as tiny_decoders
from tests.containers.gguf.tiny import encoders, multimodal, recent
from tests.settings_judge import IDS, VOCABULARY, auto_class_of, config_from, logits_of, random_model
from tests.support import llama_tensors, load_model, read_config, write_checkpoint

PROSE = (Path(__file__).parent / "prose.txt").read_text()

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "rope_parameters": tiny_decoders.THETA,
}
SETTINGS = tiny_decoders.SETTINGS | recent.SETTINGS | multimodal.TEXT_SETTINGS | recent.TEXT_SETTINGS
SETTINGS |= encoders.SETTINGS
WRAPPERS = multimodal.WRAPPERS | recent.WRAPPERS
RUNNABLE = [*tiny_decoders.SETTINGS, *recent.SETTINGS, *encoders.SETTINGS, *WRAPPERS]
"""The model types that transformers runs on text."""


__all__ = ["IDS", "VOCABULARY"]


def sampled(cases, *sample):
    """As parameters. All but the sample are left to `make sweep`."""
    return [pytest.param(case, marks=() if case in sample else pytest.mark.sweep) for case in cases]


@functools.cache
def _trained_bpe():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 3, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return tokenizer.to_str()


def add_tokenizer(folder):
    (folder / "tokenizer.json").write_text(_trained_bpe())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def perturbed(model):
    """Norms start as ones and biases as zeros, which would hide a wrong place or order."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 or name.endswith("bias") or not tensor.any():
                tensor += torch.randn_like(tensor) * 0.3
    return model.eval()


def settings_of(model_type, **changes):
    """A tiny model's config.json. In a multimodal one, `changes` are to the language model."""
    from transformers import CONFIG_MAPPING

    if model_type in WRAPPERS:
        text_type, rest = WRAPPERS[model_type]
        return {"model_type": model_type, "text_config": settings_of(text_type, **changes), **rest}
    config_class = CONFIG_MAPPING[model_type]
    fields = [field.name for field in dataclasses.fields(config_class)]
    spelled = {config_class.attribute_map.get(key, key): value for key, value in _COMMON.items()}
    common = {key: value for key, value in spelled.items() if key in fields}
    epsilons = {key: 3e-3 for key in fields if "norm_eps" in key}
    return {"model_type": model_type} | common | epsilons | SETTINGS[model_type] | changes


def config_of(model_type, **changes):
    return config_from(settings_of(model_type, **changes))


def write_model(folder, model_type, dtype=torch.float32, *, fused=False, **changes):
    random_model(config_of(model_type, **changes)).to(dtype).save_pretrained(folder, save_original_format=not fused)
    return add_tokenizer(folder)


def as_published(config):
    """A config as transformers saved it, with the further keys of published ones, without which the converter errs."""
    if "text_config" in config:
        return config | {"text_config": as_published(config["text_config"])}
    added = {"full_attention_interval": 3}
    if config["model_type"] in ("deepseek_v3", "glm4_moe_lite", "sarvam_mla", "minimax_m2", "dots1"):
        added["scoring_func"] = "sigmoid"
    if config["model_type"] == "granitemoehybrid":
        added["layer_types"] = [{"full_attention": "attention"}.get(kind, "mamba") for kind in config["layer_types"]]
    return config | added | (tiny_decoders.ALSO_PUBLISHED | recent.ALSO_PUBLISHED).get(config["model_type"], {})


def write_llama(folder, hidden=256, mlp=512, layers=2, **settings):
    """Without transformers."""
    tensors, config = llama_tensors(hidden, mlp, layers, VOCABULARY)
    return add_tokenizer(write_checkpoint(folder, tensors, config | settings))


def transformers_logits(folder):
    from transformers import AutoConfig

    stated = read_config(folder)
    if "text_config" in stated and "vision_config" not in stated:  # Read back from a GGUF. The default tower is large.
        config = config_from(stated | WRAPPERS[stated["model_type"]][1])
        model, found = auto_class_of(config).from_pretrained(
            folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not found["unexpected_keys"]
        assert not [name for name in found["missing_keys"] if "language_model" in name or "lm_head" in name]
        return logits_of(model)
    auto_class = auto_class_of(AutoConfig.from_pretrained(folder))
    return logits_of(load_model(folder, auto_class, dtype=torch.float32, attn_implementation="eager"))


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
