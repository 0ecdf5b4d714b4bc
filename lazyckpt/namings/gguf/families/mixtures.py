"""The GGUF records of mixtures of experts with ordinary attention that belong to no larger family."""

from dataclasses import replace

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.families.llama import HUNYUAN
from lazyckpt.namings.gguf.record import GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    head_norms,
    mlp,
    only,
)
from lazyckpt.namings.naming import WeightRule


def _shared_count(stated: Settings) -> int:
    """The number of shared experts in a GGUF that states only their total width."""
    width = stated.count(keys.SHARED_WIDTH, least=0) if keys.SHARED_WIDTH in stated else 0
    return width // stated.count(keys.EXPERT_WIDTH.gguf)


_GPT_OSS = GgufArchitecture(
    "gpt-oss",
    "GptOssForCausalLM",
    [
        *rules.POST_ATTENTION_NORMS,
        *rules.ATTENTION,
        *biases(rules.ATTENTION),
        WeightRule("self_attn.sinks", "attn_sinks.weight", "num_attention_heads"),
        *rules.INTERLEAVED_EXPERTS,
    ],
    (*keys.DENSE, *keys.LOCAL_EXPERTS, Key(keys.WINDOW, "sliding_window")),
    derived={"expert_feed_forward_length": keys.size("intermediate_size")},
    fixed={**keys.windows(2), "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    limits=[keys.positive("sliding_window")],
    is_tied=False,
)
_MINIMAX_M2 = GgufArchitecture(
    "minimax-m2",
    "MiniMaxM2ForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *rules.WHOLE_QK_NORMS,
        *rules.NUMBERED_EXPERTS,
        WeightRule("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", "experts"),
    ],
    (*keys.DENSE, *keys.LOCAL_EXPERTS),
    derived={keys.EXPERT_WIDTH.gguf: keys.size("intermediate_size"), keys.GATING: keys.constant(keys.SIGMOID)},
    fixed={"scoring_func": "sigmoid"},
    inert=("rotary_dim",),  # It is read as `partial_rotary_factor`.
    rotates_part=True,
    is_tied=False,
    aliases={".mlp.": ".block_sparse_moe."},
)
_HUNYUAN_MOE = replace(
    HUNYUAN,
    name="hunyuan-moe",
    model_class="HunYuanMoEV1ForCausalLM",
    rules=[
        *(rule for rule in HUNYUAN.rules if not rule.name.startswith("mlp")),
        *rules.experts("mlp.gate.wg", "intermediate_size"),
        *mlp("mlp.shared_mlp", "_shexp"),
    ],
    keys=(*keys.DENSE, Key("expert_count", "num_experts"), Key("expert_used_count", "moe_topk")),
    derived=dict.fromkeys((keys.EXPERT_WIDTH.gguf, keys.SHARED_WIDTH), keys.size("intermediate_size")),
    unread=("expert_shared_count",),
)
_HY_V3 = GgufArchitecture(
    "hy_v3",
    "HYV3ForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *head_norms(),
        *only(keys.IS_DENSE, mlp()),
        *only(
            keys.IS_SPARSE,
            [
                *rules.experts("mlp.router.gate"),
                WeightRule("mlp.expert_bias", "exp_probs_b", "experts"),
                *mlp("mlp.shared_mlp", "_shexp", "moe_intermediate_size*num_shared_experts"),
            ],
        ),
    ],
    (*keys.DENSE, *keys.EXPERTS, keys.ROUTED_SCALE._replace(setting="router_scaling_factor")),
    derived={
        keys.SHARED_WIDTH: keys.size("moe_intermediate_size*num_shared_experts"),
        **keys.NORMALIZED_SIGMOID,
    },
    recovered={"num_shared_experts": _shared_count, "mlp_layer_types": keys.mlp_types},
    inert=("enable_moe_fp32_combine",),
)


def _has_experts(settings: Settings, layer: int) -> bool:
    return layer >= settings.count("moe_layer_start_index", least=0)


_ERNIE4_5_MOE = GgufArchitecture(
    "ernie4_5-moe",
    "Ernie4_5_MoeForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *only(lambda settings, layer: not _has_experts(settings, layer), mlp()),
        *only(
            _has_experts,
            [
                *rules.EXPERTS,
                WeightRule("mlp.moe_statics.e_score_correction_bias", "exp_probs_b.bias", "1 experts"),
                *only(
                    flagged("moe_num_shared_experts"),
                    mlp("mlp.shared_experts", "_shexp", "moe_intermediate_size*moe_num_shared_experts"),
                ),
            ],
        ),
    ],
    (*keys.DENSE, *keys.EXPERTS, keys.DENSE_LAYERS._replace(setting="moe_layer_start_index")),
    derived={
        keys.SHARED_WIDTH: lambda settings: (
            settings.count("moe_intermediate_size") * settings.count("moe_num_shared_experts", least=0)
        ),
        "interleave_moe_layer_step": keys.constant(1),
    },
    recovered={"moe_num_shared_experts": _shared_count},
    limits=[
        Limit(
            "moe_layer_end_index",
            "at the last of num_hidden_layers",
            lambda settings: (
                settings.get("moe_layer_end_index") in (None, -1)
                or settings.count("moe_layer_end_index", least=0) >= settings["num_hidden_layers"] - 1
            ),
        )
    ],
    inert=("moe_layer_end_index",),
    unread=("expert_shared_count",),
)

_MELLUM = GgufArchitecture(
    "mellum",
    "MellumForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *rules.EXPERTS],
    (*keys.DENSE, *keys.EXPERTS, Key(keys.WINDOW, "sliding_window", is_nullable=True)),
    derived={**keys.LOCAL_THETA, keys.PATTERN: keys.sliding_layers},
    recovered={"layer_types": keys.sliding_types},
    limits=[keys.ONE_THETA],
    shares_theta=True,
    inert=("mtp_*",),
    is_tied=False,
)

RECORDS = {
    "gpt_oss": _GPT_OSS,
    "minimax_m2": _MINIMAX_M2,
    "hunyuan_v1_moe": _HUNYUAN_MOE,
    "hy_v3": _HY_V3,
    "ernie4_5_moe": _ERNIE4_5_MOE,
    "mellum": _MELLUM,
}
