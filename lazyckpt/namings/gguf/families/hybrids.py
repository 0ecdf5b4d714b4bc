"""The GGUF records of LFM2, Kimi Linear and Ling, in which most layers have a convolution or linear attention."""

from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.arrangements import Arrangement, Chained, Decay, Exponential, Reshaped, Squeezed
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.families.deepseek import DEEPSEEK_V3
from lazyckpt.namings.gguf.keys import LINEAR_ATTENTION, in_layers
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit, common_keys
from lazyckpt.namings.gguf.rules import head_norms, mlp, norms, only, renamed, weights
from lazyckpt.namings.naming import WeightRule

_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _lfm2_width(stated: Settings) -> int:
    """The width of LFM2's MLP, which the config may give before Llama's rule of two thirds and rounding."""
    width = stated.count("intermediate_size")
    if not stated["block_auto_adjust_ff_dim"]:
        return width
    width = int(2 * width / 3)
    if stated["block_ffn_dim_multiplier"] is None:
        return width
    multiple = stated.count("block_multiple_of")
    return -(-int(stated.number("block_ffn_dim_multiplier") * width) // multiple) * multiple


def _tying(stated: Settings) -> dict[str, Any]:
    return {} if stated["tie_embedding"] is None else {"tie_word_embeddings": stated["tie_embedding"]}


_LFM2_MIXERS = [
    *norms(attn_norm="operator_norm", ffn_norm="ffn_norm"),
    *only(
        in_layers(FULL_ATTENTION),
        [*renamed(rules.ATTENTION, o_proj="out_proj"), *head_norms("q_layernorm", "k_layernorm")],
    ),
    *only(
        in_layers(FULL_ATTENTION, wanted=False),
        weights(
            WeightRule("conv.conv", "shortconv.conv", "hidden 1 conv_L_cache", lambda settings: Squeezed()),
            WeightRule("conv.in_proj", "shortconv.in_proj", "3*hidden hidden"),
            WeightRule("conv.out_proj", "shortconv.out_proj", "hidden hidden"),
        ),
    ),
]
_LFM2_MLP = renamed(mlp("feed_forward"), **_NUMBERED)
_EMBEDDING, _, _HEAD = rules.outer_weights()
_LFM2 = GgufArchitecture(
    "lfm2",
    "Lfm2ForCausalLM",
    [*_LFM2_MIXERS, *_LFM2_MLP],
    (keys.WIDTH, Key("shortconv.l_cache", "conv_L_cache")),
    common_keys=common_keys(Key("attention.layer_norm_rms_epsilon", "norm_eps", float)),
    outer=[_EMBEDDING, *norms(token_embd_norm="model.embedding_norm"), _HEAD],
    respelled=lambda stated: {"intermediate_size": _lfm2_width(stated)},
    derived={keys.KEY_HEADS.gguf: keys.hybrid_key_heads},
    recovered={
        "num_key_value_heads": keys.most_key_heads,
        "layer_types": lambda stated: keys.hybrid_types(stated, "conv"),
        "block_auto_adjust_ff_dim": lambda stated: False,
    },
    fixed=keys.HEADS_FILL_WIDTH,
    limits=[
        keys.both_kinds(FULL_ATTENTION),
        Limit("conv_L_cache", "of at least 2", lambda settings: settings.count("conv_L_cache") > 1),
    ],
    inert=("block_*", "full_attn_idxs", "tie_embedding"),
)
_LFM2_MOE = replace(
    _LFM2,
    name="lfm2moe",
    model_class="Lfm2MoeForCausalLM",
    rules=[
        *_LFM2_MIXERS,
        *only(lambda settings, layer: layer < settings.count("num_dense_layers", least=0), _LFM2_MLP),
        *only(
            lambda settings, layer: layer >= settings["num_dense_layers"],
            [
                *renamed(rules.EXPERTS, mlp="feed_forward", **_NUMBERED),
                WeightRule("feed_forward.expert_bias", "exp_probs_b.bias", "experts"),
            ],
        ),
    ],
    keys=(*_LFM2.keys, *keys.EXPERTS, keys.DENSE_LAYERS._replace(setting="num_dense_layers")),
    respelled=_tying,
    derived={**_LFM2.derived, keys.GATING: keys.constant(keys.SIGMOID)},
    recovered={name: recover for name, recover in _LFM2.recovered.items() if not name.startswith("block")},
)

_LINEAR = "linear_attn_config"
LINEAR_SIZES = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_DELTA_WIDTH = "linear_num_heads*linear_head_dim"


def _kimi_respelled(stated: Settings) -> dict[str, Any]:
    """Takes the sizes and layers of linear attention from the published section, which counts layers from one."""
    section = keys.section(stated, _LINEAR)
    layers = keys.layer_numbers(stated)
    attends = [layer > 0 and layer % 4 == 0 for layer in layers]
    if isinstance(section.get("kda_layers"), list) and "full_attn_layers" in section:
        attends = [layer + 1 not in section["kda_layers"] for layer in layers]
    return {
        **{name: section[older] for older, name in LINEAR_SIZES.items() if older in section},
        **keys.with_dense_layers(stated),
        "layer_types": stated["layer_types"] or [FULL_ATTENTION if flag else LINEAR_ATTENTION for flag in attends],
    }


def _linear_section(stated: Settings) -> dict[str, Any]:
    kinds = list(enumerate(keys.hybrid_types(stated), 1))
    return {
        "full_attn_layers": [number for number, kind in kinds if kind == FULL_ATTENTION],
        "kda_layers": [number for number, kind in kinds if kind != FULL_ATTENTION],
        "head_dim": stated.count("kda.head_dim"),
        "num_heads": stated.count("attention.head_count"),
        "short_conv_kernel_size": stated.count("ssm.conv_kernel"),
    }


def _one_batch(settings: Settings) -> Arrangement:
    shape = (rules.size_of(_DELTA_WIDTH, settings), 1, settings.count("linear_conv_kernel_dim"))
    return Reshaped(shape, (1, *shape))


def _low_rank_gate(gate: str) -> list[WeightRule]:
    return weights(
        WeightRule(f"self_attn.{gate}_a_proj", f"ssm_{gate}_a", "linear_head_dim hidden"),
        WeightRule(f"self_attn.{gate}_b_proj", f"ssm_{gate}_b", f"{_DELTA_WIDTH} linear_head_dim"),
    )


_CONVOLUTION = f"{_DELTA_WIDTH} 1 linear_conv_kernel_dim"
_UNGATED_DELTA = [
    *weights(
        *(WeightRule(f"self_attn.{part}_proj", f"attn_{part}", f"{_DELTA_WIDTH} hidden") for part in "qkv"),
        *(WeightRule(f"self_attn.{part}_conv1d", f"ssm_conv1d_{part}", _CONVOLUTION, _one_batch) for part in "qkv"),
        WeightRule("self_attn.b_proj", "ssm_beta", "linear_num_heads hidden"),
        WeightRule("self_attn.o_norm", "ssm_norm", "linear_head_dim"),
        WeightRule("self_attn.o_proj", "attn_output", f"hidden {_DELTA_WIDTH}"),
    ),
    WeightRule("self_attn.dt_bias", "ssm_dt.bias", _DELTA_WIDTH),
]
DELTA_ATTENTION = [*_UNGATED_DELTA, *_low_rank_gate("f"), *_low_rank_gate("g")]
"""Kimi's delta attention (KDA), apart from its `A_log`, whose shape differs from model to model."""
DELTA_KEYS: dict[str, Derived] = {
    keys.KEY_HEADS.gguf: lambda settings: [int(not flag) for flag in keys.layers_of_kind(settings, LINEAR_ATTENTION)],
    "ssm.conv_kernel": keys.size("linear_conv_kernel_dim"),
    "kda.head_dim": keys.size("linear_head_dim"),
}

_KIMI_LINEAR = replace(
    DEEPSEEK_V3,
    name="kimi-linear",
    model_class="KimiLinearForCausalLM",
    rules=[
        *rules.USUAL_NORMS,
        *only(in_layers(FULL_ATTENTION), rules.LATENT_ATTENTION),
        *only(
            in_layers(FULL_ATTENTION, wanted=False),
            [*DELTA_ATTENTION, WeightRule("self_attn.A_log", "ssm_a", "1 1 linear_num_heads 1", lambda model: Decay())],
        ),
        *only(in_layers("dense", "mlp_layer_types"), mlp()),
        *only(
            in_layers("dense", "mlp_layer_types", wanted=False),
            [
                *renamed(rules.EXPERTS, mlp="block_sparse_moe", **_NUMBERED),
                WeightRule("block_sparse_moe.gate.e_score_correction_bias", "exp_probs_b.bias", "experts"),
                *mlp("block_sparse_moe.shared_experts", "_shexp", "shared_experts"),
            ],
        ),
    ],
    keys=(
        *(key for key in DEEPSEEK_V3.keys if key.setting not in ("n_routed_experts", "norm_topk_prob", "q_lora_rank")),
        keys.LOCAL_EXPERTS[0],
    ),
    respelled=_kimi_respelled,
    derived={
        **DEEPSEEK_V3.derived,
        **DELTA_KEYS,
        "attention.q_lora_rank": keys.constant(None),
    },
    recovered={
        **{name: DEEPSEEK_V3.recovered[name] for name in ("qk_nope_head_dim", "num_key_value_heads")},
        _LINEAR: _linear_section,
    },
    fixed={
        **keys.ALL_KEY_HEADS,
        **keys.DENSE_FIRST,
        "linear_num_heads": keys.size("num_attention_heads"),
        "moe_router_activation_func": "sigmoid",
        "mla_use_nope": True,
    },
    limits=[*DEEPSEEK_V3.limits, keys.both_kinds(FULL_ATTENTION)],
    inert=(_LINEAR,),
    unread=("rope.freq_base", "attention.value_length"),
    ropes=(),
    is_tied=False,
    obstacle=lambda settings: None,
    # transformers saves a dense MLP under the name of the experts' module.
    aliases={f"block_sparse_moe.{name}": f"mlp.{name}" for name in _NUMBERED},
)

_LING_CLAMPS = {"swiglu_clamp_exp": "expert_swiglu_limit_list", "swiglu_clamp_shexp": "share_expert_swiglu_limit_list"}


def _ling_respelled(stated: Settings) -> dict[str, Any]:
    """A published `head_dim` is that of linear attention. transformers saves RoPE's width in its place."""
    return {
        **keys.with_dense_layers(stated),
        "linear_head_dim": stated.get("linear_head_dim") or stated["head_dim"] or 128,
        "linear_num_heads": stated.get("linear_num_heads") or stated["num_attention_heads"],
        "linear_conv_kernel_dim": stated.get("linear_conv_kernel_dim") or stated["short_conv_kernel_size"],
        "head_dim": stated["qk_rope_head_dim"],
    }


def _leaves_dense_layers_unclamped(settings: Settings) -> bool:
    """Whether no dense MLP has a limit on SwiGLU, as llama.cpp and transformers then disagree."""
    limits = keys.clamps("share_expert_swiglu_limit_list")(settings) or []
    return not any(limits[: settings["first_k_dense_replace"]])


def _growth(settings: Settings) -> Arrangement:
    heads = settings.count("linear_num_heads")
    return Chained(Exponential(), Reshaped((heads,), (heads, 1)))


def _lower_bound(setting: str) -> Derived:
    def negative(settings: Settings) -> float:
        bound = settings.get(setting)
        if type(bound) not in (int, float) or not -1e30 < settings[setting] < 0:
            raise settings.unexpected(setting, "a negative number")
        return float(settings[setting])

    return negative


def gate_bound(setting: str) -> tuple[dict[str, Derived], dict[str, Derived]]:
    """The GGUF key for the lower bound of KDA's forget gate, and the config's `setting` as recovered from that."""
    return {"kda.gate_lower_bound": _lower_bound(setting)}, {setting: _lower_bound("kda.gate_lower_bound")}


_LING_BOUND, _STATED_LING_BOUND = gate_bound("kda_lower_bound")
_LING_ATTENTION = [
    *only(
        in_layers(FULL_ATTENTION),
        [*rules.LATENT_ATTENTION, *weights(WeightRule("self_attn.g_proj", "attn_gate", "num_attention_heads hidden"))],
    ),
    *only(
        in_layers(LINEAR_ATTENTION),
        [
            *_UNGATED_DELTA,
            *weights(
                *(WeightRule(f"self_attn.{gate}_proj", f"ssm_{gate}_a", f"{_DELTA_WIDTH} hidden") for gate in "fg")
            ),
            WeightRule("self_attn.A_log", "ssm_a", "linear_num_heads", _growth),
        ],
    ),
]
_BAILING_HYBRID = replace(
    _KIMI_LINEAR,
    name="bailingmoe3",
    model_class="BailingHybridForCausalLM",
    rules=[
        *rules.USUAL_NORMS,
        *renamed(_LING_ATTENTION, self_attn="attention", o_proj="dense"),
        *renamed(rules.LATE_EXPERTS, e_score_correction_bias="expert_bias"),
    ],
    keys=(*(key for key in DEEPSEEK_V3.keys if key.setting != "n_routed_experts"), keys.LOCAL_EXPERTS[0]),
    outer=rules.outer_weights("model.word_embeddings"),
    respelled=_ling_respelled,
    derived={
        **DEEPSEEK_V3.derived,
        **DELTA_KEYS,
        **_LING_BOUND,
        "kda.safe_gate": keys.constant(value=True),
        keys.SHARED_WIDTH: keys.size("shared_experts"),
        **{key: keys.clamps(name) for key, name in _LING_CLAMPS.items()},
    },
    recovered={
        **{name: DEEPSEEK_V3.recovered[name] for name in ("qk_nope_head_dim", "num_key_value_heads")},
        **_STATED_LING_BOUND,
        "layer_types": keys.hybrid_types,
        "head_dim": lambda stated: stated.count("kda.head_dim"),
        "short_conv_kernel_size": lambda stated: stated.count("ssm.conv_kernel"),
        "num_mtp_layers": keys.constant(0),
        **{name: keys.stated_clamps(key) for key, name in _LING_CLAMPS.items()},
    },
    fixed={**keys.ALL_KEY_HEADS, **keys.DENSE_FIRST, "linear_num_heads": keys.size("num_attention_heads")},
    limits=[
        *DEEPSEEK_V3.limits,
        keys.both_kinds(FULL_ATTENTION)._replace(
            needed="(or layer_group_size) that give some of the num_hidden_layers full attention, but not all"
        ),
        Limit(
            "share_expert_swiglu_limit_list",
            "of zero in the dense mlp_layer_types (first_k_dense_replace)",
            _leaves_dense_layers_unclamped,
        ),
    ],
    inert=("short_conv_kernel_size",),  # It is read as `linear_conv_kernel_dim`.
    unread=("attention.value_length",),
    ropes=("default",),
    is_tied=None,
    aliases={"attention.o_proj": "attention.dense"},
)

RECORDS = {"lfm2": _LFM2, "lfm2_moe": _LFM2_MOE, "kimi_linear": _KIMI_LINEAR, "bailing_hybrid": _BAILING_HYBRID}
