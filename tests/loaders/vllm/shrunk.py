"""Tiny models of any class that transformers has, made by shrinking its default config."""

import json

import torch
import transformers

from tests.loaders.vllm.models import store_as_on_the_hub
from tests.support import read_config
from tools.transformers_models import on_meta, overridden, tiny_config

_MOST_PARAMETERS = 30_000_000
_ONE_DENSE_LAYER = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
# Where the default model lacks parts that published ones have.
_LAYOUTS = {
    "Gemma4ForConditionalGeneration": {
        "text_config": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
    },
    "DeepseekV32ForCausalLM": _ONE_DENSE_LAYER,
    "Glm4MoeLiteForCausalLM": _ONE_DENSE_LAYER,
    "GlmMoeDsaForCausalLM": _ONE_DENSE_LAYER,
}
_BIASED_ROUTING = {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# What published configs state and vLLM reads, but transformers' defaults leave out or contradict.
_PUBLISHED_SETTINGS = {
    "AfmoeForCausalLM": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "DeepseekV32ForCausalLM": _BIASED_ROUTING,
    "Glm4MoeLiteForCausalLM": {"first_k_dense_replace": 1},
    "Glm4vMoeForConditionalGeneration": {"text_config": {"head_dim": 32, "use_qk_norm": False}},
    "GlmMoeDsaForCausalLM": _BIASED_ROUTING,
    "Llama4ForConditionalGeneration": {"text_config": {"interleave_moe_layer_step": 2}},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
}


def write_shrunk(name, folder):
    model_class = getattr(transformers, name)
    config = tiny_config(model_class.config_class.model_type)
    if name in _LAYOUTS:
        config = type(config).from_dict(overridden(config.to_dict(), _LAYOUTS[name]))
    size = sum(parameter.numel() for parameter in on_meta(model_class, config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model_class(config).bfloat16().save_pretrained(folder)
    settings = overridden(read_config(folder), _PUBLISHED_SETTINGS.get(name, {}))
    (folder / "config.json").write_text(json.dumps(settings))
    store_as_on_the_hub(folder)
    return folder
