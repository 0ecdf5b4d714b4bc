"""How Meta's and Mistral's own code lays a model out: its names, its rotary order, and how its ranks cut it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.architectures.record import Shaped
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.arrangements import Arrangement, RotaryPairs
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import TableNaming, WeightRule

MODEL_TYPES = ("llama", "mistral", "ministral", "ministral3", "mixtral")
"""The model types in this layout. Other models borrow its names, but not its rotary order."""


def _rotary_pairs(sizes: Settings) -> Arrangement:
    return RotaryPairs(head_size(sizes))


_LAYER_RULES = (
    WeightRule("self_attn.q_proj.weight", "attention.wq.weight", arrangement=_rotary_pairs),
    WeightRule("self_attn.k_proj.weight", "attention.wk.weight", arrangement=_rotary_pairs),
    WeightRule("self_attn.v_proj.weight", "attention.wv.weight"),
    WeightRule("self_attn.o_proj.weight", "attention.wo.weight"),
    WeightRule("mlp.gate_proj.weight", "feed_forward.w1.weight"),
    WeightRule("mlp.down_proj.weight", "feed_forward.w2.weight"),
    WeightRule("mlp.up_proj.weight", "feed_forward.w3.weight"),
    WeightRule("block_sparse_moe.{parent}weight", "feed_forward.{parent}weight"),
    WeightRule("input_layernorm.weight", "attention_norm.weight"),
    WeightRule("post_attention_layernorm.weight", "ffn_norm.weight"),
)
_RULES = (
    WeightRule("model.embed_tokens.weight", "tok_embeddings.weight"),
    WeightRule("model.norm.weight", "norm.weight"),
    WeightRule("lm_head.weight", "output.weight"),
    *(rule.under("model.layers.{layer}.", "layers.{layer}.") for rule in _LAYER_RULES),
)

_FIRST_QUERY = "layers.0.attention.wq.weight"

_CUT_BY_ROWS = re.compile(r"(output|layers\.\d+\.(attention\.wq|feed_forward\.w[13]))\.weight")
_CUT_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_KEY_OR_VALUE = re.compile(r"layers\.\d+\.attention\.w[kv]\.weight")
_ON_EVERY_RANK = re.compile(r"(.*[._])?norm\.weight|(.*\.)?rope\.freqs")


class MetaNaming(TableNaming):
    """Maps tensor names and RoPE row order between transformers and Meta's or Mistral's own checkpoints."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        super().__init__("Meta", _RULES, Settings(sizes))


def head_size(sizes: Mapping[str, Any]) -> int:
    """The size of an attention head: `head_dim`, or else `hidden_size` over the number of heads, or else 0."""
    heads = sizes.get("num_attention_heads")
    return int(sizes.get("head_dim") or (sizes.get("hidden_size", 0) // heads if heads else 0))


def rank_count(tensors: Mapping[str, Shaped], sizes: Mapping[str, Any]) -> int | None:
    """The tensor-parallel size of a Meta checkpoint, from one shard's query matrix. None if it cannot be told."""
    query = tensors.get(_FIRST_QUERY)
    rows: int = head_size(sizes) * sizes.get("num_attention_heads", 0)
    if query is None or len(query.shape) != 2 or not 0 < query.shape[0] <= rows or rows % query.shape[0]:
        return None
    return rows // query.shape[0]


class RankCut(NamedTuple):
    """How tensor parallelism shards one tensor among the ranks."""

    axis: int
    copies: int = 1
    """How many neighbouring ranks hold the same part."""


def cut_of(name: str, shape: Shape, ranks: int, sizes: Mapping[str, Any]) -> RankCut | None:
    """How tensor parallelism shards one tensor of a Meta checkpoint, given a shard's `shape`. None if unknown."""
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
