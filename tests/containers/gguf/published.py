"""The configs of published models in their publishers' spelling, less what has transformers' default."""

from tests.containers.gguf.tiny.recent import FULL, SLIDING

_GEMMA4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_LARGE_GEMMA4 = _GEMMA4 | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_LARGE_GEMMA4 |= {"use_bidirectional_attention": "vision"}
_STEP_LAYERS = [FULL, SLIDING, SLIDING, SLIDING] * 12
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}


def _multimodal(model_type, text_config):
    return {"model_type": model_type, "text_config": text_config, "vision_config": {}}


CONFIGS = {
    "gemma-4-E2B": _multimodal(
        "gemma4",
        {
            **_GEMMA4,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "layer_types": [*[SLIDING] * 4, FULL] * 7,
        },
    ),
    "gemma-4-31B": _multimodal(
        "gemma4",
        {
            **_LARGE_GEMMA4,
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_hidden_layers": 60,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "num_global_key_value_heads": 4,
            "layer_types": [*[SLIDING] * 5, FULL] * 10,
        },
    ),
    "Nemotron-3-Nano-30B-A3B": {
        "model_type": "nemotron_h",
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_hidden_layers": 52,
        "intermediate_size": 1856,
        "mamba_num_heads": 64,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "num_key_value_heads": 2,
        "routed_scaling_factor": 2.5,
        "norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "rope_theta": 10000,
    },
    "MiMo-V2-Flash": {
        "model_type": "mimo_v2_flash",
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0, *[1, 1, 1, 1, 1, 0] * 7],
        "moe_layer_freq": [0, *[1] * 47],
        "partial_rotary_factor": 0.334,
        "rope_theta": 5000000,
        "swa_rope_theta": 10000,
        "swa_num_key_value_heads": 8,
        "sliding_window": 128,
        "sliding_window_size": 128,
        "routed_scaling_factor": None,
        "layernorm_epsilon": 1e-5,
    },
    "Step-3.5-Flash": {
        "model_type": "step3p5",
        "vocab_size": 128896,
        "num_nextn_predict_layers": 3,
        "num_attention_groups": 8,
        "moe_num_experts": 288,
        "moe_top_k": 8,
        "moe_router_scaling_factor": 3.0,
        "moe_layers_enum": ",".join(map(str, range(3, 45))),
        "norm_expert_weight": True,
        "sliding_window": 512,
        "attention_other_setting": {"num_attention_heads": 96, "num_attention_groups": 8},
        "layer_types": _STEP_LAYERS,
        "partial_rotary_factors": [0.5, 1.0, 1.0, 1.0] * 12,
        "rope_theta": [5e6, 1e4, 1e4, 1e4] * 12,
        "swiglu_limits": [*[0.0] * 43, 7, 7, 0.0, 0.0, 0.0],
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 2.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 32.0,
            "original_max_position_embeddings": 131072,
        },
    },
    "Laguna-S": {
        "model_type": "laguna",
        "hidden_size": 3072,
        "intermediate_size": 12288,
        "num_hidden_layers": 48,
        "num_attention_heads_per_layer": [48, 72, 72, 72] * 12,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "moe_routed_scaling_factor": 2.5,
        "gating": "per-head",
        "layer_types": _STEP_LAYERS,
        "mlp_layer_types": ["dense", *["sparse"] * 47],
        "rope_parameters": {
            FULL: {
                **_YARN,
                "rope_theta": 5e5,
                "factor": 128.0,
                "original_max_position_embeddings": 8192,
                "attention_factor": 1.4852030263919618,
                "partial_rotary_factor": 0.5,
            },
            SLIDING: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
        },
    },
    "Qwen3-Next-80B-A3B": {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_scaling": None,
        "max_position_embeddings": 262144,
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "block_ff_dim": 12288,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "DeepSeek-V3.2": {
        "model_type": "deepseek_v32",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
        "rope_scaling": _YARN
        | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    },
    "DeepSeek-V4-Flash": {
        "model_type": "deepseek_v4",
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "rope_theta": 10000,
        "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    },
    "Kimi-Linear-48B-A3B": {
        "model_type": "kimi_linear",
        "head_dim": 72,
        "num_experts": 256,
        "num_experts_per_token": 8,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "mla_use_nope": True,
        "linear_attn_config": {
            "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
            "kda_layers": [number for number in range(1, 27) if number % 4],
            "head_dim": 128,
            "num_heads": 32,
            "short_conv_kernel_size": 4,
        },
    },
    "Llama-4-Scout": _multimodal(
        "llama4",
        {
            "model_type": "llama4_text",
            "no_rope_layers": [],
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 16.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 1.0,
                "original_max_position_embeddings": 8192,
            },
        },
    ),
    "falcon-mamba-7b": {
        "model_type": "falcon_mamba",
        "hidden_size": 4096,
        "intermediate_size": 8192,
        "expand": 16,
        "time_step_rank": 256,
        "num_hidden_layers": 64,
    },
    # For these, transformers' defaults stand in.
    **{name: {"model_type": name} for name in ("glm_moe_dsa", "hy_v4", "bailing_hybrid")},
    **{name: _multimodal(name, {}) for name in ("gemma4_unified", "muse_glimmer", "glm5_next")},
}
