"""The GGUF records of MiMo-V2, K-EXAONE and Granite SWA, which have a short sliding window in most layers."""

from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings_rope import PARTIAL, THETA
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.families import granite
from lazyckpt.namings.gguf.keys import in_layers
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import flagged, head_norms, mlp, only, weights
from lazyckpt.namings.naming import WeightRule

_WINDOW = Key(keys.WINDOW, "sliding_window")
_GROUPS = [key for key in keys.ROUTED_EXPERTS if "group" in key.gguf]


def _mimo_respelled(stated: Settings) -> dict[str, Any]:
    usual = [FULL_ATTENTION, *keys.full_every(6, Settings(num_hidden_layers=len(keys.layer_numbers(stated))))[1:]]
    return {"layer_types": stated["layer_types"] or usual}


def _mimo_key_heads(settings: Settings) -> list[int]:
    return [settings.count("num_key_value_heads") * (1 + slides) for slides in keys.sliding_layers(settings)]


def _agrees(setting: str, read: str, derive: Derived) -> Limit:
    """Requires a key that only the publisher's own code reads to agree with the setting that transformers reads."""
    return Limit(setting, f"that agrees with {read}", lambda model: model.get(setting) in (None, derive(model)))


_MIMO_V2_FLASH = GgufArchitecture(
    "mimo2",
    "MiMoV2FlashForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.QKV[:2],
        rules.QKV[2]._replace(shape="num_key_value_heads*v_head_dim hidden"),
        rules.OUTPUT[0]._replace(shape="hidden latent_values"),
        WeightRule(
            "self_attn.attention_sink_bias",
            "attn_sinks.weight",
            "num_attention_heads",
            when=in_layers(SLIDING_ATTENTION),
        ),
        *only(keys.IS_DENSE, mlp()),
        *only(
            keys.IS_SPARSE,
            [*rules.EXPERTS, WeightRule("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", "experts")],
        ),
    ],
    (
        *keys.DENSE,
        *keys.ROUTED_EXPERTS[:3],
        *_GROUPS,
        _WINDOW,
        Key("attention.value_length", "v_head_dim"),
        Key("attention.value_scale", "attention_value_scale", float, is_nullable=True),
    ),
    respelled=_mimo_respelled,
    by_layer={"num_key_value_heads": _mimo_key_heads},
    derived={
        **keys.LOCAL_THETA,
        keys.KEY_HEADS.gguf: _mimo_key_heads,
        keys.PATTERN: keys.sliding_layers,
        keys.GATING: keys.constant(keys.SIGMOID),
    },
    recovered={
        "num_key_value_heads": lambda stated: min(keys.counts_by_layer(stated, keys.KEY_HEADS.gguf)),
        "layer_types": keys.sliding_types,
        "mlp_layer_types": keys.mlp_types,
    },
    limits=[
        *keys.WINDOW_LIMITS,
        _agrees("hybrid_layer_pattern", "layer_types", keys.sliding_layers),
        _agrees("layernorm_epsilon", "rms_norm_eps", lambda settings: settings["rms_norm_eps"]),
        _agrees(THETA, "rope_parameters", lambda settings: rope.parameters(settings).get(THETA)),
        _agrees(PARTIAL, "rope_parameters", lambda settings: rope.parameters(settings)[PARTIAL]),
        _agrees("swa_rope_theta", "rope_parameters", rope.local_theta),
    ],
    inert=("sliding_window_size",),
    ropes=("default", "linear"),
    rotates_part=True,
    is_tied=False,
    aliases={"self_attn.sinks": "self_attn.attention_sink_bias"},
)

_EXAONE_MOE = GgufArchitecture(
    "exaone-moe",
    "ExaoneMoeForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *head_norms(),
        *only(keys.IS_DENSE, mlp()),
        *only(
            keys.IS_SPARSE,
            [
                *rules.EXPERTS,
                WeightRule("mlp.e_score_correction_bias", "exp_probs_b.bias", "experts"),
                *mlp("mlp.shared_experts", "_shexp", "moe_intermediate_size*num_shared_experts"),
            ],
        ),
    ],
    (
        *keys.DENSE,
        *keys.EXPERTS,
        *keys.ROUTED_EXPERTS[4:],
        _WINDOW,
        Key("expert_shared_count", "num_shared_experts"),
    ),
    respelled=keys.with_dense_layers,
    derived={
        keys.SHARED_WIDTH: keys.size("moe_intermediate_size*num_shared_experts"),
        keys.GATING: keys.constant(keys.SIGMOID),
    },
    fixed=keys.DENSE_FIRST,
    limits=[keys.every_fourth_full("sliding_window_pattern"), *keys.WINDOW_LIMITS],
    inert=("sliding_window_pattern",),
    ropes=("default", "llama3"),
    is_tied=False,
    aliases={"mlp.gate.e_score": "mlp.e_score"},
)

_THETAS = "layer_rope_theta"
_ROPE_PATTERN = "attention.rope_pattern"


def _rotating_layers(settings: Settings) -> list[bool] | None:
    """For each layer, whether it has RoPE. None if all have."""
    flags = [] if settings.get(_THETAS) is None else list(map(bool, keys.listed(settings, _THETAS)))
    return None if all(flags) else flags


def _has_one_theta(settings: Settings) -> bool:
    thetas = [] if settings.get(_THETAS) is None else keys.listed(settings, _THETAS)
    return (not thetas or any(thetas)) and all(theta in (0, rope.parameters(settings).get(THETA)) for theta in thetas)


def _with_sinks(record: GgufArchitecture, model_class: str, feed_forward: list[WeightRule]) -> GgufArchitecture:
    """Derives a Granite with sliding windows and attention sinks from one without."""
    sinks = WeightRule("self_attn.sinks", "attn_sinks.weight", "num_attention_heads")
    return replace(
        record,
        name="granite_swa",
        model_class=model_class,
        rules=[
            *(rule for rule in record.rules if "ffn" not in rule.stored or "norm" in rule.stored),
            sinks,
            *feed_forward,
        ],
        keys=(*record.keys, _WINDOW),
        derived={keys.PATTERN: keys.sliding_layers, _ROPE_PATTERN: _rotating_layers},
        recovered={
            "layer_types": keys.sliding_types,
            _THETAS: lambda stated: [
                stated.get("rope.freq_base", 10000.0) if rotates else 0
                for rotates in keys.by_layer(Settings({_ROPE_PATTERN: True, **stated}), _ROPE_PATTERN)
            ],
        },
        flags={"attention_bias": "attn_q.bias"},
        limits=[
            *keys.WINDOW_LIMITS,
            Limit(_THETAS, "whose entries in num_hidden_layers are rope_theta, or some of them zero", _has_one_theta),
        ],
        inert=(_THETAS,),
        ropes=("default",),
        aliases={
            "moe.input_linear.weight": "moe.experts.gate_up_proj",
            "moe.output_linear.weight": "moe.experts.down_proj",
            ".router.layer.": ".router.",
        },
    )


_GRANITE_EXPERTS = [
    WeightRule("block_sparse_moe.router.weight", "ffn_gate_inp.weight", "experts hidden"),
    WeightRule("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.weight", "experts gate_and_up hidden"),
    WeightRule("block_sparse_moe.experts.down_proj", "ffn_down_exps.weight", "experts hidden intermediate_size"),
    *only(
        flagged("shared_intermediate_size"),
        weights(
            WeightRule("shared_mlp.input_linear", "ffn_up_shexp", "2*shared_intermediate_size hidden"),
            WeightRule("shared_mlp.output_linear", "ffn_down_shexp", "hidden shared_intermediate_size"),
        ),
    ),
]

RECORDS = {
    "mimo_v2_flash": _MIMO_V2_FLASH,
    "exaone_moe": _EXAONE_MOE,
    "granite_swa": _with_sinks(granite.RECORDS["granite"], "GraniteSWAForCausalLM", mlp()),
    "granitemoe_swa": _with_sinks(granite.RECORDS["granitemoeshared"], "GraniteMoeSWAForCausalLM", _GRANITE_EXPERTS),
}
