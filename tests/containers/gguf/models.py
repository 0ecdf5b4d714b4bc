"""Tiny models of every type that goes to GGUF, with unusual settings, and small tokenizers for them."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import llama_tensors, load_model, write_checkpoint

VOCABULARY = 400
IDS = [(7 * position * position + 11) % VOCABULARY for position in range(40)]
PROSE = (Path(__file__).parent / "prose.txt").read_text()

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 3e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "initializer_range": 0.12,
}
_THETA = {"rope_type": "default", "rope_theta": 300.0}
_YARN = _THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 6.0, "low_freq_factor": 1.5, "high_freq_factor": 9.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_LATE_EXPERTS = {
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "num_nextn_predict_layers": 0,
}
_HYBRID = {
    "rms_norm_eps": 1e-6,  # transformers has this built in for queries and keys, where llama.cpp takes the setting.
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": _THETA | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "final_logit_softcapping": 6.0}
_LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "long_factor": [1.0, 1.5, 2.0, 4.0, 5.0, 7.0],
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 1.9],
}
SETTINGS = {
    "llama": {
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": _THETA | _LLAMA3 | {"original_max_position_embeddings": 100},
    },
    "mistral": {"head_dim": 32, "sliding_window": None, "rope_parameters": _YARN},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "granite": {
        "attention_multiplier": 0.11,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.5,
        "tie_word_embeddings": True,
    },
    "smollm3": {"num_hidden_layers": 5},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 32, "rope_parameters": _THETA | {"rope_type": "linear", "factor": 3.0}},
    "qwen3_moe": {**_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 64},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "num_hidden_layers": 3},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 7,
        "rope_parameters": {
            "full_attention": _THETA | {"rope_type": "linear", "factor": 8.0},
            "sliding_attention": _THETA | {"rope_theta": 70.0},
        },
    },
    "phi3": {
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": _THETA | _LONG,
    },
    "olmo2": {},
    "glm4_moe": {
        **_LATE_EXPERTS,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": _THETA | {"partial_rotary_factor": 0.25},
    },
    "deepseek_v3": {
        **_LATE_EXPERTS,
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,  # The latents' norms have this in transformers, whatever the config says.
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "norm_topk_prob": False,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 3, "sliding_window": 8},
}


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


def config_of(model_type, **changes):
    from transformers import AutoConfig

    settings = json.dumps(_COMMON | {"rope_parameters": _THETA} | SETTINGS[model_type] | changes)
    return AutoConfig.for_model(model_type, **json.loads(settings))


def write_model(folder, model_type, dtype=torch.float32, *, fused=False, **changes):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = perturbed(AutoModelForCausalLM.from_config(config_of(model_type, **changes)))
    model.to(dtype).save_pretrained(folder, save_original_format=not fused)
    return add_tokenizer(folder)


def write_llama(folder, hidden=256, mlp=512, layers=2, **settings):
    """Without transformers."""
    tensors, config = llama_tensors(hidden, mlp, layers, VOCABULARY)
    return add_tokenizer(write_checkpoint(folder, tensors, config | settings))


def transformers_logits(folder):
    model = load_model(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
