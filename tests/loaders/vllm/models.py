"""Tiny random models of real architectures, wide enough for blocks of 128, and stored as those on the Hub are."""

import copy
import json

import torch

from tests.support import read_config, read_tensors, write_checkpoint

_DECODER = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TEXT = _DECODER | {"head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 128}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
# As in DeepSeek-V3, `kv_a_proj_with_mqa` has 576 rows.
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_GROUPED_ROUTING = {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA_NET = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 32,
}
_GEMMA4 = _TEXT | {"tie_word_embeddings": True, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 256}
_DEEP_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}
_CLIP_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
    "hidden_act": "gelu",
}
_CLIP_PARTS = tuple(f"vision_tower.{part}." for part in ("embeddings", "encoder", "pre_layrnorm", "post_layernorm"))


def _with_tower(text, tower, sections=(8, 12, 12), **rope):
    rope |= {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": tower}


# By name: the model type, and its settings.
MODELS = {
    "llama": ("llama", _TEXT),
    "phi3": ("phi3", _DECODER),
    "gpt_neox": ("gpt_neox", _DECODER),
    "lfm2": (
        "lfm2",
        _DECODER
        | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
        | {"conv_dim": 256, "block_dim": 256, "block_ff_dim": 512},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 128}),
    "mixtral": ("mixtral", _TEXT | _LOCAL),
    "qwen2_moe": ("qwen2_moe", _DECODER | _SHARED),
    "qwen3_moe": ("qwen3_moe", _TEXT | _EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED),
    "glm4_moe": ("glm4_moe", _TEXT | _ROUTED),
    "deepseek_v3": (
        "deepseek_v3",
        _DECODER | _LATENT_ATTENTION | _ROUTED | _GROUPED_ROUTING | {"first_k_dense_replace": 1},
    ),
    "llama4": ("llama4_text", _TEXT | {"intermediate_size_mlp": 512, "num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", _TEXT | _LOCAL | {"intermediate_size": 256}),
    "granitemoe": ("granitemoe", _DECODER | _LOCAL),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": _TEXT | {"tie_word_embeddings": True},
            "vision_config": _CLIP_TOWER | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "llava": (
        "llava",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _CLIP_TOWER | {"model_type": "clip_vision_model"},
            "image_token_index": 5,
        },
    ),
    "qwen2_5_vl": ("qwen2_5_vl", _with_tower(_DECODER, _QWEN_TOWER | {"fullatt_block_indexes": [0]})),
    "qwen3_vl": ("qwen3_vl", _with_tower(_TEXT, _DEEP_TOWER)),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _with_tower(_TEXT | _EXPERTS | {"moe_intermediate_size": 384, "norm_topk_prob": True}, _DEEP_TOWER),
    ),
    "qwen3_5": ("qwen3_5", _with_tower(_DELTA_NET, _QWEN_TOWER, (3, 3, 2), partial_rotary_factor=0.25)),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        _with_tower(_DELTA_NET | _SHARED, _QWEN_TOWER, (3, 3, 2), partial_rotary_factor=0.25),
    ),
}


def write_model(name, folder):
    import transformers

    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    has_tower = "vision_config" in settings
    builder = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = builder.from_config(config, dtype=torch.bfloat16)
    for parameter_name, parameter in model.named_parameters():
        if parameter.ndim > 1 or parameter_name.endswith("_proj_bias"):
            # Weights that vLLM joins differ in range, as they do in real models.
            torch.nn.init.normal_(parameter, std=0.02 + 0.04 * torch.rand(()).item())
    model.save_pretrained(folder)
    _keep_settings(folder, settings)
    store_as_on_the_hub(folder)
    return folder


def _keep_settings(folder, settings):
    """vLLM reads some keys that transformers takes and does not write."""
    (folder / "config.json").write_text(json.dumps(settings | read_config(folder)))


def store_as_on_the_hub(folder):
    """Published checkpoints, which vLLM follows, differ in two ways from what transformers now writes."""
    has_transposed_stacks = read_config(folder)["model_type"] == "qwen3_vl_moe"
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        if name.startswith(_CLIP_PARTS):
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        if has_transposed_stacks and ".experts." in name:
            tensor = tensor.mT.contiguous()
        tensors[name] = tensor.clone()
    write_checkpoint(folder, tensors)
