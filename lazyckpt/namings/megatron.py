"""How Megatron Core and NeMo lay a Llama-style model out: layers stacked, and the matrices of a layer fused.

See `GPTModel`, `SelfAttention` and `MLP` in https://github.com/NVIDIA/Megatron-LM/tree/main/megatron/core
"""

import re
from collections.abc import Mapping
from typing import Any

from lazyckpt.graph.node import Node
from lazyckpt.graph.views import reshape, sliced
from lazyckpt.namings.meta import head_size

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# By transformers' names. Those of a layer have a spelling for Transformer Engine's modules, and then one for torch's.
_OUTER_NAMES = {
    "model.embed_tokens.weight": "embedding.word_embeddings.weight",
    "model.norm.weight": "decoder.final_layernorm.weight",
    "lm_head.weight": "output_layer.weight",
}
_LAYER_NAMES = {
    "self_attn.q_proj": ["self_attention.linear_qkv."],
    "self_attn.k_proj": ["self_attention.linear_qkv."],
    "self_attn.v_proj": ["self_attention.linear_qkv."],
    "self_attn.o_proj": ["self_attention.linear_proj."],
    "self_attn.q_norm": ["self_attention.q_layernorm."],
    "self_attn.k_norm": ["self_attention.k_layernorm."],
    "mlp.gate_proj": ["mlp.linear_fc1."],
    "mlp.up_proj": ["mlp.linear_fc1."],
    "mlp.down_proj": ["mlp.linear_fc2."],
    "input_layernorm": ["self_attention.linear_qkv.layer_norm_", "input_layernorm."],
    "post_attention_layernorm": ["mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."],
}
_IN_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<module>.+)\.(?P<leaf>weight|bias)")
_MOST_PADDING = 8192  # The vocabulary is rounded up to 128 rows for each rank that shares it.
_STACKED = re.compile(r"decoder\.layers\.\D")
# Settings of Megatron's arguments or NeMo's config under which the same tensors mean another model.
_OTHER_ARITHMETIC = ("rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p")


def names_for(name: str) -> list[str]:
    """The tensors here that may hold one of transformers."""
    found = _IN_LAYER.fullmatch(name)
    if found is None:
        return [_OUTER_NAMES[name]] if name in _OUTER_NAMES else []
    starts = ("decoder.layers.", f"decoder.layers.{found['layer']}.")
    return [start + module + found["leaf"] for start in starts for module in _LAYER_NAMES.get(found["module"], ())]


def part_for(name: str, own_name: str, node: Node, sizes: Mapping[str, Any]) -> Node | None:
    """The tensor `name` of transformers, out of the one that holds it. None if that does not fit the `sizes`."""
    found = _IN_LAYER.fullmatch(name)
    if found is None:
        vocabulary = sizes.get("vocab_size", 0)
        is_padded = len(node.shape) == 2 and 0 < node.shape[0] - vocabulary < _MOST_PADDING
        return _rows(node, 0, vocabulary) if is_padded else node
    if _STACKED.match(own_name):
        layer = int(found["layer"])
        if len(node.shape) < 2 or not layer < node.shape[0] == sizes.get("num_hidden_layers"):
            return None
        node = reshape(_rows(node, layer, layer + 1), node.shape[1:])
    if not node.shape:
        return None
    projection = found["module"].rpartition(".")[2]
    if projection in ("gate_proj", "up_proj"):
        half, odd = divmod(node.shape[0], 2)
        start = half if projection == "up_proj" else 0
        return None if odd else _rows(node, start, start + half)
    if projection in ("q_proj", "k_proj", "v_proj"):
        return _from_fused_attention(projection, node, sizes)
    return node


def has_vocabulary(own_name: str) -> bool:
    return own_name.endswith(("embedding.word_embeddings.weight", "output_layer.weight"))


def other_arithmetic(settings: Mapping[str, Any]) -> list[str]:
    """Those of a run's settings that transformers' model has no counterpart for."""
    found = [name for name in _OTHER_ARITHMETIC if settings.get(name) is True]
    return [*found, "layernorm1p"] if settings.get("normalization") == "layernorm1p" else found


def _from_fused_attention(projection: str, fused: Node, sizes: Mapping[str, Any]) -> Node | None:
    """The rows go by group: its query heads, then its key head, then its value head."""
    heads = sizes.get("num_attention_heads", 0)
    groups = sizes.get("num_key_value_heads", heads)
    size = head_size(sizes)
    if not heads or not size or heads % groups or fused.shape[0] != (heads + 2 * groups) * size:
        return None
    queries = heads // groups * size
    rows = {
        "q_proj": range(queries),
        "k_proj": range(queries, queries + size),
        "v_proj": range(queries + size, queries + 2 * size),
    }[projection]
    rest = fused.shape[1:]
    by_group = reshape(fused, (groups, queries + 2 * size, *rest))
    return reshape(sliced(by_group, [range(groups), rows, *map(range, rest)]), (groups * len(rows), *rest))


def _rows(node: Node, start: int, stop: int) -> Node:
    return sliced(node, [range(start, stop), *map(range, node.shape[1:])])
