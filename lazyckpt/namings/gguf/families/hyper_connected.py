"""The GGUF records of models with hyper-connections, which carry several residual streams from layer to layer."""

from dataclasses import replace
from typing import Any

from lazyckpt.namings.arrangements import Decay
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.families import hybrids, indexed
from lazyckpt.namings.gguf.families.indexed import GLM_MOE_DSA, INDEXED, INDEXER
from lazyckpt.namings.gguf.keys import LINEAR_ATTENTION, in_layers
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit, Wrapper
from lazyckpt.namings.gguf.rules import only
from lazyckpt.namings.naming import EXPERT, WeightRule

STREAMS = (Key("hyper_connection.count", "hc_mult"), Key("hyper_connection.epsilon", "hc_eps", float))
SINKHORN = Key("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters")
_CLAMP, _SHARED_CLAMP = "swiglu_clamp_exp", "swiglu_clamp_shexp"
CLAMPS = dict.fromkeys((_CLAMP, _SHARED_CLAMP), keys.clamps("swiglu_limit"))
STATED_CLAMP: dict[str, Derived] = {"swiglu_limit": lambda stated: keys.by_layer(stated, _CLAMP)[0]}
HAS_CLAMP = Limit("swiglu_limit", "above zero", lambda settings: settings.number("swiglu_limit") > 0)
FOUR_STREAMS = {"hc_mult": 4}


def mixer(start: str, stored: str, outputs: str, scales: int) -> list[WeightRule]:
    """Maps the matrix, bias and scales with which a hyper-connection mixes the streams. `start` begins their names."""
    shapes = {"fn": f"{outputs} hc_mult*hidden", "base": outputs, "scale": str(scales)}
    return [WeightRule(f"{start}_{part}", f"{stored}_{part}.weight", shape) for part, shape in shapes.items()]


CONSTRAINED_MIXERS = [
    rule for name in ("hc_attn", "hc_ffn") for rule in mixer(name, name, "2*hc_mult+hc_mult*hc_mult", 3)
]


def _hy_respelled(stated: Settings) -> dict[str, Any]:
    usual = ["full" if layer == 0 or layer % 4 == 1 else "shared" for layer in keys.layer_numbers(stated)]
    return {
        **keys.with_dense_layers(Settings(stated | {"first_k_dense_replace": 1})),
        "indexer_types": stated["indexer_types"] or usual,
        "head_dim": stated["qk_rope_head_dim"],
        "num_key_value_heads": stated["num_attention_heads"],
    }


_HY_V4 = replace(
    GLM_MOE_DSA,
    name="hy_v4",
    model_class="HYV4ForCausalLM",
    rules=[
        *(rule for rule in GLM_MOE_DSA.rules if EXPERT not in rule.name),
        *only(keys.IS_SPARSE, rules.STACKED_EXPERTS),
        WeightRule("self_attn.linear_gate.weight", "attn_gate.weight", "latent_values hidden"),
        WeightRule("self_attn.learnable_sink_param", "attn_sinks.weight", "num_attention_heads"),
        *mixer("hc_attn_layer.hc_pre.hc", "hc_attn", "2*hc_mult", 2),
        *mixer("hc_mlp_layer.hc_pre.hc", "hc_ffn", "2*hc_mult", 2),
    ],
    keys=(*GLM_MOE_DSA.keys, *STREAMS, Key("hyper_connection.magnitude", "hc_magnitude", float)),
    outer=[*rules.outer_weights(), *mixer("model.hc_head.hc_head", "output_hc", "hc_mult", 1)],
    respelled=_hy_respelled,
    derived={**GLM_MOE_DSA.derived, _CLAMP: CLAMPS[_CLAMP]},
    recovered={**GLM_MOE_DSA.recovered, **STATED_CLAMP},
    limits=[
        *GLM_MOE_DSA.limits,
        HAS_CLAMP,
        keys.positive("hc_mult"),
        Limit(
            "index_head_dim",
            "above qk_rope_head_dim",
            lambda model: model["index_head_dim"] > model.count("qk_rope_head_dim"),
        ),
    ],
    inert=("learnable_sink_init",),
    is_tied=False,
    aliases={  # As transformers saves it.
        "hc_pre.hc_head.": "hc_head.",
        "hc_pre.hc_attn_layer.": "hc_attn_layer.hc_pre.",
        "hc_pre.hc_mlp_layer.": "hc_mlp_layer.hc_pre.",
        "mlp.linear_gate": "mlp.gate_proj",
        "experts.linear_gate": "experts.gate_proj",
    },
)


def _glm_respelled(stated: Settings) -> dict[str, Any]:
    section = keys.section(stated, "linear_attn_config")
    older = {**hybrids.LINEAR_SIZES, "gate_lower_bound": "linear_lower_bound"}
    found = {name: section[key] for key, name in older.items() if key in section}
    if section and section.get("safe_gate", True) and (stated | found)["linear_lower_bound"] is None:
        found["linear_lower_bound"] = -5.0
    kinds = (
        keys.listed(stated, "layer_types") if stated["layer_types"] else keys.full_every(4, stated, LINEAR_ATTENTION)
    )
    return {
        **found,
        **keys.with_dense_layers(Settings(stated | {"first_k_dense_replace": 3})),
        "layer_types": [kind if kind == LINEAR_ATTENTION else INDEXED for kind in kinds],
        "indexer_types": indexed.indexer_types(stated),
        "head_dim": None,
    }


def _has_indexer(settings: Settings, layer: int) -> bool:
    return bool(settings["layer_types"][layer] == INDEXED) and in_layers("full", "indexer_types")(settings, layer)


def _starts_with_indexer(settings: Settings) -> bool:
    """Whether each layer that shares an indexer's choice follows one that makes or shares it."""
    attends = keys.layers_of_kind(settings, INDEXED)
    starts = (layer for layer, flag in enumerate(attends) if flag and not (layer and attends[layer - 1]))
    return all(_has_indexer(settings, layer) for layer in starts)


_WITHOUT_ROPE = {"latent_queries": "num_attention_heads*qk_nope_head_dim", "latent_cache": "kv_lora_rank"}
_GLM_BOUND, _STATED_GLM_BOUND = hybrids.gate_bound("linear_lower_bound")
_GLM5_NEXT = GgufArchitecture(
    "glm5-next",
    "Glm5NextForConditionalGeneration",
    [
        *rules.USUAL_NORMS,
        *CONSTRAINED_MIXERS,
        *only(
            in_layers(LINEAR_ATTENTION),
            [*hybrids.DELTA_ATTENTION, WeightRule("self_attn.A_log", "ssm_a", "linear_num_heads", lambda _: Decay())],
        ),
        *only(
            in_layers(INDEXED),
            [
                rule._replace(shape=" ".join(_WITHOUT_ROPE.get(axis, axis) for axis in rule.shape.split()))
                for rule in rules.LATENT_ATTENTION
            ],
        ),
        *only(
            _has_indexer,
            [
                *INDEXER,
                *(
                    WeightRule(
                        f"self_attn.indexer.index_kpool_compress_{part}", f"indexer_compressor_{part}.weight", shape
                    )
                    for part, shape in {"gate": "index_head_dim hidden", "ape": "index_kpool index_head_dim"}.items()
                ),
            ],
        ),
        *rules.LATE_EXPERTS,
    ],
    (
        *GLM_MOE_DSA.keys,
        *STREAMS,
        SINKHORN,
        Key("attention.key_length_mla", "qk_nope_head_dim"),
        Key("attention.indexer.kpool", "index_kpool"),
        Key("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", bool, absent=True),
    ),
    respelled=_glm_respelled,
    derived={
        **{key: derive for key, derive in GLM_MOE_DSA.derived.items() if key != "attention.key_length_mla"},
        **hybrids.DELTA_KEYS,
        **_GLM_BOUND,
        **CLAMPS,
        "attention.key_length": keys.size("kv_lora_rank"),
        "attention.layer_norm_epsilon": keys.constant(1e-6),
    },
    recovered={
        **STATED_CLAMP,
        **_STATED_GLM_BOUND,
        "pad_token_id": keys.constant(None),  # The default may lie beyond the vocabulary.
        "num_key_value_heads": GLM_MOE_DSA.recovered["num_key_value_heads"],
        "layer_types": keys.hybrid_types,
        "indexer_types": lambda stated: indexed.stated_indexer_types(Settings(stated | {"context_length": 1})),
        "linear_head_dim": lambda stated: stated.count("kda.head_dim"),
        "linear_conv_kernel_dim": lambda stated: stated.count("ssm.conv_kernel"),
    },
    fixed={
        **keys.ALL_KEY_HEADS,
        **keys.DENSE_FIRST,
        **FOUR_STREAMS,
        "linear_num_heads": keys.size("num_attention_heads"),
        "qk_rope_head_dim": 0,
        "index_kpool_always_select_tail": True,  # Without, the logits in llama.cpp are not finite.
    },
    limits=[
        keys.SMALL_EPSILON,
        keys.both_kinds(LINEAR_ATTENTION),
        *map(keys.positive, ("n_shared_experts", "q_lora_rank", "index_topk", "hc_sinkhorn_iters")),
        HAS_CLAMP,
        Limit("indexer_types", "that are full after linear layer_types", _starts_with_indexer),
        Limit(
            "index_kpool",
            "of at least 2 that divides index_topk",
            lambda settings: (
                settings.count("index_kpool") > 1 and settings["index_topk"] % settings["index_kpool"] == 0
            ),
        ),
    ],
    inert=("linear_attn_config", "index_topk_*", "index_skip_topk_offset"),
    unread=("rope.freq_base",),
    ropes=(),
    is_tied=False,
    comes_back_in=Wrapper("glm5_next", {"model.": "model.language_model."}),
)

RECORDS = {"hy_v4": _HY_V4, "glm5_next_text": _GLM5_NEXT}
