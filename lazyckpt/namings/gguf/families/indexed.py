"""The GGUF records of models with sparse attention, in which an indexer chooses the tokens that a query attends to."""

from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.families.deepseek import DEEPSEEK_V3
from lazyckpt.namings.gguf.keys import in_layers
from lazyckpt.namings.gguf.record import GgufArchitecture, Key, Limit, Wrapper
from lazyckpt.namings.gguf.rules import head_norms, mlp, norms, only, weights
from lazyckpt.namings.naming import WeightRule

INDEXED = "indexed_attention"
_TYPES = "attention.indexer.types"
INDEXER_KEYS = (
    Key("attention.indexer.head_count", "index_n_heads"),
    Key("attention.indexer.key_length", "index_head_dim"),
    Key("attention.indexer.top_k", "index_topk"),
)
INDEXER = [
    *weights(
        WeightRule("self_attn.indexer.wq_b", "indexer.attn_q_b", "index_n_heads*index_head_dim q_lora_rank"),
        WeightRule("self_attn.indexer.wk", "indexer.attn_k", "index_head_dim hidden"),
        WeightRule("self_attn.indexer.k_norm", "indexer.k_norm", "index_head_dim"),
        WeightRule("self_attn.indexer.weights_proj", "indexer.proj", "index_n_heads hidden"),
    ),
    WeightRule("self_attn.indexer.k_norm.bias", "indexer.k_norm.bias", "index_head_dim"),
]
HADAMARD_HEADS = Limit(
    "index_head_dim",
    "that is a power of two from 64",  # llama.cpp multiplies the indexer's heads by a Hadamard matrix.
    lambda settings: settings.count("index_head_dim") >= 64 and settings["index_head_dim"].bit_count() == 1,
)


def _respelled(stated: Settings) -> dict[str, Any]:
    experts = {} if stated["num_experts"] is None else {"n_routed_experts": stated["num_experts"]}
    return {**keys.with_dense_layers(stated), **experts, "head_dim": stated["qk_rope_head_dim"]}


_DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    name="deepseek32",
    model_class="DeepseekV32ForCausalLM",
    rules=[*DEEPSEEK_V3.rules, *INDEXER],
    keys=(*DEEPSEEK_V3.keys, *INDEXER_KEYS),
    respelled=_respelled,
    recovered={**DEEPSEEK_V3.recovered, "scoring_func": keys.constant("sigmoid")},
    fixed={**DEEPSEEK_V3.fixed, **keys.DENSE_FIRST},
    limits=[
        *DEEPSEEK_V3.limits,
        keys.positive("q_lora_rank"),
        keys.positive("index_topk"),
        Limit(
            "rope_parameters",
            "whose mscale_all_dim is 1",  # llama.cpp makes up for another value only in the earlier DeepSeeks.
            lambda settings: rope.parameters(settings).get("mscale_all_dim", 1) == 1,
        ),
        HADAMARD_HEADS,
    ],
    inert=("num_experts",),
    obstacle=lambda settings: None,
    aliases={},
)


def indexer_types(stated: Settings) -> list[str]:
    """For each layer, whether it has an indexer (`full`) or reuses the last one's choice (`shared`)."""
    pattern = stated["indexer_types"] or stated["index_topk_pattern"]
    if isinstance(pattern, str):
        return [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    if isinstance(pattern, list):
        return pattern[: len(keys.layer_numbers(stated))]
    period, offset = max(stated.count("index_topk_freq", least=0), 1), stated.count("index_skip_topk_offset", least=0)
    return ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in keys.layer_numbers(stated)]


def stated_indexer_types(stated: Settings) -> list[str]:
    """Reads each layer's indexer type, `full` or `shared`, from a GGUF's keys.

    Without that key, llama.cpp takes those of GLM-5.2 for a context of a million tokens, and else all full.
    """
    is_long = stated.count("context_length") >= 2**20
    usual = [not is_long or layer < 3 or layer % 4 == 2 for layer in range(stated.count("block_count"))]
    return ["full" if flag else "shared" for flag in (keys.by_layer(stated, _TYPES) if _TYPES in stated else usual)]


GLM_MOE_DSA = replace(
    _DEEPSEEK_V32,
    name="glm-dsa",
    model_class="GlmMoeDsaForCausalLM",
    rules=[*DEEPSEEK_V3.rules, *only(in_layers("full", "indexer_types"), INDEXER)],
    respelled=lambda stated: {**_respelled(stated), "indexer_types": indexer_types(stated)},
    unused=only(in_layers("full", "indexer_types", wanted=False), INDEXER),
    derived={**DEEPSEEK_V3.derived, _TYPES: lambda settings: keys.layers_of_kind(settings, "full", "indexer_types")},
    recovered={**_DEEPSEEK_V32.recovered, "indexer_types": stated_indexer_types},
    limits=[
        *_DEEPSEEK_V32.limits,
        Limit(
            "indexer_types",
            "that start with full",
            lambda settings: keys.listed(settings, "indexer_types")[0] == "full",
        ),
    ],
    inert=("num_experts", "index_topk_*", "index_skip_topk_offset"),
    ropes=("default",),
)

_SPARSE = "sparse_attention_config"
_SPARSE_SIZES = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}


def _minimax_respelled(stated: Settings) -> dict[str, Any]:
    """Takes the indexer's sizes, and the kinds of layers, from the published section and lists of flags."""
    section = keys.section(stated, _SPARSE)
    found = {name: section[older] for older, name in _SPARSE_SIZES.items() if older in section}
    if stated["layer_types"] is None and isinstance(flags := section.get("sparse_attention_freq"), list):
        found["layer_types"] = [INDEXED if flag else FULL_ATTENTION for flag in flags]
    flags = stated["moe_layer_freq"]
    flags = flags if isinstance(flags, list) else [True for _ in keys.layer_numbers(stated)]
    found["mlp_layer_types"] = stated["mlp_layer_types"] or ["sparse" if flag else "dense" for flag in flags]
    return {**found, **keys.with_dense_layers(Settings(stated | found)), "hidden_act": "silu"}


def _has_sparse_layers(settings: Settings) -> bool:
    return not all(keys.layers_of_kind(settings, "dense", "mlp_layer_types"))


def _indexes_sparse_layers(settings: Settings) -> bool:
    return keys.layers_of_kind(settings, FULL_ATTENTION) == keys.layers_of_kind(settings, "dense", "mlp_layer_types")


_MINIMAX_M3: GgufArchitecture = GgufArchitecture(
    "minimax-m3",
    "MiniMaxM3SparseForConditionalGeneration",
    [
        *norms(plus_one=True, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        *rules.ATTENTION,
        *head_norms(plus_one=True),
        *only(in_layers("dense", "mlp_layer_types"), mlp(width="dense_intermediate_size")),
        *only(
            in_layers("dense", "mlp_layer_types", wanted=False),
            [
                *rules.NUMBERED_EXPERTS,
                WeightRule("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", "experts"),
                *mlp("block_sparse_moe.shared_experts", "_shexp", "shared_intermediate_size"),
                *weights(
                    WeightRule("self_attn.index_q_proj", "indexer.q_proj", "index_n_heads*index_head_dim hidden"),
                    WeightRule("self_attn.index_k_proj", "indexer.k_proj", "index_head_dim hidden"),
                ),
                *norms(
                    plus_one=True,
                    shape="index_head_dim",
                    **{f"indexer.{part}_norm": f"self_attn.index_{part}_norm" for part in "qk"},
                ),
            ],
        ),
    ],
    (
        *keys.HEADS,
        *keys.LOCAL_EXPERTS,
        keys.WIDTH._replace(setting="dense_intermediate_size"),
        keys.EXPERT_WIDTH._replace(setting="intermediate_size"),
        keys.DENSE_LAYERS,
        keys.ROUTED_SCALE,
        *INDEXER_KEYS[:2],
        Key("attention.indexer.top_k", "index_topk_blocks"),
        Key("attention.indexer.block_size", "index_block_size"),
        Key("attention.indexer.local_blocks", "index_local_blocks"),
    ),
    outer=rules.outer_weights(plus_one=True),
    respelled=_minimax_respelled,
    derived={
        "expert_shared_count": lambda model: (
            model.count("shared_intermediate_size") // model.count("intermediate_size")
        ),
        "expert_weights_norm": lambda settings: True,
        keys.GATING: keys.constant(keys.SIGMOID),
    },
    recovered={
        "shared_intermediate_size": keys.size(f"expert_shared_count*{keys.EXPERT_WIDTH.gguf}"),
        "layer_types": lambda stated: [
            FULL_ATTENTION if kind == "dense" else INDEXED for kind in keys.mlp_types(stated)
        ],
    },
    fixed={
        **keys.DENSE_FIRST,
        "index_n_heads": keys.size("num_key_value_heads"),
    },
    limits=[
        Limit(
            "shared_intermediate_size",
            "that is a multiple of intermediate_size",
            lambda settings: settings.count("shared_intermediate_size") % settings.count("intermediate_size") == 0,
        ),
        Limit("layer_types", "with an indexer in just the sparse mlp_layer_types", _indexes_sparse_layers),
        Limit("mlp_layer_types", "in which some of the num_hidden_layers are sparse", _has_sparse_layers),
        Limit(
            "index_head_dim",
            "of at least the part of head_dim that rope_parameters rotate",
            lambda settings: settings.count("index_head_dim") >= rope.rotated_width(settings, _MINIMAX_M3),
        ),
        keys.positive("index_block_size"),
        keys.positive("index_topk_blocks"),
    ],
    inert=(_SPARSE, "moe_layer_freq"),
    rotates_part=True,
    is_tied=False,
    towers=("patch_merge_mlp",),
    comes_back_in=Wrapper("minimax_m3_vl", {"": "language_model."}),
)

RECORDS = {"deepseek_v32": _DEEPSEEK_V32, "glm_moe_dsa": GLM_MOE_DSA, "minimax_m3_vl_text": _MINIMAX_M3}
