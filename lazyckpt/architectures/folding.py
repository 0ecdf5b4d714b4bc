"""Where a model type's activations can be rescaled channel by channel without changing what it computes."""

from typing import NamedTuple


class FoldRule(NamedTuple):
    """A vector of activations in each layer, by the names of the modules that write it and that alone read it."""

    writer: str
    """A norm, or a linear layer."""
    readers: tuple[str, ...]
    plus_one: bool = False
    """Whether the norm multiplies by one plus its weight."""
    is_values: bool = False
    """Whether these are attention's values, whose channels several query heads may share."""


_ATTENTION = (
    FoldRule("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
    FoldRule("self_attn.v_proj", ("self_attn.o_proj",), is_values=True),
)
_LLAMA = (
    *_ATTENTION,
    FoldRule("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
    FoldRule("mlp.up_proj", ("mlp.down_proj",)),
)
_GRANITE_HYBRID = (
    *_ATTENTION,
    FoldRule("post_attention_layernorm", ("shared_mlp.input_linear",)),
    FoldRule("shared_mlp.input_linear", ("shared_mlp.output_linear",)),
)

RULES = {"llama": _LLAMA, "granitemoehybrid": _GRANITE_HYBRID, "granitemoe": _ATTENTION}
"""By the type of the language model. A fused writer gives the vector with its last rows."""
