"""Tiny multimodal models: the language model's type and settings, and a tower that is as small as it can be."""

from tests.containers.gguf.tiny.decoders import EXPERTS, LATE_EXPERTS, THETA

_VIT = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "image_size": 16}
_VIT |= {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0]}


def _mrope(*sections, **more):
    return {"rope_parameters": THETA | {"mrope_section": list(sections), **more}}


_GLM = _mrope(2, 1, 1, partial_rotary_factor=0.5)
TEXT_SETTINGS = {
    "qwen2_vl_text": {"rms_norm_eps": 1e-8, **_mrope(2, 3, 3)},
    "qwen2_5_vl_text": {"rms_norm_eps": 1e-8, **_mrope(2, 3, 3)},
    "qwen3_vl_text": {"head_dim": 32, **_mrope(6, 5, 5)},
    "qwen3_vl_moe_text": {"head_dim": 32, **EXPERTS, **_mrope(6, 5, 5)},
    "glm4v_text": _GLM,
    "glm_ocr_text": _mrope(2, 3, 3, partial_rotary_factor=1.0),
    "glm4v_moe_text": LATE_EXPERTS | _GLM,
}
"""Of the language models that transformers runs only beside a tower."""

WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": _VIT, "mm_tokens_per_image": 4}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN3}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN3}),
    "qwen2_vl": ("qwen2_vl_text", {"vision_config": _QWEN | {"embed_dim": 16, "hidden_size": 64}}),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"vision_config": _QWEN | {"fullatt_block_indexes": [0]}}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": _DEEPSTACK}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": _DEEPSTACK}),
    "glm4v": ("glm4v_text", {"vision_config": _QWEN}),
    "glm4v_moe": ("glm4v_moe_text", {"vision_config": _QWEN}),
    "glm_ocr": ("glm_ocr_text", {"vision_config": _QWEN}),
    "exaone4_5": ("exaone4", {"vision_config": _QWEN | {"num_key_value_heads": 2}}),
    "llava": ("mistral", {"vision_config": _VIT}),
    "mistral3": ("ministral3", {"vision_config": _VIT | {"head_dim": 8}}),
    "idefics3": ("llama", {"vision_config": _VIT, "pad_token_id": 0}),
    "smolvlm": ("llama", {"vision_config": _VIT, "pad_token_id": 0}),
    "kimi_k25": ("deepseek_v3", {"vision_config": _VIT, "projection_hidden_size": 16}),
}
"""For each multimodal type, the type of its language model, and the rest of its config."""
