"""The record of each model type that goes to GGUF and back, by the `model_type` of its config.

A record is admitted once a tiny model with unusual settings gives transformers' logits in llama.cpp.
"""

from dataclasses import replace
from typing import Any

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope, rules
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key
from lazyckpt.namings.gguf.rules import biases, flagged, head_norms, mlp, norms, only, size_of
from lazyckpt.namings.naming import WeightRule

_WINDOW = "attention.sliding_window"
_INTERVAL = "full_attention_interval"
_SIGMOID = 2

_WIDTH = Key("feed_forward_length", "intermediate_size")
_HEADS = (Key("attention.head_count_kv", "num_key_value_heads"), Key("attention.key_length", "head_dim"))
_DENSE_KEYS = (_WIDTH, *_HEADS)
_USED_EXPERTS = Key("expert_used_count", "num_experts_per_tok")
_EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
_QWEN_EXPERT_KEYS = (Key("expert_count", "num_experts"), _USED_EXPERTS, _EXPERT_WIDTH)
_SHARED_WIDTH = Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
_LATE_EXPERT_KEYS = (
    Key("expert_count", "n_routed_experts"),
    _USED_EXPERTS,
    _EXPERT_WIDTH,
    Key("expert_shared_count", "n_shared_experts"),
    Key("expert_group_count", "n_group", absent=1),
    Key("expert_group_used_count", "topk_group", absent=1),
    Key("leading_dense_block_count", "first_k_dense_replace", absent=0),
    Key("expert_weights_scale", "routed_scaling_factor", float, absent=1.0),
    Key("expert_weights_norm", "norm_topk_prob", bool, absent=False),
)

_SILU = {"hidden_act": "silu"}
_NO_WINDOW = {**_SILU, "use_sliding_window": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_WHOLE_HEADS = {"partial_rotary_factor": 1.0}
_SIGMOID_ROUTING = {**_SILU, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _size(name: str) -> Derived:
    return lambda settings: size_of(name, settings)


def _full_every(period: int, settings: Settings, others: str = "sliding_attention") -> list[str]:
    layers = range(1, settings["num_hidden_layers"] + 1)
    return [others if layer % period else "full_attention" for layer in layers]


def _windows(period: int) -> dict[str, Any]:
    return {"layer_types": lambda settings: _full_every(period, settings)}


def _interval(settings: Settings) -> int:
    """The period of full-attention layers in a hybrid linear-attention model. Past the last layer if there are none."""
    kinds = settings.get("layer_types")
    if not isinstance(kinds, list):
        return settings.count(_INTERVAL)
    return [*kinds, "full_attention"].index("full_attention") + 1


def _is_linear(settings: Settings, layer: int) -> bool:
    return (layer + 1) % _interval(settings) > 0


def _query_scalar(layers_of_27b: int) -> Derived:
    """Gemma's `query_pre_attn_scalar` as llama.cpp assumes it. It tells the 27B model by its number of layers."""

    def scalar(settings: Settings) -> int:
        if settings["num_hidden_layers"] == layers_of_27b:
            return settings.count("hidden_size") // settings.count("num_attention_heads")
        return settings.count("head_dim")

    return scalar


def _without_full_attention(settings: Settings) -> tuple[str, str] | None:
    if settings.count("num_hidden_layers") >= 6:
        return None
    return "No layer of this Gemma 3 has full attention, and llama.cpp aborts on that.", "Keep at least six layers."


def _taken_for_lite(settings: Settings) -> tuple[str, str] | None:
    layers = settings["num_hidden_layers"]
    if layers not in (26, 27) or not settings.get("q_lora_rank"):
        return None
    cause = f"llama.cpp takes a DeepSeek of {layers} layers for a Lite one, which has no q_lora_rank, and fails."
    return cause, "Keep another number of layers."


def _rotated_share(keys: Settings) -> float:
    width = keys.count("attention.key_length")
    return keys.count("rope.dimension_count") / width if "rope.dimension_count" in keys else 1.0


def _sections(settings: Settings) -> list[int]:
    """M-RoPE's `mrope_section`, padded to GGUF's four entries: how many rotated pairs each position axis gets."""
    sections = rope.parameters(settings).get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list):
        raise rope.parameters(settings).unexpected("mrope_section", "a list")
    return [Settings(mrope_section=size).count("mrope_section", least=0) for size in [*sections, 0, 0, 0, 0][:4]]


_LLAMA = GgufArchitecture(
    "llama",
    "LlamaForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.PAIRED_ATTENTION,
        *mlp(),
        *only(flagged("attention_bias"), biases(rules.PAIRED_ATTENTION)),
        *only(flagged("mlp_bias"), biases(mlp())),
    ],
    _DENSE_KEYS,
    fixed=_SILU | _WHOLE_HEADS,
    flags={"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"},
    ropes=("default", "linear", "yarn", "llama3"),
)
_MISTRAL = replace(
    _LLAMA,
    model_class="MistralForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.PAIRED_ATTENTION, *mlp()],
    flags={},
    ignores_window=True,
)
_MIXTRAL = replace(
    _MISTRAL,
    model_class="MixtralForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.PAIRED_ATTENTION, *rules.NUMBERED_EXPERTS],
    keys=(*_DENSE_KEYS, Key("expert_count", "num_local_experts"), _USED_EXPERTS),
    aliases={".mlp.": ".block_sparse_moe."},
)
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GRANITE = replace(
    _LLAMA,
    name="granite",
    model_class="GraniteForCausalLM",
    keys=(*_DENSE_KEYS, *(Key(key, setting, float) for key, setting in _MULTIPLIERS.items())),
    ropes=("default", "linear", "yarn"),
)
_SMOLLM3 = replace(
    _MISTRAL,
    name="smollm3",
    model_class="SmolLM3ForCausalLM",
    fixed={
        **_NO_WINDOW,
        **_WHOLE_HEADS,
        "no_rope_layer_interval": 4,
        "no_rope_layers": lambda settings: [int(kind != "full_attention") for kind in _full_every(4, settings)],
    },
    ropes=("default", "linear", "yarn"),
    ignores_window=False,
)

_QWEN2 = GgufArchitecture(
    "qwen2",
    "Qwen2ForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *biases(rules.QKV), *mlp()],
    _DENSE_KEYS,
    fixed=_NO_WINDOW | _WHOLE_HEADS | _windows(1),
)
_QWEN2_MOE = GgufArchitecture(
    "qwen2moe",
    "Qwen2MoeForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *only(flagged("qkv_bias"), biases(rules.QKV)),
        *rules.EXPERTS,
        *rules.GATED_SHARED_EXPERT,
    ],
    (*_DENSE_KEYS, *_QWEN_EXPERT_KEYS, _SHARED_WIDTH),
    fixed={**_QWEN2.fixed, **_ALL_SPARSE, "norm_topk_prob": False},
    flags={"qkv_bias": "attn_q.bias"},
    is_tied=False,
)
_QWEN3 = replace(
    _QWEN2,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *mlp()],
)
_QWEN3_MOE = GgufArchitecture(
    "qwen3moe",
    "Qwen3MoeForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *rules.EXPERTS],
    (*_DENSE_KEYS, *_QWEN_EXPERT_KEYS),
    fixed={**_NO_WINDOW, **_WHOLE_HEADS, **_ALL_SPARSE, "norm_topk_prob": True},
)

_HYBRID_ATTENTION: list[WeightRule] = [
    *norms(plus_one=True, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm"),
    *only(_is_linear, rules.LINEAR_ATTENTION),
    *only(lambda settings, layer: not _is_linear(settings, layer), rules.GATED_ATTENTION),
]
_HYBRID_KEYS = (
    *_HEADS,
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
)
_QWEN3_5 = GgufArchitecture(
    "qwen35",
    "Qwen3_5ForCausalLM",
    [*_HYBRID_ATTENTION, *mlp()],
    (_WIDTH, *_HYBRID_KEYS),
    derived={"ssm.inner_size": _size("linear_values"), _INTERVAL: _interval, "rope.dimension_sections": _sections},
    recovered={
        "linear_value_head_dim": lambda keys: keys.count("ssm.state_size"),
        "partial_rotary_factor": _rotated_share,
        _INTERVAL: lambda keys: keys.get(_INTERVAL, 4),
    },
    fixed={
        **_SILU,
        "layer_types": lambda settings: _full_every(_interval(settings), settings, "linear_attention"),
        "linear_value_head_dim": lambda settings: settings.count("linear_key_head_dim"),
    },
    outer=rules.outer_weights(plus_one=True),
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    name="qwen35moe",
    model_class="Qwen3_5MoeForCausalLM",
    rules=[*_HYBRID_ATTENTION, *rules.EXPERTS, *rules.GATED_SHARED_EXPERT],
    keys=(*_HYBRID_KEYS, *_QWEN_EXPERT_KEYS, _SHARED_WIDTH),
)

_GEMMA_NORMS = norms(
    plus_one=True,
    attn_norm="input_layernorm",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GEMMA_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False, **_WHOLE_HEADS}
_GEMMA2 = GgufArchitecture(
    "gemma2",
    "Gemma2ForCausalLM",
    [*_GEMMA_NORMS, *rules.ATTENTION, *mlp()],
    (
        *_DENSE_KEYS,
        Key(_WINDOW, "sliding_window", absent=4096),
        Key("attn_logit_softcapping", "attn_logit_softcapping", float, absent=50.0),
        Key("final_logit_softcapping", "final_logit_softcapping", float, absent=30.0),
    ),
    fixed={**_GEMMA_FIXED, **_windows(2), "query_pre_attn_scalar": _query_scalar(46)},
    ropes=("default",),
    outer=rules.outer_weights(plus_one=True),
    is_tied=True,
)
_GEMMA3 = GgufArchitecture(
    "gemma3",
    "Gemma3ForCausalLM",
    [*_GEMMA_NORMS, *rules.ATTENTION, *head_norms(plus_one=True), *mlp()],
    (
        *_DENSE_KEYS,
        Key(_WINDOW, "sliding_window"),
        Key("final_logit_softcapping", "final_logit_softcapping", float, is_nullable=True),
    ),
    derived={"rope.freq_base_swa": rope.local_theta},
    recovered={"rope_local_base_freq": lambda keys: keys.get("rope.freq_base_swa", 1e4)},
    fixed={
        **_GEMMA_FIXED,
        "sliding_window_pattern": 6,
        **_windows(6),
        "query_pre_attn_scalar": _query_scalar(62),
        "attn_logit_softcapping": None,
    },
    ropes=("default", "linear"),
    outer=rules.outer_weights(plus_one=True),
    obstacle=_without_full_attention,
)

_PHI3 = GgufArchitecture(
    "phi3",
    "Phi3ForCausalLM",
    [*rules.USUAL_NORMS, *rules.JOINED_MATRICES, *rules.OUTPUT],
    (*_DENSE_KEYS, Key(_WINDOW, "sliding_window", is_nullable=True)),
    # Older releases of llama.cpp need the key, and take zero for no window.
    derived={_WINDOW: lambda settings: settings.get("sliding_window") or 0},
    recovered={"partial_rotary_factor": _rotated_share},
    fixed=_SILU,
    ropes=("default", "longrope"),
    ignores_window=True,
)
_OLMO2 = GgufArchitecture(
    "olmo2",
    "Olmo2ForCausalLM",
    [
        *norms(post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm"),
        *norms(shape="queries", attn_q_norm="self_attn.q_norm"),
        *norms(shape="keys", attn_k_norm="self_attn.k_norm"),
        *rules.ATTENTION,
        *mlp(),
    ],
    _DENSE_KEYS,
    fixed=_SILU | _WHOLE_HEADS,
    is_tied=False,
)

_POST_ATTENTION_NORMS = norms(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
_GLM4_MOE = GgufArchitecture(
    "glm4moe",
    "Glm4MoeForCausalLM",
    [
        *_POST_ATTENTION_NORMS,
        *rules.ATTENTION,
        *only(flagged("attention_bias"), biases(rules.QKV)),
        *only(flagged("use_qk_norm"), head_norms()),
        *rules.LATE_EXPERTS,
    ],
    (*_DENSE_KEYS, *_LATE_EXPERT_KEYS),
    derived={"expert_gating_func": lambda settings: _SIGMOID},
    recovered={"partial_rotary_factor": _rotated_share, "num_nextn_predict_layers": lambda keys: 0},
    fixed=_SIGMOID_ROUTING,
    flags={"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"},
)
_DEEPSEEK_V3 = GgufArchitecture(
    "deepseek2",
    "DeepseekV3ForCausalLM",
    [*rules.USUAL_NORMS, *rules.LATENT_ATTENTION, *rules.LATE_EXPERTS],
    (
        _WIDTH,
        *_LATE_EXPERT_KEYS,
        Key("attention.q_lora_rank", "q_lora_rank", is_nullable=True),
        Key("attention.kv_lora_rank", "kv_lora_rank"),
        Key("attention.value_length_mla", "v_head_dim"),
        Key("rope.dimension_count", "qk_rope_head_dim"),
    ),
    obstacle=_taken_for_lite,
    # llama.cpp attends to the latent itself, as one head of keys and values.
    derived={
        "attention.q_lora_rank": lambda settings: settings.get("q_lora_rank") or 0,
        "attention.head_count_kv": lambda settings: 1,
        "attention.key_length": _size("latent_cache"),
        "attention.value_length": _size("kv_lora_rank"),
        "attention.key_length_mla": _size("latent_key_width"),
        "expert_gating_func": lambda settings: _SIGMOID,
    },
    recovered={
        "qk_nope_head_dim": lambda keys: keys.count("attention.key_length_mla") - keys.count("rope.dimension_count"),
        "num_key_value_heads": lambda keys: keys.count("attention.head_count"),
        "num_nextn_predict_layers": lambda keys: 0,
        # Without the key, llama.cpp takes the softmax of an earlier model.
        "scoring_func": lambda keys: "sigmoid" if keys.get("expert_gating_func") == _SIGMOID else "softmax",
    },
    fixed={**_SIGMOID_ROUTING, **_WHOLE_HEADS, "rope_interleave": True},
    ropes=("default", rope.LATENT_YARN),
)
_GPT_OSS = GgufArchitecture(
    "gpt-oss",
    "GptOssForCausalLM",
    [
        *_POST_ATTENTION_NORMS,
        *rules.ATTENTION,
        *biases(rules.ATTENTION),
        WeightRule("self_attn.sinks", "attn_sinks.weight", "num_attention_heads"),
        *rules.INTERLEAVED_EXPERTS,
    ],
    (*_DENSE_KEYS, Key("expert_count", "num_local_experts"), _USED_EXPERTS, Key(_WINDOW, "sliding_window")),
    derived={"expert_feed_forward_length": _size("intermediate_size")},
    fixed={**_windows(2), **_WHOLE_HEADS, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    is_tied=False,
)

RECORDS = {
    "llama": _LLAMA,
    "mixtral": _MIXTRAL,
    "mistral": _MISTRAL,
    "granite": _GRANITE,
    "smollm3": _SMOLLM3,
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2_MOE,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi3": _PHI3,
    "olmo2": _OLMO2,
    "glm4_moe": _GLM4_MOE,
    "deepseek_v3": _DEEPSEEK_V3,
    "gpt_oss": _GPT_OSS,
}
LANGUAGE_MODELS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
"""The multimodal types whose language model is written, and its type."""


def model_type_of(architecture: object, *, has_experts: bool) -> str | None:
    """The transformers `model_type` for a GGUF's `general.architecture`. None if it is not supported."""
    if architecture == _MIXTRAL.name and has_experts:
        return "mixtral"
    return next((model_type for model_type, record in RECORDS.items() if record.name == architecture), None)


def is_70b(record: GgufArchitecture, settings: Settings) -> bool:
    """Whether llama.cpp counts the model as one of 70 billion weights, whose small value matrices get more bits."""
    if settings["num_hidden_layers"] != 80:
        return False
    shares_keys = settings["num_key_value_heads"] != settings["num_attention_heads"]
    return record.name == _QWEN2.name or (record.name == _LLAMA.name and shares_keys)
