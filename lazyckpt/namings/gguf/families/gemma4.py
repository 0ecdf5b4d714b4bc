"""The GGUF records of Gemma 4, whose layers differ in their head size, and may share keys and values."""

from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.architectures.settings import FULL_SIZES
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, THETA
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import VECTORS, Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import flagged, head_norms, mlp, norms, only, weights
from lazyckpt.namings.naming import WeightRule

_SHARED = "num_kv_shared_layers"
_PER_LAYER = "hidden_size_per_layer_input"
_OVERRIDES = "per_layer_config"
_NEVER = 1e30  # The divisor of a frequency that does not turn.


def _respelled(stated: Settings) -> dict[str, Any]:
    """Fills in the kinds of layers, and the sizes of those with full attention from either spelling."""
    layers = keys.layer_numbers(stated)
    kinds = keys.full_every(6, stated) if stated["layer_types"] is None else keys.listed(stated, "layer_types")
    kinds[-1] = FULL_ATTENTION  # transformers forces this.
    usual = {name: stated[name] for name in FULL_SIZES}
    full = usual | {"head_dim": stated["global_head_dim"]}
    if stated["attention_k_eq_v"] and stated["num_global_key_value_heads"] is not None:
        full["num_key_value_heads"] = stated["num_global_key_value_heads"]
    if _OVERRIDES in stated:
        overrides = stated[_OVERRIDES] or {}
        if not isinstance(overrides, dict) or not all(isinstance(own, dict) for own in overrides.values()):
            raise stated.unexpected(_OVERRIDES, "the settings of some layers")
        by_number = {str(number).lstrip("0") or "0": own for number, own in overrides.items()}
        sizes = [usual | by_number.get(str(layer), {}) for layer in layers]
        full = {name: sizes[-1][name] for name in FULL_SIZES}
        if sizes != [full if kind == FULL_ATTENTION else usual for kind in kinds]:
            raise stated.unexpected(_OVERRIDES, "one head_dim and num_key_value_heads for each of the layer_types")
    return {
        "layer_types": kinds,
        **{FULL_SIZES[name]: size for name, size in full.items()},
        "use_double_wide_mlp": bool(stated["use_double_wide_mlp"] and stated[_SHARED]),
        _PER_LAYER: (_PER_LAYER in stated and stated["model_type"] == "gemma4_text" and stated[_PER_LAYER]) or 0,
    }


def _by_kind(name: str) -> Derived:
    """A function that gives each layer's `head_dim` or `num_key_value_heads`."""
    return lambda settings: [
        settings.count(name if slides else FULL_SIZES[name]) for slides in keys.sliding_layers(settings)
    ]


def _own_layers(settings: Settings) -> int:
    """How many layers compute keys and values. The later ones reuse those."""
    return settings.count("num_hidden_layers") - settings.count(_SHARED, least=0)


def _has_keys(settings: Settings, layer: int) -> bool:
    return layer < _own_layers(settings)


def _has_values(settings: Settings, layer: int) -> bool:
    uses_keys = settings["attention_k_eq_v"] and settings["layer_types"][layer] != SLIDING_ATTENTION
    return _has_keys(settings, layer) and not uses_keys


def _widths(settings: Settings) -> list[int]:
    width, is_doubled = settings.count("intermediate_size"), settings["use_double_wide_mlp"]
    layers = keys.layer_numbers(settings)
    return [2 * width if is_doubled and not _has_keys(settings, layer) else width for layer in layers]


def _shares_the_last_two(settings: Settings) -> bool:
    own = _own_layers(settings)
    last_two = settings["layer_types"][max(own - 2, 0) : max(own, 0)]
    return not settings[_SHARED] or last_two == [SLIDING_ATTENTION, FULL_ATTENTION]


def _divisors(settings: Settings) -> rope.Vectors:
    """Stops the slowest frequencies of the full layers, as "proportional" RoPE does."""
    full, size = rope.parameters(settings), settings.count("global_head_dim", most=65536)
    turning = int(full.number(PARTIAL) * size // 2)
    return {rope.DIVISORS: np.where(np.arange(size // 2) < turning, 1, _NEVER).astype(np.float32)}


def _is_plain_rope(settings: Settings) -> bool:
    full, local = rope.parameters(settings), rope.parameters(settings, SLIDING_ATTENTION)
    is_whole = full.get("rope_type") == "default" and full[PARTIAL] == 1
    is_proportional = full.get("rope_type") == "proportional" and full.get("factor", 1) == 1
    return (is_whole or is_proportional) and full.number(PARTIAL) <= 1 and local[PARTIAL] == 1


def _rope_parameters(stated: Settings) -> dict[str, Any]:
    divisors = stated[VECTORS].get(rope.DIVISORS, np.ones(1))
    share = np.count_nonzero(divisors == 1) / max(len(divisors), 1)
    return {
        FULL_ATTENTION: {"rope_type": "proportional", PARTIAL: float(share), THETA: stated.number("rope.freq_base")},
        SLIDING_ATTENTION: {"rope_type": "default", THETA: stated.get("rope.freq_base_swa", 10000.0)},
    }


def _first_of_kind(stated: Settings, kind: str) -> int:
    """The number of a GGUF's first layer of this kind, or else zero."""
    kinds = keys.sliding_types(stated)
    return kinds.index(kind) if kind in kinds else 0


def _key_heads_of(kind: str) -> Derived:
    return lambda stated: keys.counts_by_layer(stated, keys.KEY_HEADS.gguf)[_first_of_kind(stated, kind)]


_QUERY, _KEY, _VALUE = rules.QKV
_QUERY_NORM, _KEY_NORM = head_norms()
_LAYER = [
    *norms(
        attn_norm="input_layernorm",
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    ),
    _QUERY,
    _QUERY_NORM,
    *only(_has_keys, [_KEY, _KEY_NORM]),
    *only(_has_values, [_VALUE]),
    *rules.OUTPUT,
    *mlp(),
    WeightRule("layer_scalar", "layer_output_scale.weight", "1"),
    *only(
        flagged(_PER_LAYER),
        weights(
            WeightRule("per_layer_input_gate", "inp_gate", f"{_PER_LAYER} hidden"),
            WeightRule("per_layer_projection", "proj", f"hidden {_PER_LAYER}"),
            WeightRule("post_per_layer_input_norm", "post_norm", "hidden"),
        ),
    ),
]
_PER_LAYER_EMBEDDING = weights(
    WeightRule("model.embed_tokens_per_layer", "per_layer_token_embd", f"vocab_size num_hidden_layers*{_PER_LAYER}"),
    WeightRule("model.per_layer_model_projection", "per_layer_model_proj", f"num_hidden_layers*{_PER_LAYER} hidden"),
    WeightRule("model.per_layer_projection_norm", "per_layer_proj_norm", _PER_LAYER),
)
_EXPERTS = [
    *norms(
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
    WeightRule("router.proj.weight", "ffn_gate_inp.weight", "experts hidden"),
    WeightRule("router.scale", "ffn_gate_inp.scale", "hidden"),
    WeightRule("router.per_expert_scale", "ffn_down_exps.scale", "experts"),
    WeightRule("experts.gate_up_proj", "ffn_gate_up_exps.weight", "experts 2*moe_intermediate_size hidden"),
    WeightRule("experts.down_proj", "ffn_down_exps.weight", "experts hidden moe_intermediate_size"),
]
_INERT = ("use_bidirectional_attention", "vocab_size_per_layer_input")

_DENSE = GgufArchitecture(
    "gemma4",
    "Gemma4ForCausalLM",
    _LAYER,
    (
        Key(keys.WINDOW, "sliding_window"),
        Key("attention.key_length", "global_head_dim"),
        Key("attention.key_length_swa", "head_dim"),
        Key("attention.shared_kv_layers", _SHARED, absent=0),
        Key("embedding_length_per_layer_input", _PER_LAYER),
        Key("final_logit_softcapping", "final_logit_softcapping", float, is_nullable=True),
    ),
    outer=[*rules.outer_weights(), *only(flagged(_PER_LAYER), _PER_LAYER_EMBEDDING)],
    respelled=_respelled,
    by_layer={**{name: _by_kind(name) for name in FULL_SIZES}, "intermediate_size": _widths},
    unused=only(lambda settings, layer: not _has_keys(settings, layer), [_KEY, _KEY_NORM, _VALUE]),
    vectors=_divisors,
    derived={
        keys.PATTERN: keys.sliding_layers,
        keys.WIDTH.gguf: _widths,
        keys.KEY_HEADS.gguf: _by_kind("num_key_value_heads"),
        **dict.fromkeys(("attention.value_length", rope.ROTATED), keys.size("global_head_dim")),
        **dict.fromkeys(("attention.value_length_swa", rope.LOCAL_ROTATED), keys.size("head_dim")),
        "rope.freq_base": lambda settings: rope.parameters(settings).number(THETA),
        "rope.freq_base_swa": rope.unscaled_local_theta,
    },
    recovered={
        "layer_types": keys.sliding_types,
        "intermediate_size": lambda stated: keys.counts_by_layer(stated, keys.WIDTH.gguf)[0],
        "use_double_wide_mlp": lambda stated: len(set(keys.counts_by_layer(stated, keys.WIDTH.gguf))) > 1,
        "num_key_value_heads": _key_heads_of(SLIDING_ATTENTION),
        "num_global_key_value_heads": _key_heads_of(FULL_ATTENTION),
        "attention_k_eq_v": lambda stated: (
            not keys.has_tensor(stated, "attn_v.weight")[_first_of_kind(stated, FULL_ATTENTION)]
        ),
        "vocab_size_per_layer_input": lambda stated: stated.get("vocab_size"),
        PARAMETERS: _rope_parameters,
    },
    limits=[
        *keys.WINDOW_LIMITS,
        Limit(
            _SHARED,
            "that leaves a sliding and then a full layer as the last of num_hidden_layers and layer_types to have keys",
            _shares_the_last_two,
        ),
        Limit(PARAMETERS, f"whose rope_type does not scale, and with a {PARTIAL} only if proportional", _is_plain_rope),
        Limit(
            "attention_k_eq_v",
            "if num_global_key_value_heads differs from num_key_value_heads",
            lambda settings: settings["attention_k_eq_v"] or len(set(_by_kind("num_key_value_heads")(settings))) == 1,
        ),
        Limit("head_dim", "that is even", lambda settings: settings.count("head_dim") % 2 == 0),
        Limit("global_head_dim", "that is even", lambda settings: settings.count("global_head_dim") % 2 == 0),
        Limit(
            "use_bidirectional_attention",
            "for images at most",
            lambda settings: settings.get("use_bidirectional_attention") != "all",
        ),
        Limit(
            "vocab_size_per_layer_input",
            "equal to vocab_size",
            lambda settings: (
                not settings[_PER_LAYER] or settings["vocab_size_per_layer_input"] == settings["vocab_size"]
            ),
        ),
    ],
    inert=(*_INERT, "num_experts", "top_k_experts", "moe_intermediate_size"),
    unread=("expert_*",),
    ropes=(),
    towers=("embed_vision", "embed_audio"),
)
_GEMMA4 = replace(
    _DENSE,
    rules=[*_LAYER, *_EXPERTS],
    keys=(*_DENSE.keys, keys.EXPERTS[0], Key("expert_used_count", "top_k_experts"), keys.EXPERT_WIDTH),
    fixed={"enable_moe_block": True},
    inert=_INERT,
    unread=(),
    applies=lambda settings: bool(settings["enable_moe_block"]),
    otherwise=_DENSE,
)

RECORDS = {"gemma4_text": _GEMMA4, "gemma4_unified_text": replace(_DENSE, model_class="Gemma4UnifiedForCausalLM")}
