"""Small models, and adapters for them that PEFT itself builds and saves."""

import warnings

import torch

from lazyckpt import Checkpoint
from tests.support import load_model, logits

_DENSE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 80,
}
_DENSE |= {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_ROUTED = _DENSE | {"num_experts_per_tok": 2, "num_local_experts": 3}
CONFIGS = {
    "llama": ("llama", _DENSE | {"attention_bias": True}),
    "tied": ("llama", _DENSE | {"tie_word_embeddings": True}),
    "gpt2": (
        "gpt2",
        {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "vocab_size": 80,
            "n_positions": 16,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "mixtral": ("mixtral", _ROUTED),
    "square-mixtral": ("mixtral", _ROUTED | {"intermediate_size": 32}),
    "qwen3-moe": ("qwen3_moe", _DENSE | {"num_experts_per_tok": 2, "num_experts": 3, "moe_intermediate_size": 16}),
    "gpt-oss": ("gpt_oss", _ROUTED | {"intermediate_size": 32}),
    "llama4": ("llama4_text", _ROUTED | {"intermediate_size": 32, "intermediate_size_mlp": 48}),
}


def tiny_model(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, sizes = CONFIGS[kind.removeprefix("fused-")]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder, save_original_format=not kind.startswith("fused-"))
    return folder


def train(model, folder, spread=0.1, save_options=None, **options):
    """Wraps a model, moves all that is trainable away from where it started, and saves the adapter."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, LoraConfig(**{"r": 2, "lora_alpha": 6} | options))
        with torch.no_grad():
            for parameter in wrapped.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * spread)
        wrapped.save_pretrained(folder, **(save_options or {}))
    return wrapped.eval()


def assert_merges(base, folder, vocabulary=None, spread=0.1, tolerance=1e-4, **options):
    """The merged model gives the logits of PEFT's unmerged one, and not the base's. Returns the report."""
    model = load_model(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    before = logits(model)
    expected = logits(train(model, folder / "adapter", spread, **options))
    allow = "tokenizer-mismatch" if vocabulary else None  # These adapters are saved without their tokenizer.
    report = Checkpoint.open(base).lora_merge(folder / "adapter", dtype="float32").save(folder / "merged", allow=allow)
    assert (expected - before).abs().max() > 30 * tolerance
    torch.testing.assert_close(logits(load_model(folder / "merged")), expected, atol=tolerance, rtol=0)
    return report
