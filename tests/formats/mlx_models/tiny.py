"""The settings of a tiny model of each type that goes to MLX."""

from tests.settings_judge import SHORT_WINDOW, VOCABULARY

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
IMAGE_TOKEN = 399
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_THETA = {"rope_type": "default", "rope_theta": 300.0}
_NO_ROPE = _TOKENS | {"hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
_NO_ROPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
_PLAIN = _NO_ROPE | {"rope_parameters": _THETA}
_HEADS = _PLAIN | {"head_dim": 32}
_WINDOWS = {"sliding_window": SHORT_WINDOW, "layer_types": [SLIDING, FULL]}
_BY_TYPE = {"rope_parameters": {FULL: _THETA, SLIDING: _THETA | {"rope_theta": 40.0}}}
_YARN = _THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_MISTRAL_YARN = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}

_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_MOE = _ROUTED | {"num_experts": 4}
_SHARED = _QWEN_MOE | {"shared_expert_intermediate_size": 32}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_ONE_DENSE = {"first_k_dense_replace": 1}
_LATENT_SIZES = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16}
_LATENT_SIZES |= {"qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT = _PLAIN | _LATENT_SIZES | _GROUPED
_INDEXED = _LATENT | _ONE_DENSE | {"index_topk": 12, "index_head_dim": 32, "index_n_heads": 16}
_KIMI = _LATENT_SIZES | _ROUTED | {"num_local_experts": 4, "n_group": 1, "topk_group": 1, "q_lora_rank": None}
_KIMI |= _ONE_DENSE | {"layer_types": [LINEAR, FULL]}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
_DELTA = _HEADS | {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_SECTIONS = {"rope_parameters": _THETA | {"mrope_section": [4, 6, 6]}}
_QWEN3_5 = _DELTA | {"rope_parameters": _THETA | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_GEMMA4 = _NO_ROPE | {"head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4 |= _WINDOWS | {"layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 5.0}
_GPT = _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
_MAMBA = _TOKENS | {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8}
_LIMITS = {"time_step_limit": [0.01, 2.0]}
_LFM2 = _PLAIN | {"layer_types": ["conv", FULL]}

_LANGUAGE_MODELS = {
    **dict.fromkeys(("llama", "iquestcoder", "qwen3", "gemma", "seed_oss", "ernie4_5"), _HEADS),
    **dict.fromkeys(("qwen2", "phi", "phi3", "olmo2", "cohere", "apertus", "nemotron"), _PLAIN),
    **dict.fromkeys(("mistral", "gemma2", "glm4", "hunyuan_v1_dense"), _HEADS),
    **dict.fromkeys(("stablelm", "starcoder2"), _PLAIN),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT),
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    "gpt_neox": _TOKENS
    | {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4},
    "internlm3": _PLAIN | {"head_dim": 16},
    "ministral3": _HEADS | {"rope_parameters": _MISTRAL_YARN},
    "mixtral": _PLAIN | _MIXTRAL,
    "smollm3": _PLAIN | {"no_rope_layer_interval": 2},
    "qwen2_moe": _PLAIN | _SHARED,
    "qwen3_moe": _HEADS | _QWEN_MOE,
    "gemma3_text": _HEADS | _WINDOWS | _BY_TYPE | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA4
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granite": _PLAIN | _GRANITE,
    "granitemoe": _PLAIN | _GRANITE | _MIXTRAL,
    "granitemoehybrid": _PLAIN
    | _GRANITE
    | _MIXTRAL
    | {"layer_types": [LINEAR, FULL], "shared_intermediate_size": 32, "position_embedding_type": "rope"}
    | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16, **_LIMITS},
    "olmo3": _PLAIN | _WINDOWS | {"rope_parameters": {FULL: _YARN, SLIDING: _THETA}},
    "olmoe": _PLAIN | {"num_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _HEADS | _GROUPED,
    "solar_open": _HEADS | _GROUPED,
    "cohere2": _PLAIN | _WINDOWS,
    "gpt_oss": _HEADS | _WINDOWS | _MIXTRAL | {"rope_parameters": _YARN},
    "minimax_m2": _HEADS | _MIXTRAL | {"rotary_dim": 16},
    "mimo_v2_flash": _HEADS
    | _WINDOWS
    | _GROUPED
    | {"v_head_dim": 16, "rope_parameters": None, "head_dim": 48, "mlp_layer_types": ["dense", "sparse"]},
    "laguna": _HEADS | _WINDOWS | _SHARED | {"rope_parameters": None, "num_attention_heads_per_layer": [4, 2]},
    "mellum": _HEADS | _WINDOWS | _BY_TYPE | _QWEN_MOE,
    "afmoe": _HEADS | _WINDOWS | _QWEN_MOE,
    "exaone4": _PLAIN | _WINDOWS,
    "exaone_moe": _PLAIN | _WINDOWS | _QWEN_MOE,
    "deepseek_v2": _LATENT | _ONE_DENSE | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3": _LATENT | _ONE_DENSE,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED,
    "glm4_moe_lite": _LATENT,
    "kimi_linear": _NO_ROPE | _KIMI | {"linear_head_dim": 16, "linear_num_heads": 4},
    "bailing_hybrid": _PLAIN | _KIMI | {"head_dim": 16},
    "qwen3_next": _DELTA | _SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "nemotron_h": _NO_ROPE
    | _GROUPED
    | {"layers_block_type": [LINEAR, "mlp", FULL, "moe"], "num_hidden_layers": 4, "head_dim": 32, "n_groups": 2}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 16, **_LIMITS}
    | {"moe_shared_expert_intermediate_size": 32},
    "lfm2": _LFM2 | {"block_multiple_of": 32},
    "lfm2_moe": _LFM2 | _QWEN_MOE | {"num_dense_layers": 1},
    "jamba": _NO_ROPE
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1, "mamba_d_state": 8},
    "mamba2": _MAMBA | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 16, **_LIMITS},
}
LANGUAGE_MODELS = {name: {"model_type": name, **settings} for name, settings in _LANGUAGE_MODELS.items()}

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _TOWER | {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"intermediate_size": 64, "out_hidden_size": 64, "num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
_QWEN2_VL = _PLAIN | {"rope_parameters": _THETA | {"mrope_section": [2, 3, 3]}}
_QWEN_TOKENS = {"video_token_id": 398, "vision_start_token_id": 397, "vision_end_token_id": 396}
_PIXTRAL = _SIGLIP | {"model_type": "pixtral", "head_dim": 16, "hidden_act": "silu"}
_MISTRAL4 = _LATENT | _ONE_DENSE | {"model_type": "mistral4", "rope_parameters": _MISTRAL_YARN}
_M3 = _HEADS | _MIXTRAL | {"dense_intermediate_size": 64, "shared_intermediate_size": 32}
_M3 |= {"layer_types": [FULL, "indexed_attention"], "mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2}
_M3 |= {"index_head_dim": 32, "index_block_size": 4, "index_topk_blocks": 3}


def _whole(model_type, text, vision, **others):
    settings = {"model_type": model_type, "text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN}
    return settings | others


MULTIMODAL = {
    "qwen2_vl": _whole("qwen2_vl", _QWEN2_VL, _QWEN_TOWER | {"embed_dim": 64, "hidden_size": 64}, **_QWEN_TOKENS),
    "qwen2_5_vl": _whole(
        "qwen2_5_vl",
        _QWEN2_VL,
        _QWEN_TOWER | {"intermediate_size": 64, "out_hidden_size": 64, "fullatt_block_indexes": [1], "window_size": 16},
        **_QWEN_TOKENS,
    ),
    "qwen3_vl": _whole("qwen3_vl", _HEADS | _SECTIONS, _DEEPSTACK, **_QWEN_TOKENS),
    "qwen3_vl_moe": _whole(
        "qwen3_vl_moe", _HEADS | _SECTIONS | _QWEN_MOE | {"moe_intermediate_size": 64}, _DEEPSTACK, **_QWEN_TOKENS
    ),
    "qwen3_5": _whole("qwen3_5", LANGUAGE_MODELS["qwen3_5_text"], _QWEN3_TOWER, **_QWEN_TOKENS),
    "qwen3_5_moe": _whole("qwen3_5_moe", LANGUAGE_MODELS["qwen3_5_moe_text"], _QWEN3_TOWER, **_QWEN_TOKENS),
    "gemma3": _whole(
        "gemma3", LANGUAGE_MODELS["gemma3_text"], _SIGLIP | {"vision_use_head": False}, mm_tokens_per_image=4
    ),
    "gemma4": _whole(
        "gemma4",
        LANGUAGE_MODELS["gemma4_text"] | {"pad_token_id": 0},
        _TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 4,
            "position_embedding_size": 32,
            "pooling_kernel_size": 2,
        },
    ),
    "gemma4_unified": _whole(
        "gemma4_unified",
        LANGUAGE_MODELS["gemma4_unified_text"] | {"pad_token_id": 0},
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 32},
    ),
    "mistral3": _whole("mistral3", LANGUAGE_MODELS["ministral3"], _PIXTRAL),
    "mistral3 with mistral": _whole("mistral3", LANGUAGE_MODELS["mistral"], _PIXTRAL, tie_word_embeddings=False),
    "mistral3 with mistral4": _whole("mistral3", _MISTRAL4, _PIXTRAL, tie_word_embeddings=False),
    "kimi_k25": _whole("kimi_k25", LANGUAGE_MODELS["deepseek_v3"], _TOWER, projection_hidden_size=32),
    "minimax_m3_vl": _whole("minimax_m3_vl", _M3, _TOWER, projector_hidden_size=32),
    "muse_glimmer": _whole(
        "muse_glimmer", _HEADS | _WINDOWS, _TOWER | {"patch_size": 4}, out_hidden_size=128, projector_hidden_size=32
    ),
}
ONLY_IN_MLX_VLM = {
    model_type: _whole(model_type, _PLAIN | {"model_type": "llama"}, _SIGLIP, pad_token_id=0)
    for model_type in ("idefics3", "smolvlm")
}
for _name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "minimax_m3_vl", "muse_glimmer"):
    MULTIMODAL[_name]["text_config"] = {"model_type": f"{_name}_text", **MULTIMODAL[_name]["text_config"]}
SETTINGS = LANGUAGE_MODELS | MULTIMODAL
"""Those that mlx-lm runs."""

_STEP = _HEADS | _WINDOWS | {"model_type": "step3p5", "mlp_layer_types": ["dense", "sparse"], "n_routed_experts": 4}
_STEP |= _ROUTED | {
    "pad_token_id": 0,
    "share_expert_dim": 32,
    "num_sliding_attention_heads": 6,
    "moe_router_scaling_factor": 3.0,
}
_STEP |= {"swiglu_limits": [0.0, 0.5], "swiglu_limits_shared": [0.7, 0.3]}
_STEP["rope_parameters"] = {FULL: _YARN | {"partial_rotary_factor": 0.5}, SLIDING: _THETA | {"rope_theta": 40.0}}
STEP = _whole("step3p7", _STEP, _SIGLIP, tie_word_embeddings=False)
"""transformers runs Step-3.5 only as the language model of Step-3.7, and mlx-lm only by itself."""
SWEPT = SETTINGS | {"step3p5": STEP}
