"""The values in older configs that transformers rewrites on loading, and so saves otherwise than it found them."""

from typing import Any

from lazyckpt.architectures.configs import Config

RENAMED_LAYER_TYPES = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    **dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), "indexed_attention"),
}
_LAYER_LISTS = ("layer_types", "layers_block_type", "mtp_layer_types")


def modernized(section: Config) -> Config:
    """One section of a config, with outdated values replaced as transformers replaces them."""
    lists = {key: section[key] for key in _LAYER_LISTS if isinstance(section.get(key), list)}
    renamed = {key: [RENAMED_LAYER_TYPES.get(str(kind), kind) for kind in kinds] for key, kinds in lists.items()}
    return {**section, **renamed, **_of_model_type(section)}


def _of_model_type(section: Config) -> dict[str, Any]:
    match section:
        case {"model_type": "gemma", "hidden_act": "gelu"}:
            return {"hidden_act": "gelu_pytorch_tanh"}
        case {"model_type": "paligemma", "text_config": dict(text)} if text.get("use_bidirectional_attention") is None:
            return {"text_config": text | {"use_bidirectional_attention": True}}
        case {"model_type": "minimax_m2", "rotary_dim": int(rotated), "head_dim": int(size)} if size:
            return {"partial_rotary_factor": section.get("partial_rotary_factor", rotated / size)}
    return {}
