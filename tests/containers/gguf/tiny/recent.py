"""Unusual settings for tiny models whose layers differ: in their windows, their sizes or their kind of attention."""

from tests.containers.gguf.tiny.decoders import EXPERTS, HYBRID, LATE_EXPERTS, LATENT, THETA, YARN, without

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_LOCAL_THETA = THETA | {"rope_theta": 70.0}
_HALF = {"partial_rotary_factor": 0.5}
_LLAMA3 = {"rope_type": "llama3", "factor": 6.0, "low_freq_factor": 1.5, "high_freq_factor": 9.0}
_LLAMA3 |= {"original_max_position_embeddings": 100}
_WINDOWS = {"head_dim": 32, "sliding_window": 8, "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "pad_token_id": 0,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 8,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        FULL: THETA | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        SLIDING: _LOCAL_THETA,
    },
}
# With few heads, the indexer gives many tokens a score of zero, and the choice among them is arbitrary.
INDEXER = {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 12}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_L_cache": 4}
_GRANITE = {**without(_WINDOWS, "head_dim"), "attention_multiplier": 0.11, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 2.5}
NEMOTRON_H = {"mamba_num_heads": 4, "mamba_head_dim": 48, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}

SETTINGS = {
    "gemma4_text": {
        **_GEMMA4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 400,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen3_next": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64, "rope_parameters": THETA | _HALF},
    "nemotron_h": {
        **NEMOTRON_H,
        **without(LATE_EXPERTS, "num_hidden_layers", "first_k_dense_replace", "n_shared_experts"),
        "layers_block_type": [LINEAR, "moe", FULL],
        "head_dim": 32,
        "moe_shared_expert_intermediate_size": 96,
        "moe_latent_size": 32,
    },
    "mamba": {"state_size": 8, "conv_kernel": 3},
    "falcon_mamba": {"state_size": 8, "mixer_rms_eps": 3e-3},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    "jamba": {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 4},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "lfm2": {**_LFM2, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.2},
    "lfm2_moe": {**_LFM2, **EXPERTS, "num_dense_layers": 1},
    "kimi_linear": {
        **without(LATE_EXPERTS, "n_routed_experts", "num_nextn_predict_layers"),
        **without(LATENT, "rope_parameters", "q_lora_rank"),
        "num_local_experts": 8,
        "layer_types": [LINEAR, FULL, LINEAR],
        "linear_head_dim": 32,
        "linear_num_heads": 4,
        "linear_conv_kernel_dim": 3,
    },
    "deepseek_v32": {
        **LATE_EXPERTS,
        **LATENT,
        **INDEXER,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm_moe_dsa": {
        **LATE_EXPERTS,
        **without(LATENT, "rope_parameters"),
        **INDEXER,
        "indexer_types": ["full", "shared", "full"],
    },
    "bailing_hybrid": {
        **without(LATE_EXPERTS, "n_routed_experts"),
        **without(LATENT, "rope_parameters"),
        "num_local_experts": 8,
        "head_dim": 32,
        "layer_group_size": 3,
        "kda_lower_bound": -3.0,
        "expert_swiglu_limit_list": [0.0, 0.0, 0.7],
        "share_expert_swiglu_limit_list": [0.0, 0.5, 0.0],
    },
    "hy_v4": {
        **without(LATE_EXPERTS, "first_k_dense_replace", "n_group"),
        **without(LATENT, "rope_parameters"),
        **INDEXER,
        "hc_magnitude": 1.5,
        "swiglu_limit": 0.7,
    },
    "deepseek_v4": {
        **INDEXER,
        "index_topk": 4,
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 96,
        "n_routed_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "swiglu_limit": 0.7,
        "rope_theta": 70.0,
        "compress_rope_theta": 300.0,
        "rope_parameters": YARN,
    },
    "qwen4_exp_text": {
        **HYBRID,
        **EXPERTS,
        "shared_expert_intermediate_size": 64,
        "output_gate_type": "sigmoid",
        "hc_count": 3,
        "hc_lowrank": 32,
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 96,  # With fewer than 40 the two differ a little, which has a test of its own.
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 1,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
    },
    "afmoe": {
        **EXPERTS,
        "head_dim": 32,
        "num_hidden_layers": 4,
        "sliding_window": 8,
        "mup_enabled": True,
        "route_scale": 1.7,
    },
    "laguna": {
        **EXPERTS,
        **_WINDOWS,
        "layer_types": [FULL, SLIDING, FULL],
        "num_attention_heads_per_layer": [4, 6, 4],
        "shared_expert_intermediate_size": 64,
        "moe_routed_scaling_factor": 1.7,
        "rope_parameters": {FULL: YARN | _HALF, SLIDING: _LOCAL_THETA},
    },
    "mimo_v2_flash": {
        **without(LATE_EXPERTS, "first_k_dense_replace", "n_shared_experts", "routed_scaling_factor"),
        **_WINDOWS,
        "v_head_dim": 24,
        "rope_parameters": {FULL: THETA | _HALF, SLIDING: _LOCAL_THETA | _HALF},
    },
    "exaone_moe": {**EXPERTS, "num_hidden_layers": 4, "sliding_window": 8, "num_shared_experts": 2},
    "granite_swa": {**_GRANITE, "layer_rope_theta": [300.0, 0, 300.0]},
    "granitemoe_swa": {**_GRANITE, "num_local_experts": 4, "shared_intermediate_size": 32},
    "llama4_text": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size_mlp": 64,
        "interleave_moe_layer_step": 2,
        "rope_parameters": THETA | _LLAMA3,
    },
}
TEXT_SETTINGS = {
    "glm5_next_text": {
        **without(LATE_EXPERTS, "first_k_dense_replace"),
        **without(LATENT, "rope_parameters", "qk_rope_head_dim"),
        **INDEXER,
        "index_kpool": 4,
        "layer_types": [LINEAR, "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "indexer_types": ["full", "full", "shared"],
        "linear_head_dim": 32,
        "linear_num_heads": 4,
        "linear_lower_bound": -3.0,
        "swiglu_limit": 0.7,
    },
    "muse_glimmer_text": {
        **_WINDOWS,
        "layer_rope_theta": [300.0, 0, 300.0],
        "final_logit_softcapping": 2.0,
        "post_norm_eps": 1e-8,
    },
    "step3p5": {
        **_WINDOWS,
        "layer_types": [FULL, SLIDING, SLIDING],
        "num_sliding_attention_heads": 6,
        "pad_token_id": 0,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "n_routed_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "share_expert_dim": 64,
        "moe_router_scaling_factor": 1.7,
        "swiglu_limits": [0.0, 0.0, 0.7],
        "swiglu_limits_shared": [0.9, 0.0, 0.5],
        "rope_parameters": {FULL: THETA | _LLAMA3 | _HALF, SLIDING: _LOCAL_THETA},
    },
    "minimax_m3_vl_text": {
        "head_dim": 32,
        "layer_types": [FULL, "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "intermediate_size": 32,
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 64,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 4,
        "index_topk_blocks": 4,
        "rope_parameters": THETA | _HALF,
    },
}
"""Of the language models that transformers runs only beside a tower, or saves in their published layout only there."""

_VIT = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
WRAPPERS = {
    "qwen4_exp": ("qwen4_exp_text", {"vision_config": _QWEN | {"num_position_embeddings": 16}}),
    "glm5_next": ("glm5_next_text", {"vision_config": _QWEN | {"projection_intermediate_size": 16}}),
    "gemma4": ("gemma4_text", {"vision_config": _VIT | {"num_key_value_heads": 2, "position_embedding_size": 8}}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"vision_config": {"patch_size": 4, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}},
    ),
    "lfm2_vl": ("lfm2", {"vision_config": _VIT, "projector_hidden_size": 16}),
    "llama4": (
        "llama4_text",
        {
            "vision_config": _VIT
            | {"image_size": 16, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
    "muse_glimmer": ("muse_glimmer_text", {"vision_config": _VIT, "out_hidden_size": 64, "projector_hidden_size": 16}),
    "step3p7": ("step3p5", {"vision_config": _VIT | {"image_size": 16}}),
    "minimax_m3_vl": ("minimax_m3_vl_text", {"vision_config": _VIT, "projector_hidden_size": 16}),
}
"""For each multimodal type, the type of its language model, and the rest of its config."""

ALSO_PUBLISHED = {
    "kimi_linear": {"num_shared_experts": 2},
    "bailing_hybrid": {
        "layer_group_size": 3,
        "num_shared_experts": 2,
        "num_experts": 8,
        "no_kda_lora": True,
        "kda_safe_gate": True,
        "gated_attention_proj_granularity_type": "head_wise",
        "moe_shared_expert_intermediate_size": 64,
        "score_function": "sigmoid",
    },
    "minimax_m3_vl_text": {
        "n_shared_experts": 2,
        "scoring_func": "sigmoid",
        "rotary_dim": 16,
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 32,
            "sparse_topk_blocks": 4,
            "sparse_block_size": 4,
            "sparse_local_block": 1,
        },
    },
    "qwen4_exp_text": {"layer_types": [LINEAR, LINEAR, FULL]},
    "glm5_next_text": {
        "first_k_dense_replace": 1,
        "mla_use_nope": True,
        "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -3.0},
    },
    "gemma4_unified_text": {"moe_intermediate_size": None},
    "nemotron_h": {"hybrid_override_pattern": "ME*"},
    "bamba": {"mamba_d_head": 32},
    "deepseek_v32": {"scoring_func": "sigmoid"},
    "glm_moe_dsa": {"scoring_func": "sigmoid"},
    "exaone_moe": {"scoring_func": "sigmoid"},
    "afmoe": {"route_norm": True},
    "granite_swa": {"no_rope_layers": [1, 0, 1]},
    "mimo_v2_flash": {
        **_HALF,
        "hybrid_layer_pattern": [1, 0, 1],
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 32,
        "swa_v_head_dim": 24,
        "topk_method": "noaux_tc",
        "layernorm_epsilon": 3e-3,
        "rope_parameters": THETA | _HALF,
        "swa_rope_theta": 70.0,
    },
    "step3p5": {
        "num_attention_groups": 2,
        "attention_other_setting": {"num_attention_heads": 6},
        "partial_rotary_factors": [0.5, 1.0, 1.0],
        "rope_theta": [300.0, 70.0, 70.0],
        "moe_num_experts": 4,
        "moe_top_k": 3,
        "norm_expert_weight": True,
    },
}
"""Keys that published configs have, and llama.cpp's converter needs."""

CONVERTED_FROM_THE_WAY_BACK = {
    "kimi_linear": "KimiLinearForCausalLM",
    "hy_v4": "HYV4ForCausalLM",
    "bailing_hybrid": "BailingMoeV3ForCausalLM",
    "minimax_m3_vl": "MiniMaxM3SparseForConditionalGeneration",
    "step3p7": "Step3p7ForConditionalGeneration",
    "qwen4_exp_text": "Qwen4ExpForCausalLM",
    "qwen4_exp": "Qwen4ExpForCausalLM",
}
"""The converter takes these only in their published layout, which a GGUF comes back in, and under these classes."""

BEYOND_THE_CONVERTER = {
    "deepseek_v4": "It takes the experts only in FP4.",
    "lfm2_vl": "It goes by a class name that only published configs have.",
    "gemma4_unified_text": "It takes this only beside a tower.",
    "bamba": "It pairs the rows of whole heads, of which RoPE rotates half, so that its file computes something else.",
}
"""Why llama.cpp's converter cannot take the tiny model."""

NOT_BY_DEFAULT = {
    "bailing_hybrid": {"linear_head_dim": 128},
    "qwen4_exp_text": {
        **{key: value for key, value in SETTINGS["qwen4_exp_text"].items() if key.startswith(("indexer", "output"))},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "indexer_head_dim": 128,
    },
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL]},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "lfm2": {"layer_types": ["conv", FULL] * 16},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 16},
    "afmoe": {"mup_enabled": True},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention"] * 60},
    "step3p5": {
        "layer_types": [FULL, SLIDING, SLIDING] * 15,
        "sliding_window": 512,
        "rope_parameters": {FULL: THETA | _HALF, SLIDING: THETA},
    },
}
"""What must be changed in transformers' default config, which is no published one, for llama.cpp to run it."""

BEYOND_THE_OLDER_BUILD = [
    "bailing_hybrid",
    "deepseek_v32",
    "deepseek_v4",
    "glm5_next",
    "granite_swa",
    "granitemoe_swa",
    "hy_v3",
    "hy_v4",
    "laguna",
    "mellum",
    "minimax_m3_vl",
    "muse_glimmer",
    "qwen4_exp",
    "qwen4_exp_text",
]
"""The model types that the build of llama.cpp with all its programs does not know."""
