"""How Megatron Core and NeMo lay a Llama-style model out: layers stacked, and the matrices of a layer fused.

See `GPTModel`, `SelfAttention` and `MLP` in https://github.com/NVIDIA/Megatron-LM/tree/main/megatron/core
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lazyckpt.graph.node import Node
from lazyckpt.graph.views import cut, reshape
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import TableNaming, WeightRule

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

_MOST_PADDING = 8192  # The vocabulary is rounded up to 128 rows for each rank that shares it.
# Settings of Megatron's arguments or NeMo's config under which the same tensors mean another model.
_OTHER_ARITHMETIC = ("rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p")


class _SomeRows(Arrangement):
    """A weight that is only some rows of a Megatron tensor, and so can be read from it but not written back."""

    def forward(self, weight: Node) -> Sequence[Node]:
        raise ValueError("the tensor has other rows too")


@dataclass(frozen=True)
class _Unpadded(_SomeRows):
    """An embedding or a head, without the rows that pad its vocabulary."""

    rows: int

    def backward(self, tensors: Sequence[Node]) -> Node:
        (table,) = tensors
        is_padded = len(table.shape) == 2 and 0 < table.shape[0] - self.rows < _MOST_PADDING
        return cut(table, 0, range(self.rows)) if is_padded else table


@dataclass(frozen=True)
class _FusedPart(_SomeRows):
    """Extracts one projection, such as q or gate, from a fused Megatron matrix whose rows are interleaved in groups."""

    part: int
    shares: tuple[int, ...]
    groups: int = 1

    def backward(self, tensors: Sequence[Node]) -> Node:
        (fused,) = tensors
        rows, *others = fused.shape
        unit = rows // max(1, self.groups * sum(self.shares))
        start, height = unit * sum(self.shares[: self.part]), unit * self.shares[self.part]
        by_group = reshape(fused, (self.groups, unit * sum(self.shares), *others))
        return reshape(cut(by_group, 1, range(start, start + height)), (self.groups * height, *others))


def _unpadded(sizes: Settings) -> Arrangement:
    return _Unpadded(sizes.get("vocab_size", 0))


def _attention_part(part: int, sizes: Settings) -> Arrangement:
    """Builds the extractor of q, k or v from Megatron's `linear_qkv`, whose rows are grouped by key-value head."""
    heads = sizes.get("num_attention_heads", 0)
    groups = sizes.get("num_key_value_heads", heads)
    return _FusedPart(part, (heads // max(1, groups), 1, 1), groups)


# Without `weight` or `bias`. Of two spellings, the first is for Transformer Engine's modules and the other for torch's.
_LAYER_RULES = (
    WeightRule("self_attn.q_proj.", "self_attention.linear_qkv.", arrangement=partial(_attention_part, 0)),
    WeightRule("self_attn.k_proj.", "self_attention.linear_qkv.", arrangement=partial(_attention_part, 1)),
    WeightRule("self_attn.v_proj.", "self_attention.linear_qkv.", arrangement=partial(_attention_part, 2)),
    WeightRule("self_attn.o_proj.", "self_attention.linear_proj."),
    WeightRule("self_attn.q_norm.", "self_attention.q_layernorm."),
    WeightRule("self_attn.k_norm.", "self_attention.k_layernorm."),
    WeightRule("mlp.gate_proj.", "mlp.linear_fc1.", arrangement=lambda sizes: _FusedPart(0, (1, 1))),
    WeightRule("mlp.up_proj.", "mlp.linear_fc1.", arrangement=lambda sizes: _FusedPart(1, (1, 1))),
    WeightRule("mlp.down_proj.", "mlp.linear_fc2."),
    WeightRule("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    WeightRule("input_layernorm.", "input_layernorm."),
    WeightRule("post_attention_layernorm.", "mlp.linear_fc1.layer_norm_"),
    WeightRule("post_attention_layernorm.", "pre_mlp_layernorm."),
)


def _rules() -> Iterator[WeightRule]:
    yield WeightRule("model.embed_tokens.weight", "embedding.word_embeddings.weight", arrangement=_unpadded)
    yield WeightRule("model.norm.weight", "decoder.final_layernorm.weight")
    yield WeightRule("lm_head.weight", "output_layer.weight", arrangement=_unpadded)
    for layers in ("decoder.layers.", "decoder.layers.{layer}."):  # Stacked in one tensor, or one by one.
        for rule in _LAYER_RULES:
            for leaf in ("weight", "bias"):
                whole = rule._replace(name=rule.name + leaf, stored=rule.stored + leaf)
                yield whole.under("model.layers.{layer}.", layers)


class MegatronNaming(TableNaming):
    """Maps Megatron Core and NeMo tensors to transformers' weights, splitting fused and layer-stacked ones."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        super().__init__("Megatron", list(_rules()), Settings(sizes))

    def backward(self, name: str, tensors: Mapping[str, Node]) -> Node:
        location = self.find(name, tensors)
        layers = self.settings.get("num_hidden_layers")
        if location and location.position is not None and tensors[location.tensors[0]].shape[:1] != (layers,):
            raise ValueError("the stack has another number of layers")
        return super().backward(name, tensors)


def has_vocabulary(own_name: str) -> bool:
    """Whether one of Megatron's tensors has a row for each token."""
    return own_name.endswith(("embedding.word_embeddings.weight", "output_layer.weight"))


def other_arithmetic(settings: Mapping[str, Any]) -> list[str]:
    """The Megatron training settings that are on, and that transformers' model cannot reproduce."""
    found = [name for name in _OTHER_ARITHMETIC if settings.get(name) is True]
    return [*found, "layernorm1p"] if settings.get("normalization") == "layernorm1p" else found
