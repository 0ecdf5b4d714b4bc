"""The record of each model type that goes to GGUF and back, by the `model_type` of its config.

A record is admitted once a tiny model gives transformers' logits in llama.cpp, with each setting changed in turn.
"""

from typing import Any

from lazyckpt.namings.gguf.families import (
    deepseek,
    deepseek4,
    encoders,
    gated,
    gemma,
    gemma4,
    glm,
    granite,
    hybrids,
    hyper_connected,
    indexed,
    layer_norm,
    llama,
    llama4,
    mamba,
    mixtures,
    olmo,
    qwen,
    qwen4,
    windowed,
)

_FAMILIES = (
    llama,
    qwen,
    gemma,
    granite,
    glm,
    deepseek,
    olmo,
    mixtures,
    layer_norm,
    encoders,
    gemma4,
    hybrids,
    hyper_connected,
    qwen4,
    deepseek4,
    mamba,
    indexed,
    gated,
    windowed,
    llama4,
)

RECORDS = {model_type: record for family in _FAMILIES for model_type, record in family.RECORDS.items()}
"""Of the types that share an architecture in llama.cpp, a file is read as the first that fits it."""

OTHER_NAMES = {"kimi_k2": "deepseek_v3", "exaone4_5_text": "exaone4"}
"""Model types of published configs that transformers runs as another."""

_MULTIMODAL = """
    exaone4_5 glm4v glm4v_moe glm_ocr idefics3 kimi_k25 llava mistral3 qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl
    qwen3_vl_moe smolvlm
    gemma4 gemma4_unified glm5_next qwen4_exp lfm2_vl llama4 minimax_m3_vl muse_glimmer step3p7
"""
MULTIMODAL: dict[str, dict[str, Any]] = {model_type: {} for model_type in _MULTIMODAL.split()}
"""The model types that hold a language model of `RECORDS`, each with the settings that it overrides in that one."""
MULTIMODAL["gemma3"] = {"final_logit_softcapping": None}  # Only the class for text alone applies the cap.
