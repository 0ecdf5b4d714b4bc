"""How Meta's and Mistral's own code lays a model out: its names, its rotary order, and how its ranks cut it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.architectures.record import Shaped
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import permute, reshape

MODEL_TYPES = ("llama", "mistral", "ministral", "ministral3", "mixtral")
"""Those whose own code rotates neighbouring features. Other models borrow the names without that."""

# By transformers' names. A layer's are without its prefix and `.weight`.
_OUTER_NAMES = {
    "model.embed_tokens.weight": "tok_embeddings.weight",
    "model.norm.weight": "norm.weight",
    "lm_head.weight": "output.weight",
}
_LAYER_NAMES = {
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
_IN_LAYER = re.compile(r"model\.(?P<layer>layers\.\d+)\.(?P<module>.+)\.weight")
_EXPERTS = "block_sparse_moe."
_FIRST_QUERY = "layers.0.attention.wq.weight"

_CUT_BY_ROWS = re.compile(r"(output|layers\.\d+\.(attention\.wq|feed_forward\.w[13]))\.weight")
_CUT_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_KEY_OR_VALUE = re.compile(r"layers\.\d+\.attention\.w[kv]\.weight")
_ON_EVERY_RANK = re.compile(r"(.*[._])?norm\.weight|(.*\.)?rope\.freqs")


def name_for(name: str) -> str | None:
    """What a tensor of transformers is called here, if it has a counterpart."""
    found = _IN_LAYER.fullmatch(name)
    if found is None:
        return _OUTER_NAMES.get(name)
    module = found["module"]
    if module.startswith(_EXPERTS):
        return f"{found['layer']}.feed_forward.{module.removeprefix(_EXPERTS)}.weight"
    return f"{found['layer']}.{_LAYER_NAMES[module]}.weight" if module in _LAYER_NAMES else None


def is_rotated(name: str) -> bool:
    return name.endswith(("attention.wq.weight", "attention.wk.weight"))


def pairs_to_halves(matrix: Node, head_size: int) -> Node:
    """Meta rotates each feature of a head with its neighbour, and transformers with the one half a head on."""
    rows, columns = matrix.shape
    pairs = reshape(matrix, (rows // head_size, head_size // 2, 2, columns))
    return reshape(permute(pairs, (0, 2, 1, 3)), matrix.shape)


def head_size(sizes: Mapping[str, Any]) -> int:
    """From what `read_sizes` gives. It is 0 if they do not say."""
    heads = sizes.get("num_attention_heads")
    return int(sizes.get("head_dim") or (sizes.get("hidden_size", 0) // heads if heads else 0))


def rank_count(tensors: Mapping[str, Shaped], sizes: Mapping[str, Any]) -> int | None:
    """How many ranks share the model, going by one rank's queries. None if that cannot be told."""
    query = tensors.get(_FIRST_QUERY)
    rows: int = head_size(sizes) * sizes.get("num_attention_heads", 0)
    if query is None or len(query.shape) != 2 or not 0 < query.shape[0] <= rows or rows % query.shape[0]:
        return None
    return rows // query.shape[0]


class RankCut(NamedTuple):
    axis: int
    copies: int = 1
    """How many neighbouring ranks hold the same part."""


def cut_of(name: str, shape: Shape, ranks: int, sizes: Mapping[str, Any]) -> RankCut | None:
    """How the ranks share a tensor, of which each holds `shape`. None if that is not known."""
    if _ON_EVERY_RANK.fullmatch(name):
        return RankCut(0, copies=ranks)
    if len(shape) != 2 or 0 in shape:
        return None
    rows, columns = shape
    width = sizes.get("hidden_size")
    if name == "tok_embeddings.weight" and columns * ranks == width:  # Until Llama 3, which cuts the vocabulary.
        return RankCut(1)
    if _CUT_BY_COLUMNS.fullmatch(name):
        return RankCut(1) if rows == width else None
    if columns != width:
        return None
    if name == "tok_embeddings.weight" or _CUT_BY_ROWS.fullmatch(name):
        return RankCut(0)
    if _KEY_OR_VALUE.fullmatch(name):  # Where there are more ranks than such heads, the heads are repeated.
        all_rows = head_size(sizes) * sizes.get("num_key_value_heads", sizes.get("num_attention_heads", 0))
        if all_rows and all_rows % rows == 0 and ranks % (all_rows // rows) == 0:
            return RankCut(0, copies=ranks * rows // all_rows)
    return None
