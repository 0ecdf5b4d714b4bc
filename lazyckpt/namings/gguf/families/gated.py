"""The GGUF records of models that gate the output of attention, and have a sliding window in most layers."""

from typing import Any

import numpy as np

from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import VECTORS, Derived, GgufArchitecture, Key, Limit, Wrapper
from lazyckpt.namings.gguf.rules import head_norms, mlp, norms, only, weights
from lazyckpt.namings.naming import WeightRule

_HEADS = "attention.head_count"
_WINDOW = Key(keys.WINDOW, "sliding_window")
_WIDE_GATE = weights(WeightRule("self_attn.gate_proj", "attn_gate", "queries hidden"))
_HEAD_GATE = weights(WeightRule("self_attn.g_proj", "attn_gate", "num_attention_heads hidden"))


def _muse_respelled(stated: Settings) -> dict[str, Any]:
    """By default every fourth layer has full attention, counted back from the last."""
    layers = keys.layer_numbers(stated)
    usual = [SLIDING_ATTENTION if layer % 4 else FULL_ATTENTION for layer in reversed(layers)]
    return {"layer_types": stated["layer_types"] or usual, "usual_layer_types": usual}


def _rotates_sliding_layers(settings: Settings) -> bool:
    slides = keys.sliding_layers(settings)
    if settings.get("layer_rope_theta") is None:
        return slides == keys.layers_of_kind(settings, SLIDING_ATTENTION, "usual_layer_types")
    return keys.listed(settings, "layer_rope_theta") == [rope.parameters(settings).number(THETA) * on for on in slides]


def _muse_head_norms(settings: Settings) -> rope.Vectors:
    """The norms of queries and keys have no weights in transformers. llama.cpp finds the queries' scale in one."""
    size = settings.count("head_dim", most=65536)
    norm = {"q": np.full(size, settings.number("qk_scale_factor"), np.float32), "k": np.ones(size, np.float32)}
    return {
        f"blk.{layer}.attn_{part}_norm.weight": norm[part] for layer in keys.layer_numbers(settings) for part in norm
    }


def _query_scale(stated: Settings) -> float:
    return next((float(str(value)) for value in stated[VECTORS].get("blk.0.attn_q_norm.weight", ())), 1.0)


_MUSE_GLIMMER = GgufArchitecture(
    "muse-glimmer",
    "MuseGlimmerForConditionalGeneration",
    [
        *norms(
            plus_one=True,
            attn_norm="input_layernorm",
            post_attention_norm="post_attention_layernorm",
            ffn_norm="pre_feedforward_layernorm",
            post_ffw_norm="post_feedforward_layernorm",
        ),
        *rules.PAIRED_ATTENTION,
        *_WIDE_GATE,
        *mlp(),
    ],
    (
        *keys.DENSE,
        _WINDOW,
        Key("final_logit_softcapping", "final_logit_softcapping", float, absent=30.0),
        Key("logit_scale", "output_multiplier", float),
    ),
    respelled=_muse_respelled,
    vectors=_muse_head_norms,
    vector_names=("blk.*.attn_[qk]_norm.weight",),
    derived={keys.PATTERN: keys.sliding_layers},
    recovered={
        "layer_types": lambda stated: keys.sliding_types(stated, 4),
        "layer_rope_theta": lambda stated: [
            stated.get("rope.freq_base", 10000.0) if kind == SLIDING_ATTENTION else 0
            for kind in keys.sliding_types(stated, 4)
        ],
        "qk_scale_factor": _query_scale,
    },
    limits=[
        *keys.WINDOW_LIMITS,
        Limit(
            "layer_rope_theta",
            "that is rope_theta where layer_types slides, and else zero, in all num_hidden_layers",
            _rotates_sliding_layers,
        ),
    ],
    inert=("layer_rope_theta",),
    ropes=("default",),
    is_tied=False,
    comes_back_in=Wrapper("muse_glimmer", {"model.": "model.language_model."}),
)

_AFMOE = GgufArchitecture(
    "afmoe",
    "AfmoeForCausalLM",
    [
        *rules.POST_ATTENTION_NORMS,
        *norms(ffn_norm="pre_mlp_layernorm", post_ffw_norm="post_mlp_layernorm"),
        *rules.ATTENTION,
        *head_norms(),
        *_WIDE_GATE,
        *only(lambda settings, layer: layer < settings.count("num_dense_layers", least=0), mlp()),
        *only(
            lambda settings, layer: layer >= settings["num_dense_layers"],
            [
                *rules.experts("mlp.router.gate"),
                WeightRule("mlp.expert_bias", "exp_probs_b.bias", "experts"),
                *mlp("mlp.shared_experts", "_shexp", "moe_intermediate_size*num_shared_experts"),
            ],
        ),
    ],
    (
        *keys.DENSE,
        *keys.EXPERTS,
        _WINDOW,
        Key("expert_shared_count", "num_shared_experts"),
        keys.DENSE_LAYERS._replace(setting="num_dense_layers"),
        keys.ROUTED_SCALE._replace(setting="route_scale"),
    ),
    derived=keys.NORMALIZED_SIGMOID,
    fixed={"mup_enabled": True, "route_norm": True, "score_func": "sigmoid"},
    limits=[
        keys.every_fourth_full("global_attn_every_n_layers"),
        *keys.WINDOW_LIMITS,
        keys.positive("num_shared_experts"),
    ],
)

_LAGUNA_HEADS = "num_attention_heads_per_layer"
_PER_HEAD = (True, "per-head")


def _laguna_heads(settings: Settings) -> list[int]:
    return [Settings({_LAGUNA_HEADS: count}).count(_LAGUNA_HEADS) for count in keys.listed(settings, _LAGUNA_HEADS)]


def _laguna_respelled(stated: Settings) -> dict[str, Any]:
    heads = stated[_LAGUNA_HEADS] or [stated["num_attention_heads"] for _ in keys.layer_numbers(stated)]
    return {**keys.with_dense_layers(stated), _LAGUNA_HEADS: heads, "gating": stated["gating"] in _PER_HEAD}


def _slides(settings: Settings) -> bool:
    return any(keys.sliding_layers(settings))


def _if_sliding(derive: Derived) -> Derived:
    return lambda settings: derive(settings) if _slides(settings) else None


_LAGUNA = GgufArchitecture(
    "laguna",
    "LagunaForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *head_norms(),
        *_HEAD_GATE,
        *only(keys.IS_DENSE, mlp()),
        *only(
            keys.IS_SPARSE,
            [
                *rules.EXPERTS,
                WeightRule("mlp.experts.e_score_correction_bias", "exp_probs_b.bias", "experts"),
                *mlp("mlp.shared_expert", "_shexp", "shared_expert_intermediate_size"),
            ],
        ),
    ],
    (
        *keys.DENSE,
        *keys.EXPERTS,
        Key(keys.SHARED_WIDTH, "shared_expert_intermediate_size"),
        keys.DENSE_LAYERS,
        keys.ROUTED_SCALE._replace(setting="moe_routed_scaling_factor"),
        _WINDOW._replace(is_nullable=True),
    ),
    respelled=_laguna_respelled,
    by_layer={"num_attention_heads": _laguna_heads},
    derived={
        **keys.NORMALIZED_SIGMOID,
        _HEADS: _laguna_heads,
        keys.PATTERN: _if_sliding(keys.sliding_layers),
        "rope.freq_base_swa": _if_sliding(rope.unscaled_local_theta),
        rope.LOCAL_ROTATED: _if_sliding(rope.local_width),
    },
    recovered={
        "num_attention_heads": lambda stated: keys.counts_by_layer(stated, _HEADS)[0],
        _LAGUNA_HEADS: lambda stated: keys.counts_by_layer(stated, _HEADS),
        "layer_types": lambda stated: keys.sliding_types(stated, 4 if stated.get(keys.WINDOW) else 1, full_first=True),
    },
    fixed=keys.DENSE_FIRST,
    limits=[
        # llama.cpp takes the rotated width of all full layers from the first layer.
        Limit("layer_types", "that start with full attention", lambda settings: not keys.sliding_layers(settings)[0]),
        Limit("sliding_window", "of at least 1", lambda model: not _slides(model) or bool(model["sliding_window"])),
        Limit(PARAMETERS, "without mscale", lambda settings: "mscale" not in rope.parameters(settings)),
    ],
    inert=("num_attention_heads",),
    unread=("rope.scaling.yarn_attn_factor",),
    shares_theta=True,
    ropes=("default", "linear", rope.TUNED_YARN),
    rotates_part=True,
    deviation=rope.unread_ramp,
    aliases={"mlp.gate.e_score": "mlp.experts.e_score", ".shared_experts.": ".shared_expert."},
)

_SLIDING_HEADS = "num_sliding_attention_heads"
_LOCAL_ROPE = "sliding rope_parameters"
_CLAMPS = {"swiglu_clamp_exp": "swiglu_limits", "swiglu_clamp_shexp": "swiglu_limits_shared"}


def _step_ropes(stated: Settings, kinds: list[str]) -> dict[str, Any]:
    """The RoPE of each kind of layer. Published configs list it by layer, and the first of a kind decides."""
    given, scaling = stated.get(PARAMETERS) or {}, stated.get(SCALING) or {}
    if not isinstance(given, dict) or not isinstance(scaling, dict):
        raise stated.unexpected(SCALING if isinstance(given, dict) else PARAMETERS, "an object")
    present = [kind for kind in (FULL_ATTENTION, SLIDING_ATTENTION) if kind in kinds]
    if all(isinstance(given.get(kind), dict) for kind in present):
        return {kind: given[kind] for kind in present}
    ropes: dict[str, Any] = {name: value for name, value in given.items() if name not in (THETA, *present)}
    for kind in present:
        ropes[kind] = {"rope_type": "default", THETA: 10000.0}
        for name, key in ((THETA, THETA), (PARTIAL, "partial_rotary_factors")):
            if value := stated.get(key):
                ropes[kind][name] = keys.listed(stated, key)[kinds.index(kind)] if isinstance(value, list) else value
        ropes[kind] |= scaling if kind == FULL_ATTENTION else {}
    return ropes


def _step_mlp_types(stated: Settings) -> list[str]:
    if stated["mlp_layer_types"] is not None:
        return keys.listed(stated, "mlp_layer_types")
    chosen, layers = stated["moe_layers_enum"], keys.layer_numbers(stated)
    if chosen is not None:
        numbers = {str(number).strip() for number in (chosen if isinstance(chosen, list) else str(chosen).split(","))}
        flags = [str(layer) in numbers for layer in layers]
    else:
        flags = (
            [layer >= 3 for layer in layers]
            if stated["moe_layer_freq"] is None
            else keys.listed(stated, "moe_layer_freq")
        )
    return ["sparse" if flag else "dense" for flag in flags]


def _step_respelled(stated: Settings) -> dict[str, Any]:
    """Cuts the multi-token layers off the lists by layer, and reads the published spellings."""
    kinds = keys.full_every(1, stated) if stated["layer_types"] is None else keys.listed(stated, "layer_types")
    other = stated["attention_other_setting"]
    heads = stated[_SLIDING_HEADS] or (other.get("num_attention_heads") if isinstance(other, dict) else None)
    heads = heads or stated["num_attention_heads"]
    if overrides := stated.get("per_layer_config"):
        own = {"num_attention_heads": heads}
        expected = {str(layer): own for layer, kind in enumerate(kinds) if kind == SLIDING_ATTENTION}
        if not isinstance(overrides, dict) or expected != {str(n).lstrip("0") or "0": overrides[n] for n in overrides}:
            raise stated.unexpected("per_layer_config", f"only {_SLIDING_HEADS}, for the sliding layer_types")
    ropes = _step_ropes(stated, kinds)
    clamps = {name: [limit or 0.0 for limit in keys.listed(stated, name)] for name in _CLAMPS.values() if stated[name]}
    return {
        **clamps,
        "layer_types": kinds,
        "mlp_layer_types": _step_mlp_types(stated),
        _SLIDING_HEADS: heads,
        "hidden_act": "silu",  # transformers forces this.
        PARAMETERS: ropes,
        SCALING: None,
        THETA: None,
        _LOCAL_ROPE: {PARTIAL: 1.0, **ropes.get(SLIDING_ATTENTION, {})},
    }


def _step_heads(settings: Settings) -> list[int]:
    return [settings.count(_SLIDING_HEADS if on else "num_attention_heads") for on in keys.sliding_layers(settings)]


def _heads_of(kind: str) -> Derived:
    def heads(stated: Settings) -> int:
        counts = keys.counts_by_layer(stated, _HEADS)
        return dict(zip(keys.sliding_types(stated), counts, strict=True)).get(kind, counts[0])

    return heads


def _is_steps_rope(settings: Settings) -> bool:
    full, local = rope.parameters(settings), settings[_LOCAL_ROPE]
    shares = (full[PARTIAL], local[PARTIAL], settings.count("head_dim", most=65536) % 4)
    return full["rope_type"] in ("default", "llama3") and local.get("rope_type") == "default" and shares == (0.5, 1, 0)


def _step_divisors(settings: Settings) -> rope.Vectors:
    """llama.cpp wants a divisor for each pair of a whole head, though the full layers rotate half."""
    full, width = rope.parameters(settings), settings["head_dim"] // 2
    if full["rope_type"] != "llama3":
        return {}
    return {rope.DIVISORS: np.concatenate([rope.llama3_divisors(full, width), np.ones(width // 2, np.float32)])}


def _step_scaling(stated: Settings) -> dict[str, Any] | None:
    if rope.DIVISORS not in stated[VECTORS]:
        return None
    width = stated.count("attention.key_length", most=65536) // 2
    return rope.llama3_scaling(stated[VECTORS][rope.DIVISORS][: width // 2], stated.number("rope.freq_base"), width)


def _by_kind(full: Derived, sliding: Derived) -> Derived:
    return lambda stated: [(full if kind == FULL_ATTENTION else sliding)(stated) for kind in keys.sliding_types(stated)]


_STEP3P5 = GgufArchitecture(
    "step35",
    "Step3p7ForConditionalGeneration",
    [
        *norms(plus_one=True, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        *rules.ATTENTION,
        *head_norms(plus_one=True),
        *_HEAD_GATE,
        *only(keys.IS_DENSE, mlp()),
        *only(
            keys.IS_SPARSE,
            [
                WeightRule("moe.gate.weight", "ffn_gate_inp.weight", "experts hidden"),
                WeightRule("moe.router_bias", "exp_probs_b.bias", "experts"),
                *(
                    rule._replace(shape=f"experts {rule.shape}")
                    for rule in mlp("moe", "_exps", "moe_intermediate_size")
                ),
                *mlp("share_expert", "_shexp", "share_expert_dim"),
            ],
        ),
    ],
    (
        *keys.DENSE,
        *keys.ROUTED_EXPERTS[:3],
        _WINDOW,
        Key(keys.SHARED_WIDTH, "share_expert_dim"),
        keys.ROUTED_SCALE._replace(setting="moe_router_scaling_factor"),
    ),
    outer=rules.outer_weights(plus_one=True),
    respelled=_step_respelled,
    by_layer={"num_attention_heads": _step_heads},
    vectors=_step_divisors,
    derived={
        **keys.NORMALIZED_SIGMOID,
        _HEADS: _step_heads,
        keys.PATTERN: keys.sliding_layers,
        "rope.freq_base": lambda settings: rope.parameters(settings).number(THETA),
        "rope.freq_base_swa": lambda settings: Settings(settings[_LOCAL_ROPE]).number(THETA),
        **{key: keys.clamps(name) for key, name in _CLAMPS.items()},
    },
    recovered={
        "num_attention_heads": _heads_of(FULL_ATTENTION),
        _SLIDING_HEADS: _heads_of(SLIDING_ATTENTION),
        "layer_types": keys.sliding_types,
        "mlp_layer_types": keys.mlp_types,
        THETA: _by_kind(lambda stated: stated.get("rope.freq_base"), lambda stated: stated.get("rope.freq_base_swa")),
        "partial_rotary_factors": _by_kind(keys.constant(0.5), keys.constant(1.0)),
        SCALING: _step_scaling,
        **{name: keys.stated_clamps(key) for key, name in _CLAMPS.items()},
    },
    fixed={"query_pre_attn_scalar": keys.size("head_dim"), "norm_expert_weight": True},
    limits=[
        *keys.WINDOW_LIMITS,
        Limit(
            PARAMETERS,
            f"whose {PARTIAL} is 0.5 of head_dim in full and 1.0 in sliding layers, with no rope_type but llama3",
            _is_steps_rope,
        ),
    ],
    inert=("moe_layers_enum", "moe_layer_freq", "attention_other_setting", "partial_rotary_factors", "mtp_*"),
    unread=(keys.DENSE_LAYERS.gguf, "moe_every_n_layers"),
    ropes=(),
    is_tied=False,
    comes_back_in=Wrapper("step3p7", {}),
)

RECORDS = {"muse_glimmer_text": _MUSE_GLIMMER, "afmoe": _AFMOE, "laguna": _LAGUNA, "step3p5": _STEP3P5}
