"""The model types that are really loaded, and the settings that make each of them tiny."""

from typing import Any

_FAMILIES = {
    "decoders": """
        apertus bloom cohere2 exaone4 falcon gemma2 gemma3_text gemma3n_text gpt2 gpt_bigcode gpt_neox gptj
        granite llama mistral mpt olmo2 olmo3 opt phi phi3 qwen2 qwen3 seed_oss smollm3 starcoder2""",
    "mixtures": """
        dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5_moe gemma4_text glm4_moe glm_moe_dsa
        gpt_oss granitemoe hunyuan_v1_moe minimax_m2 mistral4 mixtral olmoe phimoe qwen2_moe qwen3_moe""",
    "recurrent and hybrid": """
        bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lfm2 lfm2_moe mamba mamba2 nemotron_h
        olmo_hybrid qwen3_next recurrent_gemma rwkv zamba2""",
    "multimodal": """
        blip-2 florence2 gemma3 gemma4 glm4v idefics3 internvl kimi_k25 lfm2_vl llama4 llava llava_onevision
        mistral3 mllama paligemma phi4_multimodal qwen2_5_vl qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl
        qwen3_vl_moe voxtral""",
    "encoder-decoders": "bart m2m_100 marian t5 t5gemma whisper",
    "encoders": """
        bert clip deberta-v2 dinov2 distilbert modernbert mpnet nomic_bert roberta siglip swin vit wav2vec2
        xlm-roberta""",
}
TINY_TYPES = sorted(model_type for family in _FAMILIES.values() for model_type in family.split())

DEPTH = 4
DEPTH_KEYS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
)

# Every width is a multiple of 32, so that all formats fit.
_KEYS_BY_SIZE = {
    0: "num_kv_shared_layers num_nextn_predict_layers",
    1: "first_k_dense_replace n_shared_experts mamba_n_groups n_group n_groups num_dense_layers topk_group",
    2: """
        attention_heads conf_num_hidden_layers decoder_attention_heads encoder_attention_heads index_n_heads
        kv_n_heads linear_num_heads linear_num_key_heads linear_num_value_heads moe_k moe_topk n_head n_heads
        num_attention_heads num_blocks num_experts_per_tok num_experts_per_token num_global_key_value_heads
        num_global_layers num_heads num_key_value_heads num_kv_heads o_groups top_k_experts""",
    4: "mamba_n_heads mamba_num_heads moe_num_experts n_mamba_heads n_routed_experts num_experts num_local_experts",
    16: "chunk_size mamba_chunk_size mamba_d_state qk_rope_head_dim rotary_dim ssm_state_size state_size",
    32: """
        adapter_rank d_kv global_head_dim head_dim hidden_size_per_layer_input index_head_dim kv_lora_rank
        laurel_rank linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_dt_rank
        mamba_head_dim mamba_headdim qk_nope_head_dim query_pre_attn_scalar time_step_rank v_head_dim""",
    64: """
        attention_hidden_size cross_attention_hidden_size d_model dim embed_dim embedding_size encoder_hidden_size
        hidden_size lru_width moe_intermediate_size moe_shared_expert_intermediate_size n_embd o_lora_rank
        out_hidden_size output_hidden_size output_proj_dims pooler_hidden_size projection_dim projection_size
        projector_hidden_size q_lora_rank shared_expert_intermediate_size shared_intermediate_size
        vision_output_dim word_embed_proj_dim""",
    128: """
        block_ff_dim d_ff decoder_ffn_dim dense_intermediate_size encoder_ffn_dim ffn_dim ffn_hidden_size
        hidden_dim intermediate_size intermediate_size_mlp n_inner prefix_dense_intermediate_size""",
    320: "decoder_vocab_size vocab_size vocab_size_per_layer_input",
}
SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()} | dict.fromkeys(DEPTH_KEYS, DEPTH)


def _rope_in_sections(sections: list[int], **others: float) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": sections, **others}
    return {"text_config": {"rope_parameters": rope}}


_QWEN2_VL = _rope_in_sections([4, 6, 6])
_QWEN3_VL = _QWEN2_VL | {"vision_config": {"deepstack_visual_indexes": [1]}}
_LATENT_ATTENTION = {"head_dim": 16, "qk_head_dim": 48}
_LFM2_LAYERS = {"layer_types": ["conv", "full_attention"] * 2}
_LFM2 = _LFM2_LAYERS | {"block_auto_adjust_ff_dim": False}
_ALL_STAGES = {"out_features": None, "out_indices": None}
_GEMMA4_TOWER = {
    "head_dim": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
}
_FLORENCE2_TOWER = {"depths": [1] * 4, "embed_dim": [32, 32, 64, 64], "num_groups": [2] * 4, "num_heads": [2] * 4}

OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blip-2": {"image_token_index": 301, "num_query_tokens": 4},
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "rope_theta": 10_000.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": _LATENT_ATTENTION | {"num_experts_per_tok": 2},
    "deepseek_v3": _LATENT_ATTENTION,
    "deepseek_v32": _LATENT_ATTENTION,
    "dinov2": _ALL_STAGES,
    "ernie4_5_moe": {"moe_layer_end_index": 3},
    "falcon_h1": {"mamba_d_ssm": 128},
    "florence2": {"vision_config": _FLORENCE2_TOWER},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "gemma4_text": {"enable_moe_block": True, "moe_intermediate_size": 64, "num_experts": 4, "top_k_experts": 2},
    "glm4v": _rope_in_sections([2, 3, 3], partial_rotary_factor=0.5),
    "glm_moe_dsa": _LATENT_ATTENTION,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 32, "moe_topk": 2, "num_experts": 4},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kimi_k25": {"text_config": _LATENT_ATTENTION},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2_LAYERS,
    "lfm2_vl": {"text_config": _LFM2},
    "mamba2": {"num_heads": 4},
    "mistral4": {"head_dim": 32, "qk_head_dim": 32, "qk_nope_head_dim": 16},
    "mllama": {"text_config": {"cross_attention_layers": [1]}, "vision_config": {"intermediate_layers_indices": [0]}},
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_vl": _QWEN2_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "recurrent_gemma": {"lru_width": 64},
    "swin": _ALL_STAGES | {"depths": [2, 2], "image_size": 56, "num_heads": [2, 2]},
    "wav2vec2": {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16},
    "zamba2": {"attention_hidden_size": 128, "hybrid_layer_ids": [1, 3], "layers_block_type": ["mamba", "hybrid"] * 2},
}
"""What the sizes alone leave inconsistent, or without one of the model's kinds of layer."""
