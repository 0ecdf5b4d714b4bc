"""The record of each model type, by the `model_type` of its config.

Its head and experts come from the table that is generated from transformers. Listed here is what no loader tells.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.record import Architecture, Cycle, ExpertLayout, Shaped
from lazyckpt.architectures.transformers_table import facts_of

_INPUTS_FIRST = Architecture(stacks_inputs_first=True, tells_peft_inputs_first=True)
_GPT_OSS = replace(
    _INPUTS_FIRST,
    experts=ExpertLayout(transposed=True, methods=()),
    interleaves_gate_and_up=True,
    packs_whole_stacks=True,
)
_LLAMA4 = Architecture(
    experts=ExpertLayout(transposed=True, methods=("compressed-tensors", "bitsandbytes")),
    stacks_inputs_first=True,
    runs_every_expert=True,
)
_GEMMA2_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}

# Model types that share a record are listed together.
_RECORDS = {
    "llama": Architecture(config_defaults={"num_attention_heads": 32}),
    "mistral": Architecture(config_defaults={"num_attention_heads": 32, "num_key_value_heads": 8}),
    "gemma": Architecture(config_defaults={"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256}),
    "gemma2": Architecture(config_defaults=_GEMMA2_HEADS),
    "gemma3": Architecture(rope_varies_by_layer=True),
    # It makes a constant in the dtype of the router's `weight`, which a packed layer lacks and FP8 rounds to zero.
    "gemma3n gemma3n_text": Architecture(rope_varies_by_layer=True, handled_by_vllm={"modality_router": ()}),
    # It reorders the rows of each of these tensors by head, which spoils a shape or a global scale.
    "bloom": Architecture(handled_by_vllm={"query_key_value": ("fp8", "fp8-block", "mxfp4")}),
    "gemma3_text": Architecture(
        rope_varies_by_layer=True,
        config_defaults=_GEMMA2_HEADS | {"rope_theta": 1e6, "max_position_embeddings": 131072},
    ),
    "cosmos3_omni": Architecture(towers=("blocks.", "deepstack_merger_list.")),
    # Its default config does not build, so the generated table lacks it.
    "qwen3_omni_moe": Architecture(experts=ExpertLayout()),
    "aria aria_text ergo openai_privacy_filter": _INPUTS_FIRST,
    "gpt_oss": _GPT_OSS,
    "llama4 llama4_text": _LLAMA4,
}


def _attention_cycle(period: int, period_key: str = "", usual: str = "sliding_attention") -> dict[str, Any]:
    return {"layer_cycles": (Cycle("layer_types", period, usual, "full_attention", period_key),)}


def _derived(*keys: str) -> dict[str, Any]:
    return {"derived_layer_lists": keys}


# What editing needs to know. These fields add to a record, and a model type may be in several lines.
_LAYERS_AND_TEXT: dict[str, dict[str, Any]] = {
    "gemma2 gpt_oss vaultgemma": _attention_cycle(2),
    "gemma3_text": _attention_cycle(6, "sliding_window_pattern"),
    "cohere2": _attention_cycle(4, "sliding_window_pattern"),
    "olmo3": _attention_cycle(4),
    "qwen3_next qwen3_5_text qwen3_5_moe_text": _attention_cycle(4, "full_attention_interval", "linear_attention"),
    "llama4_text smollm3": {"layer_cycles": (Cycle("no_rope_layers", 4, 1, 0, "no_rope_layer_interval"),)},
    """axk1 axk2 ergo ernie4_5_vl_moe_text glm4_moe_lite hy_v3 laguna minicpm5_moe step3p5
    unlimited_ocr_text""": _derived("mlp_layer_types"),
    """cwm diffusion_gemma_text flint gemma4_unified_text granite_swa granitemoe_swa inkling_text kolibri1 lara_mini
    lfm3 olmo_hybrid qwen4_exp_text qwen4_moe_text qwen4_text ultrabert""": _derived("layer_types"),
    "beam deepseek_v4 glm5_next_text kimi_linear mimo_v2_flash": _derived("layer_types", "mlp_layer_types"),
    "hy_v4 hy_v4_vl_text": _derived("mlp_layer_types", "indexer_types"),
    "muse_glimmer_text muse_spark_text": _derived("layer_types", "layer_rope_theta"),
    "gpt_neo": _derived("attention_layers"),
    "nemotron_h": _derived("layers_block_type"),
    "reformer": _derived("attn_layers"),
    "gemma4_text gemma4_unified_text": {"last_layer_type": "full_attention"},
    "diffllama modernbert modernbert-decoder rwkv": {"goes_by_layer_number": True},
    "falcon_h1 falcon_mamba mamba mamba2 nemotron_h": {"refused_by_peft": ("out_proj",)},
    "minimax zamba": {"scales_by_depth": True},
    "qwen2_vl_text qwen2_5_vl_text": {"text_type": "qwen2"},
    "qwen3_vl_text": {"text_type": "qwen3"},
    "qwen3_vl_moe_text": {"text_type": "qwen3_moe", "text_settings": {"norm_topk_prob": True}},
}

KNOWN = {
    model_type: replace(record, model_type=model_type)
    for model_types, record in _RECORDS.items()
    for model_type in model_types.split()
}


def architecture_of(model_type: object, tensors: Mapping[str, Shaped]) -> Architecture:
    """Looks up the `Architecture` of a model type, or guesses it from the tensors if no type is given."""
    if not model_type:
        return _guess(tensors)
    return _record_of(str(model_type))


@functools.lru_cache(maxsize=32)
def _record_of(model_type: str) -> Architecture:
    record = KNOWN.get(model_type) or Architecture(model_type)
    for model_types, fields in _LAYERS_AND_TEXT.items():
        if model_type in model_types.split():
            record = replace(record, **fields)
    facts = facts_of(model_type)
    if facts is None:
        return record
    if facts.experts and record.experts is None:
        gate, up, down = facts.experts
        record = replace(record, experts=ExpertLayout(gate, up, down))
    return replace(record, conv1d="conv1d" in facts.modules, other_tied_heads=tuple(facts.heads))


def _guess(tensors: Mapping[str, Shaped]) -> Architecture:
    # No other model has biases on fused experts under these names.
    if any(name.endswith(("experts.gate_up_proj_bias", "mlp.mlp1_bias")) for name in tensors):
        return Architecture(interleaves_gate_and_up=True, packs_whole_stacks=True)
    # GPT-2's fused query, key and value are three times as wide as they are tall.
    attention = (tensor.shape for name, tensor in tensors.items() if name.endswith("c_attn.weight"))
    if any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in attention):
        return Architecture(conv1d=True)
    return Architecture()
