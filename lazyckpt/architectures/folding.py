"""Where a model type's activations can be rescaled channel by channel without changing what it computes.

`python -m tools.folding_trials TYPE` tries every rule here on a tiny model of that type.
"""

from typing import NamedTuple


class FoldRule(NamedTuple):
    """A vector of activations in each layer, by the names of the modules that write it and that alone read it.

    It applies to the layers that have the writer and the readers. A fused writer gives the vector with its last rows.
    """

    writer: str
    """A norm, or a linear layer."""
    readers: tuple[str, ...]
    plus_one: bool = False
    """Whether the norm multiplies by one plus its weight."""
    is_values: bool = False
    """Whether these are attention's values, whose channels several query heads may share."""
    optional_readers: tuple[str, ...] = ()
    """Further readers, which a layer may lack."""
    unless_modules: tuple[str, ...] = ()
    """The rule does not hold in a layer that has one of these, such as a router that also reads the vector."""
    unless_settings: tuple[str, ...] = ()
    """Nor does it hold if the config sets one of these."""


def _plus_one(*rules: FoldRule) -> tuple[FoldRule, ...]:
    return tuple(rule._replace(plus_one=True) for rule in rules)


def _gated(module: str) -> FoldRule:
    """The product of a gated MLP, which is linear in the outputs of `up_proj`."""
    return FoldRule(f"{module}.up_proj", (f"{module}.down_proj",))


def _values(writer: str, reader: str) -> FoldRule:
    # A scale for the FP8 cache, and a clamp, were made for the values as they are.
    return FoldRule(
        writer, (reader,), is_values=True, unless_modules=("self_attn.v_scale",), unless_settings=("clip_qkv",)
    )


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_AND_UP = ("mlp.gate_proj", "mlp.up_proj")

_BEFORE_ATTENTION = FoldRule("input_layernorm", _QKV)
_VALUES = _values("self_attn.v_proj", "self_attn.o_proj")
_BEFORE_MLP = FoldRule("post_attention_layernorm", _GATE_AND_UP)
_PRE_FEEDFORWARD = FoldRule("pre_feedforward_layernorm", _GATE_AND_UP)
_WITHIN_MLP = _gated("mlp")

_ATTENTION = (_BEFORE_ATTENTION, _VALUES)
_LLAMA = (*_ATTENTION, _BEFORE_MLP, _WITHIN_MLP)
_FUSED_MLP = (
    FoldRule("post_attention_layernorm", ("mlp.gate_up_proj",)),
    FoldRule("mlp.gate_up_proj", ("mlp.down_proj",)),
)
_GRANITE_SHARED = (
    *_ATTENTION,
    FoldRule("post_attention_layernorm", ("shared_mlp.input_linear",), unless_modules=("block_sparse_moe",)),
    FoldRule("shared_mlp.input_linear", ("shared_mlp.output_linear",)),
)
_LATENT_ATTENTION = (
    FoldRule("input_layernorm", ("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa")),
    FoldRule("input_layernorm", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")),
    FoldRule("self_attn.q_a_layernorm", ("self_attn.q_b_proj",)),
)
_LINEAR_ATTENTION = tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
_QWEN3_NEXT = (*_plus_one(_BEFORE_ATTENTION, _BEFORE_MLP), _VALUES, _WITHIN_MLP, _gated("mlp.shared_expert"))

_RULES_OF_TYPES = {
    """
    ernie4_5 granite helium hunyuan_v1_dense llama ministral ministral3 mistral qwen2 qwen2_5_vl_text qwen2_vl_text
    qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3
    """: _LLAMA,
    "gpt_oss granitemoe hunyuan_v1_moe minimax_m2 mixtral olmoe phimoe": _ATTENTION,
    "qwen2_moe": (*_LLAMA, _gated("mlp.shared_expert")),
    "ernie4_5_moe glm4_moe": (*_LLAMA, _gated("mlp.shared_experts")),
    "deepseek_v2 deepseek_v3 mistral4": (*_LATENT_ATTENTION, _BEFORE_MLP, _WITHIN_MLP, _gated("mlp.shared_experts")),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_moe_text qwen3_5_text": (*_QWEN3_NEXT, FoldRule("input_layernorm", _LINEAR_ATTENTION, plus_one=True)),
    "gemma": (*_plus_one(_BEFORE_ATTENTION, _BEFORE_MLP), _VALUES, _WITHIN_MLP),
    "gemma2 gemma3_text": (*_plus_one(_BEFORE_ATTENTION, _PRE_FEEDFORWARD), _VALUES, _WITHIN_MLP),
    # It normalizes its values, and some layers take them from their keys or from an earlier layer.
    "gemma4_text": (FoldRule("input_layernorm", _QKV[:1], optional_readers=_QKV[1:]), _PRE_FEEDFORWARD, _WITHIN_MLP),
    "phi3": (
        FoldRule("input_layernorm", ("self_attn.qkv_proj",)),
        _values("self_attn.qkv_proj", "self_attn.o_proj"),
        *_FUSED_MLP,
    ),
    "glm glm4 glm4v_text": (*_ATTENTION, *_FUSED_MLP),
    "granitemoehybrid granitemoeshared": _GRANITE_SHARED,
    # Their norms have no weight, or come after each block, or feed two blocks at once.
    "cohere cohere2 exaone4 olmo olmo2 olmo3": (_VALUES, _WITHIN_MLP),
    "llama4_text": (
        *_ATTENTION,
        FoldRule("post_attention_layernorm", ("feed_forward.gate_proj", "feed_forward.up_proj")),
        _gated("feed_forward"),
        _gated("feed_forward.shared_expert"),
    ),
    "lfm2 lfm2_moe": (
        FoldRule("operator_norm", _QKV),
        _values("self_attn.v_proj", "self_attn.out_proj"),
        FoldRule("ffn_norm", ("feed_forward.w1", "feed_forward.w3")),
        FoldRule("feed_forward.w3", ("feed_forward.w2",)),
    ),
    # Their MLPs have no gate, so nothing passes the activation function unchanged.
    "arcee": (*_ATTENTION, FoldRule("post_attention_layernorm", ("mlp.up_proj",))),
    "apertus": (FoldRule("attention_layernorm", _QKV), _VALUES, FoldRule("feedforward_layernorm", ("mlp.up_proj",))),
    "starcoder2": (*_ATTENTION, FoldRule("post_attention_layernorm", ("mlp.c_fc",))),
}
RULES = {model_type: rules for types, rules in _RULES_OF_TYPES.items() for model_type in types.split()}
"""By the type of the language model."""

WRAPPERS_WITHOUT_FOLDS = frozenset({"granite_speech", "granite_speech_plus", "pi0"})
"""Multimodal types that add to their language model's layers: a LoRA of their own, or a second reader of its values."""
