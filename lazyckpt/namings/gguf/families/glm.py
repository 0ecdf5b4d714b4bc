"""The GGUF records of GLM-4 and GLM-4.5, and of the models that are built like them."""

from dataclasses import replace

from lazyckpt.namings.arrangements import (
    Arrangement,
    RotaryHalves,
)
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import GgufArchitecture
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    head_norms,
    norms,
    only,
)

_QKV_BIASES = only(flagged("attention_bias"), biases(rules.QKV))
_SANDWICH_NORMS = norms(post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")

_GLM = GgufArchitecture(
    "chatglm",
    "GlmForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *_QKV_BIASES, *rules.JOINED_MLP],
    keys.DENSE,
    fixed=keys.HEADS_FILL_WIDTH,
    flags={"attention_bias": "attn_q.bias"},
    rotates_part=True,
)
_GLM4 = replace(_GLM, name="glm4", model_class="Glm4ForCausalLM", rules=[*_GLM.rules, *_SANDWICH_NORMS], fixed={})


def _rotary_halves(settings: Settings) -> Arrangement:
    return RotaryHalves(settings.count("head_dim"), rope.rotated_width(settings, _GLM4))


def _beside_tower(*, has_biases: bool) -> GgufArchitecture:
    """The record of GLM-4V's language model. With M-RoPE, llama.cpp rotates other pairs of rows than transformers."""
    moved = [rule._replace(arrangement=_rotary_halves) for rule in rules.QKV[:2]] + rules.QKV[2:]
    others = [*rules.USUAL_NORMS, *rules.OUTPUT, *rules.JOINED_MLP, *_SANDWICH_NORMS]
    layer = [*others, *moved, *(biases(moved) if has_biases else [])]
    return replace(_GLM4, rules=layer, sections=[8, 12, 12], comes_back_as="glm4")


_GLM4_MOE = GgufArchitecture(
    "glm4moe",
    "Glm4MoeForCausalLM",
    [
        *rules.POST_ATTENTION_NORMS,
        *rules.ATTENTION,
        *_QKV_BIASES,
        *only(flagged("use_qk_norm"), head_norms()),
        *rules.LATE_EXPERTS,
    ],
    (*keys.DENSE, *keys.ROUTED_EXPERTS),
    derived={keys.GATING: keys.constant(keys.SIGMOID)},
    recovered={"num_nextn_predict_layers": keys.constant(0)},
    fixed=keys.SIGMOID_ROUTING,
    flags={"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"},
    limits=[keys.positive("n_shared_experts")],
    rotates_part=True,
)
_SOLAR_OPEN = replace(
    _GLM4_MOE,
    model_class="SolarOpenForCausalLM",
    rules=[*rules.POST_ATTENTION_NORMS, *rules.ATTENTION, *rules.LATE_EXPERTS],
    implied={"intermediate_size": keys.size("moe_intermediate_size"), "first_k_dense_replace": keys.constant(0)},
    recovered={},
    fixed={"first_k_dense_replace": 0},
    flags={},
)
_DOTS1 = GgufArchitecture(
    "dots1",
    "Dots1ForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *rules.LATE_EXPERTS],
    (*keys.DENSE, *keys.ROUTED_EXPERTS),
    derived=_GLM4_MOE.derived,
    fixed=keys.ALL_KEY_HEADS | keys.windows(1),
    limits=_GLM4_MOE.limits,
    is_tied=False,
)

RECORDS = {
    "glm": _GLM,
    "glm4": _GLM4,
    "glm4v_text": _beside_tower(has_biases=True),
    "glm_ocr_text": _beside_tower(has_biases=False),
    "glm4_moe": _GLM4_MOE,
    "glm4v_moe_text": replace(_GLM4_MOE, sections=[8, 12, 12], comes_back_as="glm4_moe"),
    "solar_open": _SOLAR_OPEN,
    "dots1": _DOTS1,
}
