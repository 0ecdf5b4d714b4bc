"""The GGUF records of the models with DeepSeek's multi-head latent attention (MLA)."""

from dataclasses import replace

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import (
    mlp,
    only,
)
from lazyckpt.namings.naming import EXPERT


def _taken_for_lite(settings: Settings) -> tuple[str, str] | None:
    layers = settings["num_hidden_layers"]
    is_lite = layers in (26, 27) or (layers, settings["vocab_size"]) == (48, 128256)
    if not is_lite or not settings.get("q_lora_rank"):
        return None
    cause = f"llama.cpp takes a DeepSeek of {layers} layers for a Lite one, which has no q_lora_rank, and fails."
    return cause, "Keep another number of layers (num_hidden_layers)."


def _scoring(stated: Settings) -> str:
    """The router's `scoring_func` in a GGUF. Without its key, llama.cpp takes the softmax, except for GLM-4.7-Flash."""
    is_glm = stated.get("block_count") in (47, 48) and stated.get("vocab_size") == 154880
    return "sigmoid" if stated.get(keys.GATING, keys.SIGMOID if is_glm else None) == keys.SIGMOID else "softmax"


_LATENT_KEYS = (
    Key("attention.q_lora_rank", "q_lora_rank", is_nullable=True),
    Key("attention.kv_lora_rank", "kv_lora_rank"),
    Key("attention.value_length_mla", "v_head_dim"),
    Key(rope.ROTATED, "qk_rope_head_dim"),
)
# llama.cpp attends to the latent itself, as one head of keys and values.
_LATENT_HEAD: dict[str, Derived] = {
    "attention.q_lora_rank": lambda settings: settings.get("q_lora_rank") or 0,
    "attention.head_count_kv": keys.constant(1),
    "attention.key_length": keys.size("latent_cache"),
    "attention.value_length": keys.size("kv_lora_rank"),
    "attention.key_length_mla": keys.size("latent_key_width"),
}
_LATENT_SETTINGS: dict[str, Derived] = {
    "qk_nope_head_dim": lambda stated: stated.count("attention.key_length_mla") - stated.count(rope.ROTATED),
    "num_key_value_heads": lambda stated: stated.count("attention.head_count"),
}
_BY_SOFTMAX = [rule for rule in rules.LATE_EXPERTS if "correction_bias" not in rule.name]

DEEPSEEK_V3 = GgufArchitecture(
    "deepseek2",
    "DeepseekV3ForCausalLM",
    [*rules.USUAL_NORMS, *rules.LATENT_ATTENTION, *rules.LATE_EXPERTS],
    (keys.WIDTH, *keys.ROUTED_EXPERTS, *_LATENT_KEYS),
    derived={**_LATENT_HEAD, keys.GATING: keys.constant(keys.SIGMOID)},
    recovered={**_LATENT_SETTINGS, "num_nextn_predict_layers": keys.constant(0), "scoring_func": _scoring},
    fixed={**keys.SIGMOID_ROUTING, "rope_interleave": True, **keys.ALL_KEY_HEADS},
    limits=[keys.SMALL_EPSILON, keys.positive("n_shared_experts")],
    inert=("head_dim",),  # transformers overwrites it.
    ropes=("default", rope.LATENT_YARN),
    obstacle=_taken_for_lite,
    deviation=rope.unread_ramp,
    aliases={"model.blocks.": "model.layers."},  # As transformers saves Kimi-K2.5.
)
_DEEPSEEK_V2 = replace(
    DEEPSEEK_V3,
    model_class="DeepseekV2ForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.LATENT_ATTENTION, *_BY_SOFTMAX],
    keys=[key for key in DEEPSEEK_V3.keys if key.setting not in ("n_group", "topk_group", "norm_topk_prob")],
    derived={**_LATENT_HEAD, keys.GATING: keys.constant(keys.SOFTMAX)},
    recovered={**_LATENT_SETTINGS, "scoring_func": _scoring},
    # llama.cpp ranks a group of experts by its best two, and this model by its best one.
    fixed={"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False, "moe_layer_freq": 1},
    inert=(*DEEPSEEK_V3.inert, "n_group", "topk_group"),
)
_GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_class="Glm4MoeLiteForCausalLM",
    derived={**DEEPSEEK_V3.derived, keys.DENSE_LAYERS.gguf: keys.leading_dense_layers},
    implied={"first_k_dense_replace": keys.leading_dense_layers},
    fixed={**DEEPSEEK_V3.fixed, **keys.DENSE_FIRST},
)
_YOUTU = replace(
    DEEPSEEK_V3,
    model_class="YoutuForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.LATENT_ATTENTION, *mlp()],
    keys=(keys.WIDTH, *_LATENT_KEYS),
    # llama.cpp needs the keys of experts, though no layer has any.
    derived={
        **_LATENT_HEAD,
        keys.DENSE_LAYERS.gguf: keys.size("num_hidden_layers"),
        keys.EXPERT_WIDTH.gguf: keys.size("intermediate_size"),
        "expert_shared_count": keys.constant(0),
    },
    recovered=_LATENT_SETTINGS,
    fixed=keys.ALL_KEY_HEADS,
    limits=[keys.SMALL_EPSILON],
)
_MISTRAL4 = replace(
    DEEPSEEK_V3,
    name="mistral4",
    model_class="Mistral4ForCausalLM",
    rules=[
        *(rule for rule in _DEEPSEEK_V2.rules if EXPERT not in rule.name),
        *only(lambda settings, layer: layer >= settings["first_k_dense_replace"], rules.STACKED_EXPERTS),
    ],
    implied={"head_dim": keys.size("latent_key_width")},
    derived=_DEEPSEEK_V2.derived,
    recovered=_LATENT_SETTINGS,
    fixed={"head_dim": keys.size("latent_key_width"), **keys.ALL_KEY_HEADS},
    limits=[
        *DEEPSEEK_V3.limits,
        Limit(
            "rope_parameters",
            "whose mscale_all_dim is 1",
            lambda settings: rope.parameters(settings).get("mscale_all_dim", 1) == 1,
        ),
    ],
    rotates_part=True,
)

RECORDS = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v2": _DEEPSEEK_V2,
    "glm4_moe_lite": _GLM4_MOE_LITE,
    "sarvam_mla": replace(DEEPSEEK_V3, model_class="SarvamMLAForCausalLM"),
    "youtu": _YOUTU,
    "mistral4": _MISTRAL4,
}
