"""The record of each model type, by the `model_type` of its config."""

from collections.abc import Mapping
from dataclasses import replace

from lazyckpt.architectures.record import Architecture, ExpertLayout, Shaped

_CONV1D = Architecture(conv1d=True)
_UNPACKABLE = Architecture(breaks_when_packed=True)
_MIXTURE = Architecture(experts=ExpertLayout())
_NUMBERED_MIXTURE = Architecture(experts=ExpertLayout("w1", "w3", "w2"))
_INPUTS_FIRST = Architecture(stacks_inputs_first=True, tells_peft_inputs_first=True)
_GPT_OSS = replace(
    _INPUTS_FIRST,
    experts=ExpertLayout(transposed=True, methods=()),
    interleaves_gate_and_up=True,
    packs_whole_stacks=True,
)
_LLAMA4 = Architecture(
    experts=ExpertLayout(transposed=True, methods=("compressed-tensors", "bitsandbytes")),
    stacks_inputs_first=True,
)
_GEMMA2_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}

# Model types that share a record are listed together.
_RECORDS = {
    "llama": Architecture(config_defaults={"num_attention_heads": 32}),
    "mistral": Architecture(config_defaults={"num_attention_heads": 32, "num_key_value_heads": 8}),
    "gemma": Architecture(config_defaults={"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256}),
    "gemma2": Architecture(config_defaults=_GEMMA2_HEADS),
    "gemma3 gemma3n gemma3n_text": Architecture(rope_varies_by_layer=True),
    "gemma3_text": Architecture(
        rope_varies_by_layer=True,
        config_defaults=_GEMMA2_HEADS | {"rope_theta": 1e6, "max_position_embeddings": 131072},
    ),
    "gpt2 openai-gpt imagegpt decision_transformer clvp gpt-sw3": _CONV1D,
    "falcon gpt_bigcode mamba mamba2 mt5 t5": _UNPACKABLE,
    "cosmos3_omni": Architecture(towers=("blocks.", "deepstack_merger_list.")),
    # Mixtures of experts.
    "afmoe cohere2_moe dots1 ernie4_5_moe exaone_moe flex_olmo hunyuan_v1_moe jamba": _MIXTURE,
    "longcat_flash olmoe solar_open": _MIXTURE,
    "deepseek_v2 deepseek_v3 deepseek_v32": _MIXTURE,
    "glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa": _MIXTURE,
    "qwen2_moe qwen3_moe qwen3_5_moe qwen3_5_moe_text qwen3_next qwen3_omni_moe": _MIXTURE,
    "minimax minimax_m2 mixtral": _NUMBERED_MIXTURE,
    "phimoe": replace(_NUMBERED_MIXTURE, loaded_as={".block_sparse_moe.gate": ".mlp.router"}),
    "aria aria_text ergo openai_privacy_filter": _INPUTS_FIRST,
    "gpt_oss": _GPT_OSS,
    "llama4 llama4_text": _LLAMA4,
    "deepseek_v4": Architecture(
        loaded_as={
            ".attn.compressor.wkv": ".self_attn.compressor.kv_proj",
            ".attn.compressor.wgate": ".self_attn.compressor.gate_proj",
            ".attn.indexer.compressor.wkv": ".self_attn.compressor.indexer.kv_proj",
            ".attn.indexer.compressor.wgate": ".self_attn.compressor.indexer.gate_proj",
            ".attn.indexer.weights_proj": ".self_attn.compressor.indexer.scorer.weights_proj",
        }
    ),
    "mistral_large4": Architecture(loaded_as={".attention.indexer.weights_proj": ".self_attn.indexer.weights_proj"}),
    # Output heads under other names.
    "albert": Architecture(tied_head="predictions.decoder"),
    "bert big_bird deberta-v2 ernie megatron-bert roc_bert roformer": Architecture(tied_head="cls.predictions.decoder"),
    "bert-generation camembert data2vec-text xmod": Architecture(tied_head="lm_head.decoder"),
    "roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl": Architecture(tied_head="lm_head.decoder"),
    "biogpt trocr": Architecture(tied_head="output_projection"),
    "blip": Architecture(tied_head="text_decoder.cls.predictions.decoder"),
    "distilbert": Architecture(tied_head="vocab_projector"),
    "electra": Architecture(tied_head="generator_lm_head"),
    "gpt_neox gpt_neox_japanese": Architecture(tied_head="embed_out"),
    "modernbert modernbert-decoder": Architecture(tied_head="decoder"),
    "t5gemma t5gemma2": Architecture(tied_head="lm_head.out_proj"),
    "whisper": Architecture(tied_head="proj_out"),
    "xlm": Architecture(tied_head="pred_layer.proj"),
    "xlnet": Architecture(tied_head="lm_loss"),
}

KNOWN = {
    model_type: replace(record, model_type=model_type)
    for model_types, record in _RECORDS.items()
    for model_type in model_types.split()
}


def architecture_of(model_type: object, tensors: Mapping[str, Shaped]) -> Architecture:
    """The record of a model type. Where the config states none, the tensors may give the model away."""
    if not model_type:
        return _guess(tensors)
    name = str(model_type)
    return KNOWN.get(name) or Architecture(name)


def _guess(tensors: Mapping[str, Shaped]) -> Architecture:
    # No other model has biases on fused experts under these names.
    if any(name.endswith(("experts.gate_up_proj_bias", "mlp.mlp1_bias")) for name in tensors):
        return Architecture(interleaves_gate_and_up=True, packs_whole_stacks=True)
    # GPT-2's fused query, key and value are three times as wide as they are tall.
    attention = (tensor.shape for name, tensor in tensors.items() if name.endswith("c_attn.weight"))
    if any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in attention):
        return _CONV1D
    return Architecture()
