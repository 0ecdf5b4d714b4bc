"""Unusual settings for a tiny model of each type of decoder, beyond the sizes that all share."""


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


THETA = {"rope_type": "default", "rope_theta": 300.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 6.0, "low_freq_factor": 1.5, "high_freq_factor": 9.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LATE_EXPERTS = {
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "num_nextn_predict_layers": 0,
}
HYBRID = {
    "rms_norm_eps": 1e-6,  # transformers has this built in for queries and keys, where llama.cpp takes the setting.
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": THETA | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "final_logit_softcapping": 6.0}
_LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "long_factor": [1.0, 1.5, 2.0, 4.0, 5.0, 7.0],
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 1.9],
}
LATENT = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # The latents' norms have this in transformers, whatever the config says.
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
_MULTIPLIERS = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
    "tie_word_embeddings": True,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
_HALF = {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}}
_GROWING = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 16}
_BY_LAYER_TYPE = {"full_attention": YARN, "sliding_attention": THETA}
GRANITE4 = {
    **_MULTIPLIERS,
    **_LOCAL_EXPERTS,
    "shared_intermediate_size": 32,
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
SETTINGS = {
    "llama": {
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": THETA | _LLAMA3 | {"original_max_position_embeddings": 100},
    },
    "mistral": {"head_dim": 32, "sliding_window": None, "rope_parameters": YARN},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "granite": _MULTIPLIERS,
    "smollm3": {"num_hidden_layers": 5},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 32, "rope_parameters": THETA | {"rope_type": "linear", "factor": 3.0}},
    "qwen3_moe": {**EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 64},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "num_hidden_layers": 3},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 7,
        "rope_parameters": {
            "full_attention": THETA | {"rope_type": "linear", "factor": 8.0},
            "sliding_attention": THETA | {"rope_theta": 70.0},
        },
    },
    "phi3": {
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": THETA | _LONG,
    },
    "olmo2": {},
    "glm4_moe": {
        **LATE_EXPERTS,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": THETA | {"partial_rotary_factor": 0.25},
    },
    "deepseek_v3": {**LATE_EXPERTS, **LATENT, "norm_topk_prob": False},
    "gpt_oss": {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 3, "sliding_window": 8},
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | _GROWING},
    "exaone": {},
    "internlm3": {"head_dim": 32},
    "iquestcoder": {"head_dim": 32},
    "arcee": {"rope_parameters": YARN},
    "ernie4_5": {"head_dim": 32},
    "seed_oss": {"head_dim": 32},
    "hunyuan_v1_dense": {
        "head_dim": 32,
        "rope_parameters": THETA | {"rope_type": "dynamic", "alpha": 9.0, "factor": 1.0},
    },
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 4, "moe_topk": 3},
    "gemma": {"head_dim": 32},
    "granitemoe": _MULTIPLIERS | _LOCAL_EXPERTS,
    "granitemoeshared": {**_MULTIPLIERS, **_LOCAL_EXPERTS, "shared_intermediate_size": 32},
    "granitemoehybrid": GRANITE4,
    "glm": {"head_dim": 16, **_HALF},
    "glm4": {"head_dim": 32, **_HALF},
    "solar_open": {**without(LATE_EXPERTS, "first_k_dense_replace"), "head_dim": 32},
    "dots1": {**LATE_EXPERTS, "num_key_value_heads": 4},
    "deepseek_v2": {**LATE_EXPERTS, **LATENT, "n_group": 1},
    "glm4_moe_lite": {**without(LATE_EXPERTS, "first_k_dense_replace"), **LATENT},
    "sarvam_mla": {**LATE_EXPERTS, **LATENT, "q_lora_rank": None},
    "youtu": LATENT,
    "mistral4": {**LATE_EXPERTS, **LATENT, "rope_parameters": YARN | _GROWING},
    "olmo": {"clip_qkv": 1.5},
    "olmo3": {"num_hidden_layers": 5, "sliding_window": 8, "rope_parameters": _BY_LAYER_TYPE},
    "olmoe": {"num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 3},
    "exaone4": {"sliding_window": None, "sliding_window_pattern": None, "layer_types": ["full_attention"] * 2},
    "minimax_m2": {**_LOCAL_EXPERTS, "head_dim": 32, **_HALF},
    "hy_v3": {**EXPERTS, "head_dim": 32, "num_shared_experts": 2},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 3, "moe_intermediate_size": 24},
    "mellum": {
        **EXPERTS,
        "head_dim": 32,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _BY_LAYER_TYPE,
    },
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": _HALF,
    "bloom": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256, **_HALF},
    "stablelm": {"use_qkv_bias": True, **_HALF},
    "starcoder2": {},
    "nemotron": _HALF,
    "jais2": {},
    "cohere": {},
    "cohere2": {"num_hidden_layers": 5, "sliding_window": 8},
}
ALSO_PUBLISHED = {
    "gpt2": {"n_ctx": 512},
    "cohere2": {"rotary_pct": 1.0},
    "modernbert": {"layer_norm_eps": 3e-3},
    "hunyuan_v1_moe": {"moe_intermediate_size": [96, 96], "moe_topk": [3, 3], "num_shared_expert": [1, 1]},
    "solar_open": {"intermediate_size": 96},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "minimax_m2": {"rotary_dim": 16},
}
"""Keys that published configs have, and llama.cpp's converter needs."""

BEYOND_THE_CONVERTER = {
    "ministral3": "It reads the vocabulary in a class of its own.",
    "mistral3": "It reads the vocabulary in a class of its own.",
    "mistral4": "It takes this only beside a tower.",
    "hunyuan_v1_dense": "It takes only the published RoPE.",
    "gpt_neox": "It asks transformers for rotary_pct, which that has renamed.",
    "sarvam_mla": "It writes no q_lora_rank, which llama.cpp needs.",
    "qwen3_vl_moe": "It takes the stacks of experts only transposed, as they were published.",
    **dict.fromkeys(("idefics3", "smolvlm", "kimi_k25"), "It goes by a class name that only published configs have."),
}
"""Why llama.cpp's converter cannot take the tiny model."""

NOT_BY_DEFAULT = {
    "qwen3_moe": {"norm_topk_prob": True},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "qwen2_vl_text": {"rms_norm_eps": 1e-6},
    "qwen2_5_vl_text": {"rms_norm_eps": 1e-6},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "exaone4": {"num_hidden_layers": 64},
    "mellum": {"rope_parameters": _BY_LAYER_TYPE},
    "nemotron": {"num_key_value_heads": 8},
}
"""What must be changed in transformers' default config, which is no published one, for llama.cpp to run it."""
